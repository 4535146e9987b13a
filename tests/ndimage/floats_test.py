"""The filters on floats at the ends of their range, on flat regions, and under strict promotion."""

import functools

from absl.testing import absltest, parameterized
import jax
import jax.numpy as jnp
import numpy as np
import scipy.ndimage

from im2jax import ndimage
from tests.support.filters import FILTERS, random_call

LEAST, TINY = np.finfo(np.float32).min, np.finfo(np.float32).smallest_subnormal
LEVELS = np.float32([1000, -0.1, 3e-20, 12345.678, LEAST])
SCHARR = np.outer([3, 10, 3], [-1, 0, 1]) / 7
TRACEABLE = {"cval", "weights", "structure", "sigma"}


class FloatsTest(parameterized.TestCase):
  @parameterized.named_parameters(
    ("first", lambda x, _: ndimage.gaussian_filter(x, 1.5, (1, 0))),
    ("after_a_blur", lambda x, _: ndimage.gaussian_filter(x, 2, (0, 3))),
    ("mixed", lambda x, _: ndimage.gaussian_filter(x, 1, (2, 1))),
    ("long", lambda x, _: ndimage.gaussian_filter1d(x, 40, order=1)),
    ("traced", lambda x, n: ndimage.gaussian_filter(x, 1.5 * n, (0, 1), radius=6)),
    ("padded", lambda x, _: ndimage.gaussian_filter1d(x, 2, 0, 1, None, "constant", x[0, 0])),
    ("sobel", lambda x, _: ndimage.sobel(x)),
    ("stencil", lambda x, _: ndimage.convolve1d(x, np.array([1, -8, 0, 8, -1]) / 12)),
    ("scharr", lambda x, _: ndimage.correlate(x, SCHARR)),
    (
      "diagonal",
      lambda x, _: ndimage.correlate(x, [[0.3, 0.7, 0], [0.1, 0, -0.1], [0, -0.7, -0.3]]),
    ),
  )
  def test_an_odd_derivative_of_a_flat_region_is_zero(self, derivative):
    fn = jax.jit(derivative)
    for level in LEVELS:
      np.testing.assert_array_equal(fn(np.full((19, 37), level), 1.0), 0)

  @parameterized.parameters(
    ("uniform_filter", dict(size=3)),
    ("uniform_filter", dict(size=(1, 23), mode="constant", cval=float(LEAST))),
    ("gaussian_filter", dict(sigma=1)),
    ("gaussian_filter", dict(sigma=0.7)),
    ("correlate", dict(weights=np.ones((3, 3)) / 9)),
    ("correlate1d", dict(weights=[1, 1, -1.5])),
    ("convolve", dict(weights=[[1, 0, 1], [0, -1.5, 0]])),
    ("laplace", dict(axes=1)),
  )
  def test_the_least_float_overflows_only_where_the_result_does(self, name, keywords):
    x = np.full((12, 30), LEAST)
    x[:, 20:] = np.random.default_rng(0).random((12, 10))
    theirs = getattr(scipy.ndimage, name)
    if name == "uniform_filter":  # SciPy's running sum never recovers from such a value.
      theirs = functools.partial(scipy.ndimage.generic_filter, function=np.mean)
    expected = theirs(x, **keywords)
    np.testing.assert_allclose(getattr(ndimage, name)(x, **keywords), expected, 1e-5, 1e-6)

  def test_traced_weights_do_not_overflow_on_the_way_and_a_real_overflow_shows(self):
    fn = jax.jit(functools.partial(ndimage.correlate, np.full(3, LEAST)))
    np.testing.assert_allclose(fn(np.float32([9, 9, -17])), LEAST, 1e-5)
    np.testing.assert_array_equal(fn(np.float32([0.5, 0.5, 0.01])), -np.inf)

  def test_a_difference_of_the_largest_floats_does_not_overflow(self):
    x = np.float32([LEAST, 0, -LEAST])
    np.testing.assert_allclose(
      *(module.gaussian_filter(x, 2, order=1) for module in (ndimage, scipy.ndimage)), 1e-5
    )

  def test_a_traced_sigma_keeps_its_nan_and_the_images_precision(self):
    x = np.float64([1, 5, 2, 7])
    fn = jax.jit(functools.partial(ndimage.gaussian_filter, radius=2))
    self.assertTrue(np.isnan(fn(np.float32(x), np.nan)).all())
    with jax.enable_x64():
      np.testing.assert_allclose(
        fn(x, np.float32(1)), scipy.ndimage.gaussian_filter(x, 1, radius=2), 1e-14
      )

  def test_a_traced_sigma_of_zero_leaves_infinities_and_digits_as_they_are(self):
    for x in (np.float32([np.inf, 5, 2, np.nan]), np.int32([2**24 + 1, 5, -7, 123456789])):
      for blur in (ndimage.gaussian_filter, ndimage.gaussian_filter1d):
        y = jax.jit(functools.partial(blur, x, radius=2))(0.0)
        np.testing.assert_array_equal(y, x, strict=True)

  def test_the_derivative_at_a_sigma_of_zero_is_zero(self):
    slope = jax.grad(lambda sigma: ndimage.gaussian_filter(LEVELS[:4], sigma, radius=2)[0])
    self.assertEqual(slope(0.0), 0)

  def test_the_mean_of_equal_whole_numbers_is_that_number(self):
    x = np.float32(np.arange(256)[:, None].repeat(9, 1))
    np.testing.assert_array_equal(ndimage.uniform_filter(x, (1, 7)), x)

  def test_a_negative_sigma_means_the_same_traced_as_in_scipy(self):
    x = np.float32([1, 5, 2, 7])
    for name in ("gaussian_filter", "gaussian_filter1d"):
      y = jax.jit(functools.partial(getattr(ndimage, name), x, order=1, radius=2))(-1)
      np.testing.assert_allclose(y, getattr(scipy.ndimage, name)(x, -1, order=1, radius=2), 1e-5)

  @parameterized.product(
    name=["maximum_filter", "minimum_filter", "median_filter", "grey_opening"],
    window=[dict(size=3), dict(size=19), dict(footprint=[1, 1, 1, 1, 0, 1])],
  )
  def test_order_filters_keep_denormals(self, name, window):
    x = np.float32(np.random.default_rng(0).integers(-9, 9, 40)) * TINY
    expected = getattr(scipy.ndimage, name)(x[None], axes=1, **window)
    np.testing.assert_array_equal(getattr(ndimage, name)(x[None], axes=1, **window), expected)

  @parameterized.parameters(*FILTERS)
  def test_strict_promotion_refuses_nothing(self, name):
    for seed in range(12):
      x, keywords = random_call(name, seed)
      if name.startswith("grey") and keywords["axes"] is None and "footprint" in keywords:
        keywords["structure"] = np.full(keywords["footprint"].shape, 1.5, np.float32)
      kinds = (np.float32, np.int32) if seed % 2 else (np.int16, jnp.bfloat16)
      numbers = {k: np.asarray(keywords[k], kinds[seed // 2 % 2]) for k in TRACEABLE & {*keywords}}
      keywords |= dict(radius=2) if "gaussian" in name else {}
      fn = functools.partial(getattr(ndimage, name), **keywords)
      with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        shapes = jax.eval_shape(fn, x), jax.eval_shape(fn, x, **numbers)
      self.assertEqual(
        {(y.shape, y.dtype.type) for y in shapes}, {(x.shape, keywords["output"] or x.dtype.type)}
      )


if __name__ == "__main__":
  absltest.main()
