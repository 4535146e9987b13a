"""Resizes axis `at`: by a table of weights, or if that would be too large, by computing them."""

import functools
import math
from typing import Any

import jax
from jax import lax
from jax.image import ResizeMethod
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat import fusion
from im2jax._src.sampling.bands import MAX_TABLE, Resizing, band_of, jax_resize
from im2jax._src.target import Target
from im2jax._src.windows import blocks, loops
from im2jax._src.windows.loops import Span, fit
from im2jax._src.windows.sizes import MAX_INDEX, known_or, surely_within

# Shorter runs of elements than this are gathered one by one.
_MIN_RUN = 8
# The number of multiplications in one tile, when the weights are computed at run time.
_TILE, _ACCELERATOR_TILE = 2**18, 2**26


def by_table(
  target: Target, resizing: Resizing, x: jax.Array, at: int, sources: Any, weights: Any
) -> jax.Array:
  """Resizes axis `at` by the tables `sources` and `weights`: a `Band`, or a device's part of it."""
  only_picks = resizing.method == ResizeMethod.NEAREST and not resizing.is_transposed
  has_gaps = not band_of(resizing).weights[0].all()
  return weighted_gathers(target, x, at, sources, None if only_picks else weights, has_gaps)


def weighted_gathers(
  target: Target, x: jax.Array, at: int, sources: Any, weights: Any = None, has_gaps: Any = False
) -> jax.Array:
  """For each row along axis `at`, the weighted sum of its sources. The tables are `[taps, rows]`.

  Without weights, each row is the maximum of its sources. With `has_gaps`, a row whose first weight
  is 0 is 0, even if its sources are NaN.
  """
  shape, run = (*x.shape[:at], sources.shape[1], *x.shape[at + 1 :]), math.prod(x.shape[at + 1 :])
  if surely_within(run, min(_MIN_RUN - 1, max(1, MAX_TABLE // sources.size))):
    x, weights = lax.collapse(x, at), None if weights is None else weights.repeat(run, 1)
    sources = (
      sources.repeat(run, 1) * np.uint32(run)
      + np.tile(np.arange(run, dtype=np.uint32), shape[at])[None]
    )
  else:
    x = lax.collapse(x, at + 1)

  def gather(index: Any) -> jax.Array:
    if not (target.takes_fusion_hints and surely_within(math.prod(x.shape[: at + 1]), MAX_INDEX)):
      return _gather(x, at, index)
    # XLA:CPU would move the gathered axis to the front, and copy the result back.
    starts = lax.iota(np.uint32, math.prod(shape[:at])) * np.uint32(x.shape[at])
    index = starts.reshape(*shape[:at], 1) + lax.expand_dims(index, range(at))
    return _gather(lax.collapse(x, 0, at + 1), 0, index)

  def spread(vector: Any) -> jax.Array:
    return lax.expand_dims(vector, [i for i in range(x.ndim) if i != at])

  def total(taps: Span) -> jax.Array:
    pairs = zip(taps.of(sources, 0), taps.of(weights.astype(x.dtype), 0), strict=True)
    return blocks.total([gather(index) * spread(w) for index, w in pairs])

  def maximum(taps: Span) -> jax.Array:
    return blocks.total([*map(gather, taps.of(sources, 0))], lax.max)

  def compute() -> jax.Array:
    if weights is None:
      return blocks.over_taps(maximum, len(sources), x, lax.max)
    y = blocks.over_taps(total, len(sources), x)
    return jnp.where(spread(weights[0] != 0), y, 0) if has_gaps else y

  return fusion.unfused(compute, target).reshape(shape)


def by_jax(resizing: Resizing, x: jax.Array, at: int) -> jax.Array:
  """Resizes with `jax.image.resize`. For `"nearest"`, whose choice of pixels must match JAX's."""
  before, after = ((*x.shape[:at], n, *x.shape[at + 1 :]) for n in (resizing.size, resizing.output))
  pick = functools.partial(jax_resize, shape=after, method=resizing.method)
  if not resizing.is_transposed:
    return pick(x)
  return jax.linear_transpose(pick, jax.typeof(x).update(shape=before))(x)[0]


def in_tiles(
  target: Target, resizing: Resizing, x: jax.Array, at: int, rows: Span, first_source: Any = 0
) -> jax.Array:
  """Computes these `rows` of the result in tiles. `x` starts at pixel `first_source`."""
  lines = math.prod(known_or(size, 1) for i, size in enumerate(x.shape) if i != at)

  def tile(totals: jax.Array | None, span: Span) -> jax.Array:
    def sums(sources: jax.Array, weights: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
      weights = weights if totals is None else weights / totals[sources]
      weights = lax.expand_dims(weights, [i for i in range(x.ndim + 1) if i not in (at, at + 1)])
      values = _gather(x, at, loops.as_index(sources) - loops.as_index(first_source))
      # A weight of 0 would turn an infinity into a NaN.
      products = jnp.where(weights == 0, 0, values * weights.astype(x.dtype))
      return _sum(products, at + axis), _sum(weights, at + axis)

    span = Span(loops.as_index(span.start) + loops.as_index(rows.start), span.size)
    y, total = _over_taps(target, resizing, span, lines, x, sums)
    return y if resizing.is_transposed else y / total.astype(x.dtype)

  with jax.enable_x64(True):  # For the positions.
    totals = _totals(target, resizing.transposed(), x) if resizing.is_transposed else None
    size = _tile_shape(target, resizing, rows.size, lines)[1]
    return loops.concatenate_tiles(functools.partial(tile, totals), rows.size, size, at, x)


def _totals(target: Target, resizing: Resizing, like: jax.Array) -> jax.Array:
  """The sum of each row's weights."""

  def tile(rows: Span) -> jax.Array:
    return _over_taps(target, resizing, rows, 1, like, lambda _, weights, axis: _sum(weights, axis))

  size = _tile_shape(target, resizing, resizing.rows, 1)[1]
  return loops.concatenate_tiles(tile, resizing.rows, size, 0, like)


def _tile_shape(target: Target, resizing: Resizing, rows: int, lines: int) -> list[int]:
  return fit(
    [resizing.taps, rows], (_ACCELERATOR_TILE if target.is_accelerator else _TILE) // lines
  )


def _over_taps(
  target: Target, resizing: Resizing, rows: Span, lines: int, like: jax.Array, sums: Any
) -> Any:
  """Adds up `sums(sources, weights, axis of the taps)` over the tiles of these rows' taps."""
  numbers = jnp.minimum(rows.indices().astype(np.int64), resizing.rows - 1)
  firsts = fusion.unfused(functools.partial(resizing.first_source, numbers), target)
  taps_axis = int(resizing.taps > rows.size)  # The longer axis goes last, to be vectorised.

  def block(taps: Span) -> Any:
    steps = jnp.expand_dims(taps.indices().astype(np.int64), 1 - taps_axis)
    sources = jnp.expand_dims(firsts, taps_axis) + steps
    compute = functools.partial(
      resizing.weights, jnp.expand_dims(numbers, taps_axis), sources, jnp.finfo(like.dtype).dtype
    )
    return sums(sources, fusion.unfused(compute, target), taps_axis)

  return loops.sum_tiles(
    block, resizing.taps, _tile_shape(target, resizing, rows.size, lines)[0], like
  )


def _sum(x: jax.Array, axis: int) -> jax.Array:
  is_short = x.shape[axis] <= blocks.MAX_UNROLLED
  return blocks.total(jnp.unstack(x, axis=axis)) if is_short else x.sum(axis)


def _gather(x: jax.Array, at: int, index: Any) -> jax.Array:
  return x.at[(*[slice(None)] * at, index)].get(
    mode="promise_in_bounds", wrap_negative_indices=False
  )
