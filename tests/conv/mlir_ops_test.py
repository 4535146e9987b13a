"""linalg's and TOSA's convolutions against NumPy."""

import functools
import inspect

from absl.testing import absltest, parameterized
import jax
import jax.numpy as jnp
import numpy as np

from im2jax import linalg, tosa
from tests.support.arrays import assert_same, extremes, operands, run, whole_numbers
from tests.support.definition import scatter, slide

# The axes of the input, the filter and the result, as MLIR's documentation gives them.
PLAIN = {
  "conv_1d": "w,w,w",
  "conv_2d": "hw,hw,hw",
  "conv_3d": "dhw,dhw,dhw",
  "conv_1d_nwc_wcf": "nwc,wcf,nwf",
  "conv_1d_ncw_fcw": "ncw,fcw,nfw",
  "conv_2d_ngchw_fgchw": "ngchw,fgchw,ngfhw",
  "conv_3d_ncdhw_fcdhw": "ncdhw,fcdhw,nfdhw",
  "depthwise_conv_1d_nwc_wc": "nwc,wc,nwc",
  "depthwise_conv_1d_ncw_cw": "ncw,cw,ncw",
  "depthwise_conv_1d_nwc_wcm": "nwc,wcm,nwcm",
  "depthwise_conv_2d_nchw_chw": "nchw,chw,nchw",
  "depthwise_conv_3d_ndhwc_dhwc": "ndhwc,dhwc,ndhwc",
  "depthwise_conv_3d_ncdhw_cdhw": "ncdhw,cdhw,ncdhw",
  "depthwise_conv_3d_ndhwc_dhwcm": "ndhwc,dhwcm,ndhwcm",
}
ALSO_QUANTIZED = {
  "conv_2d_nhwc_hwcf": "nhwc,hwcf,nhwf",
  "conv_2d_nhwc_fhwc": "nhwc,fhwc,nhwf",
  "conv_2d_nchw_fchw": "nchw,fchw,nfhw",
  "conv_2d_ngchw_gfchw": "ngchw,gfchw,ngfhw",
  "conv_2d_nhwgc_gfhwc": "nhwgc,gfhwc,nhwgf",
  "conv_3d_ndhwc_dhwcf": "ndhwc,dhwcf,ndhwf",
  "depthwise_conv_2d_nhwc_hwc": "nhwc,hwc,nhwc",
  "depthwise_conv_2d_nhwc_hwcm": "nhwc,hwcm,nhwcm",
}
OPERATIONS = PLAIN | ALSO_QUANTIZED | {f"{name}_q": axes for name, axes in ALSO_QUANTIZED.items()}
STRIDES, DILATIONS = dict(d=1, h=2, w=3), dict(d=3, h=1, w=2)


def shapes(axes, **changes):
  input, filter, _ = axes.split(",")
  sizes = dict(n=2, g=3, c=4, f=5, m=6, d=7, h=8, w=11) | changes
  window = sizes | dict(d=2, h=4, w=3)
  return [sizes[letter] for letter in input], [window[letter] for letter in filter]


def define(axes, x, w):
  """Gives the input an axis of taps for each spatial axis, and contracts."""
  input, filter, result = axes.split(",")
  spatial = [letter for letter in input if letter in "dhw"]
  for letter in spatial:
    axis, taps = input.index(letter), np.arange(w.shape[filter.index(letter)]) * DILATIONS[letter]
    starts = np.arange(0, x.shape[axis] - taps[-1], STRIDES[letter])
    x = np.take(x, starts[:, None] + taps, axis)
    input = input.replace(letter, letter + letter.upper())
    filter = filter.replace(letter, letter.upper())
  return np.einsum(f"{input},{filter}->{result}", x, w)


def steps(axes):
  spatial = [letter for letter in axes.split(",")[0] if letter in "dhw"]
  return dict(strides=[STRIDES[a] for a in spatial], dilations=[DILATIONS[a] for a in spatial])


class LinalgTest(parameterized.TestCase):
  def test_has_the_thirty_names(self):
    self.assertLen(OPERATIONS, 30)
    self.assertCountEqual(linalg.__all__, OPERATIONS)
    self.assertCountEqual([name for name in dir(linalg) if name[0] != "_"], OPERATIONS)

  @parameterized.named_parameters((name, name, axes) for name, axes in OPERATIONS.items())
  def test_values_in_strict_modes(self, name, axes):
    x_shape, w_shape = shapes(axes)
    if name.endswith("_q"):
      x, w, zeros = extremes(x_shape, np.int8, 1), extremes(w_shape, np.int8, 2), (-128, 37)
      expected, dtype = define(axes, x.astype(int) + 128, w.astype(int) - 37), np.int32
    else:
      (x, w), zeros = operands(x_shape, w_shape), ()
      expected, dtype = define(axes, x, w), np.float32
    init = whole_numbers(expected.shape, dtype, 3)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
      y = run(getattr(linalg, name), x, w, *zeros, init, **steps(axes))
    assert_same(y, expected + init, dtype)

  @parameterized.parameters(*OPERATIONS.items())
  def test_name_docstring_and_signature(self, name, axes):
    function = getattr(linalg, name)
    self.assertEqual((function.__module__, function.__qualname__), ("im2jax.linalg", name))
    listed = [str(list(letters.upper())).replace("'", "") for letters in axes.split(",")]
    self.assertIn("input {} and filter {} give {}".format(*listed), function.__doc__)
    zeros = ["input_zp", "filter_zp"] * name.endswith("_q")
    self.assertEqual(
      list(inspect.signature(function).parameters),
      ["input", "filter", *zeros, "init", "strides", "dilations", "options"],
    )

  @parameterized.parameters(
    (np.int8, np.int8, None, np.int32),
    (np.int8, np.int8, np.int8, np.int8),
    (np.int8, np.int16, np.float32, np.float32),
    (np.float16, np.float32, np.float32, np.float32),
    (jnp.bfloat16, jnp.bfloat16, jnp.bfloat16, jnp.bfloat16),
  )
  def test_init_gives_the_type(self, x_type, w_type, init_type, result):
    axes, rng = PLAIN["conv_1d_ncw_fcw"], np.random.default_rng(0)
    x, w = (rng.integers(-60, 60, shape) for shape in shapes(axes))
    expected = define(axes, x, w)
    init = None if init_type is None else rng.integers(-60, 60, expected.shape).astype(init_type)
    y = run(linalg.conv_1d_ncw_fcw, x.astype(x_type), w.astype(w_type), init, **steps(axes))
    assert_same(y, expected + (0 if init is None else init.astype(int)), result)

  @parameterized.product(name=["conv_2d_nhwgc_gfhwc", "depthwise_conv_1d_nwc_wcm"], empty=[*"ncg"])
  def test_empty(self, name, empty):
    axes = OPERATIONS[name]
    x, w = operands(*shapes(axes, **{empty: 0, "m": 0 if empty == "g" else 2}))
    assert_same(run(getattr(linalg, name), x, w, **steps(axes)), define(axes, x, w))


