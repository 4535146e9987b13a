"""Repeated maxima of bools, which are all that binary morphology needs."""

import functools

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat import fusion
from im2jax._src.jax_compat.primitives import default_target, in_auto_mode
from im2jax._src.ops.filters import order, primitives
from im2jax._src.ops.filters.footprint import Footprint


def spread(
  x: jax.Array, mask: jax.Array | None, border: jax.Array, footprint: Footprint, iterations: int
) -> jax.Array:
  """Dilates `x` within `mask`, `iterations` times, or until nothing changes if that is 0."""

  def step(x: jax.Array) -> jax.Array:
    y = x & bool(footprint.taps)
    if footprint.taps and x.ndim:
      operands = x.astype(np.uint8), border.astype(np.uint8)
      y = primitives.apply(order.extreme(is_max=True), footprint, *operands) != 0
    return y if mask is None else jnp.where(mask, y, x)

  def far_step(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    flood = in_auto_mode(functools.partial(_flood, footprint), jax.typeof(x))
    before = flood(state[1], jnp.ones_like(x) if mask is None else mask)
    return before, step(before)

  if iterations:
    return lax.fori_loop(0, iterations, lambda _, x: step(x), x) if iterations > 1 else step(x)
  return lax.while_loop(lambda state: jnp.any(state[0] != state[1]), far_step, (x, step(x)))[1]


def _flood(footprint: Footprint, x: jax.Array, mask: jax.Array) -> jax.Array:
  """Spreads True along each axis with one scan per direction, in place of many single steps."""
  centre = tuple(low for low, _ in footprint.sides)

  def sweep(reached: jax.Array, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    return (row[0] | (reached & row[1]),) * 2

  # Without the centre tap a True pixel can turn False again, so steps cannot be reordered.
  for axis in range(x.ndim if centre in footprint.taps else 0):
    rows, gates = _moved(x, axis, 0), _moved(mask, axis, 0)
    for side in (-1, 1):
      if tuple(low + side * (i == axis) for i, low in enumerate(centre)) in footprint.taps:
        rows = lax.scan(sweep, jnp.zeros_like(rows[0]), (rows, gates), reverse=side > 0)[1]
    x = _moved(rows, 0, axis)
  return x


def _moved(x: jax.Array, source: int, target: int) -> jax.Array:
  """`jnp.moveaxis`, unfused. If fused, it would make the neighbouring operations' reads strided."""
  device = default_target(jax.typeof(x), sees_shards=False)
  moved = jnp.moveaxis(x, source, target)
  # Flat, or XLA would give the loop around it the transposed layout.
  return x if source == target else fusion.unfused(moved.ravel, device).reshape(moved.shape)
