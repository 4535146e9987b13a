"""`conv`, `depthwise_conv`, `conv_transpose`, and the drop-in for `lax.conv_general_dilated`."""

from collections.abc import Sequence
from typing import Any, Unpack

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from im2jax._src.arguments.caller import Caller, PerAxis, is_sequence
from im2jax._src.arguments.padding import Padding
from im2jax._src.boundaries import PadMode
from im2jax._src.conv import primitives
from im2jax._src.conv.request import Convention, Request, convolve
from im2jax._src.family import Context
from im2jax._src.jax_compat.lax_convolution import lax_convolve
from im2jax._src.options import OptionKeywords, Options


def conv(
  x: ArrayLike,
  w: ArrayLike,
  bias: ArrayLike | None = None,
  *,
  strides: PerAxis = 1,
  padding: Padding = "VALID",
  dilation: PerAxis = 1,
  groups: int = 1,
  layout: str | None = None,
  kernel_layout: str | None = None,
  pad_mode: PadMode = "constant",
  pad_value: ArrayLike | None = None,
  x_zero_point: ArrayLike | None = None,
  w_zero_point: ArrayLike | None = None,
  precision: lax.PrecisionLike = None,
  preferred_element_type: DTypeLike | None = None,
  **options: Unpack[OptionKeywords],
) -> jax.Array:
  """Slides the kernel `w` over `x`, without flipping it, as Flax and PyTorch do.

  >>> x, w = jnp.ones((8, 32, 32, 3)), jnp.ones((3, 3, 3, 16))
  >>> im2jax.conv(x, w, strides=2, padding="SAME").shape
  (8, 16, 16, 16)

  Operand types may differ. 8- and 16-bit integers give int32, which is exact unless a sum
  overflows. Half precision accumulates in float32 and rounds once. A kernel larger than the padded
  input gives an empty result.

  Args:
    x: images with any number of spatial axes.
    w: the kernel. Its I axis has one group's channels.
    bias: a scalar, or one value for each output feature.
    strides: the step between windows: an int, or one for each spatial axis.
    padding: `"VALID"`, `"SAME"`, `"SAME_LOWER"`, `"CAUSAL"`, `"FULL"`, Flax's `"CIRCULAR"` or
      `"REFLECT"`, an int, or an int or a (low, high) pair for each spatial axis. Negative padding
      crops.
    dilation: the step between a window's taps.
    groups: how many independent groups the channels and features form.
    layout: the axes of `x` and the result, such as `"NCHW"`. The default is channels-last.
      It may lack N or C. Without C, as in `"HW"`, the kernel has only spatial axes too.
    kernel_layout: the axes of `w`. The default is Flax's `"HWIO"` for channels-last, and
      PyTorch's `"OIHW"` otherwise.
    pad_mode: `"constant"`, `"reflect"`, `"symmetric"`, `"edge"` or `"wrap"`, as in `jnp.pad`, or
      one of them for each spatial axis. Negative padding crops after this padding is added.
    pad_value: the value of constant padding, a scalar of `x`'s type. By default the padding adds
      nothing to the sums, whatever `x_zero_point` is.
    x_zero_point: an integer to subtract from `x`, and from a given `pad_value`.
    w_zero_point: an integer to subtract from `w`, or one for each output feature.
    precision: as in `lax.conv_general_dilated`.
    preferred_element_type: the result's type.
    **options: `strategy` (by default `"im2col"`), `max_column_bytes`, `fast_math` and `onednn`.
  """
  return _call("conv", "dense", **locals())


def depthwise_conv(
  x: ArrayLike,
  w: ArrayLike,
  bias: ArrayLike | None = None,
  *,
  strides: PerAxis = 1,
  padding: Padding = "VALID",
  dilation: PerAxis = 1,
  layout: str | None = None,
  kernel_layout: str | None = None,
  pad_mode: PadMode = "constant",
  pad_value: ArrayLike | None = None,
  x_zero_point: ArrayLike | None = None,
  w_zero_point: ArrayLike | None = None,
  precision: lax.PrecisionLike = None,
  preferred_element_type: DTypeLike | None = None,
  **options: Unpack[OptionKeywords],
) -> jax.Array:
  """Convolves each channel of `x` with kernels of its own.

  >>> x, w = jnp.ones((8, 32, 32, 3)), jnp.ones((5, 5, 3, 2))
  >>> im2jax.depthwise_conv(x, w).shape
  (8, 28, 28, 6)

  `w` is `"HWC"` or `"HWCM"` for channels-last, and `"CHW"` or `"CMHW"` otherwise. M is the
  multiplier: channel `c` gives the output features `c * M + m`. For the weights of a Flax or
  PyTorch layer with a group per channel, pass `kernel_layout="HWIO"` or `"OIHW"`. The other
  arguments are `conv`'s.
  """
  return _call("depthwise_conv", "depthwise", **locals())


