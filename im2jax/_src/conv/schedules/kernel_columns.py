"""Gathers columns from the kernel, for an input so small that every window covers all of it.

The convolution is then one dense layer, from all the pixels to all the outputs. No tap on padding
is multiplied.
"""

from collections.abc import Iterator
import dataclasses
import math
from typing import ClassVar, Self

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.conv.layouts import arrange_input, arrange_kernel, merged, moves, restore_result
from im2jax._src.conv.problem import Problem
from im2jax._src.planning import work
from im2jax._src.planning.work import Work
from im2jax._src.windows.geometry import Axis
from im2jax._src.windows.loops import as_index
from im2jax._src.windows.sizes import Size, surely_within


@dataclasses.dataclass(frozen=True)
class KernelColumns:
  name: ClassVar[str] = "kernel columns"
  reason: ClassVar[str] = "every window covers the whole input"

  @classmethod
  def candidates(cls, problem: Problem) -> Iterator[Self]:
    yield cls()

  def supports(self, problem: Problem) -> bool:
    return all(map(_covers, problem.geometry.axes)) and surely_within(
      self.workspace(problem), problem.max_column_bytes
    )

  def workspace(self, problem: Problem) -> Size:
    geometry = problem.geometry
    weights = geometry.groups * geometry.channels * geometry.features
    pairs = math.prod(geometry.input_shape) * geometry.positions
    # The product may transpose the columns, and each pair has an index.
    return pairs * (2 * weights * problem.numerics.column.itemsize + 4)

  def work(self, problem: Problem) -> Work:
    geometry, dtype = problem.geometry, problem.numerics.column
    pixels = math.prod(geometry.input_shape)
    runs = geometry.groups * geometry.channels * pixels * geometry.positions
    yield from moves(problem, "gnc*", "gc*f", "gn*f")
    yield from work.passes(runs * geometry.features * dtype.itemsize)
    yield work.movement("gathered weights", runs * geometry.features)
    yield work.movement("gathered pixels", runs)
    shape = (geometry.batch, geometry.channels * pixels, geometry.positions * geometry.features)
    yield from work.products(dtype, geometry.groups, *shape)

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    geometry, rank = problem.geometry, len(problem.geometry.axes)
    x = merged(arrange_input(x, problem, "gnc*"), 1, 1, 1, rank)
    w = merged(arrange_kernel(w, problem, "gc*f"), 1, 1, rank, 1)
    shape = (*geometry.input_shape, *geometry.output_shape)
    index = jnp.zeros(shape, np.uint32)
    for i, axis in enumerate(geometry.axes):
      pixel, output = (lax.broadcasted_iota(np.uint32, shape, at) for at in (i, rank + i))
      tap = pixel * axis.input_dilation + as_index(axis.low) - output * axis.stride
      index = index * axis.window + tap

    def product() -> jax.Array:
      taps = merged(index, rank, rank)
      columns = problem.unfused(lambda: jnp.take(w, taps, axis=2, mode="clip"))
      return problem.einsum("gnci,gciof->gnof", x, columns)

    return restore_result(problem.unfused(product), problem, "gn*f")


def _covers(axis: Axis) -> bool:
  """Whether each window has a tap on each pixel."""
  return (
    axis.dilation == 1
    and surely_within(axis.read(axis.output - 1, 0), axis.low)
    and surely_within(axis.padded - axis.high, axis.window)
  )
