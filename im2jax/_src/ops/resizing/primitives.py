"""The linear primitive that resizes axis `at`. Its transpose is the same pass, on another band."""

from collections.abc import Mapping, Sequence
import math
from typing import Any

import jax
from jax import lax
from jax.image import ResizeMethod
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat import derivatives, experiments, fusion, primitives
from im2jax._src.ops.boundaries import shard_count
from im2jax._src.ops.resizing.bands import Resizing, band_of
from im2jax._src.target import Target
from im2jax._src.windows import blocks, loops
from im2jax._src.windows.budget import fit
from im2jax._src.windows.geometry import Axis
from im2jax._src.windows.halos import Cut, Shards
from im2jax._src.windows.labels import Labels
from im2jax._src.windows.loops import Span
from im2jax._src.windows.sizes import surely_within

_MAX_UNROLLED = 32
# Shorter runs of elements than this are gathered one by one.
_MIN_RUN = 8


def _sum_of_gathers(
  target: Target, resizing: Resizing, x: jax.Array, at: int, pixels: Any, weights: Any
) -> jax.Array:
  """`pixels` and `weights` are a `Band`, or a device's part of it."""
  shape, run = (*x.shape[:at], pixels.shape[1], *x.shape[at + 1 :]), math.prod(x.shape[at + 1 :])
  if surely_within(run, _MIN_RUN - 1):
    x, weights = lax.collapse(x, at), weights.repeat(run, 1)
    pixels = (
      pixels.repeat(run, 1) * np.uint32(run)
      + np.tile(np.arange(run, dtype=np.uint32), shape[at])[None]
    )
  else:
    x = lax.collapse(x, at + 1)

  def gather(index: Any) -> jax.Array:
    return x.at[(*[slice(None)] * at, index)].get(
      mode="promise_in_bounds", wrap_negative_indices=False
    )

  def spread(vector: Any) -> jax.Array:
    return lax.expand_dims(vector, [i for i in range(x.ndim) if i != at])

  def total(taps: Span) -> jax.Array:
    factors, indices = taps.of(weights.astype(x.dtype), 0), taps.of(pixels, 0)
    return blocks.total([gather(i) * spread(w) for i, w in zip(indices, factors, strict=True)])

  def compute() -> jax.Array:
    if resizing.method == ResizeMethod.NEAREST and not resizing.is_transposed:
      return gather(pixels[0])
    y = loops.sum_tiles(total, len(pixels), fit([len(pixels)], _MAX_UNROLLED)[0], x)
    has_gaps = not band_of(resizing).weights[0].all()  # Those outputs read nothing, not even a NaN.
    return jnp.where(spread(weights[0] != 0), y, 0) if has_gaps else y

  return fusion.unfused(compute, target).reshape(shape)


def _result_type(x: Any, *, resizing: Resizing, at: int) -> Any:
  shape, spec = [*x.shape], [*x.sharding.spec]
  shape[at] = resizing.result_size
  spec[at] = None if shape[at] % shard_count(x, at) else spec[at]
  return x.update(shape=tuple(shape), sharding=x.sharding.update(spec=jax.P(*spec)))


def _expand(target: Target, x: jax.Array, *, resizing: Resizing, at: int) -> jax.Array:
  return _sum_of_gathers(target, resizing, x, at, *band_of(resizing))


def _label(target: Target, x: Any, *, resizing: Resizing, at: int) -> Labels:
  local, size = Target(target.platform), x.shape[at]

  def run(shards: Mapping[str, Shards], x: jax.Array) -> jax.Array:
    if not (spread := shards.get(str(at))):
      return _expand(local, x, resizing=resizing, at=at)
    extra = -resizing.result_size % spread.count
    pixels, weights = (
      np.stack(np.split(np.pad(table, [(0, 0), (0, extra)], "edge"), spread.count, 1))
      for table in band_of(resizing)
    )
    starts = pixels.min((1, 2), keepdims=True)
    axes = [Axis(int((pixels - starts).max()) + 1, 1)]
    x, own = (
      Cut(spread, size, starts.ravel().tolist(), axes).fetch(x, at),
      lax.axis_index(spread.names),
    )
    return _sum_of_gathers(
      local, resizing, x, at, jnp.asarray(pixels - starts)[own], jnp.asarray(weights)[own]
    )

  return Labels.one_to_one(x.shape, 2, run)


def _batch(
  operands: Sequence[jax.Array], axes: Sequence[int], *, resizing: Resizing, at: int
) -> jax.Array:
  return resize_p.bind(jnp.moveaxis(operands[0], axes[0], 0), resizing=resizing, at=at + 1)


def _transpose(cotangent: jax.Array, _: Any, *, resizing: Resizing, at: int) -> jax.Array:
  return resize_p.bind(cotangent, resizing=resizing.transposed(), at=at)


resize_p = primitives.define("im2jax_resize", _result_type, _expand, _batch, _label)
derivatives.define_linear(resize_p, _transpose)
experiments.treat_as_linear(resize_p)
experiments.treat_as_copy(resize_p)
