"""`deform_conv`, `grid_sample`, the adaptive pools and aligned corners, by their definitions."""

import functools
import itertools

from absl.testing import absltest, parameterized
import chex
import jax
import jax.numpy as jnp
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads
import numpy as np
import pytest
import scipy.ndimage

import im2jax
from tests.support import sampling
from tests.support.meshes import make_mesh, place
from tests.support.sharding import kinds, with_gradients

_RNG = np.random.default_rng(0)
X, W = np.float32(_RNG.normal(size=(4, 5, 6, 2))), np.float32(_RNG.normal(size=(2, 2, 2, 3)))
# Away from the pixels, where derivatives jump.
OFFSETS = np.float32(_RNG.integers(-2, 2, (4, 4, 5, 8)) + _RNG.uniform(0.2, 0.8, (4, 4, 5, 8)))
GRID = np.float32(_RNG.uniform(-1.3, 1.3, (4, 3, 2, 2)))
LAYERS = dict(
  deform_conv=(lambda x, offsets: im2jax.deform_conv(x, W, offsets, max_column_bytes=900), OFFSETS),
  grid_sample=(
    functools.partial(im2jax.grid_sample, mode="bicubic", padding_mode="reflection"),
    GRID,
  ),
  adaptive=(
    lambda x, y: im2jax.adaptive_avg_pool(x, (3, 2)) * im2jax.adaptive_max_pool(x, (3, 2)) * y,
    GRID,
  ),
  aligned=(lambda x, y: im2jax.resize(x, y.shape, "cubic", align_corners=True) * y, GRID),
)


class DeformConvTest(parameterized.TestCase):
  @parameterized.parameters(range(4))
  def test_values_and_gradients(self, seed):
    arrays, keywords = sampling.random_deformable(seed)
    read = functools.partial(jax.scipy.ndimage.map_coordinates, order=1)
    limit = 2**30 if seed % 2 else 4000

    def ours(x, w, offsets, mask):
      return im2jax.deform_conv(x, w, offsets, mask=mask, max_column_bytes=limit, **keywords)

    theirs = functools.partial(sampling.deform_conv, jnp, read, **keywords)
    actual, expected = (jax.jit(with_gradients(fn))(*arrays) for fn in (ours, theirs))
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-4)

  @parameterized.parameters(np.float32, jnp.bfloat16, np.complex64)
  def test_zero_offsets_give_conv(self, dtype):
    x, w, bias = (np.round(4 * v).astype(dtype) for v in (X, W, W[0, 0, 0]))
    keywords = dict(padding="SAME", strides=(2, 1))
    actual = im2jax.deform_conv(x, w, np.zeros((4, 3, 6, 8), np.int32), bias, **keywords)
    np.testing.assert_array_equal(actual, im2jax.conv(x, w, bias, **keywords), strict=True)

  def test_an_offset_that_is_none_spoils_only_its_output(self):
    offsets = OFFSETS.copy()
    offsets[0, 0, :4, 0] = np.nan, np.inf, -np.inf, 1e30
    y = np.array(im2jax.deform_conv(X, W, offsets))
    self.assertEqual(np.argwhere(~np.isfinite(y).all(-1)).tolist(), [[0, 0, 0]])
    np.testing.assert_array_equal(y[:, 1:], im2jax.deform_conv(X, W, OFFSETS)[:, 1:])

  def test_it_is_explained_and_decomposed(self):
    fn = LAYERS["deform_conv"][0]
    (record,) = im2jax.explain(fn)(X, OFFSETS)
    self.assertEqual((record.variant, record.kernel_shape), ("deformable", W.shape))
    self.assertBetween(record.column_bytes, 1, 900)
    self.assertIn("im2jax_deform_conv", str(jax.make_jaxpr(fn)(X, OFFSETS)))
    text = str(im2jax.decompose(fn)(X, OFFSETS))
    self.assertEqual(["gather" in text, "dot_general" in text, "im2jax" in text], [1, 1, 0])

  def test_a_gradient_stays_within_its_budget(self):
    shapes = (40, 56, 56, 64), (3, 3, 64, 64), (40, 56, 56, 18)
    fn = with_gradients(functools.partial(im2jax.deform_conv, padding=1, max_column_bytes=2**22))
    types = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    memory = jax.jit(fn).lower(*types).compile().memory_analysis()
    self.assertLess(memory.temp_size_in_bytes, 2**22 + 3 * 4 * types[0].size)  # Columns are 9.


class GridSampleTest(parameterized.TestCase):
  @parameterized.parameters(
    ("zeros", False, "grid-constant"),
    ("border", True, "nearest"),
    ("reflection", False, "reflect"),
    ("reflection", True, "mirror"),
  )
  def test_it_reads_as_scipy_does(self, padding, is_aligned, mode):
    x, grid, sizes = X[0, ..., 0], 3 * GRID[0], np.array(X.shape[1:3])
    across = (grid[..., ::-1] + 1) / 2
    places = across * (sizes - 1) if is_aligned else across * sizes - 0.5
    for order, name in enumerate(("nearest", "linear")):
      keywords = dict(mode=name, padding_mode=padding, align_corners=is_aligned, layout="HW")
      expected = scipy.ndimage.map_coordinates(x, places.T, order=order, mode=mode).T
      np.testing.assert_allclose(im2jax.grid_sample(x, grid, **keywords), expected, atol=1e-5)

  def test_integers_nans_and_empty_grids(self):
    x, grid = np.int32([[2**30 + 1, 3]]), np.float32([[[-0.5], [np.nan], [np.inf]]])
    sample = functools.partial(im2jax.grid_sample, layout="NW", padding_mode="border")
    np.testing.assert_array_equal(sample(x, grid, mode="nearest"), [[2**30 + 1, 0, 3]])
    np.testing.assert_array_equal(sample(x, grid), np.float32([[2**30, np.nan, 3]]), strict=True)
    self.assertEqual(sample(x, grid[:, :0]).shape, (1, 0))


