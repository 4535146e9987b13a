"""Divides sums by their counts, so that the mean of equal whole numbers is that number.

A GPU's division is approximate, and XLA multiplies by the rounded reciprocal of a constant.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp

from im2jax._src.jax_compat import derivatives, experiments, primitives


def mean_of(sums: jax.Array, counts: jax.Array) -> jax.Array:
  """`sums / counts`, which have one rank. It is a primitive, so that JAX can transpose it."""
  return _mean_p.bind(sums, counts.astype(sums.dtype))


def quotient(sums: jax.Array, counts: jax.Array, scale: float = 1.0) -> jax.Array:
  """`sums / counts`, exactly wherever that times `scale`, a power of two, is a whole number."""
  if jnp.iscomplexobj(sums):
    return lax.complex(*(quotient(part, counts.real, scale) for part in (sums.real, sums.imag)))
  rough = sums / counts
  whole = jnp.round(rough * scale) * (1 / scale)
  return jnp.where(whole * counts == sums, whole, rough)


def _batch(operands: Sequence[jax.Array], axes: Sequence[int | None]) -> Any:
  return mean_of(*jax.vmap(lambda *operands: operands, tuple(axes))(*operands))


_mean_p = primitives.define(
  "im2jax_mean",
  lambda sums, counts: sums.update(shape=lax.broadcast_shapes(sums.shape, counts.shape)),
  lambda target, *operands: quotient(*operands),
  _batch,
)
derivatives.define_linear_in_first(_mean_p, adjoint=_mean_p)
experiments.treat_as_expansion(_mean_p, lax.div)
experiments.treat_as_copy(_mean_p)
