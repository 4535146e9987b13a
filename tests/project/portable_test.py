"""A few dozen values from all over the library, cheap enough for `make aarch64` to emulate."""

from absl.testing import absltest, parameterized
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import im2jax
from im2jax._src import target
from tests.support.arrays import extremes
from tests.support.cases import make_case, random_case
from tests.support.filters import FILTERS, assert_matches_scipy, random_call

pytestmark = pytest.mark.slow

LAYERS = {
  "dense": make_case((14, 14), 3, channels=32, features=32, padding=1),
  "grouped": make_case((9, 9), 3, groups=4, channels=8, features=8, padding=1),
  "depthwise": make_case((9, 9), 3, groups=20, channels=1, features=1, padding=1),
  "transposed": make_case((5, 5), 4, channels=8, features=8, holes=2, padding=2),
}


class PortableTest(parameterized.TestCase):
  @parameterized.parameters(range(900, 908))
  def test_random_geometry(self, seed):
    case = random_case(seed)
    np.testing.assert_array_equal(case.ours()(*case.operands()), case.expected(*case.operands()))

  @parameterized.product(name=[*LAYERS], dtype=[np.float32, jnp.bfloat16])
  def test_floats_and_the_reach_of_a_nan(self, name, dtype):
    case = LAYERS[name]
    x, w = case.operands(dtype)
    x.flat[x.size // 3] = np.nan
    y = case.ours(strategy="auto", preferred_element_type=np.float32)(x, w)
    np.testing.assert_array_equal(y, case.expected(np.float32(x), np.float32(w)))

  @parameterized.parameters(*LAYERS)
  def test_int8_is_exact(self, name):
    case = LAYERS[name]
    x, w = (extremes(shape, np.int8, seed) for seed, shape in enumerate(case.shapes))
    y = case.ours(strategy="auto", preferred_element_type=np.int32)(x, w)
    np.testing.assert_array_equal(y, case.expected(np.int64(x), np.int64(w)))

  @parameterized.parameters(*FILTERS[::3])
  def test_filters(self, name):
    assert_matches_scipy(name, *random_call(name, 0))

  def test_flat_regions(self):
    levels = np.arange(256, dtype=np.uint8)[:, None].repeat(9, 1)
    np.testing.assert_array_equal(im2jax.ndimage.gaussian_filter1d(levels, 1), levels)
    np.testing.assert_array_equal(im2jax.ndimage.gaussian_filter1d(levels / 3, 1, order=1), 0)

  def test_resize(self):
    x = np.random.default_rng(0).random((9, 7), np.float32)
    results = (resize(x, (4, 12), "cubic") for resize in (im2jax.resize, jax.image.resize))
    np.testing.assert_allclose(*results, 0, 1e-5)

  def test_the_processor_has_a_name(self):
    self.assertNotStartsWith(target.processor(), "None")


if __name__ == "__main__":
  absltest.main()
