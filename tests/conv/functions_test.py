"""`conv` and `depthwise_conv` against their definition."""

import functools

from absl.testing import absltest, parameterized
import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np

import im2jax
from tests.support.arrays import assert_same, operands, relaid, run, whole_numbers
from tests.support.definition import slide
from tests.support.meshes import make_mesh
from tests.support.programs import equations

BF16 = jnp.bfloat16


class ConvTest(parameterized.TestCase):
  @parameterized.parameters(
    ("VALID", 0),
    ("same", [(2, 3), (0, 0)]),
    ("Same_Lower", [(3, 2), (0, 0)]),
    ("CAUSAL", [(6, 0), (1, 0)]),
    (2, 2),
    (np.int64(1), 1),
    ([2, 1], [(2, 2), (1, 1)]),
    ((3, [0, 2]), [(3, 3), (0, 2)]),
    (np.array([[-1, 4], [2, -3]]), [(-1, 4), (2, -3)]),
    ([(0, 0), (-9, 10)], [(0, 0), (-9, 10)]),
  )
  def test_padding(self, padding, pairs):
    x, w = operands((2, 8, 7, 3))
    y = run(im2jax.conv, x, w, strides=[2, 5], dilation=np.array([2, 1]), padding=padding)
    assert_same(y, slide(x, w, (2, 5), pairs, (2, 1)))

  @parameterized.product(
    mode=["reflect", "edge", "wrap"], padding=[[(2, 1), (0, 9)], [(-2, 3), (1, -1)]]
  )
  def test_pad_mode(self, mode, padding):
    x, w = operands()
    y = run(im2jax.conv, x, w, padding=padding, pad_mode=mode)
    assert_same(y, slide(x, w, padding=padding, mode=mode))

  @parameterized.parameters(
    (None, None, "NHWC", "HWIO"),
    ("nchw", None, "NCHW", "OIHW"),
    ("NHWC", "OHWI", "NHWC", "OHWI"),
    ("NCHW", "whio", "NCHW", "WHIO"),
    ("HWNC", "01OI", "HWNC", "HWOI"),
    ("CHWN", None, "CHWN", "OIHW"),
  )
  def test_layouts_with_groups_and_bias(self, layout, kernel_layout, image, kernel):
    x, w = operands((2, 8, 7, 6), (4, 2, 3, 10))
    bias = whole_numbers(10)
    y = run(
      im2jax.conv, relaid(x, "NHWC", image), relaid(w, "HWIO", kernel), bias,
      strides=(2, 1), padding=(1, 0), groups=2, layout=layout, kernel_layout=kernel_layout,
    )  # fmt: skip
    expected = slide(x, w, (2, 1), [(1, 1), (0, 0)], groups=2) + bias
    assert_same(y, relaid(expected, "NHWC", image))

  @parameterized.parameters(0, 1, 3, 4)
  def test_any_number_of_spatial_axes(self, rank):
    x, w = operands((2, *(4, 3, 5, 2)[:rank], 3), (*(3, 1, 2, 2)[:rank], 3, 4))
    assert_same(run(im2jax.conv, x, w, strides=[2] * rank, padding=[1] * rank), slide(x, w, 2, 1))

  @parameterized.named_parameters(
    ("batch", (0, 5, 3), (2, 3, 4), 0),
    ("channels", (2, 5, 0), (2, 0, 4), 0),
    ("features", (2, 5, 3), (2, 3, 0), 0),
    ("width", (2, 0, 3), (2, 3, 4), 0),
    ("only_padding", (2, 0, 3), (2, 3, 4), 2),
    ("kernel_larger_than_input", (2, 3, 3), (6, 3, 4), 0),
  )
  def test_empty(self, x_shape, w_shape, padding):
    x, w = operands(x_shape, w_shape)
    assert_same(run(im2jax.conv, x, w, 1.5, padding=padding), slide(x, w, padding=padding) + 1.5)

  @parameterized.parameters("reflect", "edge", "wrap")
  def test_pad_mode_with_a_sharded_batch(self, mode):
    x, w = operands()
    with jax.set_mesh(make_mesh(jax.sharding.AxisType.Explicit, batch=2)):
      y = run(im2jax.conv, jax.device_put(x, jax.P("batch")), w, padding=1, pad_mode=mode)
    assert_same(y, slide(x, w, padding=1, mode=mode))

  def test_same_padding_of_a_symbolic_width(self):
    x, w = operands((2, 9, 3), (4, 3, 5))
    conv = jax.jit(functools.partial(im2jax.conv, w=w, strides=2, padding="same"))
    shape = jax.export.symbolic_shape("n, w, 3", constraints=["w >= 4"])
    exported = jax.export.export(conv)(jax.ShapeDtypeStruct(shape, x.dtype))
    assert_same(exported.call(x), slide(x, w, 2, [(1, 2)]))

  def test_bias_as_a_list(self):
    x, w = operands()
    bias = [1.0, -2.0, 3, 0.5, 7.0]
    expected = slide(x, w) + bias
    assert_same(im2jax.conv(x, w, bias), expected)
    assert_same(run(im2jax.conv, x, w, bias), expected)

  def test_gradients(self):
    x, w = operands((2, 8, 7, 6), (4, 2, 3, 10))
    inputs, keywords = (x, w, whole_numbers(10)), dict(strides=(2, 1), padding=1, groups=2)
    dx, dw, db = (whole_numbers(a.shape, seed=5) for a in inputs)
    define = functools.partial(slide, mode="reflect", **keywords)
    dy = whole_numbers(define(x, w).shape, seed=6)
    conv = functools.partial(im2jax.conv, pad_mode="reflect", **keywords)
    gradients = jax.jit(lambda *inputs: jax.vjp(conv, *inputs)[1](dy))(*inputs)
    changes = define(dx, w), define(x, dw), db
    for gradient, direction, change in zip(gradients, (dx, dw, db), changes, strict=True):
      self.assertEqual(np.sum(np.asarray(gradient) * direction), np.sum(dy * change))

  def test_vmap_over_the_bias(self):
    (x, w), biases = operands(), whole_numbers((3, 5))
    y = run(jax.vmap(im2jax.conv, (None, None, 0)), x, w, biases)
    assert_same(y, slide(x, w) + biases[:, None, None, None])


