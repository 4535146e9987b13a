"""Finds the pixels of a mask that seeds can reach, in time that hardly depends on the picture."""

from collections.abc import Sequence
import dataclasses
import math
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat import primitives
from im2jax._src.ndimage import filtering, selection
from im2jax._src.ndimage.filtering import Footprint
from im2jax._src.target import Target

_TRUSTED: dict[str, Any] = dict(mode="promise_in_bounds", wrap_negative_indices=False)
_NO_LABEL = np.int32(2**31 - 1)
# The search takes this many pixels from its queue in each step.
_BATCH = 256


def flood(seeds: jax.Array, mask: jax.Array, footprint: Footprint) -> jax.Array:
  """The pixels of `mask` that dilations of `seeds` reach. `footprint` must include its centre."""
  return _flood_p.bind(seeds & mask, mask, footprint=footprint)


def _expand(_: Target, seeds: jax.Array, mask: jax.Array, *, footprint: Footprint) -> jax.Array:
  offsets = np.subtract(footprint.taps, [low for low, _ in footprint.sides])
  if np.array_equal(offsets, -offsets[::-1]):
    return _by_components(seeds, mask, footprint)
  return _by_search(seeds, mask, footprint, offsets)


def _by_components(seeds: jax.Array, mask: jax.Array, footprint: Footprint) -> jax.Array:
  """Labels connected components, as Shiloach and Vishkin do. The seeds share the label 0.

  Labels form trees, in which entry `i + 1` is the parent of pixel `i`. Each round hangs a tree
  under the least label that touches it, and then flattens the trees. Two rounds halve their number.
  """

  def least_around(parents: jax.Array) -> tuple[jax.Array, jax.Array]:
    labels = jnp.where(mask, parents[1:].reshape(mask.shape), _NO_LABEL)
    least = filtering.apply(selection.extreme(is_max=False), footprint, labels, _NO_LABEL)
    return parents, jnp.where(mask, least, 0).ravel()

  def can_spread(state: tuple[jax.Array, jax.Array]) -> jax.Array:
    parents, least = state
    return jnp.any((least == 0) & (parents[1:] != 0))

  def merge(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    parents, least = state
    return least_around(_flattened(parents.at[parents[1:]].min(least, **_TRUSTED)))

  own = lax.iota(np.int32, mask.size) + 1
  start = jnp.pad(jnp.where((mask & ~seeds).ravel(), own, 0), (1, 0))
  parents, _ = lax.while_loop(can_spread, merge, least_around(start))
  return mask & (parents[1:].reshape(mask.shape) == 0)


def _flattened(parents: jax.Array) -> jax.Array:
  """Points each entry at its root, by pointer jumping."""

  def jump(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    near = state[0].at[state[0]].get(**_TRUSTED)
    far = near.at[near].get(**_TRUSTED)
    return far, jnp.any(far != near)

  return lax.while_loop(
    lambda state: state[1], jump, (parents, lax.full_like(parents, 1, bool, ()))
  )[0]


def _by_search(
  seeds: jax.Array, mask: jax.Array, footprint: Footprint, offsets: np.ndarray
) -> jax.Array:
  """A breadth-first search, for a footprint whose steps cannot all be reversed."""
  sides = [pair[::-1] for pair in footprint.sides]  # No step leaves the padded image.
  seeds, is_open = (jnp.pad(image, sides) for image in (seeds, mask & ~seeds))
  size, strides = seeds.size, [math.prod(seeds.shape[i + 1 :]) for i in range(seeds.ndim)]
  steps = -(jnp.asarray(offsets[offsets.any(1)], np.int32) * jnp.array(strides)[None]).sum(1)

  def pushed(queue: jax.Array, end: jax.Array, pixels: jax.Array, chosen: jax.Array) -> Any:
    ends = end + chosen.cumsum(dtype=np.int32)
    return queue.at[jnp.where(chosen, ends - 1, queue.shape[0])].set(pixels, mode="drop"), ends[-1]

  def visit(state: Any) -> Any:
    start, queue, end, is_open = state
    pixels, is_waiting = lax.dynamic_slice_in_dim(queue, start, _BATCH), slots < end - start

    def move(state: Any, step: jax.Array) -> Any:
      queue, end, is_open, reached, is_new = state
      is_open = is_open.at[jnp.where(is_new, reached, size)].set(False, mode="drop")
      queue, end = pushed(queue, end, reached, is_new)
      reached = (pixels + step).astype(np.int32)
      return (queue, end, is_open, reached, is_waiting & is_open.at[reached].get(mode="clip")), None

    # Each move writes what the one before it has read, so that XLA updates the arrays in place.
    first = queue, end, is_open, pixels, jnp.zeros_like(is_waiting)
    return jnp.minimum(start + _BATCH, end), *lax.scan(move, first, jnp.pad(steps, (0, 1)))[0][:3]

  slots, zero = lax.iota(np.int32, _BATCH), lax.full_like(seeds, 0, np.int32, ())
  queue = lax.full_like(zero, 0, shape=[size + _BATCH])
  state = zero, *pushed(queue, zero, lax.iota(np.int32, size), seeds.ravel()), is_open.ravel()
  is_open = lax.while_loop(lambda state: state[0] < state[2], visit, state)[3].reshape(seeds.shape)
  return mask & ~lax.pad(is_open, False, [(-low, -high, 0) for low, high in sides])


def _batch(operands: Sequence[jax.Array], axes: Any, *, footprint: Footprint) -> jax.Array:
  """A batch is one more axis. A loop under `vmap` would copy all its arrays in each step."""
  wider = dataclasses.replace(footprint, sides=((0, 0), *footprint.sides))
  seeds, mask = jax.vmap(lambda *operands: operands, axes)(*operands)
  return flood(seeds, mask, wider)


_flood_p = primitives.define("im2jax_flood", lambda seeds, *_, **__: seeds, _expand, _batch)
