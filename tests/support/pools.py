"""Pools by their definition, one window at a time in NumPy, and random ones."""

import numpy as np

from im2jax._src.windows.geometry import Axis, Windows


def reads(windows):
  """`[windows, taps]`: the flat position that each tap reads, or -1 on padding and holes."""
  index, inside = np.zeros((1, 1), int), np.ones((1, 1), bool)
  for a in windows.axes:
    at = np.arange(a.output)[:, None] * a.stride + np.arange(a.window) * a.dilation - a.low
    pixel, hole = np.divmod(at, a.input_dilation)
    shape = (len(index) * a.output, index.shape[1] * a.window)
    index = (index[:, None, :, None] * a.size + pixel[:, None]).reshape(shape)
    is_pixel = (hole == 0) & (pixel >= 0) & (pixel < a.size)
    inside = (inside[:, None, :, None] & is_pixel[:, None]).reshape(shape)
  return np.where(inside, index, -1)


def _taps(windows, reducer, x):
  identity = {"sum": 0, "max": -np.inf, "min": np.inf}[reducer]
  return np.append(np.float64(x).ravel(), identity)[reads(windows)]


def pool(windows, reducer, x):
  return getattr(np, reducer)(_taps(windows, reducer, x), 1).reshape(windows.output_shape)


def winners(windows, reducer, x, ignores_padding=False):
  """The flat position of each window's first extreme or NaN. Padding is -1."""
  taps, index = _taps(windows, reducer, x), reads(windows)
  hits = (taps == getattr(np, reducer)(taps, 1, keepdims=True)) | np.isnan(taps)
  if ignores_padding:
    hits &= index >= 0
  return np.take_along_axis(index, hits.argmax(1)[:, None], 1).reshape(windows.output_shape)


def spread(windows, places, values):
  """Adds `values` up at flat `places`."""
  total = np.zeros(np.prod(windows.input_shape, dtype=int) + 1)
  np.add.at(total, places, values)
  return total[:-1].reshape(windows.input_shape)


def random_windows(seed):
  """Any rank and axes, with both dilations, long windows, and negative padding."""
  rng = np.random.default_rng(seed)

  def pick(*choices):
    return choices[rng.integers(len(choices))]

  def axis(long):
    if rng.random() < 0.25:
      return Axis(pick(1, 2, 3), 1)
    window = pick(17, 24, 37, 141) if long else pick(1, 2, 2, 3, 3)
    dilation, holes = pick(1, 1, 1, 2), pick(1, 1, 1, 2, 3)
    low, high = pick(-1, 0, 0, 1, 2, 4), pick(-1, 0, 0, 1, 3)
    size = max(2, ((window - 1) * dilation - low - high) // holes + pick(2, 3, 6))
    return Axis(size, window, pick(1, 1, 2, 2, 3, window), dilation, low, high, holes)

  rank = pick(1, 2, 2, 3)
  long = rng.integers(2 * rank)
  return Windows(tuple(axis(i == long) for i in range(rank)))
