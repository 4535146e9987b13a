"""Widens a narrow kernel gradient: a few neighbouring outputs become features of one longer window.

Their windows overlap, so there are fewer columns to gather, and the matrix product is wider. Each
output's taps lie one step further along the longer window, in a band. The rest is thrown away, so
nothing is multiplied by a zero.
"""

import dataclasses
from typing import ClassVar

import jax
from jax import lax

from im2jax._src.ops.convolution.layouts import arrange_kernel, moves, restore_result
from im2jax._src.ops.convolution.problem import Problem
from im2jax._src.ops.convolution.schedules.schedule import Split
from im2jax._src.planning import work
from im2jax._src.planning.work import Work
from im2jax._src.windows import blocks
from im2jax._src.windows.geometry import Geometry

# A matrix product with this many features runs near its full speed.
_FEATURES = 32
# Each output of a band is a term to compile.
_MAX_OUTPUTS = 16


@dataclasses.dataclass(frozen=True)
class BandedSums(Split):
  name: ClassVar[str] = "banded sums"
  reason: ClassVar[str] = "a narrow kernel gradient, whose neighbouring outputs share their columns"

  @staticmethod
  def subproblems(problem: Problem) -> list[Problem] | None:
    if not (problem.is_like_kernel_gradient and _can_widen(problem.exchanged())):
      return None
    rank, numerics = len(problem.geometry.axes), problem.numerics
    layout = problem.geometry.layout._replace(
      rhs_spec=(rank + 1, *range(rank + 1)), out_spec=(rank, rank + 1, *range(rank))
    )
    geometry = dataclasses.replace(_widened(problem.geometry.exchanged()), layout=layout)
    numerics = dataclasses.replace(numerics, result=numerics.accumulator)
    return [dataclasses.replace(problem, geometry=geometry.exchanged(), numerics=numerics)]

  def work(self, problem: Problem) -> Work:
    yield from super().work(problem)
    yield from moves(problem, "", "c*f", "*nf")
    (inner,) = self.subproblems(problem) or [problem]
    yield from work.passes(inner.result_bytes)
    yield work.UNROLLED, _outputs(problem.geometry.exchanged())

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    (inner,) = self.subproblems(problem) or [problem]
    geometry, count = problem.geometry, _outputs(problem.geometry.exchanged())
    cotangent = arrange_kernel(w, problem, "c*f").reshape(inner.geometry.operand_shapes[1])
    banded = self.parts[0].run(inner, x, cotangent)
    banded = banded.reshape(*inner.geometry.result_shape[:-1], count, geometry.features)
    taps = geometry.output_shape[-1]
    bands = [lax.slice_in_dim(banded[..., i, :], i, i + taps, axis=-3) for i in range(count)]
    return restore_result(blocks.total(bands), problem, "*nf")


def _can_widen(problem: Problem) -> bool:
  geometry = problem.geometry
  if not (problem.is_static and problem.target.devices == geometry.groups == 1 and geometry.axes):
    return False
  last = geometry.axes[-1]
  return last.stride == last.dilation == last.input_dilation == 1 < last.window and (
    _outputs(geometry) > 1
  )


def _outputs(geometry: Geometry) -> int:
  """How many share a window. They divide a row, so that its outputs only need a new shape."""
  most = min(_MAX_OUTPUTS, _FEATURES // geometry.features)
  return max((n for n in range(1, most + 1) if geometry.output_shape[-1] % n == 0), default=1)


def _widened(geometry: Geometry) -> Geometry:
  (*outer, last), count = geometry.axes, _outputs(geometry)
  axes = (*outer, dataclasses.replace(last, window=last.window + count - 1, stride=count))
  return dataclasses.replace(geometry, axes=axes, features=count * geometry.features)
