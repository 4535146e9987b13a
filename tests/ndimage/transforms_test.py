"""The filters under `grad`, `vmap`, sharding and export, and what `generic_filter` fuses."""

import functools

from absl.testing import absltest, parameterized
import chex
import jax
from jax.experimental import jet
import jax.numpy as jnp
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads
import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
import skimage

import im2jax
from im2jax import ndimage
from tests.support.meshes import make_mesh, place
from tests.support.programs import equations
from tests.support.sharding import kinds, with_gradients

pytestmark = pytest.mark.slow

# Distinct values that lie far enough apart for finite differences.
IMAGE = np.float32(np.random.default_rng(0).permutation(96).reshape(8, 12)) / 8
CROSS = np.array([[0, 1, 0], [1, 1, 1], [0, 1, 0]])
FILTERS = {
  "gaussian": lambda x: ndimage.gaussian_filter(x, 0.7),
  "uniform": lambda x: ndimage.uniform_filter(x, 3, mode="constant", cval=2),
  "odd": lambda x: ndimage.gaussian_filter1d(x, 0.7, 0, 1, mode="nearest"),
  "sparse": lambda x: ndimage.correlate(x, CROSS, mode="wrap"),
  "median": lambda x: ndimage.median_filter(x, 3, mode="constant", cval=5.03),
  "box": lambda x: ndimage.maximum_filter(x, 3, mode="mirror"),
  "erosion": lambda x: ndimage.grey_erosion(x, footprint=CROSS),
  "generic": lambda x: ndimage.generic_filter(x, lambda v: jnp.sin(v).var(), 2),
}
FUSED = {
  "variance": lambda v, xp: xp.var(v),
  "bilateral": lambda v, xp: (w := xp.exp(-((v - v[4]) ** 2) / 9 - xp.arange(9) / 4)) @ v / w.sum(),
  "indexing": lambda v, xp: v.reshape(3, 3).T[::-1][0, 1:].prod() + v[np.array([8, -9])].min(),
  "masks": lambda v, xp: xp.where((v > 3).any(), xp.clip(xp.diff(v), 0, 2).mean(), 0),
  "constant": lambda v, xp: 2.0,
  "nanmedian": lambda v, xp: xp.nanmedian(xp.where(v % 1 == 0.5, np.nan, v)),
  "nanpercentile": lambda v, xp: xp.nanpercentile(xp.where(v % 1 == 0, np.nan, v), 30),
  "trimmed": lambda v, xp: xp.sort(v)[2:-2].mean() + xp.sort(v.reshape(3, 3), 0)[0, 2],
  "computed": lambda v, xp: v[v.argmax() - 1] + v.reshape(3, 3)[v.argmin() % 3].sum(),
}


