"""The filters on integers, against exact arithmetic with Python's integers and fractions."""

from fractions import Fraction
import functools
import warnings

from absl.testing import absltest, parameterized
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage

from im2jax import ndimage
from tests.support.exact import INTEGERS, assert_right_where_it_fits, near_the_ends, windows_of
from tests.support.filters import MODES

WIDE = (np.int32, np.uint32, np.int64, np.uint64)
STEPS = dict(
  grey_erosion=[min], grey_dilation=[max], grey_opening=[min, max], grey_closing=[max, min]
)


def with_x64_for(dtype):
  return jax.enable_x64(np.dtype(dtype).itemsize == 8)


def morphology(name, x, structure, mode="reflect", cval=0):
  for pick in STEPS[name]:
    heights = np.array(structure, object)[::-1] if pick is max else -np.array(structure, object)
    x = np.array([*map(pick, windows_of(x, len(structure), mode, cval) + heights)], object)
  return x


class MorphologyTest(parameterized.TestCase):
  def test_an_unsigned_sum_below_zero_does_not_win(self):
    for structure, expected in (([0, 0, -1], [5, 9, 9, 9]), ([0, -1, 0], [5, 9, 9, 9])):
      y = ndimage.grey_dilation(np.uint32([0, 5, 9, 9]), structure=structure)
      np.testing.assert_array_equal(y, np.uint32(expected), strict=True)

  @parameterized.product(name=[*STEPS], dtype=[np.uint8, np.int16, *WIDE])
  @pytest.mark.slow
  def test_nothing_wraps_but_the_result(self, name, dtype):
    rng = np.random.default_rng([*name.encode(), np.dtype(dtype).num])
    x, mode = near_the_ends(rng, 200, dtype), rng.choice(["constant", "reflect"])
    cval = int(rng.choice([0, np.iinfo(dtype).max % 2**31]))
    with with_x64_for(dtype):
      fn = functools.partial(getattr(ndimage, name), x, mode=mode, cval=cval)
      traced = jax.jit(lambda structure: fn(structure=structure))
      for scale in (1, 20, 6001, np.iinfo(dtype).max // 32):
        structure = [int(n) * scale for n in rng.integers(-5, 6, 3)]
        expected = np.uint64(morphology(name, x, structure, mode, cval) % 2**64).astype(dtype)
        for y in (traced(np.array(structure)), fn(structure=structure)):
          np.testing.assert_array_equal(y, expected, strict=True)

  @parameterized.parameters(
    (np.uint32, np.int32), (np.int32, np.uint32), (np.uint8, np.int32), (np.int32, np.int8)
  )
  def test_the_result_may_fit_only_the_output(self, dtype, output):
    x, structure = near_the_ends(np.random.default_rng(0), 200, dtype), [3.0, 2.0**24 + 1, -100.0]
    for name in ("grey_erosion", "grey_dilation", "grey_opening"):
      y = getattr(ndimage, name)(x, structure=structure, output=output)
      expected = morphology(name, x, [*map(int, structure)])
      np.testing.assert_array_equal(y, np.int64(expected).astype(output))

  @parameterized.parameters(np.uint8, np.int16)
  def test_large_heights_cancel_in_an_opening(self, dtype):
    fn = functools.partial(ndimage.grey_opening, x := dtype([11, 51, 21, 71, 33]))
    for opening in (fn, jax.jit(fn)):
      np.testing.assert_array_equal(opening(structure=np.array([0, 10**8, 0])), x)

  def test_a_float_result_is_rounded_once(self):
    x = np.int32([2**30 + 1, 2**30 + 3, 2**30 + 2])
    y = ndimage.grey_erosion(x, structure=[2**30 + 0.5, 2**30, 2**30], output=np.float32)
    np.testing.assert_array_equal(y, [0.5, 0.5, 2])

  @parameterized.product(name=[*STEPS], dtype=[np.int16, np.int32], output=[None, np.float32])
  def test_heights_lose_their_fractions_as_in_scipy(self, name, dtype, output):
    x = np.random.default_rng(0).integers(-9, 9, 60).astype(dtype)
    for structure in ([1 - 2**-30, -1.5, 0.25], [-0.25, 2.75, -3.5]):
      keywords = dict(structure=structure, output=output)
      np.testing.assert_allclose(
        *(getattr(module, name)(x, **keywords) for module in (ndimage, scipy.ndimage)), 0, 1e-6
      )

  @parameterized.parameters(np.uint8, np.uint32)
  def test_an_infinite_height_leaves_its_tap_out(self, dtype):
    fn = functools.partial(ndimage.grey_dilation, dtype([1, 9, 2, 3]))
    with warnings.catch_warnings(action="error"):
      np.testing.assert_array_equal(fn(structure=[-np.inf, 0, -np.inf]), [1, 9, 2, 3])
      np.testing.assert_array_equal(fn(structure=[np.inf], output=np.float32), np.inf)

  def test_an_opening_of_bools_by_a_level_structure_is_the_flat_one(self):
    x, structure = np.random.default_rng(0).random((9, 9)) < 0.8, np.ones((3, 3), bool)
    np.testing.assert_array_equal(
      ndimage.grey_opening(x, structure=structure), scipy.ndimage.grey_opening(x, 3), strict=True
    )

  @parameterized.parameters(np.float32, np.uint8, np.int32)
  def test_a_single_value_gets_its_height(self, dtype):
    results = [getattr(ndimage, name)(dtype(3), structure=2) for name in STEPS]
    np.testing.assert_array_equal(results, dtype([1, 5, 3, 3]), strict=True)

  def test_the_gradient_of_a_structure(self):
    def total(s):
      return ndimage.grey_dilation(np.uint8([1, 5, 2, 7]), structure=s, output=np.float32).sum()

    np.testing.assert_array_equal(jax.grad(total)(np.float32([0, 1, 2])), [1, 2, 1])

  @parameterized.parameters(
    ("grey_erosion", np.int32), ("grey_opening", np.uint8), ("grey_closing", np.bool_)
  )
  def test_structure_and_cval_have_the_derivatives_that_they_have_on_floats(self, name, dtype):
    def loss(structure, cval, x):
      keywords = dict(mode="constant", cval=cval, output=np.float32)
      y = getattr(ndimage, name)(x, structure=structure, **keywords)
      return (y + ndimage.median_filter(x, 5, **keywords)) @ jnp.arange(9.0)

    x, structure = np.array([4, 0, 9, 7, 0, 0, 3, 8, 6], dtype), np.float32([0.3, 1.1, -0.6])
    gradient = jax.jit(jax.grad(loss, (0, 1)))
    for cval in (0.5, 5.5):
      ours, of_floats = (gradient(structure, cval, image) for image in (x, np.float32(x)))
      np.testing.assert_array_equal(np.hstack(ours), np.hstack(of_floats))
    self.assertTrue(np.hstack(ours).any())


class DigitsTest(parameterized.TestCase):
  @parameterized.product(dtype=[np.bool_, np.uint8, np.int32, np.uint32], holes=[False, True])
  def test_whole_weights_are_exact_with_any_cval(self, dtype, holes):
    x = np.random.default_rng(0).integers(2**26, 2**27, 9).astype(dtype)
    weights = [2**22 + 1 if x.itemsize == 1 else 5, 0 if holes else 3, -2]
    output = np.uint32 if dtype == np.uint32 else np.int32

    def fn(cval):
      return ndimage.correlate(x, weights, output, "constant", cval)

    traced = jax.jit(fn)
    for cval in (0.0, 7.0, 0.75, -3.25, 3, np.uint32(5)):
      sums = windows_of(x, 3, "constant", Fraction(float(cval))) @ np.array(weights, object)
      for y in (fn(cval), traced(cval)):
        assert_right_where_it_fits(y, [*map(int, sums)], output)

  def test_a_cval_of_more_than_64_bits_wraps(self):
    y = ndimage.correlate(np.uint8([1, 2]), [1, 1, 1], mode="constant", cval=2**70 + 4)
    np.testing.assert_array_equal(y, [7, 7])

  def test_a_cval_that_is_not_finite_spoils_only_the_border(self):
    x = np.int32([2**24 + 1, 5, 123456789, 7])
    y = ndimage.correlate(x, [1, 1, 1], mode="constant", cval=np.nan)
    np.testing.assert_array_equal(y[1:3], [x[:3].sum(), x[1:].sum()])

  def test_whole_weights_give_a_float_result_that_is_rounded_once(self):
    x = np.int32([2**30 + 1, 2**30 + 4, 2**30 + 9, 2**31 - 1, -(2**31), 5])
    for weights in ([1, -2, 1], [7, 0, 9], [0, 2**20, 1 - 2**20]):
      expected = np.float32(windows_of(x, 3) @ np.array(weights, object))
      np.testing.assert_allclose(ndimage.correlate(x, weights, np.float32), expected, 2e-7)

  @parameterized.product(dtype=[np.uint8, np.int16, *WIDE], size=[3, 70_001])
  def test_a_mean_is_exact(self, dtype, size):
    rng = np.random.default_rng([size, np.dtype(dtype).num])
    x, mode = near_the_ends(rng, 12, dtype), rng.choice(MODES)
    expected = [int(Fraction(total, size)) for total in windows_of(x, size, mode, 3).sum(1)]
    with with_x64_for(dtype):
      y = ndimage.uniform_filter(x, size, mode=mode, cval=3)
    np.testing.assert_array_equal(y, np.array(expected, dtype), strict=True)

  @parameterized.parameters((np.uint8, -2), (np.uint8, 301.5), (np.int32, -0.5), (np.uint32, -1.5))
  def test_a_mean_is_exact_with_a_cval_of_another_type(self, dtype, cval):
    x = np.array([0, 1, 200, 2**24 + 1, 123456789, 7, 0, 0]).astype(dtype)
    totals = windows_of(x, 3, "constant", Fraction(cval)).sum(1)
    fn = functools.partial(ndimage.uniform_filter, x, 3, None, "constant")
    for y in (fn(cval), jax.jit(fn)(cval)):
      assert_right_where_it_fits(y, [int(Fraction(total, 3)) for total in totals], dtype)

  @parameterized.parameters(
    (np.full(3, 100, np.uint8), [300000.25, -300000]),
    (np.full(3, 10**7, np.int32), [0.5, 0.500001]),
    (np.full(3, 60000, np.uint16), [*[9.1, -9.1] * 400, 0.005]),
  )
  def test_a_small_part_of_the_weights_sum_is_not_taken_for_rounding(self, x, weights):
    weights, fn = np.float32(weights), functools.partial(ndimage.correlate1d, x)
    expected = int(x[0]) * weights.sum(dtype=float)
    np.testing.assert_allclose([fn(weights), jax.jit(fn)(weights)], expected, 0, 1)

  def test_an_outlier_under_a_weight_of_zero_changes_nothing(self):
    y = ndimage.correlate1d(np.int32([1, 2 * 10**9, 3]), [0.5, 0, 0.5])
    self.assertEqual(y[1], 2)

  @parameterized.parameters(np.int32, np.uint32)
  def test_a_mean_of_floats_that_goes_to_integers(self, output):
    np.testing.assert_array_equal(ndimage.uniform_filter(np.full(3, 100001.0), 301, output), 100001)
    x = np.float32([-2.5, 0.25, 7.5, 2**31 + 2**20, 1, 3.75, 0.75])
    np.testing.assert_allclose(
      *(np.int64(m.uniform_filter(x, 3, output)[1:]) for m in (ndimage, scipy.ndimage)), 1e-9
    )

  def test_a_blur_keeps_the_low_digits_of_a_high_level(self):
    x = np.int32(2**30 + np.random.default_rng(0).integers(0, 2000, 50))
    np.testing.assert_allclose(
      *(np.int64(module.gaussian_filter(x, 2)) for module in (ndimage, scipy.ndimage)), 0, 1
    )

  @parameterized.parameters(*INTEGERS[:6])
  def test_a_result_that_does_not_fit_wraps(self, output):
    x = np.float32([-3e9, -300.5, -0.5, 300.5, 2**31, 5e9, 2**40])
    np.testing.assert_array_equal(
      ndimage.correlate(x, [1], output), np.int64(x).astype(output), strict=True
    )

  def test_generic_filter_warns_before_it_rounds_an_integer(self):
    fn = functools.partial(ndimage.generic_filter, function=jnp.max, size=1)
    large = np.int64([2**53 + 1, 5, 123456789])
    with jax.enable_x64():
      for x in (large, -large, jnp.asarray(large), np.uint64(large)):
        self.assertWarnsRegex(UserWarning, "holds integers past 9,007,199,254,740,992", fn, x)
      self.assertWarnsRegex(UserWarning, "traced int64", jax.jit(fn), large)
    with self.assertWarnsRegex(UserWarning, "cval holds integers past 16,777,216"):
      fn(np.int16([1, 2]), mode="constant", cval=123456789)
    with warnings.catch_warnings(action="error"):
      for x in (np.int16(large), np.int32([-(2**31), 5, 2**24 + 1])):
        np.testing.assert_array_equal(jax.jit(fn)(x), x, strict=True)


class FlatRegionsTest(parameterized.TestCase):
  @parameterized.product(dtype=[np.bool_, np.uint8, np.int16, np.uint16, *WIDE], sigma=[1, 17])
  def test_a_gaussian_keeps_every_level(self, dtype, sigma):
    levels = near_the_ends(np.random.default_rng(0), 300, dtype)
    x = np.stack([levels] * 4, 1)
    with with_x64_for(dtype):
      np.testing.assert_array_equal(ndimage.gaussian_filter1d(x, sigma), x, strict=True)

  @parameterized.named_parameters(
    ("gaussian", lambda x, _: ndimage.gaussian_filter(x, 1)),
    ("traced_sigma", lambda x, n: ndimage.gaussian_filter(x, 1.3 * n, radius=4)),
    ("from_floats", lambda x, _: ndimage.gaussian_filter(x.astype(float), 1, output=x.dtype)),
    ("box", lambda x, _: ndimage.uniform_filter(x, 7)),
    ("weights", lambda x, _: ndimage.convolve(x, np.float32(np.ones((3, 7)) / 21))),
    ("holes", lambda x, _: ndimage.correlate(x, (1 - np.eye(3)) / 6)),
    ("traced_weights", lambda x, n: ndimage.correlate1d(x, n * jnp.ones(7) / 7)),
  )
  def test_a_blur_keeps_the_inside_of_a_square(self, blur):
    levels = np.arange(256, dtype=np.uint8)
    squares = np.pad(np.tile(levels[:, None, None], (1, 9, 9)), [(0, 0), (1, 1), (1, 1)])
    for x in (squares, squares > 0, np.int32(squares) * 65537):
      y = jax.jit(blur)(x.reshape(-1, 11), 1.0).reshape(x.shape)
      np.testing.assert_array_equal(y[:, 5, 5], x[:, 5, 5], strict=True)

  @parameterized.parameters(ndimage.gaussian_filter, ndimage.uniform_filter)
  def test_padding_of_the_same_level_is_flat_too(self, blur):
    x = np.full((5, 6), 123456789, np.int32)
    fn = functools.partial(blur, x, 3, mode="constant")
    np.testing.assert_array_equal([fn(cval=123456789.0), jax.jit(fn)(cval=123456789)], [x, x])


if __name__ == "__main__":
  absltest.main()
