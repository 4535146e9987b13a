"""ONNX's node test cases, which the onnx package builds, give their expected outputs."""

import functools

from absl.testing import absltest, parameterized
import jax
import numpy as np

import im2jax
from tests.support.conformance import STRATEGIES, assert_same, onnx_cases, onnx_keywords

_AT_LEAST = {"Conv": 6, "ConvTranspose": 11, "ConvInteger": 2, "QLinearConv": 1, "Col2Im": 5}


def _conv(*operands, **keywords):
  return jax.jit(functools.partial(im2jax.conv, **keywords))(*operands)


def _conv_transpose(*operands, **keywords):
  return jax.jit(functools.partial(im2jax.conv_transpose, **keywords))(*operands)


def _conv_integer(x, w, x_zero=None, w_zero=None, bias=None, **keywords):
  return _conv(x, w, bias, x_zero_point=x_zero, w_zero_point=w_zero, **keywords)


def _qlinear_conv(x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias=None, **keywords):
  """Requantizing is the caller's work: im2jax gives the exact int32 sums."""
  sums = np.asarray(_conv_integer(x, w, x_zero, w_zero, bias, **keywords))
  scale = np.reshape(x_scale * w_scale / y_scale, (-1, *[1] * (x.ndim - 2)))
  limits = np.iinfo(y_zero.dtype)
  return np.clip(np.rint(sums * scale) + y_zero, limits.min, limits.max).astype(y_zero.dtype)


def _col2im(columns, image_shape, block_shape, **keywords):
  return im2jax.col2im(columns, image_shape.tolist(), block_shape.tolist(), **keywords)


class OnnxTest(parameterized.TestCase):
  def check(self, operator, function, **options):
    cases = onnx_cases(operator)
    self.assertGreaterEqual(len(cases), _AT_LEAST[operator])
    for case in cases:
      with self.subTest(case.name):
        ((inputs, (expected,)),) = case.data_sets
        keywords = onnx_keywords(case.model.graph.node[0], expected.ndim - 2)
        keywords.pop("kernel_shape", None)  # It repeats the weights' shape.
        # Every case holds whole numbers, so ONNX's tolerances are not needed.
        assert_same(function(*inputs, **keywords, **options), expected, case.name)

  @parameterized.parameters(*STRATEGIES)
  def test_conv(self, strategy):
    self.check("Conv", _conv, strategy=strategy)

  @parameterized.parameters(*STRATEGIES)
  def test_conv_transpose(self, strategy):
    self.check("ConvTranspose", _conv_transpose, strategy=strategy)

  @parameterized.parameters(*STRATEGIES)
  def test_conv_integer(self, strategy):
    self.check("ConvInteger", _conv_integer, strategy=strategy)

  @parameterized.parameters(*STRATEGIES)
  def test_qlinear_conv(self, strategy):
    self.check("QLinearConv", _qlinear_conv, strategy=strategy)

  def test_col2im(self):
    self.check("Col2Im", _col2im)


if __name__ == "__main__":
  absltest.main()
