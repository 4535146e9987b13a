"""The memory that filters take, and the windows that they refuse."""

import tracemalloc

from absl.testing import absltest, parameterized
import jax
import numpy as np
import pytest
import scipy.ndimage
import skimage

import im2jax
from im2jax import ndimage
from tests.support.filters import MODES
from tests.support.sharding import with_gradients

DISK = skimage.morphology.disk(5)
SIGNAL, IMAGE = np.float32([3, 9, 1, 7, 4, 0, 8, 2, 6, 5]), np.ones((16, 16), np.float32)


class SizeTest(parameterized.TestCase):
  @parameterized.named_parameters(
    ("disk", lambda x, _: ndimage.correlate(x, DISK)),
    ("looped_disk", lambda x, _: ndimage.convolve(x, skimage.morphology.disk(8))),
    ("mapped", lambda x, _: jax.vmap(lambda x: ndimage.correlate(x, DISK))(x.reshape(4, 512, -1))),
    ("derivative", lambda x, sigma: ndimage.gaussian_filter1d(x, sigma, order=1, radius=40)),
    ("median", lambda x, _: ndimage.median_filter(x, 5)),
    ("structure", lambda x, s: ndimage.grey_dilation(x, footprint=DISK, structure=s * DISK)),
  )
  @pytest.mark.slow
  def test_a_gradient_takes_a_few_copies_of_the_input(self, fn):
    x = jax.ShapeDtypeStruct((2048, 2048), np.float32)
    memory = jax.jit(with_gradients(fn)).lower(x, 9.0).compile().memory_analysis()
    self.assertLess(memory.temp_size_in_bytes, 8 * 4 * x.size)

  @parameterized.parameters(
    ("median_filter", IMAGE, dict(size=5000), "size asks for a window of 25,000,000.* 262,144"),
    ("median_filter", IMAGE, dict(size=60000), "size asks"),
    ("rank_filter", IMAGE, dict(rank=0, size=2**31 - 1), "size asks"),
    ("generic_filter", IMAGE, dict(function=sum, size=513), "size asks"),
    ("median_filter", IMAGE, dict(footprint=np.ones((600, 600), bool)), "footprint asks"),
    ("grey_opening", IMAGE, dict(structure=np.zeros((600, 600))), "structure asks"),
    ("median_filter", np.ones((1, 1, 9999)), dict(size=(250, 250, 1)), "size asks for a padded"),
    (
      "correlate",
      np.ones((999, 1)),
      dict(weights=np.ones((1, 10**5))),
      "weights asks for a padded",
    ),
    ("gaussian_filter", SIGNAL, dict(sigma=2e7), "sigma=20000000.0 .* 1,048,576"),
    ("gaussian_laplace", SIGNAL, dict(sigma=1, truncate=1e300), "truncate=1e.300 asks"),
    ("gaussian_filter1d", SIGNAL, dict(sigma=1, radius=10**12), "radius asks"),
    ("gaussian_filter", np.ones((99, 99)), dict(sigma=1e5), "sigma=.* asks for a padded"),
    ("gaussian_filter", SIGNAL, dict(sigma=np.inf), "sigma must be finite"),
    ("gaussian_filter1d", SIGNAL, dict(sigma=np.nan), "sigma must be finite"),
    ("gaussian_filter", SIGNAL, dict(sigma=1, truncate=np.inf), "truncate must be finite"),
    ("gaussian_filter", SIGNAL, dict(sigma=1e200, truncate=1e200), "sigma must be finite"),
    ("gaussian_filter", SIGNAL, dict(sigma=1, order=10**9), "order must be at most 100"),
    ("uniform_filter", SIGNAL, dict(size=10**12), "size asks"),
    ("uniform_filter1d", SIGNAL, dict(size=2**31 - 1), "size asks"),
    ("maximum_filter", SIGNAL, dict(size=np.inf), "size must be finite"),
    ("zoom", IMAGE, dict(zoom=1e7), r"zoom asks for a result of shape \(160000000, 160000000\)"),
    ("zoom", IMAGE, dict(zoom=1e308), "zoom=1e.308 is past the limit"),
    ("zoom", SIGNAL, dict(zoom=1e8), "zoom asks .* on an axis"),
    ("affine_transform", IMAGE, dict(matrix=np.eye(2), output_shape=[10**8] * 2), "output_shape"),
    ("affine_transform", IMAGE, dict(matrix=[1, 1], output_shape=[10**5] * 2), "output_shape"),
    ("map_coordinates", IMAGE, dict(coordinates=np.ogrid[:99999, :99999]), "coordinates asks"),
    ("iterate_structure", DISK, dict(iterations=10**5), "iterations asks for a structure"),
    ("generate_binary_structure", 10**9, dict(connectivity=1), "rank asks for a structure"),
  )
  def test_an_absurd_window_is_refused_before_it_takes_memory(self, name, x, keywords, message):
    tracemalloc.start()
    self.addCleanup(tracemalloc.stop)
    with self.assertRaisesRegex(ValueError, f"ndimage.{name}: .*{message}"):
      getattr(ndimage, name)(x, **keywords)
    self.assertLess(tracemalloc.get_traced_memory()[1], 2**24)

  @parameterized.parameters(
    ("median_filter", (16, 16), dict(size=512)),
    ("median_filter", (2048, 2048), dict(size=301)),
    ("gaussian_filter", (512, 512, 3), dict(sigma=100)),
    ("gaussian_filter", (256, 256, 1), dict(sigma=100)),
    ("uniform_filter", (10**7,), dict(size=5 * 10**6)),
    ("convolve1d", (10,), dict(weights=np.ones(2**21))),
  )
  def test_a_large_window_is_taken(self, name, shape, keywords):
    x = jax.ShapeDtypeStruct(shape, np.float32)
    self.assertEqual(jax.eval_shape(lambda x: getattr(ndimage, name)(x, **keywords), x), x)

  @parameterized.parameters(
    (lambda x, shape: im2jax.resize(x, (1, *shape, 1), "linear"), "resize: shape"),
    (im2jax.adaptive_avg_pool, "adaptive_avg_pool: output_shape"),
    (im2jax.adaptive_max_pool, "adaptive_max_pool: output_shape"),
    (
      lambda x, shape: ndimage.affine_transform(x, [1] * 4, 0, (1, *shape, 1)),
      "affine_transform: output_shape",
    ),
  )
  def test_an_absurd_result_is_refused(self, fn, names):
    for shape in ((10**8, 10**8), (10**6, 10**6), (10**9, 3), (10**9, 0)):
      self.assertRaisesRegex(ValueError, f"{names} asks", fn, IMAGE[None, ..., None], shape)

  def test_distances_in_a_volume_of_a_billion_pixels(self):
    x = jax.ShapeDtypeStruct((1000,) * 3, bool)
    memory = jax.jit(ndimage.distance_transform_edt).lower(x).compile().memory_analysis()
    self.assertLess(memory.temp_size_in_bytes, 9 * x.size)

  def test_more_padded_pixels_than_indices_can_count_are_refused(self):
    x = jax.ShapeDtypeStruct((2**16, 2**15 - 1), np.uint8)
    with self.assertRaisesRegex(ValueError, "padded pixels is past the limit"):
      jax.eval_shape(lambda x: ndimage.median_filter(x, 3), x)

  @parameterized.parameters(*MODES)
  def test_an_extreme_takes_a_box_of_any_size(self, mode):
    keywords = dict(mode=mode, cval=8.5)
    for size in (2**31 - 1, 10**12):
      np.testing.assert_array_equal(ndimage.maximum_filter(SIGNAL, size, **keywords), 9)
    for origin in (-50, 50):  # The window then lies on one side.
      np.testing.assert_array_equal(
        *(
          m.minimum_filter(SIGNAL, 101, origin=origin, **keywords) for m in (ndimage, scipy.ndimage)
        )
      )


if __name__ == "__main__":
  absltest.main()
