"""The result type of `conv` and related functions, and checks of biases and zero points."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from im2jax._src.arguments.caller import Caller
from im2jax._src.jax_compat import sources
from im2jax._src.windows.dtypes import is_integer, is_narrow_integer
from im2jax._src.windows.sizes import Size


def result_type(
  caller: Caller, x: jax.Array, w: jax.Array, bias: jax.Array | None, preferred: Any
) -> np.dtype:
  given = {"x": x, "w": w} | ({} if bias is None else {"bias": bias})
  if preferred is not None:
    result = _parse(caller, preferred)
    check_holds(caller, caller["preferred_element_type"], result, given)
    return result
  both_bool = x.dtype == w.dtype == np.bool_
  if not both_bool and all(is_narrow_integer(a.dtype) or a.dtype == np.bool_ for a in (x, w)):
    result = np.dtype(np.int32)
  else:
    result = _promoted(caller, given, x, w)
  if is_narrow_integer(result):  # A weakly typed int32 gives way to the other operand's type.
    result = np.dtype(np.int32)
  if bias is None:
    return result
  if _kind(result) < _kind(np.float32) <= _kind(bias.dtype):
    raise caller.type_error(
      f"{caller['bias']} is {bias.dtype} but the convolution of {x.dtype} and {w.dtype} is exact "
      f"{result}. Pass an integer bias, or scale the result and add the bias afterwards."
    )
  return _promoted(caller, given, result, bias)


def check_holds(
  caller: Caller, subject: str, result: np.dtype, operands: Mapping[str, jax.Array]
) -> None:
  """Refuses a result type that would drop fractions or imaginary parts."""
  for name, array in operands.items():
    if _kind(array.dtype) > _kind(result):
      raise caller.type_error(
        f"{subject} is {result}, which cannot hold the {array.dtype} values of {caller[name]}. "
        f"Make it {array.dtype}, or convert {caller[name]} first."
      )


def per_feature(caller: Caller, argument: str, value: Any, features: Size) -> jax.Array:
  """Checks a scalar, or a vector with one entry for each output feature."""
  array = caller.vector(argument, value)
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
  # Checked before the conversion to an array, which wraps what does not fit.
  items = np.ravel(value).tolist() if isinstance(value, np.ndarray) else jax.tree.leaves(value)
  if any(isinstance(n, int | np.integer) and not -(2**31) <= int(n) < 2**31 for n in items):
    raise caller.value_error(f"{caller[argument]}={value} does not fit int32.")
  array = caller.vector(argument, value)
  if not is_integer(array.dtype):
    raise caller.type_error(f"{caller[argument]} must be an integer, got {array.dtype}: {value}.")
  return array.astype(dtype)


def _promoted(caller: Caller, given: Mapping[str, jax.Array], *types: Any) -> np.dtype:
  """The common type of `types`. These functions promise to promote, even in JAX's strict mode."""
  try:
    with jax.numpy_dtype_promotion("standard"):
      return jnp.result_type(*types)
  except ValueError:  # JAX never promotes float8 and the like.
    found = ", ".join(f"{caller[name]} is {array.dtype}" for name, array in given.items())
    raise caller.type_error(
      f"{found}, and these have no common type. Convert them to one with astype."
    ) from None


def _parse(caller: Caller, preferred: Any) -> np.dtype:
  try:
    dtype = jax.dtypes.canonicalize_dtype(np.dtype(preferred))
  except (TypeError, ValueError):
    dtype = np.dtype(object)
  if not (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_):
    raise caller.type_error(f"preferred_element_type must be a numeric dtype, got {preferred!r}.")
  if is_integer(dtype) and preferred is not int and dtype != np.dtype(preferred):
    sources.warn(
      f"{caller.function}: {np.dtype(preferred)} needs jax_enable_x64, so this result is {dtype}, "
      "and large sums wrap.",
      UserWarning,
    )
  return dtype


def _kind(dtype: Any) -> int:
  """0 for bool, 1 for integers, 2 for floats and 3 for complex: each can hold the lower kinds."""
  kinds = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
  return next(i for i, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind))
