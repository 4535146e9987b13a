"""Turns a call of `conv`, a related function or an MLIR op into one of lax's convolutions."""

from collections.abc import Mapping
import dataclasses
import functools
from typing import Any, Literal

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src import boundaries
from im2jax._src.arguments import dtypes, layouts, padding
from im2jax._src.arguments.caller import Caller, PerAxis, check_precision
from im2jax._src.arguments.padding import Padding
from im2jax._src.boundaries import PadMode
from im2jax._src.conv import kernels, primitives
from im2jax._src.family import Context
from im2jax._src.jax_compat.lax_convolution import lax_convolve
from im2jax._src.options import Options
from im2jax._src.windows import gathers
from im2jax._src.windows.dtypes import accumulator_of, is_integer
from im2jax._src.windows.geometry import Axis
from im2jax._src.windows.sizes import is_static

# Which function's conventions the kernel and the padding follow.
Convention = Literal["dense", "depthwise", "transposed"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
  """A convolution's arguments other than its input and kernel, not yet checked."""

  convention: Convention
  options: Mapping[str, Any]
  bias: Any = None
  strides: PerAxis = 1
  padding: Padding = "VALID"
  dilation: PerAxis = 1
  groups: int = 1
  layout: str | None = None
  kernel_layout: str | None = None
  pad_mode: PadMode = "constant"
  pad_value: Any = None
  output_padding: PerAxis = 0
  output_shape: PerAxis | None = None
  x_zero_point: Any = None
  w_zero_point: Any = None
  precision: Any = None
  preferred_element_type: Any = None
  context: Context = dataclasses.field(default_factory=Context)


def convolve(caller: Caller, x: Any, w: Any, request: Request) -> jax.Array:
  options = Options().updated(caller.function, request.options)
  check_precision(caller, request.precision)
  x, w = caller.array("x", x), caller.array("w", w)
  image = layouts.layout_of(caller, x, request.layout)
  x = image.complete(x)
  kernel = _kernel(caller, x, image, w, request)
  axes = _axes(caller, [x.shape[axis] for axis in image.spatial], kernel, request)
  x, rest, pad_modes = _with_boundary(caller, x, image, axes, request)
  x, axes, sides = _lax_padding(caller, x, image, rest, request, is_unpadded=rest == axes)

  bias = request.bias
  if bias is not None:
    bias = dtypes.per_feature(caller, "bias", bias, kernel.features)
  result = dtypes.result_type(caller, x, w, bias, request.preferred_element_type)
  accumulator = _accumulator(x.dtype, w.dtype, result)
  are_integers = not any(jnp.issubdtype(v.dtype, jnp.inexact) for v in (x, w))
  whole_numbers = are_integers and jnp.issubdtype(accumulator, jnp.inexact)
  whole_numbers |= request.context.whole_numbers
  context = dataclasses.replace(request.context, whole_numbers=whole_numbers, pad_modes=pad_modes)
  same_types = x.dtype == w.dtype == result
  plain = functools.partial(
    lax_convolve,
    window_strides=[axis.stride for axis in axes],
    padding=sides,
    lhs_dilation=[axis.input_dilation for axis in axes],
    rhs_dilation=[axis.dilation for axis in axes],
    dimension_numbers=lax.ConvDimensionNumbers(image.spec, kernel.spec, image.spec),
    feature_group_count=kernel.groups,
    precision=request.precision,
    preferred_element_type=accumulator,
  )

  w, zeros = kernel.array, (request.x_zero_point, request.w_zero_point)
  # The quantized primitive can also shift uint8 into the faster int8, by changing a zero point.
  integers = is_integer(x.dtype) and is_integer(w.dtype) and is_integer(accumulator)
  mixed = integers and (x.dtype != w.dtype or x.dtype == np.uint8)
  if mixed or any(zero is not None for zero in zeros):
    checked = dtypes.zero_points(caller, x, w, *zeros, kernel.features, accumulator)
    context = dataclasses.replace(context, zero_points=(_known(zeros[0]), _known(zeros[1])))
    y = primitives.with_zero_points(plain, options, context, x, w, *checked)
  else:
    if same_types and bias is None:
      plain = functools.partial(plain, preferred_element_type=None)
    elif not _widens(x.dtype, w.dtype, accumulator):
      x, w = x.astype(accumulator), w.astype(accumulator)
    y = primitives.substitution(options, context).call(lambda: plain(x, w))

  if bias is not None:
    bias = jnp.broadcast_to(bias.astype(accumulator), (kernel.features,))
    y += lax.expand_dims(bias, (image.spec[0], *image.spatial))
  return image.strip(y.astype(result))


def _known(zero_point: Any) -> int | None:
  """A zero point's value, if it is not traced and all features have the same."""
  if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(zero_point)):
    return None
  values = {*np.asarray(0 if zero_point is None else zero_point).ravel().tolist()}
  return values.pop() if len(values) == 1 else None


