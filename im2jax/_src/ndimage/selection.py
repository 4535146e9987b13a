"""The passes that select one value of each window, for any size of window."""

import collections
from collections.abc import Callable, Mapping, Sequence
import functools
import math

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat import fusion
from im2jax._src.ndimage import boxes
from im2jax._src.ndimage.filtering import Core, Footprint, Tap, Views
from im2jax._src.target import Target
from im2jax._src.windows import sorting
from im2jax._src.windows.dtypes import is_integer
from im2jax._src.windows.sorting import from_keys, to_keys

# Lines that are shorter than this are read tap by tap.
_MIN_SHARED = 4

# From this many taps on, a method whose cost does not grow with the window beats bisection.
_MIN_LONG = 400
# An accelerator bisects up to this many, since the other methods launch many small kernels.
_MAX_BISECTED = 2**12

_REASONS = {
  "lines": "the lines of the footprint share their passes",
  "network": "a sorting network is one fused pass",
  "bisection": "one pass counts the smaller values, for each bit of the result",
  "histogram": "running counts of 8-bit values cost the same for any box",
  "wavelet": "a wavelet matrix costs the same for any length",
}


def rank(footprint: Footprint, dtype: np.dtype, place: int) -> Core:
  """The filter that picks the value at sorted position `place`, from 0. A NaN sorts last."""
  is_short = len(footprint.taps) <= fusion.MAX_SORTED
  method = "network" if is_short else _long_method_for(footprint, dtype)
  return Core("rank", method, _rank, (method, place), _REASONS[method])


def extreme(is_max: bool) -> Core:
  """The maximum or minimum. A NaN wins."""
  return Core("max" if is_max else "min", "lines", extreme_of, (is_max,), _REASONS["lines"])


def method_on(target: Target, method: str, footprint: Footprint) -> tuple[str, str]:
  """What runs on `target` in place of a CPU's `method` for a rank, and why."""
  is_very_long = method == "wavelet" and len(footprint.taps) > _MAX_BISECTED
  if target.is_accelerator and method != "network" and not is_very_long:
    method = "bisection"
  return method, _REASONS[method]


def _rank(views: Views, footprint: Footprint, method: str, place: int) -> jax.Array:
  def pick(views: Views, _: None) -> jax.Array:
    keys, dtype = views.with_values(to_keys(views.padded)), views.padded.dtype
    if method != "network":
      select = _LONG_METHODS[method_on(views.target, method, footprint)[0]]
      return from_keys(select(keys, footprint, place), dtype)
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


def _long_method_for(footprint: Footprint, dtype: np.dtype) -> str:
  axes, taps = sum(size > 1 for size in footprint.window), math.prod(footprint.window)
  if footprint.mask is not None or taps < _MIN_LONG:
    return "bisection"
  if axes == 1:
    return "wavelet"
  return "histogram" if dtype.itemsize == 1 and taps < 2**16 else "bisection"


def _bisect(keys: Views, footprint: Footprint, place: int) -> jax.Array:
  """Finds the result bit by bit, by counting the smaller values."""
  dtype, taps = keys.padded.dtype, footprint.taps
  bits = 8 * dtype.itemsize

  def refine(step: jax.Array, least: jax.Array) -> jax.Array:
    guess = least + (jnp.ones((), dtype) << (bits - 1 - step).astype(dtype))
    below = keys.reduce(taps, jnp.add, lambda view, _, n: (view < n).astype(np.int32), guess)
    return jnp.where(below <= place, guess, least)

  start = lax.full_like(keys.padded, np.iinfo(dtype).min, shape=keys.shape)
  return lax.fori_loop(np.int32(0), np.int32(bits), refine, start)


def _by_histograms(keys: Views, footprint: Footprint, place: int) -> jax.Array:
  """Slides a cumulative histogram of 256 levels down the rows, with one for each column."""
  first = next(i for i, size in enumerate(footprint.window) if size > 1)
  rows, height = jnp.moveaxis(keys.padded, first, 0), footprint.window[first]
  across, least = np.delete(footprint.window, first).tolist(), np.iinfo(rows.dtype).min
  levels = lax.expand_dims(np.arange(least, least + 256, dtype=rows.dtype), range(rows.ndim - 1))

  def up_to(row: jax.Array) -> jax.Array:
    return (row[..., None] <= levels).astype(np.uint16)

  def step(counts: jax.Array, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    counts += up_to(ends[1])
    totals = boxes.pool(counts, "sum", (*across, 1))
    return counts - up_to(ends[0]), (totals <= place).sum(-1, dtype=np.uint16)

  start = lax.fori_loop(1, height - 1, lambda i, counts: counts + up_to(rows[i]), up_to(rows[0]))
  steps_above_least = lax.scan(step, start, (rows[: 1 - height], rows[height - 1 :]))[1]
  return jnp.moveaxis(steps_above_least.astype(rows.dtype) + least, 0, first)


def _by_wavelet_matrix(keys: Views, footprint: Footprint, place: int) -> jax.Array:
  """Sorts all the values by one bit after another, stably, so that a window stays one range."""
  axis, dtype = int(np.argmax(footprint.window)), keys.padded.dtype
  lines, least = jnp.moveaxis(keys.padded, axis, -1), np.array(np.iinfo(dtype).min, dtype)
  places = lax.full_like(lines, 0, np.int32, [lines.size]) + lax.iota(np.int32, lines.size)

  def split(step: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    values, starts, ends, ranks = state
    is_low = (values >> (8 * dtype.itemsize - 1 - step).astype(dtype)) & 1 == 0
    lows = fusion.unfused(lambda: jnp.pad(is_low, (1, 0)).cumsum(dtype=np.int32), keys.target)

    def moved(places: jax.Array, lows_before: jax.Array, goes_low: jax.Array) -> jax.Array:
      return jnp.where(goes_low, lows_before, lows[-1] + places - lows_before)

    before, within = (lows.at[i].get(mode="promise_in_bounds") for i in (starts, ends))
    goes_low = ranks < within - before
    return (
      values.at[moved(places, lows[:-1], is_low)].set(values, unique_indices=True),
      moved(starts, before, goes_low),
      moved(ends, within, goes_low),
      jnp.where(goes_low, ranks, ranks - (within - before)),
    )

  starts = places.reshape(lines.shape)[..., : keys.shape[axis]]
  state = lines.ravel() ^ least, starts, starts + footprint.window[axis], 0 * starts + place
  values, starts, *_ = lax.fori_loop(np.int32(0), np.int32(8 * dtype.itemsize), split, state)
  return jnp.moveaxis(values[starts] ^ least, -1, axis)


_LONG_METHODS: Mapping[str, Callable[[Views, Footprint, int], jax.Array]] = dict(
  bisection=_bisect, histogram=_by_histograms, wavelet=_by_wavelet_matrix
)
