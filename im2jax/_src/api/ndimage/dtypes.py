"""Converts between types as SciPy does."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from im2jax._src.ops.filters import integers
from im2jax._src.windows.dtypes import is_integer


def convert(y: Any, dtype: np.dtype) -> jax.Array:
  """Casts to `dtype`. A cast to integers truncates and wraps, and one to bool goes via uint8."""
  if not integers.is_whole(dtype):
    return jnp.asarray(y, dtype) if isinstance(y, int | float) else jnp.asarray(y).astype(dtype)
  return jnp.asarray(integers.wrapped(y, number_type(dtype))).astype(dtype)


def clipped(value: Any, dtype: np.dtype) -> jax.Array:
  """Casts a scalar to the integer type `dtype`, truncating it and clipping it to that range."""
  low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
  if not isinstance(value, jax.core.Tracer):
    return convert(min(max(value, low), high), dtype)
  if is_integer(value.dtype):
    value = value.clip(max(low, np.iinfo(value.dtype).min), min(high, np.iinfo(value.dtype).max))
  return value.astype(dtype)  # XLA saturates floats.


def number_type(dtype: np.dtype) -> np.dtype:
  return np.dtype(np.uint8) if dtype == np.bool_ else dtype


def float_type(*dtypes: np.dtype) -> np.dtype:
  """The float or complex type to compute in: 32-bit, unless x64 is on and some type needs 64."""
  is_wide = any(t.itemsize > (8 if t.kind == "c" else 2 if is_integer(t) else 4) for t in dtypes)
  kind = np.complex64 if any(t.kind == "c" for t in dtypes) else np.float32
  return jax.dtypes.canonicalize_dtype(np.promote_types(kind, np.float64) if is_wide else kind)


def exact_up_to(real: np.dtype) -> int:
  """The bound up to which the float type `real` holds every integer exactly."""
  return 2 ** (jnp.finfo(real).nmant + 1)


def largest_of(dtype: np.dtype) -> float:
  """The greatest magnitude of an integer type or bool."""
  if not integers.is_whole(dtype):
    return math.inf
  return 1 if dtype == np.bool_ else max(np.iinfo(dtype).max, -np.iinfo(dtype).min)
