"""Gathers the column matrix one tile at a time, and contracts each tile while it is in cache."""

from collections.abc import Iterator
import dataclasses
import functools
from typing import Any, ClassVar, Self

import jax
import numpy as np

from im2jax._src.conv.column_matrix import ColumnMatrix, Tiling, has_few_rows, tilings
from im2jax._src.conv.layouts import arrange_input, arrange_kernel, merged, moves, restore_result
from im2jax._src.conv.problem import Problem
from im2jax._src.planning import work
from im2jax._src.planning.work import Work
from im2jax._src.windows import loops
from im2jax._src.windows.loops import Span
from im2jax._src.windows.sizes import Size, surely_above

# HWIO, IHWO, OHWI and OIHW, with the groups first.
_KERNEL_ORDERS = ("g*cf", "gc*f", "gf*c", "gfc*")


@dataclasses.dataclass(frozen=True)
class Tiles(Tiling):
  """Contracts taps and channels: each tile of rows gives rows of the result.

  Attributes:
    kernel_order: how the product reads the kernel. The columns follow its order of taps and
      channels, so a kernel in any of these layouts needs no copy.
    kernel_first: whether the kernel is the left matrix. XLA:CPU packs the right one in each call,
      so that should be the smaller.
  """

  name: ClassVar[str] = "tiles"
  reason: ClassVar[str] = "each tile of columns is multiplied while it is in cache"
  kernel_order: str = _KERNEL_ORDERS[0]
  kernel_first: bool = False

  @classmethod
  def candidates(cls, problem: Problem) -> Iterator[Self]:
    for settings in tilings(problem):
      yield from (cls(**settings, **form) for form in product_forms(problem))

  def supports(self, problem: Problem) -> bool:
    is_plain = (self.kernel_order, self.kernel_first) == (_KERNEL_ORDERS[0], False)
    is_known = self.kernel_order in _KERNEL_ORDERS and (is_plain or _may_transpose(problem))
    fits = is_plain or not surely_above(self.workspace(problem), problem.max_column_bytes)
    return is_known and fits and self.can_gather(problem)

  def workspace(self, problem: Problem) -> Size:
    return self.column_bytes(problem) * (2 if "c*" in self.kernel_order else 1)

  def work(self, problem: Problem) -> Work:
    geometry, tile, steps = problem.geometry, self.tile(problem), self.steps(problem)
    rows, terms = tile.shards * tile.rows, tile.taps * tile.channels
    dtype, results = problem.numerics.column, tile.groups * rows * geometry.features
    yield from moves(problem, "gn*c", self.kernel_order, "gn*f")
    yield from self.gather_work(problem)
    if "c*" in self.kernel_order:
      yield from self.reorder_work(problem)
    if self.kernel_first:
      yield from work.transpose(results, results, 1, dtype.itemsize, steps)
    m, n = (geometry.features, rows) if self.kernel_first else (rows, geometry.features)
    has_terms_last = self.kernel_first or not self.kernel_order.endswith("f")
    form = "batched" if tile.groups > 1 else "transposed right" if has_terms_last else "plain"
    yield from work.products(dtype, steps * tile.groups, m, terms, n, form)
    if steps > 1:
      yield "bytes written in a loop", problem.result_bytes

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    x = arrange_input(x, problem, "gn*c")
    return restore_result(problem.unfused(lambda: _convolve(problem, self, x, w)), problem, "gn*f")


def product_forms(problem: Problem) -> Iterator[dict[str, Any]]:
  """The settings of the product that may be the fastest."""
  geometry = problem.geometry
  yield {}
  if not _may_transpose(problem):
    return
  orders = ["gf*c"]
  if has_few_rows(problem) and geometry.taps != 1 and not problem.has_constant_kernel:
    features, channels, *window = geometry.layout.rhs_spec
    if channels < min(window):
      orders.append("gfc*" if features < channels else "gc*f")
  for order in orders:
    yield dict(kernel_order=order)
    if has_few_rows(problem) and not order.endswith("f"):
      yield dict(kernel_order=order, kernel_first=True)


def _may_transpose(problem: Problem) -> bool:
  """Whether XLA:CPU's fast kernels take a transposed matrix: only in unbatched float32 products."""
  is_one_product = problem.geometry.groups == 1 and problem.target.devices == 1
  return is_one_product and problem.is_static and problem.numerics.column == np.float32


def _convolve(problem: Problem, schedule: Tiles, x: jax.Array, w: jax.Array) -> jax.Array:
  geometry, tile, order = problem.geometry, schedule.tile(problem), schedule.kernel_order
  matrix = ColumnMatrix(problem, schedule, x)
  w = arrange_kernel(w, problem, order).astype(problem.numerics.column)
  w = merged(w, *(len(geometry.axes) if label == "*" else 1 for label in order))
  take = matrix.take_by_channel if "c*" in order else matrix.take
  add = functools.partial(loops.sum_tiles, like=x)
  join = functools.partial(problem.join_results, like=x)

  def product(groups: Span, rows: Span, taps: Span, channels: Span) -> jax.Array:
    columns = take(groups, rows, taps, channels)
    kernel = channels.of(taps.of(groups.of(w, 0), order.index("*")), order.index("c"))
    if order.endswith("f"):
      return problem.einsum("gbmk,gkn->gbmn", columns, merged(kernel, 1, 2, 1))
    # With a third axis, even of size 1, XLA would copy the matrix that is read transposed.
    columns, kernel = merged(columns, 3, 1), merged(kernel, 2, 2)
    if not schedule.kernel_first:
      return problem.einsum("mk,nk->mn", columns, kernel)[None, None]
    # If XLA could fold the transpose into the product, it would swap the operands back.
    return problem.unfused(lambda: problem.einsum("nk,mk->nm", kernel, columns)).T[None, None]

  def result_rows(groups: Span, rows: Span) -> jax.Array:
    def over_channels(taps: Span) -> jax.Array:
      return add(functools.partial(product, groups, rows, taps), geometry.channels, tile.channels)

    return add(over_channels, geometry.taps, tile.taps)

  def result_groups(groups: Span) -> jax.Array:
    return join(functools.partial(result_rows, groups), matrix.rows, tile.rows, axis=2)

  return join(result_groups, geometry.groups, tile.groups, axis=0)
