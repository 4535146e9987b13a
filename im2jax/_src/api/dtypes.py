"""The result type of the friendly convolutions, and the checks of their biases and zero points."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from im2jax._src.api.arguments import Caller, is_sequence
from im2jax._src.lowering.numerics import is_integer, is_narrow_integer
from im2jax._src.sizes import Size


def result_type(
  caller: Caller, x: jax.Array, w: jax.Array, bias: jax.Array | None, preferred: Any
) -> np.dtype:
  given = {"x": x, "w": w} | ({} if bias is None else {"bias": bias})
  if preferred is not None:
    result = _parse(caller, preferred)
    for name, array in given.items():
      if _kind(array.dtype) > _kind(result):
        raise caller.type_error(
          f"{caller['preferred_element_type']} is {result}, which cannot hold the {array.dtype} "
          f"values of {caller[name]}. Ask for {array.dtype}, or convert {caller[name]} first."
        )
    return result
  small = all(is_narrow_integer(a.dtype) or a.dtype == np.bool_ for a in (x, w))
  if small and not x.dtype == w.dtype == np.bool_:
    result = np.dtype(np.int32)
  else:
    result = jnp.result_type(x, w)
  if bias is None:
    return result
  if _kind(result) < _kind(np.float32) <= _kind(bias.dtype):
    raise caller.type_error(
      f"{caller['bias']} is {bias.dtype} but the convolution of {x.dtype} and {w.dtype} is exact "
      f"{result}. Pass an integer bias, or scale the result and add the bias afterwards."
    )
  with jax.numpy_dtype_promotion("standard"):
    return jnp.result_type(result, bias)


def per_feature(caller: Caller, argument: str, value: Any, features: Size) -> jax.Array:
  """Checks a scalar, or a vector with one entry for each output feature."""
  array = caller.array(argument, np.asarray(value) if isinstance(value, list | tuple) else value)
  if array.shape not in ((), (features,)):
    raise caller.value_error(
      f"{caller[argument]} has shape {array.shape} but the result has {features} features. "
      f"Give it shape ({features},), or pass a scalar."
    )
  return array


def zero_points(
  caller: Caller,
  x: jax.Array,
  w: jax.Array,
  x_zero: Any,
  w_zero: Any,
  features: Size,
  dtype: np.dtype,
) -> tuple[jax.Array, jax.Array]:
  """The input's zero point as a scalar and the kernel's as a vector, both of `dtype`."""
  x_zero = _zero_point(caller, "x_zero_point", x_zero, x, w, dtype)
  w_zero = _zero_point(caller, "w_zero_point", w_zero, x, w, dtype)
  if x_zero.shape not in ((), (1,)):
    raise caller.value_error(
      f"{caller['x_zero_point']} must be a scalar, got shape {x_zero.shape}."
    )
  w_zero = per_feature(caller, "w_zero_point", w_zero, features)
  return x_zero.reshape(()), jnp.broadcast_to(w_zero, (features,))


def _zero_point(
  caller: Caller, argument: str, value: Any, x: jax.Array, w: jax.Array, dtype: np.dtype
) -> jax.Array:
  if value is None:
    return jnp.zeros((), dtype)
  if not (is_integer(x.dtype) and is_integer(w.dtype)):
    raise caller.type_error(
      f"{caller[argument]} is for integer operands, but {caller['x']} is {x.dtype} and "
      f"{caller['w']} is {w.dtype}. Subtract it yourself, or pass the quantized integers."
    )
  if not isinstance(value, jax.Array) and (
    is_sequence(value) or isinstance(value, int | np.integer)
  ):
    value = np.asarray(value)
    if value.dtype.kind in "iuO" and np.any(abs(value.astype(object)) >= 2**31):
      raise caller.value_error(f"{caller[argument]}={value} does not fit int32.")
  array = caller.array(argument, value)
  if not is_integer(array.dtype):
    raise caller.type_error(f"{caller[argument]} must be an integer, got {array.dtype}: {value}.")
  return array.astype(dtype)


def _parse(caller: Caller, preferred: Any) -> np.dtype:
  try:
    dtype = jax.dtypes.canonicalize_dtype(np.dtype(preferred))
  except TypeError:
    dtype = np.dtype(object)
  if not (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_):
    raise caller.type_error(f"preferred_element_type must be a numeric dtype, got {preferred!r}.")
  return dtype


def _kind(dtype: Any) -> int:
  """Each kind of number can stand for the kinds before it."""
  kinds = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
  return next(i for i, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind))
