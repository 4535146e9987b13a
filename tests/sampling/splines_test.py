"""SciPy's interpolation: values, exact positions, and traced arguments."""

import functools

from absl.testing import absltest, parameterized
import jax
import jax.numpy as jnp
import jax.scipy.ndimage
from jax.test_util import check_grads
import numpy as np
import pytest
import scipy.ndimage

from im2jax import ndimage
from tests.support.sampling import MODES, NAMES, assert_matches_scipy

IMAGE = np.float32(np.random.default_rng(0).normal(size=(9, 12)))


class SplinesTest(parameterized.TestCase):
  @parameterized.parameters(*((name, 5 * i + j) for i, name in enumerate(NAMES) for j in range(2)))
  def test_random_arguments(self, name, seed):
    assert_matches_scipy(name, seed)

  @pytest.mark.slow
  def test_more_taps_than_a_pass_takes(self):
    rng = np.random.default_rng(0)
    x, places = np.float32(rng.normal(size=(4, 5, 6))), rng.uniform(-3, 8, (3, 20))
    keywords = dict(order=5, mode="grid-constant", cval=2, prefilter=False)
    fn = functools.partial(ndimage.map_coordinates, **keywords)
    expected = scipy.ndimage.map_coordinates(x, places, **keywords)
    np.testing.assert_allclose(fn(x, places), expected, atol=1e-5)
    check_grads(jax.jit(lambda x: fn(x, places)), (x,), 1, ["rev"], eps=0.1)

  def test_positions_on_a_long_axis_keep_their_digits(self):
    x = np.float32(np.arange(2**22) % 2)
    places = [[2**22 - 2.3, 1e12 + 0.25]]
    actual = ndimage.map_coordinates(x, places, order=1, mode="grid-wrap")
    np.testing.assert_allclose(actual, [0.3, 0.25], 1e-6)
    for shifted in (
      ndimage.shift(x, 0.01, order=1),
      jax.jit(functools.partial(ndimage.shift, order=1))(x, 0.01),
      ndimage.affine_transform(x, [[1]], -0.01, order=1),
    ):
      np.testing.assert_allclose(shifted[-2:], [0.01, 0.99], 1e-5)

  def test_picking_keeps_wide_integers(self):
    labels = np.int32([[2**30 + 1, -5], [2**31 - 1, 7]])
    turned = ndimage.rotate(labels, 90, order=0)
    np.testing.assert_array_equal(turned, np.rot90(labels), strict=True)
    np.testing.assert_array_equal(ndimage.zoom(labels, 1, ">i4"), labels, strict=True)

  def test_the_last_pixel_of_a_zoom_is_inside(self):
    output = next(n for n in range(2, 999) if (n - 1) * (28 / (n - 1)) > 28)  # As SciPy rounds.
    self.assertEqual(ndimage.zoom(np.ones(29), output / 29, order=1)[-1], 1)

  @parameterized.parameters(1, 3, 5)
  def test_a_mask_keeps_its_pixels(self, order):
    ones, mask = np.ones((8, 8, 8), bool), np.random.default_rng(0).random((30, 41)) < 0.6
    np.testing.assert_array_equal(ndimage.shift(ones, 0.3, order=order, mode="nearest"), ones)
    turned = ndimage.rotate(mask, 90, order=order)
    np.testing.assert_array_equal(turned, np.rot90(mask), strict=True)

  @parameterized.parameters("constant", "mirror", "wrap")
  def test_the_outer_pixels_have_the_slope_of_the_inside(self, mode):
    x, keywords = [10.0, 11, 13, 17], dict(order=1, mode=mode)
    slopes = jax.grad(lambda p: ndimage.map_coordinates(x, p, **keywords).sum())
    np.testing.assert_array_equal(slopes(np.float32([[0, 1, 2, 3]])), [[1, 2, 4, 4]])
    slopes = jax.jacfwd(lambda step: ndimage.shift(x, -step, **keywords))
    np.testing.assert_array_equal(slopes(0.0), [1, 2, 4, 4])

  @parameterized.product(mode=["constant", "wrap"], dtype=[np.float32, np.float64])
  def test_a_position_within_rounding_of_the_edge_is_inside(self, mode, dtype):
    x, keywords = np.arange(1, 129, dtype=dtype), dict(order=1, mode=mode)
    for step in ([127 / 153], [[127 / 153]], np.nextafter(np.float32([127 / 153]), 1)):
      self.assertEqual(ndimage.affine_transform(x, step, 0, [154], **keywords)[-1], 128)
    places = [[-1e-15, np.nextafter(127, 200), -1e-4, 127.0001]]
    y = ndimage.map_coordinates(x, places, **keywords)
    np.testing.assert_allclose(y, [1, 128, *([0, 0] if mode == "constant" else [128, 1])], 0, 1e-3)

  @parameterized.parameters(1, 2, 3)
  def test_a_traced_quarter_turn_keeps_the_border(self, turns):
    @jax.jit
    def turned(angle):
      matrix = jnp.array([[jnp.cos(angle), jnp.sin(angle)], [-jnp.sin(angle), jnp.cos(angle)]])
      centre = jnp.full(2, 249.5)
      return ndimage.affine_transform(x, matrix, centre - matrix @ centre, order=0)

    x = np.random.default_rng(0).integers(1, 200, (500, 500), np.uint8)
    np.testing.assert_array_equal(turned(turns * np.pi / 2), np.rot90(x, turns))

  @parameterized.parameters("constant", "mirror", "reflect", "grid-wrap")
  def test_the_nearest_pixel_beside_a_tie_is_scipys(self, mode):
    x, keywords = np.arange(1, 8, dtype=np.float32), dict(order=0, mode=mode)
    places = [(np.arange(-9, 16)[:, None] + [0.5 - 1e-9, 0.5, 0.5 + 1e-9]).ravel()]
    for call in (
      lambda m: m.map_coordinates(x, places, **keywords),
      lambda m: m.zoom(x, 15, **keywords),
    ):
      np.testing.assert_array_equal(call(ndimage), call(scipy.ndimage), strict=True)

  @parameterized.parameters(
    ([2.5, 3],), ([np.arange(4.0)[:, None] / 3, np.arange(5)],), ((1.25, jnp.array([0.5, 7])),)
  )
  def test_coordinates_broadcast_as_in_jax_scipy(self, places):
    fn = functools.partial(ndimage.map_coordinates, IMAGE, order=1)
    expected = jax.scipy.ndimage.map_coordinates(IMAGE, places, 1)
    for y in (fn(places), jax.jit(fn)(places)):
      np.testing.assert_allclose(y, expected, 1e-5, 1e-6, strict=True)

  @parameterized.parameters(
    *zip(
      ("constant", "wrap", "nearest", "mirror", "reflect"),
      ("grid-constant", "grid-wrap", "nearest", "mirror", "reflect"),
      strict=True,
    )
  )
  def test_the_modes_of_jax_scipy(self, theirs, ours):
    places = np.float32(np.random.default_rng(0).uniform(-20, 30, (2, 400)))
    expected = jax.scipy.ndimage.map_coordinates(IMAGE, places, 1, theirs, 2.0)
    actual = ndimage.map_coordinates(IMAGE, places, order=1, mode=ours, cval=2.0)
    np.testing.assert_allclose(actual, expected, 0, 1e-5)

  @parameterized.parameters(*MODES)
  def test_a_position_that_is_none_disturbs_nothing(self, mode):
    places = np.float32([[np.nan, np.inf, -np.inf, 3e38, 2.5], [1, 1, 1, 1, 5.25]])
    keywords = dict(order=1, mode=mode, cval=7)
    fn = functools.partial(ndimage.map_coordinates, **keywords)
    y, gradients = jax.jit(jax.value_and_grad(lambda *v: fn(*v).sum(), (0, 1)))(IMAGE, places)
    self.assertTrue(all(np.isfinite(v).all() for v in (y, *gradients)))
    expected = scipy.ndimage.map_coordinates(IMAGE, places[:, -1:], **keywords)
    np.testing.assert_allclose(fn(IMAGE, places)[::4], [7, *expected], 1e-5)

  @parameterized.parameters(
    (lambda x, v: ndimage.rotate(x, 40 * v[0], reshape=False, mode="mirror"),),
    (lambda x, v: ndimage.shift(x, v, mode="grid-constant", cval=v[0]),),
    (lambda x, v: ndimage.affine_transform(x, [[1, v[0]], [v[1], 0.9]], v, mode="nearest"),),
    (lambda x, v: ndimage.map_coordinates(x, 9 * v[:, None], mode="grid-constant", cval=v[1]),),
  )
  @pytest.mark.slow
  def test_traced_arguments_and_their_derivatives(self, fn):
    v = np.float32([0.31, -0.17])
    np.testing.assert_allclose(jax.jit(fn)(IMAGE, v), fn(IMAGE, v), atol=2e-5)
    check_grads(jax.jit(fn), (IMAGE, v), 1, eps=1e-3, atol=1e-2, rtol=1e-2)

  @parameterized.parameters(
    ("shift", dict(shift=1, order=6), "spline order not supported"),
    ("spline_filter", dict(order=1), "spline order not supported"),
    ("shift", dict(shift=[1, 2, 3]), "shift has 3 entries"),
    ("shift", dict(shift=1, mode="edge"), "boundary mode not supported"),
    ("map_coordinates", dict(coordinates=np.ones((5, 2))), r"invalid shape.*\(5, 2\)"),
    ("affine_transform", dict(matrix=np.ones((3, 3))), "matrix is homogeneous"),
    ("affine_transform", dict(matrix=np.ones((3, 2))), "the affine matrix needs"),
    ("rotate", dict(angle=1, axes=(0,)), "axes should contain exactly two"),
    ("map_coordinates", dict(coordinates=[[1, 2], [1, 2, 3]]), "coordinates have shapes that do"),
    ("zoom", dict(zoom=-1), "zoom must be at least 0"),
  )
  def test_refuses_what_scipy_refuses(self, name, keywords, message):
    self.assertRaises((RuntimeError, ValueError), getattr(scipy.ndimage, name), IMAGE, **keywords)
    with self.assertRaisesRegex(ValueError, f"ndimage.{name}: {message}"):
      getattr(ndimage, name)(IMAGE, **keywords)

  def test_what_sets_a_shape_cannot_be_traced(self):
    self.assertRaisesRegex(TypeError, "reshape=True", jax.jit(ndimage.rotate), IMAGE, 3.0)
    self.assertRaisesRegex(TypeError, "zoom must be known", jax.jit(ndimage.zoom), IMAGE, 3.0)


if __name__ == "__main__":
  absltest.main()
