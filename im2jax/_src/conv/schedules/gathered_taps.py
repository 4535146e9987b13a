"""As `taps`, but gathers each tap from the input itself, with no padded copy."""

from collections.abc import Iterator
import dataclasses
import math
from typing import ClassVar, Self

import jax

from im2jax._src.conv.column_matrix import Tiling
from im2jax._src.conv.layouts import arrange_input, arrange_kernel, merged, moves, restore_result
from im2jax._src.conv.problem import Problem
from im2jax._src.conv.schedules.taps import times, widened
from im2jax._src.jax_compat import fusion
from im2jax._src.planning import work
from im2jax._src.planning.work import LANES, Work
from im2jax._src.windows import blocks, gathers
from im2jax._src.windows.blocks import MAX_UNROLLED
from im2jax._src.windows.loops import Span
from im2jax._src.windows.sizes import Size, surely_above, surely_within


@dataclasses.dataclass(frozen=True)
class GatheredTaps:
  name: ClassVar[str] = "gathered"
  reason: ClassVar[str] = "each tap is gathered from the input, with no padded copy"

  @classmethod
  def candidates(cls, problem: Problem) -> Iterator[Self]:
    # XLA recomputes the previous layer inside each gather, which is cheap only with a stride.
    if not problem.in_network or any(axis.stride > 1 for axis in problem.geometry.axes):
      yield cls()

  def supports(self, problem: Problem) -> bool:
    geometry = problem.geometry
    index_bytes = 4 * geometry.taps * geometry.rows
    return (
      (geometry.channels, geometry.features) == (1, 1)
      and surely_within(geometry.taps, MAX_UNROLLED)
      and not surely_above(index_bytes, problem.max_column_bytes)
      and Tiling().can_gather(problem)
    )

  def workspace(self, problem: Problem) -> Size:
    return 0

  def work(self, problem: Problem) -> Work:
    geometry = problem.geometry
    runs, groups = geometry.rows * geometry.taps, geometry.groups
    products = runs * groups * problem.numerics.accumulator.itemsize / 4
    yield from moves(problem, "n*g", "*g", "n*g")
    yield work.UNROLLED, 2 * geometry.taps
    yield from work.passes(4 * runs)
    yield work.arithmetic("gathered tap products", products)
    yield work.arithmetic("gathered tap runs", runs)
    yield work.arithmetic("gathered tap remainders", runs * (groups % LANES))
    yield work.arithmetic("spilled gathered taps", products * geometry.taps / 80)
    yield work.arithmetic("tap outputs", geometry.rows * groups)
    yield work.unshared("unshared tap products", min(products, 2**20))

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    geometry, shards = problem.geometry, problem.shards
    images = geometry.batch // shards
    x = arrange_input(widened(problem, x), problem, "n*g")
    x = x.reshape(shards, images * math.prod(geometry.input_shape), geometry.groups)
    w = merged(arrange_kernel(widened(problem, w), problem, "*g"), len(geometry.axes), 1)
    rows, taps = Span(0, images * geometry.positions), Span(0, geometry.taps)
    index = problem.unfused(lambda: gathers.locate(geometry, rows, taps))

    def total() -> jax.Array:
      views = (gathers.take(x, geometry, blocks.item(index, [k]), 1) for k in range(taps.size))
      products = [times(problem, v, blocks.item(w, [k]), "nmg") for k, v in enumerate(views)]
      return blocks.total(fusion.on_all_cores(products, problem.target))

    if problem.in_network and not problem.has_costly_input:
      # The producer of `x` fuses with the gathers, so `x` is never stored. The sum's consumers must
      # not fuse with it: XLA would recompute the sum in each of them, and store the gathers.
      y, shape = total(), (geometry.batch, *geometry.output_shape, geometry.groups)
      return restore_result(problem.unfused(lambda: y.reshape(shape)), problem, "n*g")
    return restore_result(problem.unfused(total), problem, "n*g")
