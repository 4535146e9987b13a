"""TOSA's RESCALE: multiplies integers by a fixed-point scale, in 32-bit arithmetic."""

import functools
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
import numpy as np

from im2jax._src.arguments.caller import Caller
from im2jax._src.windows.dtypes import is_integer

_RESULTS = ("int8", "int16", "int32", "uint8", "uint16")


def rescale(
  input: ArrayLike,
  multiplier: ArrayLike,
  shift: ArrayLike,
  input_zp: ArrayLike = 0,
  output_zp: ArrayLike = 0,
  *,
  out_dtype: DTypeLike,
  rounding_mode: str = "SINGLE_ROUND",
) -> jax.Array:
  """`tosa.rescale`: `(input - input_zp) * multiplier / 2**shift + output_zp`, rounded and clipped.

  >>> im2jax.tosa.rescale(jnp.array([-1000, -6, 10, 1000]), 2**30, 32, out_dtype=jnp.int8)
  Array([-128,   -1,    3,  127], dtype=int8)

  Args:
    input: integers of up to 32 bits, or TOSA's 48 bits as int64.
    multiplier: not negative; one value, or one for each channel of the last axis. int32 means the
      specification's `scale32=true`, and int16 means `scale32=false`.
    shift: from 2 to 62; also one value or one for each channel.
    input_zp: the input's zero point: any value of an 8-bit type, 0 or 32768 for uint16, and 0 for
      other types.
    output_zp: the result's zero point, with the same rules for `out_dtype`.
    out_dtype: int8, int16 or int32. From int8 and int16 it may also be uint8 or uint16.
    rounding_mode: `"SINGLE_ROUND"`, which rounds a half upwards, or `"DOUBLE_ROUND"`.
  """
  caller = Caller("tosa.rescale")
  x, result = caller.array("input", input), _result_type(caller, out_dtype)
  caller.choice("rounding_mode", rounding_mode, ("SINGLE_ROUND", "DOUBLE_ROUND"))
  channels = x.shape[-1] if x.ndim else 1
  multipliers = _parameter(caller, "multiplier", multiplier, channels, range(2**31))
  if multipliers.dtype not in (np.int16, np.int32):
    if isinstance(multiplier, jax.Array) and not multiplier.weak_type:
      raise caller.type_error(f"multiplier must be int32 or int16, got {multipliers.dtype}.")
    multipliers = multipliers.astype(np.int32)
  rounds_twice = rounding_mode == "DOUBLE_ROUND"
  _check_types(caller, x.dtype, result, multipliers.dtype, rounds_twice)
  shifts = _parameter(caller, "shift", shift, channels, range(2, 63))
  zeros = (
    _parameter(caller, name, zero, 1, _zero_points_of(dtype), f" for {dtype}")
    for name, zero, dtype in (("input_zp", input_zp, x.dtype), ("output_zp", output_zp, result))
  )
  return _rescale(x, multipliers, shifts, *zeros, result, rounds_twice)


def _result_type(caller: Caller, out_dtype: Any) -> np.dtype:
  try:
    if out_dtype is not None and np.dtype(out_dtype).name in _RESULTS:
      return np.dtype(out_dtype)
  except TypeError:
    pass
  raise caller.type_error(f"out_dtype must be one of {', '.join(_RESULTS)}, got {out_dtype!r}.")


def _check_types(
  caller: Caller, operand: np.dtype, result: np.dtype, multiplier: np.dtype, rounds_twice: bool
) -> None:
  if operand.name not in (*_RESULTS, "int64"):
    raise caller.type_error(f"input must be one of {', '.join(_RESULTS)} or int64, got {operand}.")
  for unsigned, other in ((operand, result), (result, operand)):
    if unsigned.kind == "u" and other.name not in ("int8", "int16"):
      raise caller.type_error(
        f"TOSA converts {unsigned} only to and from int8 and int16, but input is {operand} and "
        f"out_dtype is {result}. Use the signed type, with a zero point that is lower by half its "
        "range, or rescale twice."
      )
  if operand == np.int64 and multiplier == np.int32:
    raise caller.type_error(
      "48-bit input, given as int64, needs an int16 multiplier, such as np.int16(3)."
    )
  if rounds_twice and multiplier == np.int16:
    raise caller.value_error('rounding_mode="DOUBLE_ROUND" needs an int32 multiplier.')


