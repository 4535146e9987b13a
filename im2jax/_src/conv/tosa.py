"""TOSA's convolutions."""

from collections.abc import Sequence
import math
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

from im2jax._src.arguments.caller import Caller, PerAxis, is_sequence
from im2jax._src.conv.request import Request, convolve
from im2jax._src.jax_compat import sources
from im2jax._src.options import OptionKeywords
from im2jax._src.windows.sizes import ceil_div, surely_within


def conv2d(
  input: ArrayLike,
  weight: ArrayLike,
  bias: ArrayLike,
  input_zp: ArrayLike = 0,
  weight_zp: ArrayLike = 0,
  *,
  pad: Sequence[int],
  stride: PerAxis,
  dilation: PerAxis,
  **options: Unpack[OptionKeywords],
) -> jax.Array:
  """`tosa.conv2d`: input [N, H, W, I] and weight [O, H, W, I] give [N, H, W, O].

  >>> x, w, bias = jnp.ones((1, 49, 42, 27)), jnp.ones((28, 3, 3, 27)), jnp.zeros(28)
  >>> im2jax.tosa.conv2d(x, w, bias, pad=[0, 0, 0, 0], stride=[1, 1], dilation=[2, 1]).shape
  (1, 45, 40, 28)

  `pad` is `[top, bottom, left, right]`. `bias` has one value, or one for each output feature.
  The zero points must be 0 for floats; traced ones cannot be checked, and are subtracted.

  With float8 operands and a wider float bias, the result has the bias's type. TOSA sums products
  of int16 and int8 in 48 bits; to match that, turn x64 on and pass an int64 bias. `**options` are
  `strategy`, `max_column_bytes`, `fast_math` and `onednn`.
  """
  return _slide("conv2d", "dense", "NHWC", "OHWI", **locals())


def conv3d(
  input: ArrayLike,
  weight: ArrayLike,
  bias: ArrayLike,
  input_zp: ArrayLike = 0,
  weight_zp: ArrayLike = 0,
  *,
  pad: Sequence[int],
  stride: PerAxis,
  dilation: PerAxis,
  **options: Unpack[OptionKeywords],
) -> jax.Array:
  """`tosa.conv3d`: input [N, D, H, W, I] and weight [O, D, H, W, I] give [N, D, H, W, O].

  `pad` is `[front, back, top, bottom, left, right]`. The rest is as for `conv2d`.
  """
  return _slide("conv3d", "dense", "NDHWC", "ODHWI", **locals())


def depthwise_conv2d(
  input: ArrayLike,
  weight: ArrayLike,
  bias: ArrayLike,
  input_zp: ArrayLike = 0,
  weight_zp: ArrayLike = 0,
  *,
  pad: Sequence[int],
  stride: PerAxis,
  dilation: PerAxis,
  **options: Unpack[OptionKeywords],
) -> jax.Array:
  """`tosa.depthwise_conv2d`: input [N, H, W, C] and weight [H, W, C, M] give [N, H, W, C * M].

  The rest is as for `conv2d`.
  """
  return _slide("depthwise_conv2d", "depthwise", "NHWC", "HWCM", **locals())


def transpose_conv2d(
  input: ArrayLike,
  weight: ArrayLike,
  bias: ArrayLike,
  input_zp: ArrayLike = 0,
  weight_zp: ArrayLike = 0,
  *,
  out_pad: Sequence[int],
  stride: PerAxis,
  **options: Unpack[OptionKeywords],
) -> jax.Array:
  """`tosa.transpose_conv2d`: input [N, H, W, I] and weight [O, H, W, I] give [N, H, W, O].

  `out_pad` is `[top, bottom, left, right]`: positive values add rows that hold only the bias, and
  negative ones crop, by less than the kernel's size. The rest is as for `conv2d`.
  """
  caller = _caller("transpose_conv2d", "out_pad", out_pad)
  pairs, shape = _pairs(caller, out_pad, rank=2), caller.array("w", weight).shape
  if len(shape) == 4 and any(
    min(pair) <= -size for pair, size in zip(pairs, shape[1:3], strict=True)
  ):
    raise caller.value_error(
      f"out_pad={out_pad!r} must crop less than the kernel's size, {shape[1:3]}, on each side."
    )
  keywords = dict(convention="transposed", layout="NHWC", kernel_layout="OHWI", options=options)
  crop = [(-low, -high) for low, high in pairs]
  return _run(
    caller, input, weight, bias, input_zp, weight_zp, padding=crop, strides=stride, **keywords
  )


def _slide(
  name: str,
  convention: str,
  layout: str,
  kernel_layout: str,
  *,
  pad: Any,
  stride: Any,
  **keywords: Any,
) -> jax.Array:
  caller = _caller(name, "pad", pad)
  pairs = _pairs(caller, pad, rank=len(layout) - 2)
  if any(min(pair) < 0 for pair in pairs):
    raise caller.value_error(f"pad must not be negative, got {pad!r}. im2jax.conv can crop.")
  keywords |= dict(convention=convention, layout=layout, kernel_layout=kernel_layout)
  return _run(caller, padding=pairs, strides=stride, **keywords)


