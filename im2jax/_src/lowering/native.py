"""XLA's own convolution, for where `strategy="auto"` keeps it."""

import dataclasses

import jax
from jax import lax

from im2jax._src.geometry import channels_last
from im2jax._src.lowering import windows
from im2jax._src.lowering.layouts import arrange_input, arrange_kernel, restore_result
from im2jax._src.lowering.problem import Problem


def convolve(problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
  geometry = problem.geometry
  x, axes = windows.pad_if_symbolic(x, geometry.axes, geometry.layout.lhs_spec[2:])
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


def convolve_channels_last(problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
  """One group, in XLA:CPU's fast layout, to which it moves only the convolutions outside loops."""
  geometry = dataclasses.replace(problem.geometry, layout=channels_last(len(problem.geometry.axes)))
  x, w = arrange_input(x, problem, "n*c"), arrange_kernel(w, problem, "*cf")
  y = convolve(dataclasses.replace(problem, geometry=geometry), x, w)
  return restore_result(y, problem, "n*f")