def _zero_points_of(dtype: np.dtype) -> range:
  if dtype.itemsize == 1:
    return range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
  return range(0, 2**16, 2**15) if dtype == np.uint16 else range(1)


def _parameter(
  caller: Caller, name: str, value: Any, channels: Any, allowed: range, of_type: str = ""
) -> jax.Array:
  """Returns a scalar or a vector of integers, checked against `allowed` unless it is traced."""
  with jax.ensure_compile_time_eval():
    array = caller.vector(name, value)
  if not is_integer(array.dtype):
    raise caller.type_error(f"{name} takes integers, got {array.dtype}.")
  if array.shape not in ((), (1,), (channels,)):
    per_channel = f", or one for each of the last axis's {channels} channels" * (channels != 1)
    raise caller.value_error(f"{name} has shape {array.shape}. Give one value{per_channel}.")
  known = [] if isinstance(array, jax.core.Tracer) else np.ravel(np.asarray(array)).tolist()
  if wrong := [n for n in known if n not in allowed]:
    few = " or ".join(map(str, allowed[:2]))
    wanted = few if len(allowed) <= 2 else f"from {allowed[0]} to {allowed[-1]}"
    raise caller.value_error(f"{name} must be {wanted}{of_type}, got {wrong[0]}.")
  return array.reshape(()) if array.shape == (1,) else array


@functools.partial(jax.jit, static_argnums=(5, 6))
def _rescale(
  x: jax.Array,
  multiplier: jax.Array,
  shift: jax.Array,
  x_zero: jax.Array,
  y_zero: jax.Array,
  result: np.dtype,
  rounds_twice: bool,
) -> jax.Array:
  wide = np.int64 if x.dtype == np.int64 else np.int32
  multiplier, shift, x_zero, y_zero = (
    lax.broadcast_to_rank(v.astype(wide), x.ndim) for v in (multiplier, shift, x_zero, y_zero)
  )
  value = x.astype(wide) - x_zero
  if wide == np.int64:
    y = (value * multiplier + (1 << (shift - 1))) >> shift
  else:
    y = _scale(value, multiplier, shift, rounds_twice)
  limits = np.iinfo(result)
  return (jnp.clip(y, limits.min - y_zero, limits.max - y_zero) + y_zero).astype(result)


def _scale(
  value: jax.Array, multiplier: jax.Array, shift: jax.Array, rounds_twice: bool
) -> jax.Array:
  """`(value * multiplier + 2**(shift - 1)) >> shift`, saturated to the range of int32."""
  high, low = _product(value, multiplier)
  if rounds_twice:
    nudge = jnp.where(shift > 31, jnp.where(value < 0, -(2**30), 2**30), 0).astype(np.int32)
    total = low + nudge.view(np.uint32)
    high, low = high + (nudge >> 31) + (total < low).astype(np.int32), total
  # Rounding half up is the same as shifting and then adding the last bit that was shifted out.
  low, is_long = low.view(np.int32), shift > 31
  near, far = jnp.minimum(shift, 31), jnp.maximum(shift - 32, 0)
  floor = jnp.where(is_long, high >> far, (high << (32 - near)) | _shifted(low, near))
  half = jnp.where(shift > 32, high >> jnp.maximum(far - 1, 0), low >> jnp.minimum(shift - 1, 31))
  fits = is_long | (high >> (near - 1) == high >> 31)
  rounded = jnp.maximum(floor + (half & 1), floor)
  return jnp.where(fits, rounded, (high >> 31) ^ (2**31 - 1))


def _product(value: jax.Array, multiplier: jax.Array) -> tuple[jax.Array, jax.Array]:
  """The high and low 32 bits of the product, from 16-bit digits. `multiplier` is not negative."""
  (a, b), (c, d) = ((n >> 16, n & 0xFFFF) for n in (value, multiplier))
  middle = a * d + _shifted(b * d, 16)
  high = a * c + (middle >> 16) + ((b * c + (middle & 0xFFFF)) >> 16)
  return high, (value * multiplier).view(np.uint32)


def _shifted(bits: jax.Array, count: Any) -> jax.Array:
  return lax.shift_right_logical(bits, jnp.asarray(count, bits.dtype))
