"""Binary morphology and distances, against SciPy's."""

import functools
from unittest import mock

from absl.testing import absltest, parameterized
import chex
import jax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
import numpy as np
import scipy.ndimage

from im2jax import ndimage
from im2jax._src.ndimage import distances
from tests.support.binary import NAMES, assert_distances_match, assert_matches_scipy, blobs
from tests.support.meshes import make_mesh, place
from tests.support.sharding import kinds

IMAGE = blobs((16, 21), 0)


class BinaryTest(parameterized.TestCase):
  @parameterized.product(name=NAMES, seed=[0, 1])
  def test_random_arguments(self, name, seed):
    assert_matches_scipy(name, seed)

  def test_structures_are_numpys(self):
    for rank, connectivity in np.ndindex(4, 4):
      cross, expected = (
        m.generate_binary_structure(rank, connectivity) for m in (ndimage, scipy.ndimage)
      )
      self.assertIsInstance(cross, np.ndarray)
      np.testing.assert_array_equal(cross, expected, strict=True)
    for structure in (IMAGE[:3, :3], [[1, 0], [1, 1], [0, 1]], [1, 0, 0, 1]):
      for count in (1, 2, 3):
        grown = (m.iterate_structure(structure, count, -1) for m in (ndimage, scipy.ndimage))
        np.testing.assert_equal(*grown)

  @parameterized.parameters(
    (None,),
    (np.ones((3, 3)),),
    (np.ones((2, 2)),),
    (np.tri(3),),
    (np.eye(5)[::-1] * [1, 0, 1, 0, 1],),
  )
  def test_propagation_through_noise_a_snake_and_a_diagonal(self, structure):
    noise, snake = np.random.default_rng(0).random((2, 61, 61)) < [[[0.59]], [[2]]]
    snake[1::4, 1:], snake[3::4, :-1] = False, False
    masks = np.stack([noise, snake, np.eye(61, dtype=bool), np.eye(61, dtype=bool)[::-1]])
    seeds = np.zeros((61, 61), bool)
    seeds[::60, ::60], seeds[30] = True, noise[0]
    expected = [scipy.ndimage.binary_propagation(seeds, structure, mask) for mask in masks]
    fn = functools.partial(ndimage.binary_propagation, seeds, structure)
    np.testing.assert_array_equal(jax.vmap(fn)(masks), expected)
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("h, w"), bool)
    exported = jax.export.export(jax.jit(lambda x: ndimage.binary_fill_holes(x, structure)))
    expected = scipy.ndimage.binary_fill_holes(~noise, structure)
    np.testing.assert_array_equal(exported(symbolic).call(~noise), expected)

  @parameterized.parameters([[1, 1, 1]], [[1, 0, 1]], [[0, 0, 1]], [[1, 0, 0, 0, 0, 1]])
  def test_any_number_of_iterations_is_quick(self, structure):
    x, mask = np.arange(90) == 4, np.arange(90) < 80
    for function in ("binary_dilation", "binary_erosion"):
      for count in (40, 10**9, 10**9 + 1):
        settled = count if count < 600 else 600 + count % 600  # Each period here divides 600.
        expected = getattr(scipy.ndimage, function)(x, structure, settled, mask, brute_force=True)
        np.testing.assert_array_equal(
          getattr(ndimage, function)(x, structure, count, mask), expected
        )
      x = ~x

  def test_an_image_that_never_settles_is_refused(self):
    with self.assertRaisesRegex(ValueError, "binary_propagation: structure lacks its centre"):
      ndimage.binary_propagation([0, 1, 0, 0], [1, 0, 1])

  def test_a_long_iterated_structure(self):
    grown = ndimage.iterate_structure([1, 0, 1], 10**5)
    np.testing.assert_array_equal(grown, np.arange(2 * 10**5 + 1) % 2 == 0, strict=True)

  def test_distances_a_slab_at_a_time(self):
    x = np.random.default_rng(0).random((9, 11, 14)) > 0.02
    with mock.patch.object(distances, "_SLAB_PIXELS", 400):
      actual = ndimage.distance_transform_edt(x)
    np.testing.assert_allclose(actual, scipy.ndimage.distance_transform_edt(x), 1e-6)

  @parameterized.parameters(
    lambda x: ndimage.distance_transform_edt(x, 2, return_indices=True),
    lambda x: ndimage.distance_transform_edt(x),
    lambda x: ndimage.binary_fill_holes(x),
    lambda x: ndimage.binary_fill_holes(x, np.ones((2, 2))),
    lambda x: ndimage.binary_opening(x, 1 - np.eye(3), 99),
    lambda x: ndimage.rotate(x, x.mean(), reshape=False, order=1, output=bool),
    lambda x: ndimage.shift(x.astype(int), x.mean(), mode="wrap"),
  )
  def test_strict_promotion_refuses_nothing(self, fn):
    x = jax.ShapeDtypeStruct((200, 300), np.float32)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
      self.assertEqual(jax.tree.leaves(jax.jit(fn).lower(x).out_info)[0].shape, x.shape)

  def test_values_that_32_bits_would_lose_are_foreground(self):
    for x in (np.array([2**32, 0, 0]), np.array([1e-300, 0, 0])):
      np.testing.assert_array_equal(ndimage.binary_dilation(x), [True, True, False])

  @parameterized.parameters(range(4))
  def test_distances(self, seed):
    assert_distances_match(seed)

  @parameterized.parameters(None, (0.3, 7))
  def test_distances_past_the_longest_shift(self, *sampling):
    x = np.ones((330, 300), bool)
    x[[0, 9, 320], [299, 290, 280]] = False
    sampling = None if sampling == (None,) else sampling
    expected = scipy.ndimage.distance_transform_edt(x, sampling)
    np.testing.assert_allclose(ndimage.distance_transform_edt(x, sampling), expected, 1e-6)

  @parameterized.parameters(((3, 4),), ((5,),), ((),), ((0, 3),))
  def test_an_array_without_a_zero(self, shape):
    ours, theirs = (
      m.distance_transform_edt(np.ones(shape), 2e-30, True, True) for m in (ndimage, scipy.ndimage)
    )
    np.testing.assert_allclose(ours[0], theirs[0], 1e-6)
    np.testing.assert_array_equal(ours[1], theirs[1], strict=True)

  @parameterized.product(
    name=["binary_opening", "binary_fill_holes", "distance_transform_edt"],
    axis_type=[AxisType.Auto, AxisType.Explicit],
  )
  def test_under_vmap_and_on_a_mesh(self, name, axis_type):
    fn, images = getattr(ndimage, name), np.stack([blobs((16, 21), seed) for seed in range(4)])
    expected = np.stack([getattr(scipy.ndimage, name)(image) for image in images])
    with jax.set_mesh(mesh := make_mesh(axis_type)):
      batch, rows = place(mesh, [images, images[0]], [P("data")] * 2)
      compiled = jax.jit(fn).lower(rows).compile()
      actual = jax.device_get((jax.jit(jax.vmap(fn))(batch), compiled(rows)))
    chex.assert_trees_all_close(actual, (expected, expected[0]))
    if name == "binary_opening":
      self.assertEqual(kinds(compiled), {"collective-permute"})

  @parameterized.parameters(
    ("binary_erosion", dict(mask=IMAGE.T), ValueError, r"mask has shape \(21, 16\)"),
    ("binary_dilation", dict(structure=[1, 1]), ValueError, r"structure.ndim \(1\)"),
    ("binary_opening", dict(iterations=1.5), TypeError, "iterations takes integers"),
    ("binary_closing", dict(origin=2), ValueError, "invalid origin"),
    ("binary_fill_holes", dict(output=IMAGE), TypeError, "output is an array"),
    ("distance_transform_edt", dict(sampling=[1, 0]), ValueError, "sampling must not be 0"),
    ("distance_transform_edt", dict(sampling=np.nan), ValueError, "sampling must be finite"),
    ("distance_transform_edt", dict(distances=IMAGE), TypeError, "JAX cannot write"),
    ("distance_transform_edt", dict(return_distances=False), ValueError, "at least one"),
    ("morphological_laplace", dict(size=3), TypeError, "the result may be negative"),
  )
  def test_bad_input(self, name, keywords, error, message):
    call = functools.partial(getattr(ndimage, name), IMAGE, **keywords)
    self.assertRaisesRegex(error, f"ndimage.{name}: {message}", call)


if __name__ == "__main__":
  absltest.main()
