"""Applies any function of a window's values: fused if it can be unrolled, and else in tiles."""

from collections.abc import Callable, Sequence
import contextlib
import functools
import math
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat import jaxprs, unrolling
from im2jax._src.ops.filters.footprint import MAX_UNROLLED, Tap, Views
from im2jax._src.windows.sizes import ceil_div

_TILE_BYTES = 2**22


def apply(
  views: Views, taps: Sequence[Tap], function: Callable[[jax.Array], jax.Array]
) -> jax.Array:
  """`function` takes a window's values to a scalar."""
  jaxpr, constants = _traced(function, views, len(taps))
  # Constants that are not traced stay known, and so can serve as indices.
  traced, refill = jaxprs.split_leaves(constants, jax.core.Tracer)

  def in_tiles(views: Views, traced: Sequence[Any]) -> jax.Array:
    return _in_tiles(taps, jaxpr, views, refill(traced))

  @jax.custom_jvp
  def filtered(views: Views, traced: Sequence[Any]) -> jax.Array:
    if len(taps) <= MAX_UNROLLED:
      with contextlib.suppress(unrolling.Unsupported):
        return views.fuse(taps, functools.partial(unrolling.evaluate, jaxpr, refill(traced)))
    return in_tiles(views, traced)

  # Tiles keep the function's own derivative rules, and store nothing for each tap.
  filtered.defjvp(
    lambda primals, tangents: (filtered(*primals), jax.jvp(in_tiles, primals, tangents)[1])
  )
  return filtered(views, traced)


def _traced(function: Callable[..., jax.Array], views: Views, count: int) -> tuple[Any, list[Any]]:
  # In a `shard_map`, the window must vary over the devices as the image does.
  window = lax.full_like(views.padded, 0, shape=(count,))
  closed = jax.make_jaxpr(lambda v: function(v))(window)
  return closed.jaxpr, closed.consts


def _in_tiles(taps: Sequence[Tap], jaxpr: Any, views: Views, constants: Sequence[Any]) -> jax.Array:
  pixels, flat = math.prod(views.shape), views.padded.ravel()
  largest = max(len(taps), jaxprs.largest_array(jaxpr))
  # Each step of the gradient adds up a whole image, so a tile is no smaller than that.
  tile = max(_TILE_BYTES // flat.dtype.itemsize, flat.size) // largest
  steps = ceil_div(pixels, max(1, tile))
  tile = ceil_div(pixels, steps)

  @jax.checkpoint
  def step(start: jax.Array) -> jax.Array:
    members = jnp.minimum(start + lax.iota(np.int32, tile), pixels - 1)
    index = views.locate(taps, members[None], lax.broadcasted_iota(np.int32, (len(taps), 1), 0))
    windows = flat.at[index].get(mode="promise_in_bounds")
    return jax.vmap(lambda window: jax.core.eval_jaxpr(jaxpr, constants, window)[0], 1)(windows)

  return lax.map(step, tile * lax.iota(np.int32, steps)).ravel()[:pixels].reshape(views.shape)
