"""Kinds of element types, and the types in which windows are added up."""

from typing import Any

import jax.numpy as jnp
import numpy as np


def is_integer(dtype: Any) -> bool:
  return jnp.issubdtype(dtype, jnp.integer)


def is_narrow_integer(dtype: Any) -> bool:
  return is_integer(dtype) and np.dtype(dtype).itemsize <= 2


def accumulator_of(result: Any) -> np.dtype:
  """The type in which to add up terms, for a result that is rounded or wrapped once."""
  if np.dtype(result).itemsize >= 4:
    return np.dtype(result)
  # A float32 sum of zeros and ones is zero only if every term is, which gives bool its OR.
  return np.dtype(np.int32 if is_integer(result) else np.float32)
