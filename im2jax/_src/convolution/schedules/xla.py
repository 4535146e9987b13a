"""XLA's own convolution."""

from collections.abc import Iterator
import dataclasses
from typing import ClassVar, Self

import jax
from jax import lax
import jax.numpy as jnp

from im2jax._src.convolution.layouts import arrange_input, arrange_kernel, restore_result
from im2jax._src.convolution.problem import Problem
from im2jax._src.windows import gathers
from im2jax._src.windows.geometry import channels_last
from im2jax._src.windows.sizes import (
  Size,
  surely_within,
)


@dataclasses.dataclass(frozen=True)
class Xla:
  """Leaves the work to XLA.

  Attributes:
    channels_last: whether we move the operands to XLA:CPU's fast layout. XLA does so only outside
      loops.
  """

  name: ClassVar[str] = "xla"
  channels_last: bool = False

  @classmethod
  def candidates(cls, problem: Problem) -> Iterator[Self]:
    return map(cls, (False, True))

  def supports(self, problem: Problem) -> bool:
    geometry, numerics = problem.geometry, problem.numerics
    if self.channels_last and geometry.groups != 1:
      return False
    if problem.target.platform != "cpu":
      # XLA lacks most integer convolutions there, and gathers a sharded batch to convolve groups.
      inexact = jnp.issubdtype(numerics.operand, jnp.inexact)
      return inexact and (geometry.groups == 1 or problem.target.devices == 1)
    # It gives wrong numbers with negative padding.
    never_crops = all(surely_within(0, side) for a in geometry.axes for side in (a.low, a.high))
    return never_crops and geometry.groups == 1

  def workspace(self, problem: Problem) -> Size:
    return 0

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    if self.channels_last:
      return problem.unfused(lambda: _convolve_channels_last(problem, x, w))
    return _convolve(problem, x, w)


def _convolve(problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
  geometry = problem.geometry
  x, axes = gathers.pad_if_symbolic(x, geometry.axes, geometry.layout.lhs_spec[2:])
  return lax.conv_general_dilated(
    x,
    w,
    window_strides=[axis.stride for axis in axes],
    padding=[(axis.low, axis.high) for axis in axes],
    lhs_dilation=[axis.input_dilation for axis in axes],
    rhs_dilation=[axis.dilation for axis in axes],
    dimension_numbers=geometry.layout,
    feature_group_count=1 if geometry.groups_split_batch else geometry.groups,
    batch_group_count=geometry.groups if geometry.groups_split_batch else 1,
    precision=problem.numerics.precision,
    preferred_element_type=problem.numerics.result,
  )


def _convolve_channels_last(problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
  geometry = dataclasses.replace(problem.geometry, layout=channels_last(len(problem.geometry.axes)))
  x, w = arrange_input(x, problem, "n*c"), arrange_kernel(w, problem, "*cf")
  return restore_result(_convolve(problem.with_geometry(geometry), x, w), problem, "n*f")
