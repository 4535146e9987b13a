"""PyTorch's convolutions, unfold and fold, and their gradients, over seeded random arguments.

All values are small whole numbers, so any order of summation gives the same result.
"""

import functools
import math

from absl.testing import absltest, parameterized
import jax
import numpy as np

import im2jax
from tests.support.conformance import STRATEGIES, assert_same, draw, output_sizes, require

_PAD_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _layout(rank):
  return "NC" + "DHW"[-rank:]


def _integers(rng, low, high, count=None):
  """Both limits are included, and may differ by axis."""
  return np.asarray(rng.integers(low, high, count, endpoint=True)).tolist()


def _geometry(rng, rank):
  """The sizes, window, strides, dilation and padding of a convolution that has outputs."""
  window = _integers(rng, 1, 4 if rank < 3 else 3, rank)
  strides, dilation = _integers(rng, 1, 3, rank), _integers(rng, 1, 3 if rank < 3 else 2, rank)
  padding = _integers(rng, 0, 3, rank)
  # PyTorch reflects and wraps only once, so the image is larger than its padding.
  sizes = [
    max((k - 1) * d, p) + _integers(rng, 1, 6)
    for k, d, p in zip(window, dilation, padding, strict=True)
  ]
  return sizes, window, strides, dilation, padding


def _channels(rng):
  """The groups, and the channels and features of each: dense, grouped or depthwise."""
  return [int(rng.choice(choices)) for choices in ((1, 1, 2, 5), (1, 2, 3, 17), (1, 2, 4, 16))]


def _with_strategies(function, **keywords):
  return {s: functools.partial(function, **keywords, strategy=s) for s in STRATEGIES}


class TorchTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.torch = require("torch")
    self.functional = self.torch.nn.functional

  def check(self, rng, theirs, ours, *shapes):
    """Compares the result and every operand's gradient, for each function in `ours`."""
    operands = [draw(rng, shape, np.float32) for shape in shapes]
    # In float64 PyTorch sums directly, with no fast algorithm that would round.
    tensors = [self.torch.tensor(v, dtype=self.torch.float64, requires_grad=True) for v in operands]
    y = theirs(*tensors)
    cotangent = draw(rng, tuple(y.shape), np.float32)
    gradients = self.torch.autograd.grad(y, tensors, self.torch.tensor(cotangent).double())
    expected = [tensor.detach().float().numpy() for tensor in (y, *gradients)]

    for label, function in ours.items():

      def with_gradients(operands, cotangent, function=function):
        y, pullback = jax.vjp(function, *operands)
        return y, *pullback(cotangent)

      actual = jax.jit(with_gradients)(operands, cotangent)
      names = ("result", "x's gradient", "w's gradient", "bias's gradient")[: len(expected)]
      for name, a, e in zip(names, actual, expected, strict=True):
        assert_same(a, e, f"{label}: {name}, for shapes {shapes} and {function.keywords}")

  def check_conv(self, rng, sizes, window, strides, dilation, padding, mode):
    groups, channels, features = _channels(rng)
    keywords = dict(padding=padding, dilation=dilation, groups=groups)
    # Only the layers have padding modes.
    layer = getattr(self.torch.nn, f"Conv{len(sizes)}d")(
      groups * channels, groups * features, window, strides, padding_mode=mode, **keywords
    )

    def theirs(x, w, bias):
      return self.torch.func.functional_call(layer, dict(weight=w, bias=bias), x)

    keywords |= dict(strides=strides, layout=_layout(len(sizes)), pad_mode=_PAD_MODES[mode])
    x = (_integers(rng, 1, 3), groups * channels, *sizes)
    shapes = x, tuple(layer.weight.shape), tuple(layer.bias.shape)
    self.check(rng, theirs, _with_strategies(im2jax.conv, **keywords), *shapes)

  @parameterized.product(rank=(1, 2, 3), seed=(0, 1, 2))
  def test_conv(self, rank, seed):
    rng = np.random.default_rng([0, rank, seed])
    self.check_conv(rng, *_geometry(rng, rank), "zeros")

  @parameterized.product(rank=(1, 2, 3), mode=("reflect", "replicate", "circular"))
  def test_conv_with_padding_mode(self, rank, mode):
    rng = np.random.default_rng([1, rank, *mode.encode()])
    sizes, window, strides, dilation, padding = _geometry(rng, rank)
    sizes, padding = [size + 1 for size in sizes], [max(p, 1) for p in padding]
    self.check_conv(rng, sizes, window, strides, dilation, padding, mode)

  @parameterized.parameters("zeros", "reflect")
  def test_conv_with_same_padding(self, mode):
    # Even windows with odd dilation show which side gets the extra element.
    rng = np.random.default_rng([2, *mode.encode()])
    self.check_conv(rng, [7, 9], [4, 2], [1, 1], [1, 3], "same", mode)

  @parameterized.product(rank=(1, 2, 3), seed=(0, 1, 2, 3))
  def test_conv_transpose(self, rank, seed):
    rng = np.random.default_rng([3, rank, seed])
    sizes, window, strides, dilation, padding = _geometry(rng, rank)
    groups, channels, features = _channels(rng)
    whole = (np.array(sizes) - 1) * strides + (np.array(window) - 1) * dilation + 1
    keywords = dict(
      padding=np.minimum(padding, (whole - 1) // 2).tolist(),
      output_padding=_integers(rng, 0, np.maximum(strides, dilation) - 1),
      dilation=dilation,
      groups=groups,
    )
    theirs = getattr(self.functional, f"conv_transpose{rank}d")
    self.check(
      rng,
      functools.partial(theirs, stride=strides, **keywords),
      _with_strategies(im2jax.conv_transpose, strides=strides, layout=_layout(rank), **keywords),
      (_integers(rng, 1, 3), groups * channels, *sizes),
      (groups * channels, features, *window),
      (groups * features,),
    )

  @parameterized.parameters(range(6))
  def test_unfold(self, seed):
    rng = np.random.default_rng([4, seed])
    sizes, window, strides, dilation, padding = _geometry(rng, 2)
    keywords = dict(dilation=dilation, padding=padding)
    theirs = functools.partial(
      self.functional.unfold, kernel_size=window, stride=strides, **keywords
    )
    ours = functools.partial(
      im2jax.im2col, window=window, strides=strides, layout="NCHW", **keywords
    )
    self.check(rng, theirs, {"im2col": ours}, (*_integers(rng, 1, 4, 2), *sizes))

  @parameterized.parameters(range(6))
  def test_fold(self, seed):
    rng = np.random.default_rng([5, seed])
    sizes, window, strides, dilation, padding = _geometry(rng, 2)
    keywords = dict(dilation=dilation, padding=padding)
    theirs = functools.partial(
      self.functional.fold, output_size=sizes, kernel_size=window, stride=strides, **keywords
    )
    ours = functools.partial(
      im2jax.col2im, spatial_shape=sizes, window=window, strides=strides, layout="NCHW", **keywords
    )
    outputs = output_sizes(np.array(sizes) + 2 * np.array(padding), window, strides, dilation)
    batch, channels = _integers(rng, 1, 4, 2)
    shape = batch, channels * math.prod(window), int(math.prod(outputs))
    self.check(rng, theirs, {"col2im": ours}, shape)


if __name__ == "__main__":
  absltest.main()
