"""NumPy's float64 and wide integers keep their digits inside a filter, without `jax_enable_x64`."""

import functools
import warnings

from absl.testing import absltest, parameterized
import jax
import jax.numpy as jnp
import numpy as np
import scipy.ndimage

from im2jax import ndimage

SIGNAL = 1.7e9 + np.random.default_rng(0).integers(0, 50, (6, 50))
CALLS = (
  ("gaussian_filter1d", dict(sigma=2, order=1)),
  ("gaussian_filter1d", dict(sigma=12, order=1)),
  ("gaussian_gradient_magnitude", dict(sigma=1)),
  ("laplace", {}),
  ("sobel", {}),
  ("correlate", dict(weights=np.outer(np.arange(11) - 5, np.ones(9)) / 7)),
  ("white_tophat", dict(size=3)),
  ("grey_erosion", dict(structure=np.full((2, 2), 1.7e9))),
  ("generic_filter", dict(function=lambda v: v[0] - v[1], size=2)),
)


class DoublesTest(parameterized.TestCase):
  @parameterized.parameters(*CALLS)
  def test_small_differences_of_a_high_level(self, name, keywords):
    expected = getattr(scipy.ndimage, name)(SIGNAL, **keywords)
    actual = getattr(ndimage, name)(SIGNAL, **keywords)
    np.testing.assert_allclose(actual, np.float32(expected), 1e-6, 1e-4, strict=True)

  @parameterized.parameters(
    (SIGNAL.tolist(), np.float32),
    (SIGNAL.astype(">f8"), np.float32),
    (SIGNAL * 1j, np.complex64),
    (np.int64(SIGNAL), np.float32),
    (jnp.asarray(SIGNAL, np.uint32), np.float32),
  )
  def test_each_form_of_input(self, x, dtype):
    ours, theirs = (m.gaussian_filter1d(x, 2, 1, 1, dtype) for m in (ndimage, scipy.ndimage))
    np.testing.assert_allclose(ours, theirs, 1e-6, 1e-4, strict=True)

  @parameterized.parameters(
    lambda m, x: m.shift(x, 1, np.int32),
    lambda m, x: m.shift(x, -2, np.int32, order=1),
    lambda m, x: m.zoom(x, 1, np.int32),
    lambda m, x: m.map_coordinates(x, [[3, 0]], np.int32),
    lambda m, x: m.maximum_filter(x, 2, output=np.int32),
    lambda m, x: m.generic_filter(x, lambda v: v.max(), 2, output=np.int32),
  )
  def test_whole_numbers_past_float32(self, call):
    x, fn = np.array([2**24 + 1, 5, -123456789, 2**31 - 1]), functools.partial(call, ndimage)
    with warnings.catch_warnings(action="error"):
      results = fn(x), fn(np.float64(x)), jax.jit(fn)(np.int32(x))
    np.testing.assert_array_equal(results, np.stack([call(scipy.ndimage, x)] * 3), strict=True)

  @parameterized.parameters(
    lambda x, v: ndimage.gaussian_filter1d(x, v, order=1, output=float, radius=41),
    lambda x, v: ndimage.rotate(x, v, reshape=False, output=float, order=1),
    lambda x, v: ndimage.grey_dilation(x, structure=v * jnp.ones((2, 2)), output=float),
  )
  def test_derivatives_are_those_of_float32(self, fn):
    def slope(x):
      return jax.jit(jax.grad(jax.jit(lambda v: (fn(x, v) ** 2).sum())))(2.0)

    with warnings.catch_warnings(action="error"):
      ours = [slope(x) for x in (SIGNAL % 50, np.int32(SIGNAL % 50))]
    np.testing.assert_allclose(ours, slope(np.float32(SIGNAL % 50)), 1e-3)

  def test_float32_and_picks_of_floats_do_not_pay_for_it(self):
    for call in (lambda: ndimage.median_filter(SIGNAL, 3), lambda: ndimage.sobel(jnp.ones(4))):
      self.assertNotIn("f64[6", str(jax.make_jaxpr(call)()))
    self.assertIn("f64[6", str(jax.make_jaxpr(lambda: ndimage.sobel(SIGNAL))()))


if __name__ == "__main__":
  absltest.main()
