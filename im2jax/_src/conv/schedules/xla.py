"""XLA's own convolution, wherever it is known to be right."""

from collections.abc import Callable, Iterator
import dataclasses
import functools
from typing import ClassVar, Self

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.conv import xla_cost
from im2jax._src.conv.problem import Problem
from im2jax._src.conv.xla_cost import outgrows_input
from im2jax._src.jax_compat import fusion
from im2jax._src.jax_compat.lax_convolution import lax_convolve
from im2jax._src.planning.work import Work
from im2jax._src.windows import gathers
from im2jax._src.windows.dtypes import is_integer
from im2jax._src.windows.geometry import Axis, Geometry, channels_last, in_layout
from im2jax._src.windows.sizes import Size, surely_within


@dataclasses.dataclass(frozen=True)
class Xla:
  """Leaves the work to XLA.

  Attributes:
    channels_last: whether to prepare the operands for XLA's best kernel. Without it, XLA compiles
      what it would for the caller's convolution.
  """

  name: ClassVar[str] = "xla"
  reason: ClassVar[str] = "no schedule of ours is estimated to be faster"
  channels_last: bool = False

  @classmethod
  def candidates(cls, problem: Problem) -> Iterator[Self]:
    return map(cls, (False, True))

  def supports(self, problem: Problem) -> bool:
    geometry, operand = problem.geometry, problem.numerics.operand
    has_wide_groups = 1 not in (geometry.groups, geometry.channels)
    if problem.target.devices > 1 and has_wide_groups and not geometry.groups_split_batch:
      return False  # XLA would gather a sharded batch.
    if problem.target.platform != "cpu" and problem.is_filter:
      return False  # A library may transform the image, which rounds, and spreads NaNs.
    match problem.target.platform:
      case "cpu":
        return _is_right_on_cpu(problem, problem.numerics.column if self.channels_last else operand)
      case "tpu":
        return jnp.issubdtype(operand, jnp.inexact) or (
          is_integer(operand) and operand.itemsize < 8
        )
      case "cuda" | "rocm":  # Their libraries have few kernels for other types, or past three axes.
        types = operand, problem.numerics.result
        is_plain = all(jnp.issubdtype(t, jnp.inexact) and t.itemsize >= 2 for t in types)
        return is_plain and len(geometry.axes) <= 3
    return jnp.issubdtype(operand, jnp.inexact)

  def workspace(self, problem: Problem) -> Size:
    return 0

  def work(self, problem: Problem) -> Work:
    inner = _prepared_problem(problem) if self.channels_last else problem
    padded = inner.with_geometry(_padded_beforehand(inner.geometry, _is_unsafe))
    return xla_cost.work_of(problem, padded)

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    geometry, on_cpu = problem.geometry, problem.target.platform == "cpu"
    if not (self.channels_last or on_cpu):
      return _convolve(problem, x, w)
    # XLA:CPU adds these transposes itself, except inside a loop, where it uses its naive kernel.
    (lhs, rhs, out), layout = geometry.layout, channels_last(len(geometry.axes))
    moved = problem.with_geometry(dataclasses.replace(geometry, layout=layout))
    x = x.transpose(in_layout(lhs, layout.lhs_spec))
    kernel = functools.partial(lax.transpose, w, in_layout(rhs, layout.rhs_spec))
    if not (self.channels_last and on_cpu):
      y = _convolve(moved, x, kernel())
    elif is_integer(w.dtype):  # With the transpose inside the call, XLA would use its naive loop.
      y = problem.unfused(functools.partial(_prepared, moved, x, kernel()))
    else:
      y = problem.unfused(lambda: _prepared(moved, x, kernel()))
    return y.reshape(moved.geometry.result_shape).transpose(in_layout(layout.out_spec, out))


def _prepared_problem(problem: Problem) -> Problem:
  """The problem in the form that XLA:CPU's best kernel takes.

  That kernel needs two spatial axes, and neither a result nor a window longer than the input.
  """
  geometry, numerics = _padded_beforehand(problem.geometry, outgrows_input), problem.numerics
  axes = (Axis(1, 1), *geometry.axes) if len(geometry.axes) == 1 else geometry.axes
  return dataclasses.replace(
    problem,
    geometry=dataclasses.replace(geometry, axes=axes, layout=channels_last(len(axes))),
    numerics=dataclasses.replace(numerics, operand=numerics.column, result=numerics.accumulator),
  )


def _padded_beforehand(geometry: Geometry, chosen: Callable[[Axis], bool]) -> Geometry:
  """The geometry that XLA gets after holes and padding are inserted on the `chosen` axes."""
  axes = (a.after_padding() if chosen(a) else a for a in geometry.axes)
  return dataclasses.replace(geometry, axes=tuple(axes))


def _is_right_on_cpu(problem: Problem, operand: np.dtype) -> bool:
  geometry = problem.geometry
  if geometry.groups != 1:
    # Any other float gets a block-diagonal kernel, whose zeros carry NaNs from group to group.
    return is_integer(operand) or (operand == np.float32 and not geometry.groups_split_batch)
  is_wide_float = jnp.issubdtype(operand, jnp.inexact) and operand.itemsize >= 4
  return is_integer(operand) or is_wide_float or operand == jnp.bfloat16  # float16 sums in float16.


def _prepared(problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
  geometry, numerics = problem.geometry, problem.numerics
  x, w = x.astype(numerics.column), w.astype(numerics.column)
  padded, axes = gathers.pad_axes(x, geometry.axes, range(1, x.ndim - 1), outgrows_input)
  if axes != geometry.axes:  # Without `unfused`, XLA folds the padding back into the convolution.
    x = problem.unfused(lambda: padded)
  if len(axes) == 1:
    x, w = x[:, None], w[None]
  return _convolve(_prepared_problem(problem), x, w)


def _convolve(problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
  geometry = problem.geometry
  x, axes = gathers.pad_axes(x, geometry.axes, geometry.layout.lhs_spec[2:], _is_unsafe)
  return lax_convolve(
    fusion.apart_from_crops(x),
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


def _is_unsafe(axis: Axis) -> bool:
  """Whether the padding is symbolic, which lax refuses, or negative, which XLA:CPU gets wrong."""
  return not (surely_within(0, axis.low) and surely_within(0, axis.high))
