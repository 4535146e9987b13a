"""The types in which a convolution multiplies and accumulates."""

import dataclasses
from typing import Any, Self

from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.windows.dtypes import accumulator_of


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
    # Accelerators multiply narrow operands directly. On XLA:CPU it is faster to widen floats first.
    half = operand in (jnp.bfloat16, jnp.float16) and platform != "cpu"
    if operand == np.int8:
      narrow = accumulator == np.int32 or (accumulator == np.float32 and platform != "cpu")
    else:
      narrow = half and accumulator == np.float32
    if precision is None or isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
      precision = lax.Precision.DEFAULT  # lax's convolution ignores a dot algorithm.
    return cls(
      operand, operand if narrow else accumulator, accumulator, np.dtype(result), precision
    )
