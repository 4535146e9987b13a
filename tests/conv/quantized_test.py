"""Integer convolutions and zero points: exact, narrow, and free of XLA's convolution."""

import functools

from absl.testing import absltest, parameterized
import jax
import numpy as np

import im2jax
from tests.support.arrays import assert_same, extremes, relaid, run
from tests.support.definition import scatter, slide
from tests.support.programs import equations

TYPES = (np.int8, np.uint8, np.int16)

# Each kind's function, kernel shape, features and keywords, for 12 channels. The wide ones are
# worth an 8-bit contraction, and the others are widened first.
KINDS = {
  "wide": (im2jax.conv, (3, 2, 12, 16), 16, {}),
  "thin": (im2jax.conv, (3, 2, 12, 2), 2, {}),
  "grouped": (im2jax.conv, (3, 2, 6, 32), 32, dict(groups=2)),
  "depthwise": (im2jax.depthwise_conv, (3, 2, 12), 12, {}),
  "multiplied": (im2jax.depthwise_conv, (3, 3, 12, 8), 96, {}),
  "transposed": (im2jax.conv_transpose, (3, 2, 12, 16), 32, dict(groups=2)),
}
GEOMETRY = dict(strides=(2, 1), dilation=(1, 2), padding=[(2, 1), (-1, 2)])


