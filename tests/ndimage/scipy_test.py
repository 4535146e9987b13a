"""Each filter against SciPy's: signatures, seeded random arguments, edges and refusals."""

import functools
import inspect

from absl.testing import absltest, parameterized
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage
import skimage

import im2jax
from im2jax import ndimage
from tests.support.filters import FILTERS, MODES, OURS, assert_matches_scipy, random_call

IMAGE = np.float32(np.random.default_rng(0).normal(size=(13, 17)))
DISK = skimage.morphology.disk(7)


class SciPyTest(parameterized.TestCase):
  @parameterized.parameters(*OURS)
  def test_signature(self, name):
    def parameters(module):
      found = inspect.signature(getattr(module, name)).parameters.values()
      return [(p.name, p.default, p.kind) for p in found if p.kind != p.VAR_KEYWORD]

    self.assertEqual(
      parameters(ndimage)[: len(parameters(scipy.ndimage))], parameters(scipy.ndimage)
    )

  @parameterized.product(name=FILTERS, seed=[0, 1])
  def test_random_arguments(self, name, seed):
    assert_matches_scipy(name, *random_call(name, seed))

  @parameterized.parameters(
    ("median_filter", np.float32, dict(footprint=DISK)),
    ("rank_filter", np.uint8, dict(rank=20, size=(9, 10))),
    ("percentile_filter", np.int16, dict(percentile=80, size=12, mode="wrap")),
    ("grey_dilation", np.float32, dict(footprint=DISK)),
    ("grey_erosion", np.float32, dict(footprint=DISK, structure=np.cumsum(DISK, 1))),
    ("correlate", np.float32, dict(weights=DISK * np.arange(15) / 64)),
    ("generic_filter", np.float32, dict(function=lambda v: v[5] - v.mean(), size=12)),
  )
  def test_windows_too_large_to_unroll(self, name, dtype, keywords):
    assert_matches_scipy(
      name, (IMAGE * 9).astype(np.int32 if dtype == np.uint8 else dtype).astype(dtype), keywords
    )

  @parameterized.parameters(
    ("wavelet", np.float32, (500,), 401),
    ("wavelet", np.int8, (3, 450, 2), (1, 420, 1)),
    ("wavelet", np.uint16, (90, 3), (400, 1)),
    ("histogram", np.uint8, (23, 31), (20, 21)),
    ("histogram", np.int8, (2, 9, 11, 12), (1, 2, 15, 14)),
    ("histogram", np.bool_, (23, 31), 21),
  )
  @pytest.mark.slow
  def test_methods_for_long_windows(self, method, dtype, shape, size):
    x = np.random.default_rng(0).integers(-128, 128, shape).astype(dtype)
    x = np.resize([True, False, False], shape) if dtype == np.bool_ else x
    windows = np.lib.stride_tricks.sliding_window_view
    sizes = np.broadcast_to(size, x.ndim)
    padded = np.pad(x, [(n // 2, (n - 1) // 2) for n in sizes], "wrap")
    ascending = np.sort(windows(padded, sizes).reshape(*shape, -1))
    for rank in (1, sizes.prod() * 2 // 3, -2):
      fn = functools.partial(ndimage.rank_filter, rank=rank, size=size, mode="wrap")
      np.testing.assert_array_equal(fn(x), ascending[..., rank], strict=True)
    self.assertEqual([r.schedule for r in im2jax.explain(fn)(x).filters], [method])

  @parameterized.parameters(
    ("gaussian_filter1d", (40, 1024), dict(sigma=3, axis=0)),
    ("gaussian_filter1d", (90, 1024), dict(sigma=11, axis=0)),
    ("median_filter", (40, 1024), dict(size=(83, 1))),
    ("uniform_filter", (1100, 4096), dict(size=(5, 3), mode="constant", cval=2)),
    ("median_filter", (1100, 4096), dict(size=(2, 1), origin=(-1, 0), mode="mirror")),
  )
  def test_rows_of_a_power_of_two_and_images_that_go_in_strips(self, name, shape, keywords):
    assert_matches_scipy(name, np.random.default_rng(0).random(shape, np.float32), keywords)

  @parameterized.parameters(*MODES)
  def test_window_larger_than_the_array(self, mode):
    assert_matches_scipy("correlate1d", IMAGE[:2, :3], dict(weights=np.arange(15), mode=mode))
    assert_matches_scipy("median_filter", IMAGE[:2, :3], dict(size=(3, 7), mode=mode))

  @parameterized.parameters(*FILTERS)
  def test_empty_array(self, name):
    x, keywords = random_call(name, 0)
    y = getattr(ndimage, name)(x[:0], **keywords)
    self.assertEqual((y.shape, y.dtype), (x[:0].shape, keywords["output"] or x.dtype))

  @parameterized.product(name=["uniform_filter", "maximum_filter", "median_filter"], mode=MODES)
  def test_an_empty_axis_with_each_mode(self, name, mode):
    self.assertEqual(getattr(ndimage, name)(IMAGE[:0], 3, mode=mode).shape, (0, 17))

  @parameterized.product(rank=[0, -1], axes=[(2, 0, 1), (2, 0)])
  def test_an_extreme_rank_takes_origins_and_modes_in_scipys_order(self, rank, axes):
    x = np.random.default_rng(0).permutation(120).reshape(4, 5, 6).astype(np.int16)
    keywords = dict(size=(3, 4, 5), origin=(1, 0, -1), mode=("wrap", "constant", "mirror"))
    keywords = {name: values[: len(axes)] for name, values in keywords.items()}
    for mode in (keywords["mode"], "reflect"):
      assert_matches_scipy("rank_filter", x, keywords | dict(rank=rank, axes=axes, mode=mode))

  def test_each_rank_of_small_windows(self):
    bits = (np.arange(2**7)[:, None] >> np.arange(7)) & 1  # A network that sorts these sorts all.
    for rank in range(7):
      y = ndimage.rank_filter(bits, rank, (1, 7))
      np.testing.assert_array_equal(y[:, 3], np.sort(bits)[:, rank])

  @parameterized.parameters(3, 91)
  def test_a_nan_sorts_last_and_wins_extremes(self, size):
    x = np.float32([-np.nan, -np.inf, 2] + [1] * (size - 3))
    ranks = [ndimage.rank_filter(x, rank, size)[size // 2] for rank in (0, -2, -1)]
    np.testing.assert_array_equal(ranks, [-np.inf, 2, np.nan])
    for keywords in (dict(size=size), dict(footprint=np.arange(size) != 1)):
      self.assertTrue(np.isnan(ndimage.minimum_filter(x, **keywords)[size // 2]))

  def test_a_zero_weight_spreads_no_nan(self):
    x = IMAGE.copy()
    x[5, 5] = np.nan
    assert_matches_scipy("convolve", x, dict(weights=[[0, 1, 0], [2, 0, 3], [0, 4, 0]]))

  def test_large_integers_and_flat_regions_stay_exact(self):
    assert_matches_scipy("laplace", np.int32([[2**28 + 1, 3, 2**27 + 5]]), {})
    np.testing.assert_array_equal(
      ndimage.uniform_filter(np.arange(256, dtype=np.uint8)[:, None].repeat(9, 1), (1, 7))[:, 0],
      np.arange(256),
    )

  @parameterized.parameters(
    (np.uint16([65535, 65533, 65535]), [1, 255, 1]),
    (np.int32([1021, 3, 7]), [2**20 + 1, 1, 3]),
    (np.uint8([255, 253, 251]), [2**17 + 1, 1, 3]),
  )
  def test_whole_weights_are_exact_even_if_traced(self, x, weights):
    expected = scipy.ndimage.correlate1d(x, weights, output=np.int32)
    fn = functools.partial(ndimage.correlate1d, x, output=np.int32)
    np.testing.assert_array_equal([fn(weights), jax.jit(fn)(np.int32(weights))], [expected] * 2)

  @parameterized.parameters(
    ("minimum_filter", np.int16, dict(size=3), np.inf),
    ("minimum_filter", np.uint8, dict(size=3), 256),
    ("minimum_filter", np.int16, dict(size=3, output=np.float32), 0.5),
    ("maximum_filter", np.uint8, dict(size=3, output=np.int16), 300),
    ("rank_filter", np.uint8, dict(rank=0, size=3), 256),
    ("minimum_filter", np.uint8, dict(footprint=[1, 0, 1], mode="reflect"), np.nan),
    ("grey_erosion", np.uint32, dict(structure=[10.0], output=np.float32), 0),
  )
  def test_values_that_the_inputs_type_cannot_hold(self, name, dtype, keywords, cval):
    def call(module, cval):
      return getattr(module, name)(dtype([5, 6, 7]), cval=cval, **{"mode": "constant", **keywords})

    ours = functools.partial(call, ndimage)
    np.testing.assert_array_equal(
      [ours(cval), jax.jit(ours)(cval)], [call(scipy.ndimage, cval)] * 2
    )

  def test_an_infinite_cval_for_integers_is_refused_by_name(self):
    with self.assertRaisesRegex(ValueError, "cval must fit the input's type, uint8"):
      ndimage.median_filter(np.uint8([5, 6, 7]), 3, mode="constant", cval=np.inf)

  def test_a_traced_sigma_of_zero_skips_its_axis(self):
    fn = jax.jit(lambda sigma: ndimage.gaussian_laplace(IMAGE, sigma, radius=np.uint8(1)))
    expected = scipy.ndimage.gaussian_laplace(IMAGE, [1, 0], radius=1)
    np.testing.assert_allclose(fn(np.float32([1, 0])), expected, 1e-5, 1e-5)

  def test_complex_and_half_precision(self):
    x, w = IMAGE + 1j * IMAGE[::-1], np.array([[1j, 2], [0, 3]])
    for name in ("correlate", "convolve"):
      np.testing.assert_allclose(
        getattr(ndimage, name)(x, w), getattr(scipy.ndimage, name)(x, w), atol=1e-5
      )
    half = jnp.asarray(IMAGE, jnp.bfloat16)
    expected = scipy.ndimage.median_filter(np.float32(half), 3).astype(jnp.bfloat16)
    np.testing.assert_array_equal(ndimage.median_filter(half, 3), expected, strict=True)

  @parameterized.parameters(
    ("median_filter", {}, "no footprint or filter size"),
    ("median_filter", dict(size=(3, 3, 3)), "size has 3 entries"),
    ("median_filter", dict(size=3, mode="symmetric"), "boundary mode not supported"),
    ("median_filter", dict(size=3, mode=["wrap", "mirror"]), "sequence of modes"),
    ("median_filter", dict(size=3, origin=2), "invalid origin"),
    ("median_filter", dict(size=3, axes=(0, -2)), "axes must be unique"),
    ("rank_filter", dict(size=3, rank=9), "rank not within"),
    ("percentile_filter", dict(size=3, percentile=101), "invalid percentile"),
    ("maximum_filter", dict(footprint=np.zeros((3, 3))), "All-zero footprint"),
    ("correlate", dict(weights=[1, 2]), r"weights.ndim \(1\) must match"),
    ("correlate1d", dict(weights=[]), "no filter weights"),
    ("sobel", dict(axis=2), "out of range"),
    ("gaussian_filter", dict(sigma=1, order=-1), "order must be at least 0"),
    ("gaussian_filter1d", dict(sigma=1, radius=1.5), "Radius must be"),
    ("uniform_filter1d", dict(size=0), "size must be at least 1"),
    ("grey_dilation", {}, "no footprint or filter size"),
    ("laplace", dict(output=str), "output must have numeric dtype"),
    ("convolve", dict(weights=[[1j]], cval=1j, mode="constant"), "complex-valued cval"),
  )
  def test_refuses_what_scipy_refuses(self, name, keywords, message):
    with self.assertRaises((RuntimeError, ValueError)) as theirs:
      getattr(scipy.ndimage, name)(IMAGE, **keywords)
    kind = RuntimeError if isinstance(theirs.exception, RuntimeError) else ValueError
    with self.assertRaisesRegex(kind, f"ndimage.{name}: .*{message}"):
      getattr(ndimage, name)(IMAGE, **keywords)

  @parameterized.parameters(
    (lambda x: ndimage.laplace(x, output=np.empty_like(IMAGE)), "cannot write into"),
    (lambda x: ndimage.median_filter(x, footprint=x > 0), "footprint must be known while tracing"),
    (lambda x: ndimage.gaussian_filter(x, x[0, 0]), "without radius, sigma"),
    (lambda x: ndimage.maximum_filter(x, (3, None)), "size must be a number, got None"),
    (lambda x: ndimage.median_filter(x * 1j, 3), "Complex type not supported"),
    (lambda x: ndimage.generic_filter(x, "max", 3), "function must be callable"),
    (lambda x: ndimage.generic_filter(x, np.median, 3), "cannot trace function"),
    (lambda x: ndimage.generic_filter(x, lambda v: v[0] if v[1] else 0, 3), "cannot trace"),
    (lambda x: ndimage.generic_filter(x, lambda v: v, 3), r"one scalar.*shape \(9,\)"),
    (lambda x: ndimage.generic_filter(x, lambda v: None, 3), "one scalar.*NoneType"),
  )
  def test_refuses_what_jax_cannot_do(self, fn, message):
    self.assertRaisesRegex(TypeError, message, jax.eval_shape, fn, IMAGE)

  @parameterized.parameters(
    (lambda: ndimage.grey_erosion(IMAGE, None, [[1, 1]], [[1]]), "structure has shape"),
    (lambda: ndimage.gaussian_filter1d(IMAGE, 0), "sigma must not be 0"),
    (lambda: ndimage.generic_filter(IMAGE, sum, footprint=[[0]]), "All-zero footprint"),
  )
  def test_refuses_a_window_that_means_nothing(self, call, message):
    self.assertRaisesRegex(ValueError, message, call)

  @parameterized.parameters(
    ("median_filter", dict(size=5, footprint=np.ones((3, 3))), "ignoring size"),
    ("correlate", dict(weights=[[1j]], output=np.float32), "promoting specified output dtype"),
  )
  def test_warns_where_scipy_warns(self, name, keywords, message):
    results = []
    for module in (ndimage, scipy.ndimage):
      with self.assertWarnsRegex(UserWarning, message):
        results.append(getattr(module, name)(IMAGE, **keywords))
    np.testing.assert_array_equal(*results, strict=True)


if __name__ == "__main__":
  absltest.main()
