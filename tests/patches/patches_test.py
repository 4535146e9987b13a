"""`im2col` and `col2im` against NumPy's indexing."""

import functools
import math

from absl.testing import absltest, parameterized
import jax
import jax.numpy as jnp
import numpy as np

import im2jax
from tests.support.arrays import assert_same, relaid, run, whole_numbers
from tests.support.definition import slide
from tests.support.patches import fold, unfold
from tests.support.programs import assert_exponential_is_computed_once


def bit_patterns(shape, dtype):
  """Random bits, half of them with a full exponent: NaNs of all payloads, subnormals and -0.0."""
  rng, part = np.random.default_rng(0), np.zeros((), dtype).real.itemsize
  raw = rng.integers(0, 256, (math.prod(shape) * np.dtype(dtype).itemsize // part, part), np.uint8)
  raw[::2, -1] |= 0x7F
  if part > 1:
    raw[::4, -2] |= 0xF0 if part == 8 else 0x80
  raw[1::6, -1] = 0
  raw[3::10] = [0] * (part - 1) + [0x80]
  return raw.ravel().view(dtype).reshape(shape)


def pairs(*sides):
  return dict(padding=list(sides))


GEOMETRIES = (
  ("no_axes", (2, 3), dict(window=())),
  ("overlapping", (2, 7, 6, 3), dict(window=(3, 2), padding=1)),
  ("gaps", (2, 11, 9, 2), dict(window=(2, 5), strides=(4, 2), **pairs((0, 2), (3, 0)))),
  ("dilated", (2, 9, 8, 2), dict(window=(3, 2), strides=(2, 3), dilation=(2, 3), padding=2)),
  ("cropped", (2, 9, 8, 2), dict(window=(2, 3), strides=(1, 2), **pairs((-2, 1), (1, -3)))),
  ("cropped_away", (2, 3, 4, 2), dict(window=2, **pairs((-5, 6), (7, -6)))),
  ("four_axes", (1, 3, 4, 2, 3, 2), dict(window=(2, 3, 1, 2), strides=(1, 2, 1, 1), padding=1)),
  ("long_frames", (2, 2600, 1), dict(window=512, strides=1024)),
  ("long_overlap", (2, 150, 2), dict(window=101, strides=3, **pairs((4, -2)))),
  ("long_dilated", (1, 90, 2), dict(window=40, strides=3, dilation=2)),
  ("one_window", (2, 5, 6, 2), dict(window=(4, 2), strides=2**30, dilation=(1, 3))),
  ("no_images", (0, 5, 3), dict(window=2)),
  ("no_channels", (2, 5, 0), dict(window=2)),
  ("only_padding", (2, 0, 3), dict(window=2, padding=2)),
  ("window_larger_than_input", (2, 3, 3), dict(window=5)),
)


class PatchesTest(parameterized.TestCase):
  @parameterized.named_parameters(
    (name + "_first" * first, shape, keywords, first)
    for name, shape, keywords in GEOMETRIES
    for first in (False, True)[: len(shape) - 1]
  )
  def test_values_in_strict_modes(self, shape, keywords, first):
    x = whole_numbers(shape)
    expected = unfold(x, first=first, **keywords)
    columns = whole_numbers(expected.shape, seed=1)
    letters = "ZDHW"[6 - len(shape) :]
    last, layout = f"N{letters}C", f"NC{letters}" if first else f"N{letters}C"

    @jax.jit
    def both(x, columns):
      return (
        im2jax.im2col(x, layout=layout, **keywords),
        im2jax.col2im(columns, shape[1:-1], layout=layout, **keywords),
      )

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
      traced = both.trace(relaid(x, last, layout), columns).lower()
    self.assertNotIn("stablehlo.scatter", traced.as_text())
    unfolded, folded = traced.compile()(relaid(x, last, layout), columns)
    assert_same(unfolded, expected)
    assert_same(folded, relaid(fold(columns, shape, first=first, **keywords), last, layout))

  @parameterized.product(
    keywords=[
      dict(),
      dict(pad_value=1),
      dict(pad_value=0.0),
      dict(pad_mode="reflect", layout="HCWN"),
      dict(pad_mode="edge", layout="NCHW"),
    ],
    dtype=[jnp.bfloat16, jnp.float8_e5m2],
  )
  def test_floats_are_copied_bit_for_bit(self, dtype, keywords):
    self.check_bits(bit_patterns((2, 5, 4, 3), dtype), **keywords)

  @parameterized.parameters(np.float16, np.float32, np.float64, np.complex64, np.int64)
  def test_other_types_are_copied_bit_for_bit(self, dtype):
    with jax.enable_x64(True):
      self.check_bits(bit_patterns((2, 5, 4, 3), dtype), pad_mode="wrap")

  def test_an_eager_change_of_layout_keeps_the_bits(self):
    x = bit_patterns((2, 5, 4, 3), jnp.bfloat16)
    actual = im2jax.im2col(relaid(x, "NHWC", "HCWN"), 2, layout="HCWN")
    assert_same(np.asarray(actual).view(np.uint16), unfold(x.view(np.uint16), 2, first=True), "u2")

  def test_bool(self):
    x = np.random.default_rng(0).random((2, 5, 4, 3)) < 0.5
    self.check_bits(x, pad_value=True)
    columns = np.random.default_rng(1).random((2, 9, 18)) < 0.3
    expected = fold(columns, x.shape, window=(3, 2)) > 0
    assert_same(run(im2jax.col2im, columns, spatial_shape=(5, 4), window=(3, 2)), expected, bool)

  def check_bits(self, x, layout="NHWC", pad_mode="constant", pad_value=0):
    keywords = dict(window=(3, 2), padding=[(2, 1), (-1, 3)])
    actual = run(
      im2jax.im2col, relaid(x, "NHWC", layout), layout=layout, pad_mode=pad_mode,
      pad_value=pad_value, **keywords,
    )  # fmt: skip
    numbers = np.arange(1, x.size + 1).reshape(x.shape)
    sources = unfold(numbers, first=layout != "NHWC", mode=pad_mode, **keywords)
    expected = np.concatenate([np.array([pad_value], x.dtype), x.ravel()])[sources]
    self.assertEqual((actual.shape, actual.dtype), (expected.shape, expected.dtype))
    np.testing.assert_array_equal(np.array(actual).view(np.uint8), expected.copy().view(np.uint8))

  def test_one_infinity_stays_one(self):
    x = np.ones((1, 4, 4, 1), np.float32)
    x[0, 0, 1] = np.inf
    columns = np.asarray(im2jax.im2col(x, 3))
    np.testing.assert_array_equal(np.isinf(columns).sum(-1), [[1, 1, 0, 0]])
    self.assertFalse(np.isnan(columns).any())

  @parameterized.parameters(
    (np.float32, -np.inf),
    (np.float32, -0.0),
    (np.float16, np.nan),
    (jnp.bfloat16, 0.1),
    (np.uint32, 2**32 - 1),
    (np.int8, np.array(-128.0)),
    (np.complex64, 1 - 2j),
  )
  def test_pad_value(self, dtype, value):
    x = np.ones((1, 1, 1), dtype)
    actual = run(im2jax.im2col, x, window=2, padding=[(1, 0)], pad_value=value)
    self.assertEqual(np.asarray(actual).tobytes(), np.array([value, 1], dtype).tobytes())

  def test_columns_times_kernel_is_a_convolution(self):
    x, w = whole_numbers((2, 7, 6, 3)), whole_numbers((3, 4, 3, 5), seed=1)
    columns = np.asarray(im2jax.im2col(x, np.array([3, 4]), strides=[2, 1], padding="same"))
    expected = slide(x, w, (2, 1), [(1, 1), (1, 2)])
    assert_same(columns @ w.reshape(36, 5), expected.reshape(2, 24, 5))

  def test_each_is_the_transpose_of_the_other(self):
    shape, keywords = (2, 7, 6, 3), dict(window=(3, 2), strides=(2, 1), padding=1)
    x = whole_numbers(shape)
    columns = whole_numbers(unfold(x, **keywords).shape, seed=1)
    im2col = functools.partial(im2jax.im2col, **keywords)
    col2im = functools.partial(im2jax.col2im, spatial_shape=(7, 6), **keywords)
    for function, operand, cotangent, name, expected in (
      (im2col, x, columns, "im2jax_col2im", fold(columns, shape, **keywords)),
      (col2im, columns, x, "im2jax_im2col", unfold(x, **keywords)),
    ):
      transposed = jax.jit(jax.linear_transpose(function, operand))
      self.assertIn(name, str(transposed.trace(cotangent).jaxpr))
      assert_same(transposed(cotangent)[0], expected)

  @parameterized.product(mode=["constant", "reflect"], dtype=[np.float32, jnp.bfloat16])
  def test_second_derivatives(self, mode, dtype):
    x, direction = whole_numbers((2, 7, 3), dtype), whole_numbers((2, 7, 3), dtype, 1)
    im2col = functools.partial(im2jax.im2col, window=3, padding=2, pad_mode=mode, pad_value=0.0)
    gradient = jax.grad(lambda x: jnp.sum(im2col(x) ** 2) / 2)
    first, second = jax.jit(lambda x, v: jax.jvp(gradient, (x,), (v,)))(x, direction)
    counts = fold(np.ones((2, 9, 9)), x.shape, window=3, padding=2, mode=mode)
    assert_same(first, counts * x.astype(float), dtype)
    assert_same(second, counts * direction.astype(float), dtype)

  @parameterized.parameters(np.float32, jnp.bfloat16)
  def test_a_traced_pad_value_has_a_gradient(self, dtype):
    x = whole_numbers((2, 5, 3), dtype)
    total = lambda value: im2jax.im2col(x, 3, padding=1, pad_value=value).sum()  # noqa: E731
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(total)))(np.float32([0, 2]))
    assert_same(values, unfold(x.astype(float), 3, padding=1).sum() + np.array([0, 24]), dtype)
    assert_same(gradients, np.array([12, 12]))

  @parameterized.parameters("NWC", "NCW")
  def test_vmap(self, layout):
    keywords = dict(window=3, strides=2, padding=1)
    xs = whole_numbers((4, 2, 7, 3))
    columns = np.stack([unfold(x, first=layout == "NCW", **keywords) for x in xs], 2)
    im2col = functools.partial(im2jax.im2col, layout=layout, **keywords)
    assert_same(run(jax.vmap(im2col, 3, 2), relaid(xs, "vNWC", layout + "v")), columns)
    col2im = functools.partial(im2jax.col2im, spatial_shape=[7], layout=layout, **keywords)
    images = [
      fold(columns[:, :, i], (2, 7, 3), first=layout == "NCW", **keywords) for i in range(4)
    ]
    assert_same(run(jax.vmap(col2im, 2), columns), relaid(np.stack(images), "vNWC", "v" + layout))

  @parameterized.parameters(
    ("NHWC", np.float32, np.float32),
    ("NCHW", jnp.bfloat16, jnp.bfloat16),
    ("HWNC", np.uint8, np.float32),
    ("WCHN", np.complex64, np.complex64),
  )
  def test_mean_inverts_and_is_zero_where_nothing_reads(self, layout, dtype, result):
    x = np.random.default_rng(0).integers(100, 256, (2, 7, 8, 3)).astype(dtype)
    sizes, window, strides = (
      [dict(H=h, W=w)[letter] for letter in layout if letter in "HW"]
      for h, w in ((7, 8), (4, 2), (3, 3))
    )
    keywords = dict(window=window, strides=strides, layout=layout)

    def round_trip(x):
      return im2jax.col2im(im2jax.im2col(x, **keywords), sizes, reduce="mean", **keywords)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
      actual = run(round_trip, relaid(x, "NHWC", layout))
    x[:, :, 2::3] = 0
    assert_same(actual, relaid(x, "NHWC", layout), result)

  @parameterized.parameters(jnp.bfloat16, np.int8)
  def test_sums_round_or_wrap_once(self, dtype):
    columns = np.random.default_rng(0).integers(0, 100, (1, 31, 30)).astype(dtype)
    expected = fold(columns, (1, 60, 1), window=30).astype(int)
    assert_same(run(im2jax.col2im, columns, spatial_shape=(60,), window=30), expected, dtype)

  @parameterized.product(types=[(np.float16, 2048), (jnp.bfloat16, 256)], window=[9, 33])
  def test_half_precision_adds_up_in_float32(self, types, window):
    dtype, large = types
    columns = np.ones((1, window, window), dtype)
    columns[0, -1, 0] = large  # Adding 1 to it changes nothing in its own type.
    image = run(im2jax.col2im, columns, spatial_shape=(2 * window - 1,), window=window)
    self.assertEqual(image[0, window - 1, 0], large + window - 1)

  def test_a_long_window_is_not_unrolled(self):
    columns = jax.ShapeDtypeStruct((1, 905, 4096), np.float32)
    col2im = functools.partial(im2jax.col2im, spatial_shape=(5000,), window=4096)
    self.assertLess(len(jax.jit(col2im).lower(columns).as_text().splitlines()), 300)

  def test_a_costly_input_is_computed_once(self):
    for layout in ("NHWC", "NCHW"):
      run = jax.jit(lambda x, layout=layout: im2jax.im2col(jnp.exp(x), 3, layout=layout))
      assert_exponential_is_computed_once(run.lower(np.ones((2, 8, 8, 8), np.float32)))


if __name__ == "__main__":
  absltest.main()
