"""The types in which a convolution multiplies and accumulates."""

import dataclasses
from typing import Any, Self

import jax
from jax import lax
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


@dataclasses.dataclass(frozen=True)
class Numerics:
  """The types of one convolution, from its operands to its result."""

  operand: np.dtype
  column: np.dtype
  accumulator: np.dtype
  result: np.dtype
  precision: Any

  @classmethod
  def of(cls, operand: Any, result: Any, precision: Any, platform: str) -> Self:
    operand, accumulator = np.dtype(operand), accumulator_of(result)
    # Matrix units take half precision as it is. XLA:CPU is faster when it is widened first.
    half = operand in (jnp.bfloat16, jnp.float16) and platform != "cpu"
    narrow = accumulator == (np.float32 if half else np.int32) and (half or operand == np.int8)
    if precision is None:
      precision = lax.Precision.DEFAULT
    elif isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
      precision = lax.Precision.HIGHEST  # Convolutions ignore presets, and einsum may refuse them.
    return cls(
      operand, operand if narrow else accumulator, accumulator, np.dtype(result), precision
    )

  def einsum(self, subscripts: str, *operands: jax.Array) -> jax.Array:
    return jnp.einsum(
      subscripts,
      *(operand.astype(self.column) for operand in operands),
      precision=self.precision,
      preferred_element_type=self.accumulator,
    )
