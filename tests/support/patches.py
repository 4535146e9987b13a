"""im2col and col2im, by NumPy's indexing."""

import math

import numpy as np


def unfold(x, window, strides=1, padding=0, dilation=1, first=False, **pad):
  """The columns of N...C, in the channels-first form if `first`."""
  rank = x.ndim - 2
  window, strides, dilation = (np.broadcast_to(v, rank) for v in (window, strides, dilation))
  sides = np.broadcast_to(padding, (rank, 2))
  x = np.pad(x, [(0, 0), *np.maximum(sides, 0), (0, 0)], **pad)
  starts, stops = np.maximum(-sides, 0).T
  outputs = (x.shape[1:-1] - starts - stops - (window - 1) * dilation - 1) // strides + 1
  outputs = np.maximum(outputs, 0).astype(int)
  positions, taps = math.prod(outputs), math.prod(window)
  columns = np.zeros((len(x), positions, taps, x.shape[-1]), x.dtype)
  for i, output in enumerate(np.ndindex(*outputs)):
    for j, tap in enumerate(np.ndindex(*window)):
      columns[:, i, j] = x[:, *(starts + output * strides + tap * dilation)]
  if first:
    return columns.transpose(0, 3, 2, 1).reshape(len(x), taps * x.shape[-1], positions)
  return columns.reshape(len(x), positions, taps * x.shape[-1])


def fold(columns, shape, **keywords):
  """Adds each entry of `columns` to the element of N...C that `unfold` takes it from."""
  sources = unfold(np.arange(1, math.prod(shape) + 1).reshape(shape), **keywords)
  total = np.zeros(math.prod(shape) + 1)
  np.add.at(total, sources, columns.astype(float))
  return total[1:].reshape(shape)
