"""XLA's own convolution, wherever it is known to be right."""

from collections.abc import Callable, Iterator
import dataclasses
import functools
import math
from typing import ClassVar, Self

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat.lax_convolution import lax_convolve
from im2jax._src.ops.convolution.layouts import moves
from im2jax._src.ops.convolution.numerics import Numerics
from im2jax._src.ops.convolution.problem import Problem
from im2jax._src.planning import work
from im2jax._src.planning.work import LANES, Work
from im2jax._src.windows import gathers
from im2jax._src.windows.dtypes import is_integer
from im2jax._src.windows.geometry import Axis, Geometry, channels_last, in_layout
from im2jax._src.windows.sizes import (
  Size,
  surely_above,
  surely_within,
)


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
    match problem.target.platform:
      case "cpu":
        return _is_right_on_cpu(problem, problem.numerics.column if self.channels_last else operand)
      case "tpu":
        return jnp.issubdtype(operand, jnp.inexact) or (
          is_integer(operand) and operand.itemsize < 8
        )
      case "cuda" | "rocm":  # Their libraries have few integer kernels, and none past three axes.
        return jnp.issubdtype(operand, jnp.inexact) and len(geometry.axes) <= 3
    return jnp.issubdtype(operand, jnp.inexact)

  def workspace(self, problem: Problem) -> Size:
    return 0

  def work(self, problem: Problem) -> Work:
    geometry = problem.geometry
    dtype = problem.numerics.column if self.channels_last else problem.numerics.operand
    yield from moves(problem, "gn*c" if geometry.groups_split_batch else "n*gc", "*cgf", "n*gf")
    inner = _prepared_problem(problem) if self.channels_last else problem
    inner = inner.with_geometry(_padded_beforehand(inner.geometry, _is_unsafe))
    if inner.geometry.input_shape[-len(geometry.axes) :] != geometry.input_shape:
      yield from work.copy(
        problem.padded_bytes, geometry.groups * geometry.channels * dtype.itemsize
      )
    if dtype.kind == "c":  # XLA makes three real convolutions of it.
      yield from work.passes(problem.data_bytes / 6, 8)
      yield work.UNROLLED, 40
      yield "XLA's parts of complex numbers", problem.data_bytes
      real = jnp.finfo(dtype).dtype
      parts = dataclasses.replace(inner, numerics=Numerics.of(real, real, None, "cpu"))
      yield from ((name, 3 * amount) for name, amount in _kernel_work(parts))
      return
    if problem.numerics.operand != problem.numerics.column:
      yield from work.copy(2 * problem.data_bytes, problem.data_bytes)
    yield from _kernel_work(inner)

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    geometry, on_cpu = problem.geometry, problem.target.platform == "cpu"
    if not (self.channels_last or on_cpu):
      return _convolve(problem, x, w)
    # XLA:CPU adds these very transposes itself, but not in a loop, where it then goes naive.
    (lhs, rhs, out), layout = geometry.layout, channels_last(len(geometry.axes))
    moved = problem.with_geometry(dataclasses.replace(geometry, layout=layout))
    x = x.transpose(in_layout(lhs, layout.lhs_spec))
    kernel = functools.partial(lax.transpose, w, in_layout(rhs, layout.rhs_spec))
    if not (self.channels_last and on_cpu):
      y = _convolve(moved, x, kernel())
    elif is_integer(w.dtype):  # With the transpose in its sight, XLA would take its naive loop.
      y = problem.unfused(functools.partial(_prepared, moved, x, kernel()))
    else:
      y = problem.unfused(lambda: _prepared(moved, x, kernel()))
    return y.reshape(moved.geometry.result_shape).transpose(in_layout(layout.out_spec, out))


def reaches_ynnpack(problem: Problem) -> bool:
  """Whether XLA:CPU gives a layer to its best kernel."""
  geometry, numerics = problem.geometry, problem.numerics
  has_type = numerics.operand in (np.float32, np.float64, jnp.bfloat16) or (
    (numerics.operand, numerics.result) == (np.int8, np.int32)
    and all(axis.dilation == 1 for axis in geometry.axes)
    and geometry.layout == channels_last(2)  # XLA widens int8 before it would transpose.
  )
  is_narrow = all(
    surely_within(geometry.groups * n, 16) for n in (geometry.channels, geometry.features)
  )
  return (
    has_type
    and len(geometry.axes) == 2
    and not (geometry.is_transposed or is_narrow or any(map(_outgrows_input, geometry.axes)))
  )


def _kernel_of(problem: Problem) -> str:
  """Which of XLA:CPU's kernels gets a layer."""
  geometry = problem.geometry
  if geometry.groups == 1 and geometry.taps > math.prod(geometry.input_shape):
    return "swapped loop"  # It slides the input over the kernel, backwards, which no library does.
  if reaches_ynnpack(problem):
    return "YNNPACK" if geometry.groups == 1 else "grouped YNNPACK"
  if not jnp.issubdtype(problem.numerics.operand, jnp.inexact):
    return "naive loop"
  is_dilated = any(axis.dilation > 1 for axis in geometry.axes)
  if len(geometry.axes) > 2:
    return "Eigen volumes"
  is_plain = geometry.groups == 1 and not is_dilated and all(a.stride == 1 for a in geometry.axes)
  if geometry.channels == geometry.features == 1 and not (is_dilated or geometry.is_transposed):
    # A product of a matrix and a vector. Without groups it reads whole lines of a window.
    return "Eigen lines" if geometry.groups == 1 else "Eigen vectors"
  if geometry.is_transposed and is_plain:
    return "Eigen scatter"
  return "Eigen scalars" if is_dilated or geometry.is_transposed else "Eigen patches"


