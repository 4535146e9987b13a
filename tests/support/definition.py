"""Convolution straight from its definition, in NumPy. `slide` and `scatter` only rename it."""

import numpy as np


def convolve(x, w, a, cotangent=None):
  """The result and both gradients, for the arguments `a` of `conv_general_dilated`."""
  lhs, rhs, out = a["dimension_numbers"]
  wide = {"c": np.complex128, **dict.fromkeys("iub", np.int64)}.get(_kind(x, w), float)
  x, w = np.transpose(x, lhs).astype(wide), np.transpose(w, rhs).astype(wide)
  by_batch = a["batch_group_count"] > 1
  groups = a["batch_group_count"] * a["feature_group_count"]
  images, channels, features = len(x) // a["batch_group_count"], w.shape[1], len(w) // groups
  pairs = [
    _pairs(a, i, *sizes) for i, sizes in enumerate(zip(x.shape[2:], w.shape[2:], strict=True))
  ]
  y = np.zeros((images, len(w), *(count for count, _ in pairs)), wide)
  dy = y.copy() if cotangent is None else np.transpose(cotangent, out)
  dx, dw = np.zeros_like(x), np.zeros_like(w)
  for g in range(groups):
    n = np.arange(images) + g * images * by_batch
    c = np.arange(channels) + g * channels * (not by_batch)
    f = np.arange(features) + g * features
    for tap in np.ndindex(*w.shape[2:]):
      reads = [per_tap[k] for (_, per_tap), k in zip(pairs, tap, strict=True)]
      source = np.ix_(n, c, *(inputs for inputs, _ in reads))
      target = np.ix_(np.arange(images), f, *(outputs for _, outputs in reads))
      weights = (f, slice(None), *tap)
      y[target] += np.einsum("nc...,fc->nf...", x[source], w[weights])
      if cotangent is not None:
        dx[source] += np.einsum("nf...,fc->nc...", dy[target], w[weights])
        dw[weights] += np.tensordot(dy[target], x[source], [[0, *range(2, x.ndim)]] * 2)
  return (np.transpose(v, np.argsort(spec)) for v, spec in ((y, out), (dx, lhs), (dw, rhs)))


def _pairs(a, axis, size, window):
  """The output size, and for each tap the inputs that it reads and the outputs they reach."""
  stride, holes, dilation = (a[k][axis] for k in ("window_strides", "lhs_dilation", "rhs_dilation"))
  low, high = a["padding"][axis]
  padded = max(0, (size - 1) * holes + 1) + low + high
  outputs = np.arange(max(0, (padded - (window - 1) * dilation - 1) // stride + 1))
  per_tap = []
  for k in range(window):
    inputs, remainder = np.divmod(outputs * stride + k * dilation - low, holes)
    real = (remainder == 0) & (inputs >= 0) & (inputs < size)
    per_tap.append((inputs[real], outputs[real]))
  return len(outputs), per_tap


def _kind(x, w):
  return max(x.dtype.kind, w.dtype.kind, key=lambda kind: (kind == "c", kind not in "iub"))


def _channels_last(rank, strides, padding, dilation, groups):
  image = (0, rank + 1, *range(1, rank + 1))
  return dict(
    window_strides=np.broadcast_to(strides, rank),
    padding=np.broadcast_to(padding, (rank, 2)),
    lhs_dilation=(1,) * rank,
    rhs_dilation=np.broadcast_to(dilation, rank),
    dimension_numbers=(image, (rank + 1, rank, *range(rank)), image),
    feature_group_count=groups,
    batch_group_count=1,
  )


def slide(x, w, strides=1, padding=0, dilation=1, groups=1, mode="constant"):
  """The convolution of N...C with ...IO. `padding` is an int or pairs, and pads before it crops."""
  sides = np.broadcast_to(padding, (x.ndim - 2, 2))
  x = np.pad(x, [(0, 0), *np.maximum(sides, 0), (0, 0)], mode)
  y, _, _ = convolve(
    x, w, _channels_last(x.ndim - 2, strides, np.minimum(sides, 0), dilation, groups)
  )
  return y


def scatter(x, w, strides, low, outputs, dilation=1, groups=1):
  """`y[i * stride + k * dilation - low] += x[i] * w[k]`, for N...C and ...IO: `slide`'s adjoint."""
  *window, _, features = w.shape
  sizes, window, outputs = (np.array(v, int) for v in (x.shape[1:-1], window, outputs))
  low = np.broadcast_to(low, len(sizes))
  high = (sizes - 1) * strides + (window - 1) * dilation + 1 - outputs - low
  arguments = _channels_last(len(sizes), strides, np.stack([low, high], -1), dilation, groups)
  image = np.zeros((len(x), *outputs, groups * features), x.dtype)
  _, y, _ = convolve(image, w.swapaxes(-1, -2), arguments, cotangent=x)
  return y