class TypesTest(parameterized.TestCase):
  @parameterized.parameters(
    (np.uint8, np.float32, None, None, np.float32),
    (BF16, np.float16, None, None, np.float32),
    (np.int8, BF16, None, None, BF16),
    (BF16, BF16, np.float32, None, np.float32),
    (np.float32, np.complex64, np.float16, None, np.complex64),
    (np.bool_, np.int8, np.int8, None, np.int32),
    (np.int32, np.uint8, None, None, np.int32),
    (np.int8, np.int8, np.float32, np.float32, np.float32),
    (np.int16, np.int16, None, np.int8, np.int8),
    (jnp.int4, jnp.int4, None, None, np.int32),
    (jnp.int4, np.uint8, None, None, np.int32),
    (np.float32, np.float32, None, BF16, BF16),
    (jnp.float8_e4m3fn, BF16, None, np.float32, np.float32),
    (jnp.float8_e4m3fn, jnp.float8_e4m3fn, jnp.float8_e4m3fn, None, jnp.float8_e4m3fn),
  )
  def test_mixed_types_in_strict_modes(self, x_type, w_type, bias_type, preferred, result):
    x, w = whole_numbers((2, 6, 3), x_type, 1), whole_numbers((2, 3, 4), w_type, 2)
    bias = None if bias_type is None else whole_numbers(4, bias_type)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
      y = run(im2jax.conv, x, w, bias, preferred_element_type=preferred)
    wide = np.complex128 if result == np.complex64 else float
    expected = slide(x.astype(wide), w.astype(wide)) + (0 if bias is None else bias.astype(wide))
    assert_same(y, expected, result)

  def test_bool_is_or_of_ands(self):
    rng = np.random.default_rng(0)
    x, w = rng.random((2, 9, 2)) < 0.4, rng.random((2, 2, 3)) < 0.5
    assert_same(run(im2jax.conv, x, w), slide(x, w) > 0, np.bool_)

  def test_weak_integers_do_not_narrow_the_result(self):
    x, w = jnp.full((1, 4, 2), 1000), whole_numbers((2, 2, 3), np.int8)
    assert_same(run(im2jax.conv, x, w), slide(np.asarray(x), w), np.int32)

  @parameterized.parameters(
    (BF16, False, False), (BF16, True, True), (np.float16, True, False), (np.float16, False, True)
  )
  def test_half_precision_rounds_once(self, dtype, biased, depthwise):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 30, (2, 50, 4)).astype(dtype)
    w = rng.integers(0, 30, (20, 1 if depthwise else 4, 4)).astype(dtype)
    bias = rng.integers(-99, 99, 4).astype(dtype) if biased else None
    y = run(im2jax.depthwise_conv if depthwise else im2jax.conv, x, w, bias, kernel_layout="WIO")
    exact = slide(x, w, groups=4 if depthwise else 1)
    assert_same(y, exact + bias.astype(float) if biased else exact, dtype)

  def test_a_python_bias_keeps_half_precision(self):
    x, w = (a.astype(BF16) for a in operands())
    assert_same(run(im2jax.conv, x, w, 0.5), slide(x, w) + 0.5, BF16)

  @parameterized.parameters(dict(preferred_element_type=np.float32), dict(bias=1.0))
  def test_bfloat16_gradients(self, **keywords):
    x, w = (a.astype(BF16) for a in operands((1, 8, 4), (3, 4, 8)))
    dy = whole_numbers((1, 6, 8), seed=3)
    loss = lambda x, w: jnp.sum(im2jax.conv(x, w, **keywords) * dy)  # noqa: E731
    dx, dw = run(jax.grad(loss, (0, 1)), x, w)
    assert_same(dx, slide(dy, w[::-1].swapaxes(1, 2), padding=2), BF16)
    assert_same(dw, slide(x.T, dy.swapaxes(0, 1)).swapaxes(0, 1), BF16)

  @parameterized.parameters(
    (np.float64, np.float32, 2**30 + 1, np.float64),
    (np.int64, np.int8, 2**40 + 1, np.int64),
    (np.float32, np.float32, 1, np.float32),
    (np.int8, np.uint8, 1, np.int32),
  )
  def test_x64(self, x_type, w_type, scale, result):
    x, w = whole_numbers((2, 6, 3), x_type, 1) * scale, whole_numbers((2, 3, 4), w_type, 2)
    with jax.enable_x64(True):
      y = run(im2jax.conv, x, w, 1, padding=1)
    assert_same(y, slide(x, w, padding=1) + 1, result)


