"""Calls of `conv_general_dilated`, made by hand or at random, to compare with the definition."""

import dataclasses
import functools
import math

import jax
from jax import lax
import numpy as np

import im2jax
from tests.support import definition
from tests.support.arrays import whole_numbers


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

  def with_batch(self, batch):
    shape = list(self.x_shape)
    shape[self.arguments["dimension_numbers"].lhs_spec[0]] = batch
    return dataclasses.replace(self, x_shape=tuple(shape))

  def ours(self, **options):
    return functools.partial(im2jax.conv_general_dilated, **self.arguments, **options)

  def lax(self, **keywords):
    return functools.partial(lax.conv_general_dilated, **self.arguments, **keywords)

  def expected(self, x, w):
    y, _, _ = definition.convolve(x, w, self.arguments)
    return y

  def expected_gradients(self, x, w, cotangent):
    _, dx, dw = definition.convolve(x, w, self.arguments, cotangent)
    return dx, dw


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
