"""Contracts the channels first, into one plane per tap and feature, then adds the planes, shifted.

It is im2col's mirror image: it expands the features by the window in place of the channels, so it
suits convolutions with far fewer features than channels.
"""

from collections.abc import Iterator, Sequence
import dataclasses
import math
from typing import ClassVar, Self

import jax

from im2jax._src.conv.layouts import arrange_input, arrange_kernel, merged, moves, restore_result
from im2jax._src.conv.problem import Problem
from im2jax._src.jax_compat import fusion
from im2jax._src.planning import work
from im2jax._src.planning.work import Work
from im2jax._src.windows import blocks, gathers
from im2jax._src.windows.blocks import MAX_UNROLLED
from im2jax._src.windows.sizes import Size, ceil_div, is_static, surely_within

_CACHED_BYTES = 2**23


@dataclasses.dataclass(frozen=True)
class Planes:
  """Multiplies first, and shifts afterwards.

  Attributes:
    taps: the most taps whose planes are in memory at one time.
  """

  name: ClassVar[str] = "planes"
  reason: ClassVar[str] = "there are far fewer features than channels"
  taps: int = MAX_UNROLLED

  @classmethod
  def candidates(cls, problem: Problem) -> Iterator[Self]:
    # Each block of taps reads the whole input again, so its planes may be as large as the input.
    geometry = problem.geometry
    if is_static(tap_bytes(problem), geometry.channels) and geometry.taps != 1:
      taps = max(_CACHED_BYTES // tap_bytes(problem), geometry.channels // geometry.features, 1)
      yield from (cls(), cls(min(taps, MAX_UNROLLED)))

  def supports(self, problem: Problem) -> bool:
    fits = surely_within(tap_bytes(problem), problem.max_column_bytes)
    return fits and is_static(problem.geometry.taps)

  def workspace(self, problem: Problem) -> Size:
    return math.prod(self._block(problem)) * tap_bytes(problem)

  def work(self, problem: Problem) -> Work:
    geometry, block = problem.geometry, self._block(problem)
    steps, taps = math.prod(map(ceil_div, geometry.window_shape, block)), math.prod(block)
    pixels = geometry.batch * math.prod(geometry.input_shape)
    yield from moves(problem, "gn*c", "*gfc", "gfn*")
    shape = (taps * geometry.features, geometry.channels, pixels)
    yield from work.products(problem.numerics.column, steps * geometry.groups, *shape, "plane")
    size = taps * tap_bytes(problem) / 2
    yield from work.passes(size, steps)
    if geometry.padded_shape != geometry.input_shape or steps > 1:
      yield from work.passes(size, steps)
      yield work.movement("padded planes", steps * size)
    sums = geometry.taps * geometry.rows * geometry.groups * geometry.features
    yield work.arithmetic("summed planes", sums)
    yield work.UNROLLED, taps

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    x, w = arrange_input(x, problem, "gn*c"), arrange_kernel(w, problem, "*gfc")
    y = problem.unfused(lambda: _convolve(problem, self._block(problem), x, w))
    return restore_result(y, problem, "gfn*")

  def _block(self, problem: Problem) -> list[int]:
    room = problem.max_column_bytes // max(1, tap_bytes(problem))
    return blocks.shape_of(problem.geometry, min(self.taps, room))


def tap_bytes(problem: Problem) -> Size:
  """The size of one tap's planes, counted twice: the product and its padded copy."""
  geometry = problem.geometry
  pixels = geometry.batch * math.prod(geometry.padded_shape)
  return 2 * pixels * geometry.groups * geometry.features * problem.numerics.accumulator.itemsize


def _convolve(problem: Problem, block: Sequence[int], x: jax.Array, w: jax.Array) -> jax.Array:
  geometry, rank = problem.geometry, len(problem.geometry.axes)
  x = merged(x, 1, rank + 1, 1)

  def terms(block: blocks.Block) -> list[jax.Array]:
    weights = merged(block.weights(w), rank, 1, 1, 1)
    planes = problem.unfused(lambda: problem.einsum("kgfc,gmc->gkfm", weights, x))
    planes = planes.reshape(*planes.shape[:3], geometry.batch, *geometry.input_shape)
    reach = block.reach(gathers.pad(planes, geometry.axes, 4), 4)
    views = [block.view(reach, 4, tap)[:, k] for k, tap in enumerate(block.taps())]
    return fusion.on_all_cores(views, problem.target)

  return blocks.sum_blocks(terms, geometry.axes, block, like=x)
