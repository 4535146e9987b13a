"""`max_pool`, `avg_pool` and `max_unpool`."""

from absl.testing import absltest, parameterized
import jax
import jax.numpy as jnp
import numpy as np

import im2jax
from im2jax._src.windows.geometry import Axis, Windows
from tests.support import pools
from tests.support.arrays import relaid, run, whole_numbers


def signal(*values, dtype=np.float32):
  return np.array(values, dtype).reshape(1, -1, 1)


class PoolingTest(parameterized.TestCase):
  @parameterized.product(layout=["NHWC", "NCHW", "HCWN"], strategy=["im2col", "auto"])
  def test_maxima_indices_and_unpooling(self, layout, strategy):
    x = whole_numbers((2, 3, 7, 6))
    windows = Windows((Axis(2, 1), Axis(3, 1), Axis(7, 3, 2, 1, 1, 1), Axis(6, 2, 1, 2, 0, 1)))
    keywords = dict(
      window=(3, 2), strides=(2, 1), dilation=(1, 2), padding=[1, (0, 1)], layout=layout
    )
    y, indices = run(
      im2jax.max_pool, relaid(x, "NCHW", layout), **keywords, return_indices=True, strategy=strategy
    )
    places = pools.winners(windows, "max", x, ignores_padding=True)
    np.testing.assert_array_equal(relaid(y, layout, "NCHW"), pools.pool(windows, "max", x))
    np.testing.assert_array_equal(
      relaid(indices, layout, "NCHW"), np.int32(places % 42), strict=True
    )
    image = run(im2jax.max_unpool, y, indices, spatial_shape=(7, 6), layout=layout)
    np.testing.assert_array_equal(
      relaid(image, layout, "NCHW"), x * (pools.spread(windows, places, 1) > 0)
    )

  @parameterized.parameters("im2col", "auto")
  def test_padding_never_wins_and_a_nan_always_does(self, strategy):
    x, keywords = (
      signal(-np.inf, -np.inf, 1, np.nan, 2),
      dict(strides=2, padding=1, strategy=strategy),
    )
    y, indices = im2jax.max_pool(x, 3, **keywords, return_indices=True)
    np.testing.assert_array_equal(y, signal(-np.inf, np.nan, np.nan))
    np.testing.assert_array_equal(indices, signal(0, 3, 3))
    gradient = jax.grad(lambda x: im2jax.max_pool(x, 3, **keywords).sum())(x)
    np.testing.assert_array_equal(gradient, signal(1, 0, 0, 2, 0))

  def test_a_window_of_nothing_but_padding(self):
    y, indices = im2jax.max_pool(
      signal(0, dtype=np.uint8), 2, padding=[(2, 0)], return_indices=True
    )
    self.assertEqual((y.ravel().tolist(), indices.ravel().tolist()), ([0, 0], [-1, 0]))
    np.testing.assert_array_equal(im2jax.max_unpool(signal(5, 6), indices, (2,)), signal(6, 0))
    mean = im2jax.avg_pool(signal(3), 2, padding=[(2, 0)], count_padding=False)
    np.testing.assert_array_equal(mean, signal(0, 3))

  @parameterized.parameters(
    (dict(), (2, 6)),
    (dict(ceil_mode=True), (2, 6, 12)),
    (dict(padding=1), (0.5, 4, 9.5)),
    (dict(padding=1, count_padding=False), (1, 4, 9.5)),
    (dict(padding=1, ceil_mode=True), (0.5, 4, 9.5)),  # A fourth window would start on padding.
    (dict(padding="SAME", dilation=2, count_padding=False), (3, 5, 7)),
    (dict(window=4, strides=3, padding=[(0, 1)], ceil_mode=True), (4, 19 / 3)),
  )
  def test_averages(self, keywords, expected):
    mean = run(im2jax.avg_pool, signal(1, 3, 5, 7, 12), **dict(window=2, strides=2) | keywords)
    np.testing.assert_allclose(mean, signal(*expected), rtol=1e-6)

  @parameterized.parameters(
    (np.uint8, np.float32), (np.bool_, np.float32), (np.float16, np.float16)
  )
  def test_the_sum_of_an_average_does_not_overflow(self, dtype, result):
    x = np.full((1, 600, 1), 200).astype(dtype)
    np.testing.assert_array_equal(im2jax.avg_pool(x, 600), x[:, :1].astype(result), strict=True)

  @parameterized.parameters((2**31 + 8, 0), (2**31 - 2, 4))
  def test_an_average_past_32_bit_positions_is_refused(self, size, padding):
    x = jax.ShapeDtypeStruct((1, size, 1), np.float32)
    with self.assertRaisesRegex(ValueError, r"past the limit of 2\*\*31 - 1"):
      jax.eval_shape(lambda x: im2jax.avg_pool(x, 5, padding=padding), x)

  def test_unpooling_has_the_derivative_of_its_values(self):
    def kept(x):
      return im2jax.max_unpool(*im2jax.max_pool(x, 2, return_indices=True), (3,))

    jacobian = jax.jit(jax.jacrev(kept))(jnp.asarray(signal(1, 5, 2))).reshape(3, 3)
    np.testing.assert_array_equal(jacobian, np.diag([0, 1, 0]))


if __name__ == "__main__":
  absltest.main()
