"""Applies any function of a window's values: fused if it can be unrolled, and else in tiles."""

from collections.abc import Callable, Sequence
import functools
import math
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat.unrolling import WindowFunction
from im2jax._src.ops.filters import primitives
from im2jax._src.ops.filters.footprint import Footprint, Tap, Views
from im2jax._src.ops.filters.primitives import Core
from im2jax._src.windows.sizes import ceil_div

_TILE_BYTES = 2**22


def apply(
  function: Callable[..., jax.Array], footprint: Footprint, x: jax.Array, fill: Any, *arrays: Any
) -> jax.Array:
  """`function` takes a window's values, and `arrays`, to a scalar."""
  traced, arrays = WindowFunction.of(function, x, len(footprint.taps), arrays)
  is_fused = traced.can_unroll(x, arrays)
  core = Core("generic", "taps" if is_fused else "tiles", _run, (traced, is_fused))
  settings: dict[str, Any] = dict(dtype=traced.dtype, has_effects=traced.has_effects)
  return primitives.apply(core, footprint, x, fill, arrays, **settings)


def _run(
  views: Views, footprint: Footprint, function: WindowFunction, is_fused: bool, arrays: Any
) -> jax.Array:
  in_tiles = functools.partial(_in_tiles, footprint.taps, function)
  if not is_fused:
    return in_tiles(views, arrays)

  @jax.custom_jvp
  def fused(views: Views, arrays: Any) -> jax.Array:
    return views.fuse(footprint.taps, functools.partial(function.unrolled, arrays))

  # Tiles keep the function's own derivative rules, and store nothing for each tap.
  fused.defjvp(lambda primals, tangents: (fused(*primals), jax.jvp(in_tiles, primals, tangents)[1]))
  return fused(views, arrays)


def _in_tiles(
  taps: Sequence[Tap], function: WindowFunction, views: Views, arrays: Any
) -> jax.Array:
  pixels, flat = math.prod(views.shape), views.padded.ravel()
  largest = max(len(taps), function.largest_array)
  # Each step of the gradient accumulates a whole image, so let a tile hold that many elements.
  tile = max(_TILE_BYTES // flat.dtype.itemsize, flat.size) // largest
  steps = ceil_div(pixels, max(1, tile))
  tile = ceil_div(pixels, steps)

  @jax.checkpoint
  def step(start: jax.Array) -> jax.Array:
    members = jnp.minimum(start + lax.iota(np.int32, tile), pixels - 1)
    index = views.locate(taps, members[None], lax.broadcasted_iota(np.int32, (len(taps), 1), 0))
    windows = flat.at[index].get(mode="promise_in_bounds")
    return jax.vmap(functools.partial(function, arrays), 1)(windows)

  return lax.map(step, tile * lax.iota(np.int32, steps)).ravel()[:pixels].reshape(views.shape)