def _kernel_work(problem: Problem) -> Work:
  geometry, numerics = problem.geometry, problem.numerics
  if geometry.groups == 1 and reaches_ynnpack(problem):
    # JAX 0.10 stores all the columns, unless there is padding.
    is_padded = geometry.padded_shape != geometry.input_shape
    size = geometry.rows * geometry.terms * numerics.column.itemsize
    yield from work.buffer(0 if is_padded else size, "YNNPACK: bytes of columns")
  if geometry.groups == 1 and all(
    a.window == a.stride == a.input_dilation == 1 for a in geometry.axes
  ):
    is_widened = is_integer(numerics.operand) and not reaches_ynnpack(problem)
    dtype = numerics.accumulator if is_widened else numerics.column
    shape = (geometry.rows, geometry.channels, geometry.features)
    yield from work.products(dtype, 1, *shape, "XLA's matrix")
    return
  kernel, (kind, scale) = _kernel_of(problem), work.kind_of(numerics.operand)
  rows, channels, features = geometry.groups * geometry.rows, geometry.channels, geometry.features
  pixels = scale * rows * geometry.taps
  if kernel == "Eigen scatter":  # It multiplies first, and so meets no hole.
    pixels /= math.prod(axis.input_dilation for axis in geometry.axes)
  inputs, line = pixels * channels, (1, *geometry.window_shape)[-1]
  inside = math.prod(min(1, a.size * a.input_dilation / a.padded) for a in geometry.axes)
  if kernel == "naive loop":  # It skips the padding.
    inputs *= inside
    # Groups become one block-diagonal kernel.
    zeros = geometry.groups * (geometry.groups - 1) * geometry.terms * features
    yield "naive loop: zeros between groups", zeros
    yield work.arithmetic("naive loop: products of zeros", zeros * geometry.rows)
  if kernel == "swapped loop":  # Its window is the input.
    inputs *= math.prod(geometry.input_shape) / geometry.taps
  library = kernel.split()[-1 if "YNNPACK" in kernel else 0]
  spills = work.spilled(geometry.terms * features * numerics.column.itemsize)
  amounts = {
    "multiply-adds": inputs * features,
    "idle lanes": inputs * (-features % (2 * LANES)) * (features > 1),
    "inputs": inputs,
    "inputs of matrices": inputs * (features > 1),
    "inputs of short rows": inputs * features / (1, *geometry.output_shape)[-1],
    "padded inputs": inputs * (inside < 1),
    "dilated inputs": inputs * any(a.dilation > 1 or a.input_dilation > 1 for a in geometry.axes),
    "lines": pixels / line,
    "pixels": pixels,
    "remainders": pixels * (channels % LANES),
    "inputs of large kernels": inputs * spills,
    "multiply-adds of large kernels": inputs * features * spills,
    "features at pixels": pixels * features,
    "results": rows * features,
  }
  if library == "YNNPACK" and channels > 1:
    # Its kernels for a narrow last block take channels in twos, and those for int8 in fours.
    amounts["odd pixels of half a block"] = pixels * (channels % 2) * (features % 64 == 32)
    amounts["odd pixels of a narrow block"] = pixels * (channels % 2) * (0 < features % 64 < 32)
    amounts["ragged pixels of int8"] = pixels * (channels % 4 > 0 and kind == "int8")
  yield from (work.arithmetic(f"{kernel}: {name}", amount) for name, amount in amounts.items())
  yield work.arithmetic(f"{library}: multiply-adds, {kind}", inputs * features)
  yield f"{kernel}: calls", geometry.groups
  yield f"{kernel}: weights", geometry.groups * geometry.terms * features
  yield f"{kernel}: bytes", problem.data_bytes
  yield f"{kernel}: multiply-adds on one thread", min(inputs * features, 2**24)


def _prepared_problem(problem: Problem) -> Problem:
  """XLA:CPU's best kernel wants two axes, and neither a result nor a window beyond the input."""
  geometry, numerics = _padded_beforehand(problem.geometry, _outgrows_input), problem.numerics
  axes = (Axis(1, 1), *geometry.axes) if len(geometry.axes) == 1 else geometry.axes
  return dataclasses.replace(
    problem,
    geometry=dataclasses.replace(geometry, axes=axes, layout=channels_last(len(axes))),
    numerics=dataclasses.replace(numerics, operand=numerics.column, result=numerics.accumulator),
  )


def _padded_beforehand(geometry: Geometry, chosen: Callable[[Axis], bool]) -> Geometry:
  """What is left for XLA once the chosen axes have their holes and their padding."""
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
  padded, axes = gathers.pad_axes(x, geometry.axes, range(1, x.ndim - 1), _outgrows_input)
  if axes != geometry.axes:  # Left in sight, the padding is folded back into the convolution.
    x = problem.unfused(lambda: padded)
  if len(axes) == 1:
    x, w = x[:, None], w[None]
  return _convolve(_prepared_problem(problem), x, w)


def _outgrows_input(axis: Axis) -> bool:
  return axis.input_dilation == 1 and any(
    surely_above(size, axis.size) for size in (axis.output, axis.window)
  )


def _convolve(problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
  geometry = problem.geometry
  x, axes = gathers.pad_axes(x, geometry.axes, geometry.layout.lhs_spec[2:], _is_unsafe)
  return lax_convolve(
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


def _is_unsafe(axis: Axis) -> bool:
  """lax refuses symbolic padding, and XLA:CPU gives wrong numbers with negative padding."""
  return not (surely_within(0, axis.low) and surely_within(0, axis.high))