def conv_transpose(
  x: ArrayLike,
  w: ArrayLike,
  bias: ArrayLike | None = None,
  *,
  output_padding: PerAxis = 0,
  output_shape: PerAxis | None = None,
  strides: PerAxis = 1,
  padding: Padding = "VALID",
  dilation: PerAxis = 1,
  groups: int = 1,
  layout: str | None = None,
  kernel_layout: str | None = None,
  x_zero_point: ArrayLike | None = None,
  w_zero_point: ArrayLike | None = None,
  precision: lax.PrecisionLike = None,
  preferred_element_type: DTypeLike | None = None,
  **options: Unpack[OptionKeywords],
) -> jax.Array:
  """The transposed convolution, as PyTorch, ONNX and TOSA define it.

  >>> x, w = jnp.array([[[1.0], [10.0]]]), jnp.array([[[1.0]], [[2.0]], [[3.0]]])
  >>> im2jax.conv_transpose(x, w, strides=2).ravel()
  Array([ 1.,  2., 13., 20., 30.], dtype=float32)

  It computes `y[i * stride + k * dilation - low] += x[i] * w[k]`, where `low` is the padding at the
  start of the axis. `lax.conv_transpose` by default uses the kernel flipped in space.

  `w` is `"HWIO"` for channels-last and PyTorch's `"IOHW"` otherwise: I has all the channels of
  `x`, and O one group's features.

  Args:
    output_padding: how many outputs to add at the end of each spatial axis.
    output_shape: the result's spatial sizes, as an alternative to `output_padding`. Each axis
      starts where `padding` says, and is extended or cropped at its end.
    padding: numbers crop the result. `"SAME"`, `"SAME_LOWER"` and `"CAUSAL"` give
      `size * stride` outputs; `"CAUSAL"` crops only the end of each axis.

  The other arguments are `conv`'s.
  """
  return _call("conv_transpose", "transposed", **locals())


def _call(
  function: str, convention: Convention, x: ArrayLike, w: ArrayLike, **keywords: Any
) -> jax.Array:
  return convolve(Caller(function), x, w, Request(convention=convention, **keywords))


def conv_general_dilated(
  lhs: jax.Array,
  rhs: jax.Array,
  window_strides: Sequence[int],
  padding: str | Sequence[tuple[int, int]],
  lhs_dilation: Sequence[int] | None = None,
  rhs_dilation: Sequence[int] | None = None,
  dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
  feature_group_count: int = 1,
  batch_group_count: int = 1,
  precision: lax.PrecisionLike = None,
  preferred_element_type: DTypeLike | None = None,
  out_sharding: Any = None,
  **options: Unpack[OptionKeywords],
) -> jax.Array:
  """`lax.conv_general_dilated` through im2col. It accepts, rejects and returns what lax does.

  >>> x, w = jnp.ones((8, 3, 32, 32)), jnp.ones((16, 3, 3, 3))
  >>> im2jax.conv_general_dilated(x, w, (1, 1), "SAME").shape
  (8, 16, 32, 32)

  You can pass it as the `conv_general_dilated=` argument of Flax's `Conv`. `**options` are
  `strategy` (by default `"im2col"`), `max_column_bytes`, `fast_math` and `onednn`.
  """
  caller = Caller("conv_general_dilated", {"x": "lhs"})
  checked = Options().updated(caller.function, options)
  # lax leaves these checks to XLA, whose errors come late and do not name lax's arguments.
  steps = dict(window_strides=window_strides, lhs_dilation=lhs_dilation, rhs_dilation=rhs_dilation)
  for name, value in steps.items():
    if is_sequence(value) and getattr(lhs, "ndim", 0) >= 2:
      caller.per_axis(name, value, lhs.ndim - 2)

  def call_lax() -> jax.Array:
    return lax_convolve(
      lhs,
      rhs,
      window_strides,
      padding,
      lhs_dilation,
      rhs_dilation,
      dimension_numbers,
      feature_group_count,
      batch_group_count,
      precision,
      preferred_element_type,
      out_sharding,
    )

  return primitives.substitution(checked, Context()).call(call_lax)
