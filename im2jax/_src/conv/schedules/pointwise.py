"""Matrix products of the input itself, where each window is one pixel and none is skipped."""

from collections.abc import Iterator
import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from im2jax._src.conv.layouts import arrange_input, arrange_kernel, moves, restore_result
from im2jax._src.conv.problem import Problem
from im2jax._src.conv.schedules.tiles import Tiles, product_forms
from im2jax._src.planning import work
from im2jax._src.planning.work import Work
from im2jax._src.windows.loops import Span, fit
from im2jax._src.windows.sizes import Size, ceil_div, surely_within

_MAX_GROUPS = 8  # The loop over groups is unrolled.


@dataclasses.dataclass(frozen=True)
class Pointwise:
  """Multiplies the input itself.

  Attributes:
    tile_bytes: with a few groups, the most input that one product takes. Each group's channels
      have to be copied together, and a tile's copy stays in cache.
    kernel_order: as for `Tiles`, where there is one product.
    kernel_first: likewise.
  """

  name: ClassVar[str] = "pointwise"
  reason: ClassVar[str] = "the input is its own column matrix"
  tile_bytes: int | None = None
  kernel_order: str = Tiles.kernel_order
  kernel_first: bool = False

  @classmethod
  def candidates(cls, problem: Problem) -> Iterator[Self]:
    yield from (cls(**form) for form in product_forms(problem))
    if cls.can_tile(problem):
      yield from (cls(size) for size in (2**19, 2**22))

  @staticmethod
  def can_tile(problem: Problem) -> bool:
    geometry = problem.geometry
    return (
      geometry.groups != 1
      and surely_within(geometry.groups, _MAX_GROUPS)
      and surely_within(_pixel_bytes(problem), problem.max_column_bytes)
    )

  def supports(self, problem: Problem) -> bool:
    fits = self.tile_bytes is None or self.can_tile(problem)
    return fits and problem.geometry.reads_each_pixel_once and self._whole.supports(problem)

  def workspace(self, problem: Problem) -> Size:
    return 0

  def work(self, problem: Problem) -> Work:
    if self.tile_bytes is None:
      yield from self._whole.work(problem)
      return
    geometry, rows = problem.geometry, self._tile(problem)
    count = ceil_div(geometry.rows, rows) * geometry.groups
    size = rows * geometry.channels * problem.numerics.column.itemsize
    yield from moves(problem, "n*gc", "gcf*", "n*gf")
    yield from work.copy(size, count)
    yield work.movement("sliced group bytes", count * size)
    yield from work.products(
      problem.numerics.column, count, rows, geometry.channels, geometry.features
    )
    yield "bytes written in a loop", problem.result_bytes

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    geometry, shards = problem.geometry, problem.shards
    if self.tile_bytes is None:
      return self._whole.run(problem, x, w)
    rows = geometry.batch // shards * geometry.positions
    tile = self._tile(problem)
    x = arrange_input(x, problem, "n*gc").reshape(shards, rows, geometry.groups, geometry.channels)
    w = arrange_kernel(w, problem, "gcf*").reshape(*x.shape[2:], geometry.features)

    def product(span: Span) -> jax.Array:
      def of_group(g: int) -> jax.Array:
        part = problem.unfused(lambda: span.of(x, 1)[:, :, g])
        return problem.einsum("bmc,cf->bmf", part, w[g])

      return jnp.concatenate([of_group(g) for g in range(geometry.groups)], axis=2)

    y = problem.unfused(lambda: problem.join_results(product, rows, tile, axis=1, like=x))
    return restore_result(y, problem, "n*gf")

  @property
  def _whole(self) -> Tiles:
    return Tiles(None, False, True, self.kernel_order, self.kernel_first)

  def _tile(self, problem: Problem) -> int:
    rows = problem.geometry.batch // problem.shards * problem.geometry.positions
    room = min(self.tile_bytes or 0, problem.max_column_bytes) // _pixel_bytes(problem)
    return fit([rows], room)[0]


def _pixel_bytes(problem: Problem) -> Size:
  geometry = problem.geometry
  return problem.shards * geometry.groups * geometry.channels * problem.numerics.column.itemsize