def _kernel(
  caller: Caller, x: jax.Array, image: layouts.Layout, w: jax.Array, request: Request
) -> kernels.Kernel:
  text, typed_shape = request.kernel_layout, w.shape
  if "C" in image.lacks:
    w, text = kernels.bare(caller, image, w, text)
  if request.convention == "depthwise":
    kernel = kernels.depthwise(caller, x, image, w, text)
  else:
    read = kernels.transposed if request.convention == "transposed" else kernels.dense
    kernel = read(caller, x, image, w, text, request.groups)
  if any(size == 0 for size in kernel.window):
    raise caller.value_error(f"{caller['w']} has an empty window (shape {typed_shape}).")
  return kernel


def _axes(
  caller: Caller, sizes: list[int], kernel: kernels.Kernel, request: Request
) -> tuple[Axis, ...]:
  shared = (caller, sizes, kernel.window, request.strides, request.dilation, request.padding)
  if request.convention == "transposed":
    return padding.transposed_axes(*shared, request.output_padding, request.output_shape)
  return padding.sliding_axes(*shared)


def _with_boundary(
  caller: Caller, x: jax.Array, image: layouts.Layout, axes: tuple[Axis, ...], request: Request
) -> tuple[jax.Array, tuple[Axis, ...], tuple[str, ...]]:
  """Applies any padding that is not zeros. Returns `x`, its axes and the modes left to apply.

  Modes are left only on a mesh, where the convolution applies them itself.
  """
  modes, value = boundaries.modes_of(caller, request.pad_mode, request.padding, len(axes)), None
  is_zero = type(request.pad_value) is int and request.pad_value == 0
  if request.pad_value is not None and not (is_zero and request.x_zero_point is None):
    value = boundaries.value_of(caller, request.pad_value, modes, x.dtype)
  mesh, sides = jax.typeof(x).sharding.mesh, [n for axis in axes for n in (axis.low, axis.high)]
  is_spread = any(mesh.shape[name] > 1 for name in (*mesh.auto_axes, *mesh.explicit_axes))
  if is_spread and value is None and is_static(*x.shape, *sides) and x.size:
    return x, axes, modes if {*modes} - {"constant"} else ()
  return *boundaries.checked_pad(caller, x, image.spatial, axes, modes, value), ()


def _lax_padding(
  caller: Caller,
  x: jax.Array,
  image: layouts.Layout,
  axes: tuple[Axis, ...],
  request: Request,
  is_unpadded: bool,
) -> tuple[jax.Array, tuple[Axis, ...], Any]:
  """Returns `x`, its axes, and a `padding` argument for lax, which takes no symbolic amounts."""
  if not all(is_static(axis.low, axis.high) for axis in axes):
    name = request.padding.upper() if isinstance(request.padding, str) else ""
    # lax's "SAME" and "SAME_LOWER" only describe zero padding of a forward convolution.
    if name.startswith("SAME") and request.convention != "transposed" and is_unpadded:
      return x, axes, name
    if request.x_zero_point is not None:
      raise caller.value_error(
        f"{caller['x_zero_point']} does not work with this padding, whose amount depends on "
        "symbolic sizes. Make those sizes static, or subtract the zero point yourself."
      )
    x, axes = gathers.pad_if_symbolic(x, axes, image.spatial)
  return x, axes, [(axis.low, axis.high) for axis in axes]


def _accumulator(x: np.dtype, w: np.dtype, result: np.dtype) -> np.dtype:
  """The type to sum in: the result's accumulator, widened to hold any floating-point operand."""
  accumulator = accumulator_of(result)
  for operand in (x, w):
    if jnp.issubdtype(operand, jnp.inexact):
      accumulator = np.promote_types(accumulator, accumulator_of(operand))
  return accumulator


def _widens(x: np.dtype, w: np.dtype, accumulator: np.dtype) -> bool:
  """Whether lax can sum these operands in `accumulator` uncast, so the product can stay narrow."""
  to_float = (jnp.issubdtype(x, jnp.floating) or x == np.int8) and accumulator == np.float32
  integer = is_integer(x) and jnp.issubdtype(accumulator, jnp.signedinteger)
  return x == w and x.itemsize < accumulator.itemsize and (to_float or integer)
