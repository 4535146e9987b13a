"""Rewrites a convolution with zero points, or with unequal integer types, into plain ones."""

from collections.abc import Callable
import functools
import operator
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat import fusion
from im2jax._src.target import Target
from im2jax._src.windows import blocks
from im2jax._src.windows.geometry import Geometry
from im2jax._src.windows.sizes import is_static

Convolve = Callable[[jax.Array, jax.Array], jax.Array]

# The int8 matrix product is several times faster than int32's, and its correction terms cost
# about as much as a few more channels and features.
MIN_NARROW_WIDTH = 8
_SLICES = 8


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
  target: Target | None,
  known: tuple[int | None, int | None],
  x: jax.Array,
  w: jax.Array,
  x_zero: jax.Array,
  w_zero: jax.Array,
) -> jax.Array:
  """`plain(x - x_zero, w - w_zero)`. The zero points have the result's type; `w_zero` is 1-D.

  `known` has their values, where those are known. `target` is None until lowering.
  """
  dtype = x_zero.dtype
  lhs, rhs, out = geometry.layout
  if contraction_type(geometry, x.dtype, w.dtype, dtype) == dtype:
    return plain(*centred(geometry, x, w, x_zero, w_zero))

  # sum((x - a)(w - b)) = sum(x w) - b sum(x) - a sum(w - b), each over the taps inside the image.
  # The last two add up their channels first, which leaves convolutions of one channel per group.
  has_a, has_b = (n != 128 * (v.dtype == np.uint8) for n, v in zip(known, (x, w), strict=True))
  (x, x_zero), (w, w_zero), groups = _signed(x, x_zero), _signed(w, w_zero), geometry.groups
  corrections = []
  if has_b:
    by_group = x.reshape(*x.shape[: lhs[1]], groups, geometry.channels, *x.shape[lhs[1] + 1 :])
    box = jnp.ones(_resized(w.shape, {rhs[0]: groups, rhs[1]: 1}), dtype)
    sums = jnp.repeat(
      plain(_sum(by_group, lhs[1] + 1, target), box), geometry.features, axis=out[1]
    )
    corrections.append(lax.broadcast_in_dim(w_zero, sums.shape, out[1:2]) * sums)
  if has_a:
    # The barrier stops XLA from constant-folding this sum of the kernel, which would take seconds.
    sums = lax.expand_dims(_sum(lax.optimization_barrier(w), rhs[1], target), rhs[1:2])
    sums -= lax.broadcast_in_dim(w_zero * geometry.channels, sums.shape, rhs[:1])
    inside = jnp.ones(_resized(x.shape, {lhs[0]: 1, lhs[1]: groups}), dtype)
    corrections.append(plain(inside, x_zero * sums))
  return functools.reduce(operator.sub, corrections, plain(x, w))


def centred(
  geometry: Geometry, x: jax.Array, w: jax.Array, x_zero: jax.Array, w_zero: jax.Array
) -> tuple[jax.Array, jax.Array]:
  """The operands less their zero points, in the result's type."""
  w_zero = lax.broadcast_in_dim(w_zero, w.shape, geometry.layout.rhs_spec[:1])
  return x.astype(x_zero.dtype) - x_zero, w.astype(x_zero.dtype) - w_zero


def _sum(values: jax.Array, axis: int, target: Target | None) -> jax.Array:
  """The int32 sum over `axis`.

  XLA:CPU stores the input of a reduction, so slices are first added elementwise to make it smaller.
  """
  size = values.shape[axis]
  step = size // _SLICES if is_static(size) else 0
  cut = functools.partial(lax.slice_in_dim, values, axis=axis)
  total = cut(_SLICES * step, None).sum(axis, dtype=np.int32)

  def shrink() -> jax.Array:
    return blocks.total([cut(i * step, (i + 1) * step).astype(np.int32) for i in range(_SLICES)])

  if not step:
    return total
  # Fused into the reduction, the additions would not be vectorised.
  return total + (fusion.unfused(shrink, target) if target else shrink()).sum(axis, dtype=np.int32)


def _signed(values: jax.Array, zero: jax.Array) -> tuple[jax.Array, jax.Array]:
  """Shifts uint8 values and their zero point alike, into int8."""
  if values.dtype == np.int8:
    return values, zero
  return lax.bitcast_convert_type(values ^ np.uint8(128), np.int8), zero - 128


def _resized(shape: tuple[int, ...], sizes: dict[int, int]) -> list[int]:
  return [sizes.get(axis, size) for axis, size in enumerate(shape)]
