"""Kinds of element types, and the types in which windows are added up."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

WIDE_TYPES = (np.float64, np.int64, np.uint64, np.complex128)


def is_integer(dtype: Any) -> bool:
  return jnp.issubdtype(dtype, jnp.integer)


def is_narrow_integer(dtype: Any) -> bool:
  return is_integer(dtype) and np.dtype(dtype).itemsize <= 2


def library_of(value: Any) -> Any:
  """`jnp` for a JAX array, and otherwise `np`, so that host values keep their 64 bits."""
  return jnp if isinstance(value, jax.Array) else np


def has_zero(dtype: Any) -> bool:
  return dtype != jnp.float8_e8m0fnu


def accumulator_of(result: Any) -> np.dtype:
  """The type in which to add up terms, for a result that is rounded or wrapped once."""
  if np.dtype(result).itemsize >= 4:
    return np.dtype(result)
  # A float32 sum of zeros and ones is zero only if every term is, which gives bool its OR.
  return np.dtype(np.int32 if is_integer(result) else np.float32)


def widened(x: jax.Array) -> jax.Array:
  """A narrow float as float32, and anything else as it is."""
  return x.astype(accumulator_of(x.dtype)) if jnp.issubdtype(x.dtype, jnp.floating) else x


def carrier_of(dtype: np.dtype) -> np.dtype:
  """The type to copy `dtype` as. XLA may widen narrow floats to move them, which changes NaNs."""
  narrow = jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits in (8, 16)
  return np.dtype(f"uint{8 * dtype.itemsize}") if narrow else dtype


def wide_enough_for(*types: Any) -> contextlib.AbstractContextManager[Any]:
  """Turns 64-bit types on if an array has one: it may come from a `jax.enable_x64` block."""
  is_wide = any(t.dtype in WIDE_TYPES for t in types)
  return jax.enable_x64(True) if is_wide else contextlib.nullcontext()


def extreme_of(dtype: Any, greatest: bool) -> Any:
  """The greatest or the least value of a type, which is an infinity if it has one."""
  if dtype == np.bool_:
    return greatest
  if not is_integer(dtype) and np.isinf(infinity := np.array(np.inf).astype(dtype)):
    return infinity if greatest else -infinity
  info = jnp.iinfo(dtype) if is_integer(dtype) else jnp.finfo(dtype)
  return np.array(info.max if greatest else info.min, dtype)
