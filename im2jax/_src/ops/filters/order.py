"""Filters that pick one value of each window: a rank, a minimum or a maximum."""

import collections
from collections.abc import Callable, Sequence
import functools

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat import fusion
from im2jax._src.ops.filters import long_ranks
from im2jax._src.ops.filters.footprint import Footprint, Tap, Views
from im2jax._src.ops.filters.primitives import Core
from im2jax._src.windows import sorting
from im2jax._src.windows.dtypes import is_integer
from im2jax._src.windows.sorting import from_keys, to_keys

# Lines that are shorter than this are read tap by tap.
_MIN_SHARED = 4


def rank(footprint: Footprint, dtype: np.dtype, place: int) -> Core:
  """The filter that picks the value at sorted position `place`, from 0. A NaN sorts last."""
  is_short = len(footprint.taps) <= fusion.MAX_SORTED
  method = "network" if is_short else long_ranks.method_for(footprint, dtype)
  return Core("rank", method, _rank, (method, place))


def extreme(is_max: bool) -> Core:
  """The maximum or minimum. A NaN wins."""
  return Core("max" if is_max else "min", "lines", extreme_of, (is_max,))


def _rank(views: Views, footprint: Footprint, method: str, place: int) -> jax.Array:
  def pick(views: Views, _: None) -> jax.Array:
    keys, dtype = views.with_values(to_keys(views.padded)), views.padded.dtype
    if method != "network":
      return from_keys(long_ranks.METHODS[method](keys, footprint, place), dtype)
    return keys.fuse(footprint.taps, lambda v: from_keys(sorting.select(v, [place])[0], dtype))

  return _differentiable(pick, views, footprint.taps, None)


def extreme_of(
  views: Views, footprint: Footprint, is_max: bool, heights: jax.Array | None = None
) -> jax.Array:
  """The maximum or minimum of each window, after adding each tap's height if `heights` is given."""
  combine, taps = lax.max if is_max else lax.min, footprint.taps

  def pick(views: Views, heights: jax.Array | None) -> jax.Array:
    if heights is None:
      keys = views.with_values(to_keys(views.padded, nans_last=is_max))  # Keys keep denormals.
      return from_keys(_by_lines(keys, taps, combine), views.padded.dtype)
    return views.reduce(taps, combine, lambda view, k: view + heights[k])

  return _differentiable(pick, views, taps, heights)


def _by_lines(views: Views, taps: Sequence[Tap], combine: Callable[..., jax.Array]) -> jax.Array:
  """Reduces each line of the footprint as two overlapping spans whose length is a power of two.

  The extremes of all the spans of one length are one pass, which all the lines share.
  """
  axis = max((i for tap in taps for i, position in enumerate(tap) if position), default=0)

  def moved(tap: Tap, distance: int) -> Tap:
    return (*tap[:axis], tap[axis] + distance, *tap[axis + 1 :])

  spans, members = collections.defaultdict[int, list[Tap]](list), {*taps}
  for start in (tap for tap in taps if moved(tap, -1) not in members):
    length = next(n for n in range(1, len(taps) + 1) if moved(start, n) not in members)
    span = 2 ** (length.bit_length() - 1) if length >= _MIN_SHARED else 1
    spans[span] += [
      moved(start, n) for n in sorted({*range(0, length - span, span), length - span})
    ]
  results, done, padded = [], 1, views.padded
  for span in sorted(spans):
    if span > done:
      shape = [n - (span - done) * (i == axis) for i, n in enumerate(padded.shape)]
      parts = [moved((0,) * padded.ndim, n) for n in range(0, span, done)]
      padded, done = Views(padded, tuple(shape), views.target).reduce(parts, combine), span
    results.append(views.with_values(padded).reduce(spans[span], combine))
  return functools.reduce(combine, results)


def _differentiable(
  pick: Callable[..., jax.Array], views: Views, taps: Sequence[Tap], heights: jax.Array | None
) -> jax.Array:
  """`pick(views, heights)`, whose derivative is that of the first tap that has its value."""
  if is_integer(views.padded.dtype):
    return pick(views, heights)
  picked = jax.custom_jvp(pick)

  @picked.defjvp
  def jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    y = picked(*primals)
    (views, heights), result = lax.stop_gradient(primals), lax.stop_gradient(y)

    def number(view: jax.Array, k: int, result: jax.Array) -> jax.Array:
      value = view if heights is None else view + heights[k]
      matches = (value == result) | (jnp.isnan(value) & jnp.isnan(result))
      return jnp.where(matches, jnp.asarray(k, np.int32), len(taps) - 1)

    winners, (changes, rises) = views.reduce(taps, lax.min, number, result), tangents
    pixels = lax.iota(np.int32, winners.size).reshape(winners.shape)
    tangent = changes.padded.ravel()[views.locate(taps, pixels, winners)]
    return y, tangent if rises is None else tangent + rises[winners]

  return picked(views, heights)
