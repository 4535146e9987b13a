"""Treats a convolution as a kernel gradient: adds up products of column tiles and the kernel.

The columns are those of the exchanged geometry, and the kernel is its cotangent. This suits a
window that is larger than the result.
"""

from collections.abc import Iterator
import dataclasses
import functools
from typing import ClassVar, Self

import jax

from im2jax._src.ops.convolution.column_matrix import ColumnMatrix, Tiling, tilings
from im2jax._src.ops.convolution.layouts import arrange_input, arrange_kernel, moves, restore_result
from im2jax._src.ops.convolution.problem import Problem
from im2jax._src.planning import work
from im2jax._src.planning.work import Work
from im2jax._src.windows import loops
from im2jax._src.windows.loops import Span
from im2jax._src.windows.sizes import Size


@dataclasses.dataclass(frozen=True)
class Reduction(Tiling):
  """Contracts the rows of the exchanged geometry's columns.

  Attributes:
    transposes: whether to transpose each tile of the kernel, and so compute the result's transpose.
  """

  name: ClassVar[str] = "reduction"
  reason: ClassVar[str] = "a kernel gradient, added up over tiles of columns"
  transposes: bool = False

  @classmethod
  def candidates(cls, problem: Problem) -> Iterator[Self]:
    for settings in tilings(problem.exchanged()):
      yield from (cls(**settings), cls(**settings, transposes=True))

  def supports(self, problem: Problem) -> bool:
    return self.can_gather(problem.exchanged())

  def workspace(self, problem: Problem) -> Size:
    return self.column_bytes(problem.exchanged())

  def work(self, problem: Problem) -> Work:
    forward = problem.exchanged()
    tile, steps, features = self.tile(forward), self.steps(forward), forward.geometry.features
    rows, terms = tile.shards * tile.rows, tile.taps * tile.channels
    yield from moves(problem, "gc*n", "gc*f", "gf*n" if self.transposes else "g*nf")
    yield from self.gather_work(forward)
    count, dtype = steps * tile.groups, problem.numerics.column
    if self.transposes:
      form = "plain" if tile.groups == 1 else "batched"
      yield from work.products(dtype, count, features, rows, terms, form)
      yield work.movement("transposed cotangents", count * rows * features * (features > 1))
    else:
      form = "transposed" if tile.groups == 1 else "batched transposed"
      yield from work.products(dtype, count, terms, rows, features, form)
    if steps > 1:
      yield from work.copy(tile.groups * rows * features * dtype.itemsize, steps)
      yield work.movement("summed tiles", count * terms * features)

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    x, w = arrange_input(x, problem, "gc*n"), arrange_kernel(w, problem, "gc*f")
    order = "gf*n" if self.transposes else "g*nf"
    return problem.unfused(lambda: restore_result(_reduce(problem, self, x, w), problem, order))


def _reduce(problem: Problem, schedule: Reduction, x: jax.Array, w: jax.Array) -> jax.Array:
  forward, tile = problem.geometry.exchanged(), schedule.tile(problem.exchanged())
  matrix = ColumnMatrix(problem.exchanged(), schedule, x)
  w = w.reshape(forward.groups, tile.shards, matrix.rows, forward.features)
  join = functools.partial(loops.concatenate_tiles, like=x)
  tap_axis = 3 if schedule.transposes else 2

  def product(groups: Span, taps: Span, channels: Span, rows: Span) -> jax.Array:
    columns, cotangent = matrix.take(groups, rows, taps, channels), rows.of(groups.of(w, 0), 2)
    if schedule.transposes:
      y = problem.einsum("gbnm,gbmk->gbnk", problem.unfused(lambda: cotangent.mT), columns)
    else:
      y = problem.einsum("gbmk,gbmn->gbkn", columns, cotangent)
    return y.reshape(*y.shape[:tap_axis], taps.size, channels.size, *y.shape[tap_axis + 1 :])

  def over_rows(groups: Span, taps: Span, channels: Span) -> jax.Array:
    body = functools.partial(product, groups, taps, channels)
    return loops.sum_tiles(body, matrix.rows, tile.rows, like=x)

  def result_groups(groups: Span) -> jax.Array:
    def result_taps(taps: Span) -> jax.Array:
      body = functools.partial(over_rows, groups, taps)
      return join(body, forward.channels, tile.channels, axis=tap_axis + 1)

    return join(result_taps, forward.taps, tile.taps, axis=tap_axis)

  per_shard = join(result_groups, forward.groups, tile.groups, axis=0)
  return per_shard.sum(1, dtype=per_shard.dtype)
