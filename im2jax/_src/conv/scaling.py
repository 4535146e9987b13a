"""Keeps the values inside FFT and Winograd in range, by exact scaling with powers of two.

Their transforms are far larger than the operands, and would overflow where a direct sum does not.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from im2jax._src.conv.problem import Problem


def exponent_of(problem: Problem, x: jax.Array, axes: Sequence[int]) -> jax.Array:
  """The binary exponent of the largest magnitude over `axes`, which are kept with size 1."""
  sizes = jnp.maximum(abs(x.real), abs(x.imag)) if jnp.iscomplexobj(x) else abs(x)
  largest, limit = jax.lax.stop_gradient(sizes).max(axes, keepdims=True), -jnp.finfo(x.dtype).minexp
  # Fused into its readers, this would be computed again for each element.
  return problem.unfused(lambda: jnp.frexp(largest)[1].clip(-limit, limit))


def scaled_down(x: jax.Array, exponent: jax.Array) -> jax.Array:
  return x * _power_of_two(-exponent, x.dtype)


def scaled_up(y: jax.Array, exponent: jax.Array) -> jax.Array:
  """`y * 2**exponent`, in two steps: for a sum of two exponents, the power may be out of range."""
  half = exponent >> 1
  return y * _power_of_two(half, y.dtype) * _power_of_two(exponent - half, y.dtype)


def _power_of_two(exponent: jax.Array, dtype: jnp.dtype) -> jax.Array:
  """`2**exponent`, built from its bits, because XLA's `exp2` is not exact."""
  info = jnp.finfo(dtype)
  bits = (exponent + (info.maxexp - 1)).astype(f"uint{info.bits}") << info.nmant
  return bits.view(info.dtype).astype(dtype)