def make(kind, x_type=np.uint8, w_type=np.int8, seed=0):
  """The kind as a function of both operands and both zero points, and values for them."""
  function, w_shape, features, keywords = KINDS[kind]

  def convolve(x, w, x_zero, w_zero, **more):
    return function(x, w, x_zero_point=x_zero, w_zero_point=w_zero, **GEOMETRY, **keywords, **more)

  arrays = ((2, 5, 6, 12), x_type), (w_shape, w_type), ((), x_type), ((features,), w_type)
  x, w, x_zero, w_zero = (extremes(*array, 4 * seed + i) for i, array in enumerate(arrays))
  return convolve, (x, w, np.asarray(x_zero // 2 + 5), w_zero)


def define(kind, x, w, x_zero, w_zero):
  *_, features, keywords = KINDS[kind]
  x, w, w_zero = x.astype(int) - x_zero, w.astype(int), np.broadcast_to(w_zero, features)
  if kind == "transposed":
    w = w - np.repeat(w_zero.reshape(2, -1), 6, axis=0)
    return scatter(x, w, (2, 1), (2, -1), (8, 7), (1, 2), groups=2)
  if kind in ("depthwise", "multiplied"):
    w, keywords = w.reshape(*w.shape[:2], 1, features), dict(groups=12)
  return slide(x, w - w_zero, **GEOMETRY, **keywords)


class QuantizedTest(parameterized.TestCase):
  @parameterized.product(x_type=TYPES, w_type=TYPES)
  def test_any_mix_is_exact(self, x_type, w_type):
    convolve, (x, w, x_zero, w_zero) = make("wide", x_type, w_type)
    y = run(convolve, x, w, x_zero, w_zero)
    assert_same(y, define("wide", x, w, x_zero, w_zero), np.int32)

  @parameterized.parameters(*zip(TYPES, (np.uint8, np.uint8, np.int8), strict=True))
  def test_without_zero_points(self, x_type, w_type):
    convolve, (x, w, _, _) = make("wide", x_type, w_type)
    assert_same(run(convolve, x, w, None, None), define("wide", x, w, 0, 0), np.int32)

  def test_sums_past_float32_are_exact(self):
    x, w = np.full((1, 1, 1031), 255, np.uint8), np.full((1, 1031, 16), 127, np.int8)
    assert_same(run(im2jax.conv, x, w), np.full((1, 1, 16), 1031 * 255 * 127), np.int32)

  @parameterized.parameters(*((kind, "im2col") for kind in KINDS), ("grouped", "full"))
  def test_kinds_in_strict_modes(self, kind, strategy):
    convolve, inputs = make(kind)
    bias = extremes(KINDS[kind][2], np.int32, 9) // 4
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
      y = run(convolve, *inputs, bias=bias, strategy=strategy)
    assert_same(y, define(kind, *inputs) + bias, np.int32)

  @parameterized.parameters(
    (128, None), (None, -7), (np.uint8(255), [-8, 5]), (np.array([-300]), np.int64(999))
  )
  def test_forms_of_zero_points(self, x_zero, w_zero):
    convolve, (x, w, _, _) = make("thin")
    expected = define("thin", x, w, x_zero or 0, w_zero or 0)
    assert_same(run(convolve, x, w, x_zero=x_zero, w_zero=w_zero), expected, np.int32)
    assert_same(run(convolve, x, w, x_zero, w_zero), expected, np.int32)

  @parameterized.parameters(*(("wide", mapped) for mapped in range(4)), ("depthwise", 3))
  def test_vmap(self, kind, mapped):
    (convolve, first), (_, other) = make(kind), make(kind, seed=1)
    second = [other[i] if i == mapped else first[i] for i in range(4)]
    self.assertFalse(np.array_equal(first[mapped], second[mapped]))
    inputs = [np.stack([a, second[i]], -1) if i == mapped else a for i, a in enumerate(first)]
    y = run(jax.vmap(convolve, [-1 if i == mapped else None for i in range(4)]), *inputs)
    assert_same(y, np.stack([define(kind, *first), define(kind, *second)]), np.int32)

  def test_channels_first_with_groups(self):
    convolve, (x, w, *zeros) = make("grouped")
    y = run(convolve, relaid(x, "NHWC", "NCHW"), relaid(w, "HWIO", "OIHW"), *zeros, layout="NCHW")
    assert_same(y, relaid(define("grouped", x, w, *zeros), "NHWC", "NCHW"), np.int32)

  def test_reflected_padding_holds_real_values(self):
    convolve, (x, w, x_zero, w_zero) = make("wide")
    expected = slide(x.astype(int) - x_zero, w.astype(int) - w_zero, mode="reflect", **GEOMETRY)
    assert_same(run(convolve, x, w, x_zero, w_zero, pad_mode="reflect"), expected, np.int32)

  @parameterized.parameters(np.int16, np.int32, np.int64, np.float64)
  def test_result_types_with_x64(self, dtype):
    convolve, inputs = make("wide", *[np.int16 if dtype in (np.int64, np.float64) else np.int8] * 2)
    with jax.enable_x64(True):
      y = run(convolve, *inputs, preferred_element_type=dtype)
    assert_same(y, define("wide", *inputs), dtype)

  @parameterized.parameters(
    ((2, 16), (16, 16)),
    ((1, 3, 2, 3, 2, 4), (2, 1, 2, 2, 4, 16)),
    ((0, 5, 8), (2, 8, 16)),
    ((2, 0, 8), (2, 8, 16)),
    ((2, 5, 0), (2, 0, 16)),
    ((2, 5, 8), (2, 8, 0)),
  )
  def test_unusual_shapes(self, x_shape, w_shape):
    x, w = extremes(x_shape, np.uint8, 0), extremes(w_shape, np.uint8, 1)
    y = run(im2jax.conv, x, w, padding=[1] * (x.ndim - 2), x_zero_point=3, w_zero_point=200)
    assert_same(y, slide(x.astype(int) - 3, w.astype(int) - 200, padding=1), np.int32)

  def test_uint8_with_zero_point_128_and_one_per_channel(self):
    x, w = extremes((1, 1, 4, 3), np.uint8, 0), extremes((2, 1, 2, 2), np.uint8, 1)
    y = im2jax.conv(x, w, layout="NCHW", x_zero_point=128, w_zero_point=(5, 90))
    centered = relaid(w, "OIHW", "HWIO").astype(int) - (5, 90)
    expected = slide(relaid(x, "NCHW", "NHWC").astype(int) - 128, centered)
    assert_same(y, relaid(expected, "NHWC", "NCHW"), np.int32)

  def test_int8_pixel_with_two_groups(self):
    x = np.int8([127, -128, 3, -128]).reshape(1, 4, 1, 1)
    w = np.int8([[127, -128], [1, 2], [5, -128], [-1, 127]]).reshape(4, 2, 1, 1)
    expected = np.reshape([32513, -129, 16399, -16259], (1, 4, 1, 1))
    assert_same(im2jax.conv(x, w, groups=2, layout="NCHW"), expected, np.int32)

  def test_a_scale_can_be_differentiated(self):
    convolve, inputs = make("thin")
    gradient = jax.jit(jax.grad(lambda scale: (scale * convolve(*inputs))[1, 2, 3, 1]))(2.0)
    self.assertEqual(gradient, define("thin", *inputs)[1, 2, 3, 1])

  @parameterized.product(x_type=TYPES[:2], w_type=TYPES[:2], zero=[None, 3])
  def test_eight_bit_operands_stay_narrow(self, x_type, w_type, zero):
    x, w = np.zeros((2, 14, 15, 64), x_type), np.zeros((3, 3, 64, 80), w_type)
    conv = functools.partial(im2jax.conv, padding="SAME", x_zero_point=zero, w_zero_point=zero)
    dots = [e for e in equations(im2jax.decompose(conv)(x, w)) if e.primitive.name == "dot_general"]
    main = max(dots, key=lambda e: min(operand.aval.size for operand in e.invars))
    self.assertEqual([operand.aval.dtype.itemsize for operand in main.invars], [1, 1])
    self.assertEqual(main.outvars[0].aval.dtype, np.int32)

  @parameterized.parameters(
    (np.uint8, 128, np.int8, None, 1),
    (np.int8, np.int8(0), np.uint8, [128] * 16, 1),
    (np.uint8, None, np.int8, 0, 2),
    (np.int8, 0, np.int8, 5, 2),
    (np.int8, 128, np.uint8, 0, 3),
  )
  def test_a_known_zero_needs_no_correction(self, x_type, x_zero, w_type, w_zero, products):
    convolve, (x, w, _, _) = make("wide", x_type, w_type)
    fn = functools.partial(convolve, x_zero=x_zero, w_zero=w_zero, strategy="full")
    assert_same(run(fn, x, w), define("wide", x, w, x_zero or 0, w_zero or 0), np.int32)
    names = [e.primitive.name for e in equations(im2jax.decompose(fn)(x, w))]
    self.assertEqual(names.count("dot_general"), products)

  def test_no_kernel_is_widened(self):
    x, w = extremes((1, 4, 4, 275), np.uint8, 0), extremes((3, 3, 275, 256), np.int8, 1)
    conv = functools.partial(im2jax.conv, padding=1, x_zero_point=3)
    compiled = jax.jit(conv).lower(x, w).compile()
    assert_same(compiled(x, w), slide(x.astype(int) - 3, w.astype(int), padding=1), np.int32)
    self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 2 * w.size)

  @parameterized.parameters(*((kind, "auto") for kind in KINDS), ("wide", "im2col"))
  def test_lowers_for_cuda_without_a_convolution(self, kind, strategy):
    convolve, inputs = make(kind)
    function = jax.jit(functools.partial(convolve, strategy=strategy))
    self.assertIn("im2jax_quantized_conv", str(function.trace(*inputs).jaxpr))
    exported = jax.export.export(function, platforms=["cuda"])(*inputs)
    self.assertNotIn("stablehlo.convolution", exported.mlir_module())
    self.assertEqual(exported.out_avals[0].dtype, np.int32)


if __name__ == "__main__":
  absltest.main()