PAD, SIDES = [1, 0, 2, 3], [(1, 0), (2, 3)]


def convolution(name, x, w, stride):
  """A TOSA operation with its attributes, and its result before the bias."""
  if name == "transpose_conv2d":
    keywords = dict(out_pad=[2, -1, -1, 3])
    outputs = (np.array(x.shape[1:3]) - 1) * stride + w.shape[1:3] + (1, 2)
    y = scatter(x, np.moveaxis(w, 0, -1), stride, (-2, 1), outputs)
  elif name == "depthwise_conv2d":
    keywords = dict(pad=PAD, dilation=[1, 2])
    y = slide(x, w.reshape(*w.shape[:2], 1, -1), stride, SIDES, (1, 2), groups=x.shape[-1])
  else:
    rank = x.ndim - 2
    keywords = dict(pad=[0, 1, *PAD][-2 * rank :], dilation=[1, 1, 2][-rank:])
    y = slide(x, np.moveaxis(w, 0, -1), stride, [(0, 1), *SIDES][-rank:], keywords["dilation"])
  return functools.partial(getattr(tosa, name), stride=stride, **keywords), y


TOSA = (
  ("conv2d", (2, 6, 7, 4), (5, 3, 2, 4), [2, 1]),
  ("conv3d", (2, 3, 6, 7, 4), (5, 2, 3, 2, 4), [1, 2, 3]),
  ("depthwise_conv2d", (2, 6, 7, 4), (3, 2, 4, 5), [2, 1]),
  ("transpose_conv2d", (2, 6, 7, 4), (5, 3, 2, 4), [2, 3]),
)


class TosaTest(parameterized.TestCase):
  @parameterized.parameters(*TOSA)
  def test_floats_with_a_broadcast_bias(self, name, x_shape, w_shape, stride):
    x, w = operands(x_shape, w_shape)
    function, expected = convolution(name, x, w, stride)
    assert_same(run(function, x, w, np.float32([1.5])), expected + 1.5)

  @parameterized.parameters(*TOSA)
  def test_zero_points(self, name, x_shape, w_shape, stride):
    x, w = extremes(x_shape, np.int8, 1), extremes(w_shape, np.int8, 2)
    function, expected = convolution(name, x.astype(int) + 128, w.astype(int) - 37, stride)
    bias = whole_numbers(expected.shape[-1], np.int32)
    y = run(function, x, w, bias, np.int8([-128]), np.int8([37]))
    assert_same(y, expected + bias, np.int32)

  def test_floats_take_zero_points_of_zero_traced_or_not(self):
    x, w = operands(*TOSA[0][1:3])
    function, expected = convolution("conv2d", x, w, [2, 1])
    zeros = 0, jnp.zeros(1)
    assert_same(function(x, w, [2.0], *zeros), expected + 2)
    assert_same(run(function, x, w, [2.0], *zeros), expected + 2)

  @parameterized.parameters(
    ("conv2d", (1, 49, 42, 27), (28, 3, 3, 27), (1, 45, 40, 28), dict(dilation=(2, 1))),
    ("depthwise_conv2d", (1, 7, 5, 3), (3, 1, 3, 11), (1, 5, 5, 33), dict(dilation=(1, 1))),
    ("transpose_conv2d", (1, 12, 12, 2), (4, 3, 3, 2), (1, 14, 14, 4), {}),
  )
  def test_shapes_of_mlirs_own_tests(self, name, x_shape, w_shape, shape, keywords):
    keywords = {"pad" if keywords else "out_pad": [0] * 4, **keywords}
    function = functools.partial(getattr(tosa, name), stride=(1, 1), **keywords)
    y = jax.eval_shape(function, *operands(x_shape, w_shape), whole_numbers(shape[-1]))
    self.assertEqual(y.shape, shape)

  def test_names_docstrings_and_signatures(self):
    self.assertCountEqual(tosa.__all__, ["rescale", *(name for name, *_ in TOSA)])
    for name, *_ in TOSA:
      function = getattr(tosa, name)
      self.assertIn(f"`tosa.{name}`", function.__doc__)
      attributes = ["out_pad", "stride"] if "transpose" in name else ["pad", "stride", "dilation"]
      self.assertEqual(
        list(inspect.signature(function).parameters),
        ["input", "weight", "bias", "input_zp", "weight_zp", *attributes, "options"],
      )


if __name__ == "__main__":
  absltest.main()