class PoolsTest(parameterized.TestCase):
  @parameterized.parameters((3, 4), (1, None), (7, 3), (0, 2))
  def test_adaptive_pools(self, *outputs):
    x, sizes = np.round(X), (outputs[0], outputs[1] or 6)
    x[0, 1, 1, 0] = np.nan
    means = im2jax.adaptive_avg_pool(x, outputs)
    maxima, indices = im2jax.adaptive_max_pool(x, outputs, return_indices=True)
    self.assertEqual({means.shape, maxima.shape, indices.shape}, {(4, *sizes, 2)})
    np.testing.assert_array_equal(im2jax.adaptive_max_pool(x, outputs), maxima)
    for i, j in itertools.product(*map(range, sizes)):
      triples = zip((i, j), (5, 6), sizes, strict=True)
      rows, columns = (slice(k * n // m, -(-(k + 1) * n // m)) for k, n, m in triples)
      window = x[:, rows, columns].reshape(4, -1, 2)
      places = np.arange(30).reshape(5, 6)[rows, columns].ravel()
      np.testing.assert_allclose(means[:, i, j], window.mean(1), atol=1e-6)
      np.testing.assert_array_equal(maxima[:, i, j], window.max(1))
      np.testing.assert_array_equal(indices[:, i, j], places[window.argmax(1)])

  @parameterized.parameters((6, 17), (17, 6), (1, 4), (4, 1), (2, 2**21 + 3))
  def test_aligned_corners(self, size, output):
    x = np.float32(np.random.default_rng(0).random(size))
    actual = im2jax.resize(x, (output,), "linear", antialias=False, align_corners=True)
    expected = np.interp(np.linspace(0, size - 1, output), np.arange(size), x)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.slow
class TransformsTest(parameterized.TestCase):
  @parameterized.parameters(*LAYERS)
  def test_second_derivatives(self, name):
    fn, other = LAYERS[name]
    check_grads(jax.jit(fn), (X[:1], other[:1]), 2, ["rev"], eps=1e-3, atol=2e-2, rtol=2e-2)
    check_grads(jax.jit(fn), (X[:1], other[:1]), 1, ["fwd"], eps=1e-3)

  @parameterized.parameters(*LAYERS)
  def test_vmap_and_export_with_a_symbolic_batch(self, name):
    fn, other = LAYERS[name]
    expected = jax.jit(with_gradients(fn))(X, other)
    mapped = jax.vmap(lambda x, other: fn(x[None], other[None])[0])
    types = jax.export.symbolic_args_specs((X, other), "n, ...")
    exported = jax.export.export(jax.jit(with_gradients(fn)), platforms=["cpu", "cuda", "tpu"])
    for run in (jax.jit(with_gradients(mapped)), exported(*types).call):
      chex.assert_trees_all_close(run(X, other), expected, rtol=1e-4, atol=1e-4)

  @parameterized.product(name=[*LAYERS], axis_type=[AxisType.Auto, AxisType.Explicit])
  def test_a_sharded_batch_sends_nothing(self, name, axis_type):
    (layer, other), mesh = LAYERS[name], make_mesh(axis_type)
    fn = jax.jit(with_gradients(layer))
    with jax.set_mesh(mesh):
      operands = place(mesh, [X, other], [P("data")] * 2)
      compiled = fn.lower(*operands).compile()
    actual = jax.device_get(compiled(*operands))
    chex.assert_trees_all_close(actual, fn(X, other), rtol=1e-4, atol=1e-4)
    self.assertEmpty(kinds(compiled))

  def test_a_kernels_gradient_adds_up_over_shards_and_under_vmap(self):
    def loss(w, x, offsets):
      return (im2jax.deform_conv(x, w, offsets, max_column_bytes=900) ** 2).sum()

    def mapped(w, x, offsets):
      return jax.vmap(loss, (None, 0, 0))(w, x[:, None], offsets[:, None]).sum()

    expected, specs = jax.grad(loss)(W, X, OFFSETS), (P(), P("data"), P("data"))
    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit)):
      operands = place(mesh, [W, X, OFFSETS], specs)
      local = jax.shard_map(
        lambda *v: jax.lax.psum(loss(*v), "data"), in_specs=specs, out_specs=P()
      )
      for fn in (loss, mapped, local):
        np.testing.assert_allclose(jax.jit(jax.grad(fn))(*operands), expected, 1e-4, 1e-4)

  @parameterized.parameters(AxisType.Auto, AxisType.Explicit)
  def test_splines_of_a_sharded_batch_and_of_sharded_rows(self, axis_type):
    def fn(x):
      return im2jax.ndimage.zoom(im2jax.ndimage.rotate(x, 20, reshape=False, order=2), 2, order=1)

    images, image = X[..., 0], X[..., 0, 0]
    with jax.set_mesh(mesh := make_mesh(axis_type)):
      batch, rows = place(mesh, [images, image], [P("data")] * 2)
      actual = jax.device_get((jax.jit(jax.vmap(fn))(batch), jax.jit(fn)(rows)))
    chex.assert_trees_all_close(actual, (np.stack([*map(fn, images)]), fn(image)), atol=1e-5)

  @parameterized.parameters(*LAYERS)
  def test_strict_promotion_refuses_nothing(self, name):
    fn, other = LAYERS[name]
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
      strict = jax.jit(with_gradients(fn)).lower(X, other)
    self.assertEqual(strict.out_info, jax.jit(with_gradients(fn)).lower(X, other).out_info)


if __name__ == "__main__":
  absltest.main()
