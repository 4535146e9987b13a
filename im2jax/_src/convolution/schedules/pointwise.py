"""Matrix products of the input itself, where each window is one pixel and none is skipped."""

from collections.abc import Iterator
import dataclasses
from typing import ClassVar, Self

import jax

from im2jax._src.convolution.layouts import arrange_input, arrange_kernel, restore_result
from im2jax._src.convolution.problem import Problem
from im2jax._src.convolution.schedules.tiles import Tiles
from im2jax._src.windows import loops
from im2jax._src.windows.budget import fit
from im2jax._src.windows.loops import Span
from im2jax._src.windows.sizes import Size, surely_above, surely_within


@dataclasses.dataclass(frozen=True)
class Pointwise:
  """Multiplies the input itself.

  Attributes:
    tile_bytes: with groups, the most input that one batched product takes. XLA copies each group's
      channels together, and a tile's copy stays in cache.
  """

  name: ClassVar[str] = "pointwise"
  tile_bytes: int | None = None

  @classmethod
  def candidates(cls, problem: Problem) -> Iterator[Self]:
    yield cls()
    if problem.geometry.groups != 1:
      yield from (cls(size) for size in (2**19, 2**21) if surely_above(problem.data_bytes, size))

  def supports(self, problem: Problem) -> bool:
    return problem.geometry.reads_each_pixel_once and Tiles().supports(problem)

  def workspace(self, problem: Problem) -> Size:
    return 0

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    geometry, shards = problem.geometry, problem.shards
    pixel_bytes = shards * geometry.groups * geometry.channels * problem.numerics.column.itemsize
    if self.tile_bytes is None or not surely_within(pixel_bytes, problem.max_column_bytes):
      return Tiles(batches_groups=True).run(problem, x, w)
    rows = geometry.batch // shards * geometry.positions
    (tile,) = fit([rows], min(self.tile_bytes, problem.max_column_bytes) // pixel_bytes)
    x = arrange_input(x, problem, "n*gc").reshape(shards, rows, geometry.groups, geometry.channels)
    w = arrange_kernel(w, problem, "gcf*").reshape(*x.shape[2:], geometry.features)

    def product(span: Span) -> jax.Array:
      y = problem.numerics.einsum("bmgc,gcf->bmgf", span.of(x, 1), w)
      return y.astype(problem.numerics.result)

    y = problem.unfused(lambda: loops.concatenate_tiles(product, rows, tile, axis=1, like=x))
    return restore_result(y, problem, "n*gf")
