"""Ranks in windows that are too large for a sorting network. Each method takes integers."""

from collections.abc import Callable, Mapping
import math

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat import fusion
from im2jax._src.ops.filters import boxes
from im2jax._src.ops.filters.footprint import Footprint, Views

# From this many taps on, a method whose cost does not grow with the window beats bisection.
_MIN_LONG = 400


def method_for(footprint: Footprint, dtype: np.dtype) -> str:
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


METHODS: Mapping[str, Callable[[Views, Footprint, int], jax.Array]] = dict(
  bisection=_bisect, histogram=_by_histograms, wavelet=_by_wavelet_matrix
)
