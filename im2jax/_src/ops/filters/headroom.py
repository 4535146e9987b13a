"""Keeps sums of the largest floats, which often mark missing data, from overflowing on the way.

The operands are divided by a power of two, which changes no digit, and the sum is then rescaled.
"""

from collections.abc import Sequence
import math
from typing import Any

import jax
import jax.numpy as jnp

from im2jax._src.jax_compat import derivatives, experiments, primitives
from im2jax._src.target import Target

# Scaling down flushes the smallest floats to zero, so it goes no further than this.
_MAX_EXPONENT = 24
# A sum that exceeds the largest float by less than this fraction is treated as rounding error.
_ROUNDING = 2.0**-13


def factor_for(gain: float) -> float:
  """A power of two above `gain`, the ratio of the largest partial sum to the largest operand."""
  return 2.0 ** min(math.frexp(max(gain, 0.5) * (1 + _ROUNDING))[1], _MAX_EXPONENT)


def rescaled(x: jax.Array, factor: float = 1.0, divisor: int = 1) -> jax.Array:
  """`x / divisor * factor`, which rounds once, and does not overflow by a rounding error."""
  return _rescale_p.bind(x, factor=factor, divisor=divisor)


def _expand(target: Target, x: jax.Array, *, factor: float, divisor: int) -> jax.Array:
  if jnp.iscomplexobj(x):
    parts = (_expand(target, part, factor=factor, divisor=divisor) for part in (x.real, x.imag))
    return jax.lax.complex(*parts)
  if divisor != 1:
    # Given one number for the whole array, XLA would multiply by its rounded reciprocal.
    x /= jnp.where(jnp.isnan(x), 1, divisor).astype(x.dtype)
  limit = float(jnp.finfo(x.dtype).max) / factor
  return jnp.where(abs(x) / (1 + _ROUNDING) < limit, x.clip(-limit, limit), x) * factor


def _batch(operands: Sequence[jax.Array], axes: Sequence[int], **params: Any) -> jax.Array:
  return rescaled(jnp.moveaxis(operands[0], axes[0], 0), **params)


# A primitive, so that a filter stays linear in JAX's eyes and can be transposed.
_rescale_p = primitives.define("im2jax_rescale_sum", lambda x, **_: x, _expand, _batch)
derivatives.define_linear(_rescale_p, lambda cotangent, _, **params: rescaled(cotangent, **params))
experiments.treat_as_linear(_rescale_p)
experiments.treat_as_copy(_rescale_p)