def _caller(name: str, padding: str, sides: Any) -> Caller:
  operands = dict(x="input", w="weight", x_zero_point="input_zp", w_zero_point="weight_zp")
  names = dict(operands, strides="stride", padding=padding)
  return Caller(f"tosa.{name}", names, typed={"padding": sides})


def _pairs(caller: Caller, pad: Any, rank: int) -> list[tuple[int, int]]:
  if not is_sequence(pad) or len(pad) != 2 * rank:
    raise caller.value_error(
      f"{caller['padding']} needs {2 * rank} integers, the two sides of each axis, got {pad!r}."
    )
  sides = [caller.integer("padding", side, whole=pad) for side in pad]
  return list(zip(sides[::2], sides[1::2], strict=True))


def _run(
  caller: Caller, input: Any, weight: Any, bias: Any, input_zp: Any, weight_zp: Any, **keywords: Any
) -> jax.Array:
  x, x_zero = _with_zero_point(caller, "x", input, input_zp)
  w, w_zero = _with_zero_point(caller, "w", weight, weight_zp)
  bias = _broadcastable(bias)
  if _is_float8(x) and _is_float8(w) and _is_wider_float(bias):
    keywords["preferred_element_type"] = jnp.result_type(bias)
  request = Request(bias=bias, x_zero_point=x_zero, w_zero_point=w_zero, **keywords)
  y = convolve(caller, x, w, request)
  if (x.dtype, w.dtype, y.dtype) == (np.int16, np.int8, np.int32):
    _warn_if_48_bits_are_needed(caller, w, request)
  return y


def _is_float8(array: jax.Array) -> bool:
  return jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize == 1


def _is_wider_float(bias: Any) -> bool:
  dtype = getattr(bias, "dtype", np.dtype(bool))
  is_typed = not getattr(bias, "weak_type", False)
  return is_typed and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1


def _warn_if_48_bits_are_needed(caller: Caller, w: jax.Array, request: Request) -> None:
  """Warns if an int32 sum may wrap. TOSA sums int16 by int8 in 48 bits, a type that JAX lacks."""
  is_transposed = request.convention == "transposed"
  shape = [*(w.shape[:2] if request.convention == "depthwise" else w.shape[1:])]
  if is_transposed:  # Each output reads only one tap in every `stride`.
    shape[:2] = map(ceil_div, shape[:2], caller.per_axis("strides", request.strides, 2))
  x_bound = 2**15 if request.x_zero_point is None else 2**16
  w_bound = 2**7 if request.w_zero_point is None else 2**8
  bias_bound = _largest_magnitude(request.bias)
  if not surely_within(math.prod(shape) * x_bound * w_bound + bias_bound, 2**31 - 1):
    sources.warn(
      f"{caller.function}: TOSA adds up int16 by int8 in 48 bits, but this result is int32, and a "
      f"sum of {math.prod(shape)} products and a bias of up to {bias_bound} may wrap. For TOSA's "
      "numbers, turn jax_enable_x64 on and pass an int64 bias.",
      UserWarning,
    )


def _largest_magnitude(integers: Any) -> int:
  """The largest absolute value among `integers`. For traced ones, a bound from their type."""

  def of(leaf: Any) -> int:
    if isinstance(leaf, jax.core.Tracer):
      return 2 ** (8 * leaf.dtype.itemsize - jnp.issubdtype(leaf.dtype, jnp.signedinteger))
    with jax.ensure_compile_time_eval():
      return max(-int(np.min(leaf)), int(np.max(leaf))) if np.size(leaf) else 0

  return max(map(of, jax.tree.leaves(integers)), default=0)


def _broadcastable(value: Any) -> Any:
  """Unwraps a vector of length 1, which is how TOSA writes a scalar."""
  return value[0] if is_sequence(value) and len(value) == 1 and not is_sequence(value[0]) else value


def _with_zero_point(caller: Caller, name: str, operand: Any, zero: Any) -> tuple[jax.Array, Any]:
  """The operand and its zero point. A known 0 becomes None, since TOSA passes 0 for floats too."""
  array = caller.array(name, operand)
  if isinstance(zero, jax.Array) and not isinstance(zero, jax.core.Tracer):
    zero = np.asarray(zero)  # Indexing it under jit would make it a tracer.
  zero = _broadcastable(zero)
  if not isinstance(zero, jax.core.Tracer):
    is_zero = not is_sequence(zero) and zero == 0
    return array, None if is_zero else zero
  if jnp.issubdtype(array.dtype, jnp.inexact) and zero.shape == ():
    # A traced zero point cannot be checked for 0. Subtracting it is right for any value.
    return array - jnp.asarray(zero).astype(array.dtype), None
  return array, zero
