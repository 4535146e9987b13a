"""Integers that have more digits than a float holds, and their sums with fractions.

An integer type wraps, but keeps the low digits of any sum of products. A float keeps the high ones.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from im2jax._src.windows.dtypes import is_integer, library_of


def is_whole(dtype: Any) -> bool:
  return is_integer(dtype) or dtype == np.bool_


def wide_type(*dtypes: np.dtype) -> np.dtype:
  """The signed type, of at least 32 bits, that is as wide as the widest integer in `dtypes`."""
  return np.dtype(f"int{8 * max([4, *(t.itemsize for t in dtypes if is_integer(t))])}")


def wrapped(value: Any, dtype: np.dtype) -> Any:
  """Truncates `value` and wraps it into the integer `dtype`. XLA's conversion would saturate."""
  if isinstance(value, int):
    return np.uint64(value % 2**64).astype(dtype)
  xp = library_of(value)
  if is_whole((value := xp.asarray(value)).dtype):
    return value.astype(dtype)
  if value.dtype.itemsize < 4:
    value = value.astype(np.float32)
  bits, size = 8 * wide_type(dtype).itemsize, xp.where(xp.isfinite(value), abs(value), 0)
  low = (size - xp.floor(size * 2.0**-bits) * 2.0**bits).astype(f"uint{bits}")
  return xp.where(value < 0, xp.negative(low), low).astype(dtype)


def fraction_of(value: Any) -> Any:
  """What `wrapped` cuts off, with the value's sign."""
  xp = library_of(value)
  if isinstance(value, int) or is_whole((value := xp.asarray(value)).dtype):
    return np.zeros(np.shape(value))
  value = xp.where(xp.isfinite(value), value, 0)
  return value - xp.trunc(value)


def truncated(whole: jax.Array, rest: jax.Array, rough: jax.Array | None = None) -> jax.Array:
  """`whole + rest` without its fraction. `rough` is that sum as a float, if `whole` may wrap."""
  floor = jnp.floor(rest)
  y = whole + wrapped(floor, whole.dtype)
  # Of the negative sums, only those above -1 have an unsigned result that fits.
  is_negative = y < 0 if whole.dtype.kind == "i" else ~y == 0
  is_negative = is_negative if rough is None else rough < 0
  return y + (is_negative & (rest != floor)).astype(y.dtype)


def split(value: Any, real: np.dtype) -> tuple[Any, Any]:
  """Splits `value` into a high and a low part of the float type `real`, which add up to it.

  For integers as wide as `real`, differences between such parts are exact too.
  """
  unit = 2 ** (8 * real.itemsize - 1 - jnp.finfo(real).nmant)
  return tuple(
    library_of(part).asarray(part, real) for part in (value - value % unit, value % unit)
  )