class DepthwiseTest(parameterized.TestCase):
  @parameterized.parameters(
    ("NHWC", None, "HWC"),
    ("NHWC", None, "HWCM"),
    ("NCHW", None, "CHW"),
    ("NCHW", None, "CMHW"),
    ("NHWC", "MWHC", "MWHC"),
    ("NHWC", "HWIO", "HWIO"),
    ("NCHW", "OIHW", "OIHW"),
  )
  def test_layouts_and_multipliers(self, layout, kernel_layout, stored):
    multiplier = 1 if len(stored) == 3 else 2
    x, w = operands((2, 8, 7, 5), (4, 3, 1, 5 * multiplier))
    bias, keywords = whole_numbers(5 * multiplier), dict(strides=(2, 1), dilation=(1, 2), padding=1)
    source = {"I": "HWIO", "M": "HWCM"}.get(max(set(stored) & set("IM"), default=""), "HWC")
    kernel = w if source == "HWIO" else w.reshape((4, 3, 5, multiplier)[: len(source)])
    y = run(
      im2jax.depthwise_conv, relaid(x, "NHWC", layout), relaid(kernel, source, stored), bias,
      layout=layout, kernel_layout=kernel_layout, pad_mode="edge", **keywords,
    )  # fmt: skip
    expected = slide(x, w, groups=5, mode="edge", **keywords) + bias
    assert_same(y, relaid(expected, "NHWC", layout))

  @parameterized.parameters("im2col", "full")
  def test_two_images_of_one_pixel(self, strategy):
    x, w = np.float32([2, 5]).reshape(2, 1, 1, 1), np.float32([[[3]]])
    assert_same(im2jax.depthwise_conv(x, w, strategy=strategy), 3 * x)

  @parameterized.parameters(0, 4)
  def test_any_number_of_spatial_axes(self, rank):
    window = (2, 1, 2, 2)[:rank]
    x, w = operands((2, *(4, 3, 5, 2)[:rank], 3), (*window, 3, 2))
    assert_same(run(im2jax.depthwise_conv, x, w), slide(x, w.reshape(*window, 1, 6), groups=3))

  @parameterized.parameters(
    ((2, 5, 0), (2, 0, 3), None), ((2, 5, 3), (2, 3, 0), None), ((2, 5, 0), (2, 1, 0), "WIO")
  )
  def test_empty(self, x_shape, w_shape, kernel_layout):
    y = run(im2jax.depthwise_conv, *operands(x_shape, w_shape), kernel_layout=kernel_layout)
    assert_same(y, np.zeros((2, 4, 0)))

  @parameterized.product(quantized=[False, True], strategy=["full", "im2col"])
  def test_a_multiplier_of_one_has_no_axis(self, quantized, strategy):
    dtype, zeros = (np.int8, (3, -2)) if quantized else (np.float32, (0, 0))
    keywords = dict(strides=(2, 3), dilation=(3, 2))
    points = dict(x_zero_point=zeros[0], w_zero_point=zeros[1]) if quantized else {}
    conv = functools.partial(im2jax.depthwise_conv, **keywords, **points)
    x, w = whole_numbers((2, 13, 14, 7), dtype, 1), whole_numbers((2, 3, 7, 11), dtype, 2)

    def decomposed(w):
      """The jaxpr, and the greatest rank among its products."""
      jaxpr = im2jax.decompose(conv, strategy=strategy)(x, w)
      products = (e for e in equations(jaxpr) if e.primitive.name in ("mul", "dot_general"))
      return jaxpr, max(e.outvars[0].aval.ndim for e in products)

    (jaxpr, rank), (_, plain_rank) = decomposed(w[..., :1]), decomposed(w[..., 0])
    self.assertEqual(rank, plain_rank)
    self.assertEqual(rank + 1, decomposed(w)[1])
    (y,) = jax.jit(jax.extend.core.jaxpr_as_fun(jaxpr))(x, w[..., :1])
    expected = slide(x - zeros[0], w[:, :, None, :, 0] - zeros[1], groups=7, **keywords)
    assert_same(y, expected, np.int32 if quantized else dtype)


if __name__ == "__main__":
  absltest.main()
