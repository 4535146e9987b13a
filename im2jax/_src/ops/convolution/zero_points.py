"""Rewrites a convolution with zero points, or with unequal integer types, into plain ones."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.windows.geometry import Geometry

Convolve = Callable[[jax.Array, jax.Array], jax.Array]

# The int8 matrix product is several times faster than int32's, and its correction terms cost
# about as much as a few more channels and features.
MIN_NARROW_WIDTH = 8


def contraction_type(geometry: Geometry, x_dtype: Any, w_dtype: Any, result: Any) -> np.dtype:
  """The type of both operands in the main convolution."""
  eight_bit = all(dtype in (np.int8, np.uint8) for dtype in (x_dtype, w_dtype))
  wide_enough = all(
    jax.export.is_symbolic_dim(size) or size >= MIN_NARROW_WIDTH
    for size in (geometry.channels * geometry.taps, geometry.features)
  )
  return np.dtype(np.int8 if eight_bit and wide_enough and result == np.int32 else result)


def convolve(
  geometry: Geometry,
  plain: Convolve,
  x: jax.Array,
  w: jax.Array,
  x_zero: jax.Array,
  w_zero: jax.Array,
) -> jax.Array:
  """`plain(x - x_zero, w - w_zero)`. The zero points have the result's type; `w_zero` is 1-D."""
  dtype = x_zero.dtype
  lhs, rhs, out = geometry.layout

  def centered(w: jax.Array, w_zero: jax.Array) -> jax.Array:
    return w.astype(dtype) - lax.broadcast_in_dim(w_zero, w.shape, rhs[:1])

  if contraction_type(geometry, x.dtype, w.dtype, dtype) == dtype:
    return plain(x.astype(dtype) - x_zero, centered(w, w_zero))

  # sum((x - a)(w - b)) = sum(x w) - b sum(x) - a sum(w - b), each over the taps inside the image.
  # The last two add up their channels first, which leaves convolutions of one channel per group.
  (x, x_zero), (w, w_zero) = _signed(x, x_zero), _signed(w, w_zero)
  groups = geometry.groups
  by_group = x.reshape(*x.shape[: lhs[1]], groups, geometry.channels, *x.shape[lhs[1] + 1 :])
  x_sums = by_group.sum(lhs[1] + 1, dtype=dtype)
  box = jnp.ones(_resized(w.shape, {rhs[0]: groups, rhs[1]: 1}), dtype)
  window_sums = jnp.repeat(plain(x_sums, box), geometry.features, axis=out[1])
  inside = jnp.ones(_resized(x_sums.shape, {lhs[0]: 1}), dtype)
  kernel_sums = plain(inside, centered(w, w_zero).sum(rhs[1], dtype=dtype, keepdims=True))
  w_zero = lax.broadcast_in_dim(w_zero, window_sums.shape, out[1:2])
  return plain(x, w) - w_zero * window_sums - x_zero * kernel_sums


def _signed(values: jax.Array, zero: jax.Array) -> tuple[jax.Array, jax.Array]:
  """Shifts uint8 values and their zero point alike, into int8."""
  if values.dtype == np.int8:
    return values, zero
  return lax.bitcast_convert_type(values ^ np.uint8(128), np.int8), zero - 128


def _resized(shape: tuple[int, ...], sizes: dict[int, int]) -> list[int]:
  return [sizes.get(axis, size) for axis, size in enumerate(shape)]
