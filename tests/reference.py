"""Convolution straight from its definition, in NumPy, and random cases to compare with it."""

import dataclasses
import functools
import math

import jax
from jax import lax
import numpy as np

import im2jax


@dataclasses.dataclass(frozen=True)
class Case:
  """The shapes and the arguments of one call of `conv_general_dilated`."""

  x_shape: tuple
  w_shape: tuple
  arguments: dict

  def operands(self, dtype=np.float32, seed=0):
    """Small whole numbers, on which every order of summation is exact."""
    return tuple(whole_numbers(shape, dtype, seed + i) for i, shape in enumerate(self.shapes))

  @property
  def shapes(self):
    return self.x_shape, self.w_shape

  def ours(self, **options):
    return functools.partial(im2jax.conv_general_dilated, **self.arguments, **options)

  def lax(self, **keywords):
    return functools.partial(lax.conv_general_dilated, **self.arguments, **keywords)

  def expected(self, x, w):
    y, _, _ = self._define(x, w, None)
    return y

  def expected_gradients(self, x, w, cotangent):
    _, dx, dw = self._define(x, w, cotangent)
    return dx, dw

  def _define(self, x, w, cotangent):
    a = self.arguments
    lhs, rhs, out = a["dimension_numbers"]
    wide = {"c": np.complex128, "i": np.int64, "u": np.int64, "b": np.int64}.get(
      x.dtype.kind, float
    )
    x, w = np.transpose(x, lhs).astype(wide), np.transpose(w, rhs).astype(wide)
    by_batch = a["batch_group_count"] > 1
    groups = a["batch_group_count"] * a["feature_group_count"]
    images, channels, features = len(x) // a["batch_group_count"], w.shape[1], len(w) // groups
    pairs = [
      self._pairs(i, *sizes) for i, sizes in enumerate(zip(x.shape[2:], w.shape[2:], strict=True))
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

  def _pairs(self, axis, size, window):
    """The output size, and for each tap the inputs that it reads and the outputs they reach."""
    a = self.arguments
    stride, holes, dilation = (
      a[k][axis] for k in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    low, high = a["padding"][axis]
    padded = max(0, (size - 1) * holes + 1) + low + high
    outputs = np.arange(max(0, (padded - (window - 1) * dilation - 1) // stride + 1))
    per_tap = []
    for k in range(window):
      inputs, remainder = np.divmod(outputs * stride + k * dilation - low, holes)
      real = (remainder == 0) & (inputs >= 0) & (inputs < size)
      per_tap.append((inputs[real], outputs[real]))
    return len(outputs), per_tap


def assert_matches_definition(case, dtype=np.float32, **options):
  """Checks the value and both gradients, exactly."""
  x, w = case.operands(dtype)
  y = case.expected(x, w)
  cotangent = whole_numbers(y.shape, dtype, seed=2)

  def value_and_gradients(x, w, cotangent):
    y, pullback = jax.vjp(case.ours(**options), x, w)
    return y, *pullback(cotangent)

  actual = jax.jit(value_and_gradients)(x, w, cotangent)
  expected = (y, *case.expected_gradients(x, w, cotangent))
  for name, a, e in zip(("y", "dx", "dw"), actual, expected, strict=True):
    np.testing.assert_array_equal(a, e.astype(dtype), f"{name} of {case}", strict=True)


def whole_numbers(shape, dtype=np.float32, seed=0):
  rng = np.random.default_rng(seed)
  if np.dtype(dtype).kind == "c":
    return (rng.integers(-3, 4, shape) + 1j * rng.integers(-3, 4, shape)).astype(dtype)
  return rng.integers(0 if np.dtype(dtype).kind in "ub" else -3, 4, shape).astype(dtype)


def make_case(
  sizes, window, *, batch=2, channels=3, features=4, groups=1, batch_groups=1, stride=1,
  dilation=1, holes=1, padding=0, layout="last",
):  # fmt: skip
  """A case from sizes per group. `layout` is "last", "first" or dimension numbers."""
  rank = len(sizes)

  def per_axis(value):
    return tuple(value) if isinstance(value, tuple | list) else (value,) * rank

  if layout == "last":
    image = (0, rank + 1, *range(1, rank + 1))
    layout = (image, (rank + 1, rank, *range(rank)), image)
  elif layout == "first":
    layout = (tuple(range(rank + 2)),) * 3
  x_shape = (batch * batch_groups, channels * groups, *sizes)
  w_shape = (features * groups * batch_groups, channels, *per_axis(window))
  return Case(
    tuple(x_shape[i] for i in np.argsort(layout[0])),
    tuple(w_shape[i] for i in np.argsort(layout[1])),
    dict(
      window_strides=per_axis(stride),
      padding=tuple(p if isinstance(p, tuple) else (p, p) for p in per_axis(padding)),
      lhs_dilation=per_axis(holes),
      rhs_dilation=per_axis(dilation),
      dimension_numbers=lax.ConvDimensionNumbers(*layout),
      feature_group_count=groups,
      batch_group_count=batch_groups,
    ),
  )


def random_case(seed):
  """Any rank, layout and grouping, with strides, both dilations and negative padding."""
  rng = np.random.default_rng(seed)

  def pick(*choices):
    return choices[rng.integers(len(choices))]

  rank = pick(0, 1, 1, 1, 2, 2, 2, 2, 2, 3)
  axes = range(rank)
  holes = [pick(1, 2, 3) for _ in axes] if rng.random() < 0.3 else [1] * rank
  window = [pick(1, 2, 3, 3, 4) if rank < 3 else pick(1, 2) for _ in axes]
  dilation = [pick(1, 1, 2, 3) for _ in axes]
  padding = [(pick(-2, 0, 0, 1, 1, 3), pick(-1, 0, 0, 1, 2)) for _ in axes]
  sizes = [
    max(1, math.ceil(((k - 1) * d - sum(p)) / h) + 1) + int(rng.integers(6))
    for k, d, p, h in zip(window, dilation, padding, holes, strict=True)
  ]
  shuffled = tuple(tuple(rng.permutation(rank + 2).tolist()) for _ in range(3))
  return make_case(
    sizes,
    window,
    batch=pick(1, 2, 3),
    channels=pick(1, 1, 2, 3, 9, 17),
    features=pick(1, 1, 2, 5, 16),
    stride=[pick(1, 1, 2, 3) for _ in axes],
    dilation=dilation,
    holes=holes,
    padding=padding,
    layout=pick("last", "last", "first", shuffled),
    **pick({}, {}, {"groups": 3}, {"groups": 16}, {"batch_groups": 2}),
  )