class TransformsTest(parameterized.TestCase):
  @parameterized.parameters(*FILTERS)
  def test_derivatives(self, name):
    check_grads(jax.jit(FILTERS[name]), (IMAGE,), 2, eps=3e-3)

  @parameterized.parameters(*FILTERS)
  def test_vmap_and_export_with_a_symbolic_batch(self, name):
    images, fn = np.stack([IMAGE, -IMAGE]), FILTERS[name]
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8, 12"), np.float32)
    exported = jax.export.export(jax.jit(jax.vmap(fn)))(batch)
    np.testing.assert_allclose(exported.call(images)[1], fn(-IMAGE), 1e-5, 1e-6)

  @parameterized.product(name=[*FILTERS], dtype=(np.float32, np.uint8))
  def test_export_with_symbolic_sizes(self, name, dtype):
    shape = jax.export.symbolic_shape("h, w", constraints=("h >= 8", "w >= 8"))
    exported = jax.export.export(jax.jit(FILTERS[name]))(jax.ShapeDtypeStruct(shape, dtype))
    np.testing.assert_allclose(exported.call(dtype(IMAGE)), FILTERS[name](dtype(IMAGE)), 1e-5, 1e-6)

  @parameterized.parameters(
    ndimage.distance_transform_edt, ndimage.spline_filter, lambda x: ndimage.zoom(x, 2)
  )
  def test_a_function_that_needs_known_sizes_says_so(self, fn):
    with self.assertRaisesRegex(ValueError, r"symbolic shape \(h, 8\).*jax.vmap"):
      jax.eval_shape(fn, jax.ShapeDtypeStruct(jax.export.symbolic_shape("h, 8"), np.float32))

  @parameterized.parameters(2, 12)
  def test_a_symbolic_size_without_a_bound_names_the_filter_and_the_bound(self, sigma):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("h, w"), np.float32)
    with self.assertRaisesRegex(ValueError, f'ndimage.gaussian_filter: .*"h >= {4 * sigma}"'):
      jax.eval_shape(lambda x: ndimage.gaussian_filter(x, sigma), x)

  @parameterized.product(name=[*FILTERS], axis_type=[AxisType.Auto, AxisType.Explicit])
  def test_sharded_rows(self, name, axis_type):
    fn, x = jax.jit(with_gradients(FILTERS[name])), np.tile(IMAGE, (4, 1))
    with jax.set_mesh(mesh := make_mesh(axis_type)):
      (sharded,) = place(mesh, [x], [P("data")])
      compiled = fn.lower(sharded).compile()
    chex.assert_trees_all_close(jax.device_get(compiled(sharded)), fn(x), rtol=1e-4, atol=1e-5)
    self.assertEqual(kinds(compiled), {"collective-permute"})

  @parameterized.parameters(AxisType.Auto, AxisType.Explicit)
  def test_integers_on_a_mesh_and_under_vmap(self, axis_type):
    def fn(x):
      return (
        ndimage.correlate1d(2**30 + x % 9999, [0.25, 0.5, 0.25], 0),
        ndimage.uniform_filter1d(x, 3, 0, mode="constant", cval=0.5),
        ndimage.correlate(x, CROSS, mode="constant", cval=0.5),
        ndimage.grey_opening(x, structure=[[1], [4]], mode="constant", cval=7),
      )

    x = np.int32(IMAGE * 8) * 1234567
    expected = jax.tree.map(lambda y: y[0], jax.jit(jax.vmap(fn))(x[None]))
    with jax.set_mesh(mesh := make_mesh(axis_type)):
      actual = jax.device_get(jax.jit(fn)(*place(mesh, [x], [P("data")])))
    chex.assert_trees_all_equal(actual, expected)

  @parameterized.parameters("gaussian", "odd", "sparse")
  def test_a_weighted_filter_is_linear_to_jax(self, name):
    fn = FILTERS[name]
    matrix = jax.vmap(fn)(np.eye(96, dtype=np.float32).reshape(96, 8, 12)).reshape(96, 96)
    (transposed,) = jax.linear_transpose(fn, IMAGE)(IMAGE)
    np.testing.assert_allclose(transposed.ravel(), matrix @ IMAGE.ravel(), 1e-5, 1e-5)
    _, (first,) = jet.jet(fn, (IMAGE,), ((-IMAGE,),))
    np.testing.assert_allclose(first, -fn(IMAGE), 1e-5, 1e-5)

  @parameterized.product(name=sorted(FILTERS.keys() - {"generic"}), dtype=(np.float32, np.int32))
  def test_the_persistent_cache_knows_a_filter_by_no_address_or_closure(self, name, dtype):
    eqns = equations(jax.make_jaxpr(FILTERS[name])(dtype(IMAGE)).jaxpr)
    keys = [repr(eqn.params) for eqn in eqns if eqn.primitive.name == "im2jax_filter"]
    self.assertNotEmpty(keys)
    self.assertNotRegex(" ".join(keys), " at 0x|<locals>|<lambda>")

  def test_the_sigma_of_a_derivative_under_vmap_and_grad(self):
    def fn(sigma, module=ndimage):
      return module.gaussian_filter1d(IMAGE, sigma, order=1, radius=3)

    sigmas = np.float32([0.8, 1.4])
    expected = [fn(sigma, scipy.ndimage) for sigma in sigmas]
    np.testing.assert_allclose(jax.vmap(fn)(sigmas), expected, 1e-5, 1e-5)
    check_grads(jax.jit(jax.vmap(fn)), (sigmas,), 2, ["rev"], eps=3e-3)

  @parameterized.parameters(
    lambda x, w: ndimage.correlate(x, w),
    lambda x, w: ndimage.gaussian_filter1d(x, w[0, 0], 0, 1, radius=1),
    lambda x, w: ndimage.grey_erosion(x, structure=w),
    lambda x, w: im2jax.conv(x, w, padding="SAME", layout="HW"),
  )
  def test_the_gradient_of_numpy_weights_on_an_explicit_mesh(self, fn):
    gradient, w = jax.jit(jax.grad(lambda x, w: (fn(x, w) ** 2).sum(), 1)), IMAGE[:3, :3] / 9
    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit)):
      actual = jax.device_get(gradient(*place(mesh, [IMAGE], [P("data")]), w))
    np.testing.assert_allclose(actual, gradient(IMAGE, w), 1e-4)

  def test_weights_inside_the_callers_shard_map(self):
    def loss(x, sigma):
      return (
        ndimage.gaussian_filter1d(ndimage.correlate(x, CROSS), sigma, 1, 1, radius=2) ** 2
      ).sum()

    expected = jax.grad(
      lambda x, s: jax.vmap(loss, (0, None))(x.reshape(4, 2, 12), s).sum(), (0, 1)
    )
    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit)):
      mapped = jax.shard_map(
        lambda *xs: jax.lax.psum(loss(*xs), "data"), in_specs=(P("data"), P()), out_specs=P()
      )
      actual = jax.device_get(jax.jit(jax.grad(mapped, (0, 1)))(*place(mesh, [IMAGE, 0.9])))
    chex.assert_trees_all_close(actual, jax.jit(expected)(IMAGE, 0.9), rtol=1e-4, atol=1e-3)

  @parameterized.parameters("median", "erosion", "generic", "odd")
  def test_vmap_over_an_explicitly_sharded_batch(self, name):
    fn, x = jax.jit(with_gradients(jax.vmap(FILTERS[name]))), IMAGE.reshape(4, 4, 6)
    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit)):
      actual = jax.device_get(fn(*place(mesh, [x], [P("data")])))
    chex.assert_trees_all_close(actual, fn(x), rtol=1e-4, atol=1e-5)

  def test_traced_weights_on_an_explicit_mesh(self):
    def fn(x, w):
      y = ndimage.generic_filter(x, lambda v, w: v @ w.ravel(), 2, extra_arguments=(w,))
      return ndimage.grey_dilation(y, structure=w)

    w = np.float32([[0.03, 0.51], [0.2, 0]])
    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit)):
      operands = place(mesh, [IMAGE, w])
      actual = jax.device_get((jax.jit(fn)(*operands), FILTERS["sparse"](operands[0])))
      closed = jax.jit(lambda x, w: ndimage.generic_filter(x, lambda v: v @ w.ravel(), 2))
      on_mesh = jax.device_get(closed(*operands))
    np.testing.assert_allclose(on_mesh, closed(IMAGE, w), 1e-5)
    chex.assert_trees_all_close(actual, (fn(IMAGE, w), FILTERS["sparse"](IMAGE)), rtol=1e-5)

  @parameterized.parameters(*FUSED)
  def test_inside_the_callers_shard_map(self, name):
    fn = functools.partial(ndimage.generic_filter, function=lambda v: FUSED[name](v, jnp), size=3)
    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit)):
      mapped = jax.shard_map(fn, in_specs=P("data"), out_specs=P("data"))
      actual = jax.device_get(jax.jit(mapped)(*place(mesh, [IMAGE], [P("data")])))
    expected = jax.vmap(fn)(IMAGE.reshape(4, 2, 12)).reshape(IMAGE.shape)
    np.testing.assert_allclose(actual, expected, 1e-5, 1e-5)

  def test_constants_that_are_not_plain_numbers(self):
    with jax.debug_nans(True):
      variance = ndimage.generic_filter(IMAGE, jnp.var, 2)
    np.testing.assert_allclose(variance, scipy.ndimage.generic_filter(IMAGE, np.var, 2), 1e-5, 1e-5)
    key = jax.random.key(0)
    picked = ndimage.generic_filter(IMAGE, lambda v: jax.random.choice(key, v), 2)
    tap = int(jax.random.choice(key, 4))
    np.testing.assert_array_equal(picked, scipy.ndimage.generic_filter(IMAGE, lambda v: v[tap], 2))

  @parameterized.parameters(3, 11)
  def test_a_tie_gives_its_derivative_to_one_element(self, size):
    gradient = jax.grad(lambda x: ndimage.median_filter(x, size)[6, 6])(jnp.ones((13, 13)))
    self.assertEqual((gradient.sum(), gradient.max()), (1, 1))

  def test_weights_sigma_cval_and_structure_may_be_traced(self):
    def fn(w, sigma, cval):
      y = ndimage.gaussian_filter(IMAGE, sigma, 1, mode="constant", cval=cval, radius=2)
      z = ndimage.generic_filter(y, lambda v, a: (v * a).sum(), 2, extra_arguments=(sigma,))
      return ndimage.correlate(z, w) + ndimage.grey_dilation(IMAGE, structure=w)

    arguments = np.float32([[0.03, 0.51], [0.2, 0]]), np.float32(0.9), np.float32(2)
    np.testing.assert_allclose(jax.jit(fn)(*arguments), fn(*arguments), 1e-5, 1e-5)
    check_grads(jax.jit(fn), arguments, 1, eps=3e-3)

  @parameterized.parameters(*FUSED)
  def test_elementwise_work_is_one_pass(self, name):
    fn = functools.partial(ndimage.generic_filter, function=lambda v: FUSED[name](v, jnp), size=3)
    expected = scipy.ndimage.generic_filter(IMAGE, FUSED[name], 3, extra_arguments=(np,))
    np.testing.assert_allclose(fn(IMAGE), expected, 1e-5, 1e-5)
    self.assertNotRegex(jax.jit(fn).lower(IMAGE).as_text(), "gather|while")

  def test_anything_else_runs_in_tiles_of_bounded_size(self):
    fn = functools.partial(ndimage.generic_filter, function=jnp.median, size=11)
    np.testing.assert_array_equal(fn(IMAGE), scipy.ndimage.median_filter(IMAGE, 11))
    x = jax.ShapeDtypeStruct((2048, 2048), np.float32)
    memory = jax.jit(with_gradients(fn)).lower(x).compile().memory_analysis()
    self.assertLess(memory.temp_size_in_bytes, 16 * 4 * x.size)

  @parameterized.parameters(
    lambda v: v.at[np.array([0, 4])].get(mode="fill", fill_value=7).sum(),
    lambda v: v.at[np.array([-9, 4])].get(mode="clip").sum(),
    lambda v: v.at[v.argmax() * 3 - 5].get(mode="fill", fill_value=7),
    lambda v: v.at[jnp.stack([v.argmax() * 3 - 5, v.argmin()])].get(mode="clip").sum(),
    lambda v: v[jnp.argsort(v)[1]],
    lambda v: jnp.einsum("ij,ij->i", v.reshape(2, 2), v.reshape(2, 2))[1],
    lambda v: v[0] + jax.lax.fori_loop(0, 3, lambda i, total: total + i, 0),
  )
  def test_functions_that_cannot_all_be_unrolled(self, function):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(IMAGE[0], (2, 1), "symmetric"), 4)
    expected = jax.vmap(function)(windows)
    np.testing.assert_array_equal(ndimage.generic_filter(IMAGE[0], function, 4), expected)

  def test_a_function_with_too_many_steps_runs_in_tiles(self):
    fn = functools.partial(ndimage.generic_filter, function=lambda v: jnp.outer(v, v).sum(), size=7)
    self.assertLess(len(jax.jit(fn).lower(IMAGE).as_text().splitlines()), 1000)

  def test_a_functions_effects_happen(self):
    seen = []

    def function(v):
      jax.debug.callback(lambda: seen.append(True))
      return v[0]

    compiled = jax.jit(lambda x: ndimage.generic_filter(x, function, 2)).lower(IMAGE).compile()
    self.assertEmpty(seen)
    compiled(IMAGE)
    jax.effects_barrier()
    self.assertNotEmpty(seen)

  def test_a_function_reads_its_closure_when_the_filter_is_called(self):
    def fn(x):
      for scale in (2, 3):
        x = ndimage.generic_filter(x, lambda v: v[0] * scale, 1)  # noqa: B023
      return x

    np.testing.assert_array_equal(jax.jit(fn)(IMAGE), 6 * IMAGE)

  def test_rows_that_the_devices_do_not_divide(self):
    fn = jax.jit(with_gradients(lambda x: ndimage.generic_filter(x[:7], jnp.std, 3)))
    with jax.set_mesh(mesh := make_mesh(AxisType.Auto)):
      actual = jax.device_get(fn(*place(mesh, [IMAGE], [P("data")])))
    chex.assert_trees_all_close(actual, fn(IMAGE), rtol=1e-4, atol=1e-5)

  @parameterized.parameters(False, True)
  def test_weights_follow_a_surrounding_fast_math(self, has_holes):
    w = skimage.morphology.disk(31) if has_holes else np.ones((63, 63))
    x = np.random.default_rng(0).integers(0, 200, (256, 256)).astype(np.uint8)

    def fn(x):
      return ndimage.convolve(x, w, np.float32)

    fast, floats = jax.jit(im2jax.rewrite(fn, fast_math=True)), np.float32(x)
    self.assertIn("stablehlo.fft", fast.lower(floats).as_text())
    np.testing.assert_allclose(
      fast(floats), scipy.signal.fftconvolve(np.pad(x, 31, "symmetric"), w, "valid"), 1e-5
    )
    with im2jax.enabled(fast_math=True):
      self.assertIn("stablehlo.fft", jax.jit(fn).lower(floats).as_text())
    self.assertNotIn("stablehlo.fft", jax.jit(fn).lower(floats).as_text())
    self.assertNotIn("stablehlo.fft", fast.lower(x).as_text())  # Integers stay exact.
    for image in (x, floats):
      self.assertEqual("fft[" in str(im2jax.decompose(fn, fast_math=True)(image)), image is floats)
      report = im2jax.explain(fn, fast_math=True)(image)
      self.assertNotIn("With fast_math", str(report))
      self.assertEqual([*report, *report.filters][0].schedule == "fft", image is floats)

  def test_explain_and_decompose_show_filters_and_resizes(self):
    def fn(x):
      return im2jax.resize(ndimage.median_filter(x, (3, 5)), (8, 20), "linear").sum()

    report = im2jax.explain(jax.grad(fn))(IMAGE)
    operations = ["rank", "resize", "resize grad", "rank grad"]
    self.assertEqual([record.operation for record in report.filters], operations)
    self.assertRegex(str(report), r"rank +8x12 +8x12 +3x5 +network")
    self.assertEqual((report[:], str(report[:])), (report, str(report)))
    self.assertNotIn("im2jax_", str(im2jax.decompose(fn)(IMAGE)))
    closed = im2jax.decompose(jax.grad(fn))(IMAGE)
    (actual,) = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, IMAGE)
    np.testing.assert_allclose(actual, jax.grad(fn)(IMAGE), 1e-6)

  def test_explain_lists_the_passes_of_a_spline_on_a_grid(self):
    report = im2jax.explain(lambda x: ndimage.zoom(x, 2, order=1))(IMAGE)
    self.assertCountEqual([record.window for record in report.filters], [(1, 2), (2, 1)])
    self.assertEqual(report.filters[-1].output_shape, (16, 24))

  def test_a_functions_own_derivative_rule_holds(self):
    def total(x):
      return ndimage.generic_filter(x, lambda v: jax.nn.relu(v).sum(), 1).sum()

    np.testing.assert_array_equal(jax.grad(total)(jnp.array([0.0, 1.0])), [0, 1])


if __name__ == "__main__":
  absltest.main()
