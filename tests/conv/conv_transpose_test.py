"""`conv_transpose` against a scatter in NumPy."""

import functools

from absl.testing import absltest, parameterized
import jax
from jax import lax
import numpy as np

import im2jax
from tests.support.arrays import assert_same, operands, relaid, run, whole_numbers
from tests.support.definition import scatter


class ConvTransposeTest(parameterized.TestCase):
  # Uncropped, the result is 13 by 11.
  @parameterized.parameters(
    (dict(), (0, 0), (13, 11)),
    (dict(padding=1), (1, 1), (11, 9)),
    (dict(padding=[(2, 1), (-2, -1)]), (2, -2), (10, 14)),
    (dict(padding=[(8, -3), (-1, 7)]), (8, -1), (8, 5)),
    (dict(padding=[(15, -4), (0, 0)]), (15, 0), (2, 11)),
    (dict(padding=[(6, 7), (0, 0)]), (6, 0), (0, 11)),
    (dict(padding=(2, 0), output_padding=[1, 2]), (2, 0), (10, 13)),
    (dict(padding=(1, 2), output_shape=np.array([15, 4])), (1, 2), (15, 4)),
    (dict(padding="same"), (1, 0), (10, 12)),
    (dict(padding="SAME_LOWER"), (2, 0), (10, 12)),
    (dict(padding="CAUSAL"), (0, 0), (10, 12)),
    (dict(padding="SAME", output_shape=(9, 10)), (1, 0), (9, 10)),
  )
  def test_sides(self, keywords, low, outputs):
    (x, w), bias = operands((2, 5, 4, 3), (3, 2, 3, 4)), whole_numbers(4)
    y = run(im2jax.conv_transpose, x, w, bias, strides=(2, 3), dilation=(2, 1), **keywords)
    assert_same(y, scatter(x, w, (2, 3), low, outputs, (2, 1)) + bias)

  @parameterized.parameters(range(6))
  def test_random(self, seed):
    rng = np.random.default_rng(seed)
    rank, groups = (1, 2, 1, 3)[seed % 4], (1, 2, 3)[seed % 3]
    sizes, window, strides, dilation = rng.integers(1, 5 if rank < 3 else 3, (4, rank))
    low, outputs = rng.integers(-2, 4, rank), rng.integers(1, 12, rank)
    channels, features = rng.integers(1, 4, 2)
    x, w = operands((2, *sizes, groups * channels), (*window, groups * channels, features))
    y = run(
      im2jax.conv_transpose, x, w, strides=strides, dilation=dilation, groups=groups, padding=low,
      output_shape=outputs, strategy=("im2col", "full")[seed % 5 == 0],
    )  # fmt: skip
    assert_same(y, scatter(x, w, strides, low, outputs, dilation, groups))

  @parameterized.parameters(("NCHW", None, "IOHW"), ("NHWC", "OHWI", "OHWI"))
  def test_layouts_with_groups(self, layout, kernel_layout, stored):
    (x, w), bias = operands((2, 5, 4, 6), (3, 2, 6, 4)), whole_numbers(8)
    y = run(
      im2jax.conv_transpose, relaid(x, "NHWC", layout), relaid(w, "HWIO", stored), bias,
      strides=2, groups=2, layout=layout, kernel_layout=kernel_layout,
    )  # fmt: skip
    assert_same(y, relaid(scatter(x, w, 2, 0, (11, 8), groups=2) + bias, "NHWC", layout))

  @parameterized.parameters(0, 4)
  def test_any_number_of_spatial_axes_in_strict_modes(self, rank):
    x, w = operands((2, *(3, 1, 2, 2)[:rank], 3), (*(2, 3, 1, 2)[:rank], 3, 4))
    strides = (2, 1, 2, 1)[:rank]
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
      y = run(im2jax.conv_transpose, x.astype(np.int8), w, 1, strides=strides)
    assert_same(y, scatter(x, w, strides, 0, (6, 3, 3, 3)[:rank]) + 1)

  @parameterized.parameters(
    ((0, 4, 3), (3, 3, 2), {}, (0, 9, 2)),
    ((2, 4, 0), (3, 0, 2), {}, (2, 9, 2)),
    ((2, 4, 3), (3, 3, 0), {}, (2, 9, 0)),
    ((2, 0, 3), (5, 3, 2), {}, (2, 0, 2)),
    ((2, 0, 3), (1, 3, 2), dict(padding=1), (2, 0, 2)),
    ((2, 0, 3), (3, 3, 2), dict(output_shape=4), (2, 4, 2)),
  )
  def test_empty(self, x_shape, w_shape, keywords, shape):
    y = run(im2jax.conv_transpose, *operands(x_shape, w_shape), 1.5, strides=2, **keywords)
    assert_same(y, np.full(shape, 1.5))

  @parameterized.parameters("SAME", "SAME_LOWER")
  def test_is_the_adjoint_of_conv(self, padding):
    y, w = operands((2, 4, 3, 5), (5, 2, 3, 5))
    keywords = dict(strides=(2, 3), padding=padding)
    conv = functools.partial(im2jax.conv, w=w, **keywords)
    (expected,) = jax.jit(jax.linear_transpose(conv, np.zeros((2, 8, 9, 3), np.float32)))(y)
    actual = run(im2jax.conv_transpose, y, w, kernel_layout="HWOI", **keywords)
    assert_same(actual, np.asarray(expected))

  def test_is_lax_with_the_kernel_flipped(self):
    x, w = operands((2, 5, 4, 3), (3, 4, 3, 2))
    expected = run(lax.conv_transpose, x, w[::-1, ::-1], strides=(2, 3), padding="VALID")
    assert_same(run(im2jax.conv_transpose, x, w, strides=(2, 3)), np.asarray(expected))

  def test_gradients(self):
    x, w = operands((2, 5, 6), (3, 6, 4))
    dx, dw, dy = (whole_numbers(shape, seed=5) for shape in (x.shape, w.shape, (2, 10, 8)))
    conv = functools.partial(
      im2jax.conv_transpose, strides=2, padding=1, output_padding=1, groups=2
    )
    define = functools.partial(scatter, strides=2, low=1, outputs=(10,), groups=2)
    x_gradient, w_gradient = jax.jit(lambda x, w: jax.vjp(conv, x, w)[1](dy))(x, w)
    self.assertEqual(np.sum(np.asarray(x_gradient) * dx), np.sum(dy * define(dx, w)))
    self.assertEqual(np.sum(np.asarray(w_gradient) * dw), np.sum(dy * define(x, dw)))


if __name__ == "__main__":
  absltest.main()
