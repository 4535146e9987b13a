"""Gathers the column matrix one tile at a time, and contracts each tile while it is in cache."""

from collections.abc import Iterator
import dataclasses
import functools
from typing import ClassVar, Self

import jax

from im2jax._src.ops.convolution.column_matrix import ColumnMatrix, Tiling, tilings
from im2jax._src.ops.convolution.layouts import (
  arrange_input,
  arrange_kernel,
  merged,
  moves,
  restore_result,
)
from im2jax._src.ops.convolution.problem import Problem
from im2jax._src.planning import work
from im2jax._src.planning.work import Work
from im2jax._src.windows import loops
from im2jax._src.windows.loops import Span
from im2jax._src.windows.sizes import Size


@dataclasses.dataclass(frozen=True)
class Tiles(Tiling):
  """Contracts taps and channels: each tile of rows gives rows of the result."""

  name: ClassVar[str] = "tiles"
  reason: ClassVar[str] = "each tile of columns is multiplied while it is in cache"

  @classmethod
  def candidates(cls, problem: Problem) -> Iterator[Self]:
    return (cls(**settings) for settings in tilings(problem))

  def supports(self, problem: Problem) -> bool:
    return self.can_gather(problem)

  def workspace(self, problem: Problem) -> Size:
    return self.column_bytes(problem)

  def work(self, problem: Problem) -> Work:
    geometry, tile, steps = problem.geometry, self.tile(problem), self.steps(problem)
    yield from moves(problem, "gn*c", "g*cf", "gn*f")
    yield from self.gather_work(problem)
    shape = (tile.shards * tile.rows, tile.taps * tile.channels, geometry.features)
    form = "plain" if tile.groups == 1 else "batched"
    yield from work.products(problem.numerics.column, steps * tile.groups, *shape, form)
    if steps > 1:
      yield "bytes written in a loop", problem.result_bytes

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    x = arrange_input(x, problem, "gn*c")
    return restore_result(problem.unfused(lambda: _convolve(problem, self, x, w)), problem, "gn*f")


def _convolve(problem: Problem, tiling: Tiling, x: jax.Array, w: jax.Array) -> jax.Array:
  geometry, numerics, tile = problem.geometry, problem.numerics, tiling.tile(problem)
  matrix = ColumnMatrix(problem, tiling, x)
  w = arrange_kernel(w, problem, "g*cf").astype(numerics.column)
  w = merged(w, 1, len(geometry.axes), 1, 1)
  add = functools.partial(loops.sum_tiles, like=x)
  join = functools.partial(problem.join_results, like=x)

  def product(groups: Span, rows: Span, taps: Span, channels: Span) -> jax.Array:
    kernel = merged(channels.of(taps.of(groups.of(w, 0), 1), 2), 1, 2, 1)
    return problem.einsum("gbmk,gkn->gbmn", matrix.take(groups, rows, taps, channels), kernel)

  def result_rows(groups: Span, rows: Span) -> jax.Array:
    def over_channels(taps: Span) -> jax.Array:
      return add(functools.partial(product, groups, rows, taps), geometry.channels, tile.channels)

    return add(over_channels, geometry.taps, tile.taps)

  def result_groups(groups: Span) -> jax.Array:
    return join(functools.partial(result_rows, groups), matrix.rows, tile.rows, axis=2)

  return join(result_groups, geometry.groups, tile.groups, axis=0)
