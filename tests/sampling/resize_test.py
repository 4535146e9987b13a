"""`resize` against `jax.image.resize`."""

import contextlib
import functools
import sys
from unittest import mock

from absl.testing import absltest, parameterized
import chex
import jax
from jax.image import ResizeMethod
import jax.numpy as jnp
from jax.sharding import AxisType
import numpy as np
import pytest

import im2jax
from im2jax._src.sampling import bands, resize_passes
from tests.support.meshes import make_mesh, place
from tests.support.processes import finish, start_python
from tests.support.sharding import kinds, with_gradients

OUT_OF_MEMORY = """
import resource, jax, numpy as np, im2jax

im2jax.resize(np.ones(10), (20,), "linear")
resource.setrlimit(resource.RLIMIT_AS, (7 * 2**30,) * 2)
for method in ("linear", "nearest"):
  try:
    im2jax.resize(np.ones(10), (2**31 - 1,), method).block_until_ready()
  except jax.errors.JaxRuntimeError as error:
    print(error)
"""


@contextlib.contextmanager
def without_tables():
  """Small axes then run as long ones do."""
  with mock.patch.object(bands, "MAX_TABLE", 0), mock.patch.object(resize_passes, "_TILE", 80):
    jax.clear_caches()
    yield
  jax.clear_caches()


def image(*shape):
  return np.random.default_rng(0).random(shape, np.float32)


def both(shape, method, antialias=True):
  return [
    functools.partial(f, shape=shape, method=method, antialias=antialias)
    for f in (im2jax.resize, jax.image.resize)
  ]


class ResizeTest(parameterized.TestCase):
  def assert_matches(self, x, *arguments, transform=with_gradients):
    ours, theirs = (jax.jit(transform(fn))(x) for fn in both(*arguments))
    chex.assert_trees_all_equal_shapes_and_dtypes(ours, theirs)
    chex.assert_trees_all_close(ours, theirs, rtol=1e-5, atol=1e-5)

  @parameterized.product(method=[*ResizeMethod], antialias=[True, False])
  @pytest.mark.slow
  def test_values_and_gradient(self, method, antialias):
    self.assert_matches(image(2, 61, 7, 3), (2, 9, 20, 3), method, antialias)

  @parameterized.product(method=["linear", "lanczos3", "area"], sizes=[(4096, 1111), (1501, 4000)])
  def test_positions_are_those_of_jax_in_double_precision(self, method, sizes):
    x, (ours, theirs) = image(sizes[0]), both(sizes[1:], method)
    with jax.enable_x64():
      expected = np.asarray(theirs(np.float64(x)))
    np.testing.assert_allclose(ours(x), expected, 0, 1e-6)

  @parameterized.parameters((4096, 1111), (1501, 4000), (3, 2**23 + 5), (2**24 + 9, 1000))
  def test_nearest_keeps_the_picks_of_jax(self, size, output):
    np.testing.assert_array_equal(*(fn(np.arange(size)) for fn in both((output,), "nearest")))

  @parameterized.parameters((1_900_000, 2_000_000), (4_400_000, 2_200_000))
  @pytest.mark.slow
  def test_a_long_nearest_has_its_gradient_also_on_a_mesh(self, size, output):
    x, (ours, theirs) = image(size), map(with_gradients, both((output,), "nearest"))
    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit)):
      actual = jax.device_get(jax.jit(ours)(*place(mesh, [x], [jax.P("data")])))
    chex.assert_trees_all_close(actual, jax.jit(theirs)(x))

  @parameterized.parameters((48_000, 44_100), (60 * 48_000, 60 * 44_100), (2**24 + 1, 2**24 + 777))
  def test_a_tone_is_right_at_any_length(self, size, output):
    tone = np.sin(2 * np.pi * 5000 / 48_000 * np.arange(size))
    expected = np.interp((np.arange(output) + 0.5) * size / output - 0.5, np.arange(size), tone)
    y = im2jax.resize(np.float32(tone), (output,), "linear", antialias=False)
    self.assertLess(abs(y - expected).max(), 1e-6)

  @parameterized.parameters(
    ("linear", True, (2, 61), (2, 23)),
    ("lanczos3", True, (290, 1), (3, 1)),
    ("cubic", True, (3,), (301,)),
    ("cubic-pytorch", False, (7, 29), (19, 6)),
    ("area", False, (2, 59, 2), (2, 8, 2)),
  )
  @pytest.mark.slow
  def test_weights_that_are_too_many_for_a_table(self, method, antialias, old, new):
    ours, theirs = both(new, method, antialias)
    x, spike = image(*old), np.zeros(old, np.float32)
    spike.flat[1] = 1
    with without_tables():
      compiled = jax.jit(with_gradients(ours)).lower(x).compile()
    self.assertIn("s64[", compiled.as_text())
    with jax.enable_x64():
      expected = jax.device_get(with_gradients(theirs)(np.float64(x)))
    chex.assert_trees_all_close(compiled(x), expected, rtol=1e-5, atol=1e-5)
    np.testing.assert_array_equal(
      np.isnan(compiled(np.where(spike, np.nan, x))[0]), ours(spike) != 0
    )

  @parameterized.product(sizes=[(8, 24), (24, 8), (9, 20)], has_tables=[True, False])
  def test_no_weight_of_zero_spreads_a_nan(self, sizes, has_tables):
    """Where the ratio is 3, some outputs lie on a pixel, and Lanczos is 0 at all the others."""
    self.enter_context(contextlib.nullcontext() if has_tables else without_tables())
    (size, output), spikes = sizes, np.eye(sizes[0], dtype=np.float32)
    y = im2jax.resize(np.where(spikes, np.nan, 1), (size, output), "lanczos3", antialias=False)
    distances = abs((np.arange(output) + 0.5) * size / output - 0.5 - np.arange(len(y))[:, None])
    is_zero = (distances > 3) | (np.isclose(distances, distances.round()) & (distances > 0.5))
    np.testing.assert_array_equal(np.isnan(y), ~is_zero)

  @parameterized.parameters(*ResizeMethod)
  def test_a_table_names_no_pixel_outside_the_axis(self, method):
    for is_transposed in (False, True):
      resizing = bands.Resizing(23, 3, method, False, is_transposed)
      self.assertLess(bands.band_of(resizing).sources.max(), resizing.sources)

  @parameterized.parameters((10**7, 2), (2, 10**7), (10**7, 10**4), (10**8, 10**8 - 7))
  @pytest.mark.slow
  def test_a_long_axis_takes_no_table_and_little_memory(self, size, output):
    fn = jax.jit(with_gradients(both((output,), "lanczos3")[0]))
    lowered = fn.lower(jax.ShapeDtypeStruct((size,), np.float32))
    self.assertLess(len(lowered.as_text()), 10**6)
    self.assertLess(lowered.compile().memory_analysis().temp_size_in_bytes, 3 * 4 * (size + output))

  @pytest.mark.slow
  def test_a_long_sum_keeps_its_digits(self):
    y, gradient = with_gradients(both((2,), "lanczos3")[0])(jnp.ones(10**7))
    np.testing.assert_allclose([*y, np.float64(gradient).sum()], [1, 1, 2], 1e-5)

  @absltest.skipUnless(sys.platform == "linux", "It limits the address space.")
  @pytest.mark.slow
  def test_a_result_that_is_too_large_raises(self):
    output, _ = finish(start_python(OUT_OF_MEMORY, MALLOC_ARENA_MAX="2"))
    self.assertEqual(output.count("Out of memory"), 2)

  @parameterized.parameters(
    ((1, 5), (4, 1)),
    ((3, 4, 9), (5, 2, 9)),
    ((300, 2), (2, 2)),
    ((3, 4), (0, 4)),
    ((0, 4), (0, 2)),
    ((), ()),
  )
  def test_unusual_shapes(self, old, new):
    self.assert_matches(image(*old), new, "cubic")

  @parameterized.product(
    dtype=[np.uint8, np.int32, bool, np.complex64], method=["nearest", "linear"]
  )
  def test_types(self, dtype, method):
    self.assert_matches(
      (image(5, 4) * 3).astype(int).astype(dtype), (7, 3), method, transform=lambda fn: fn
    )

  def test_double_and_half_precision(self):
    ours, theirs = both((50, 3), "lanczos5")
    with jax.enable_x64():
      x = np.float64(image(21, 9))
      np.testing.assert_allclose(ours(x), theirs(x), 1e-12, 1e-12, strict=True)
    half = x.astype(jnp.bfloat16)
    np.testing.assert_array_equal(
      ours(half), ours(np.float32(half)).astype(half.dtype), strict=True
    )

  @parameterized.parameters(("linear", 50), ("cubic", 7), ("nearest", 5), ("area", 8))
  def test_a_nan_reaches_only_the_outputs_that_read_it(self, method, size):
    ours, theirs = both((size, 3), method)
    spike = np.zeros((20, 3), np.float32)
    spike[10, 1] = 1
    np.testing.assert_array_equal(np.isnan(ours(np.where(spike, np.nan, 1))), theirs(spike) != 0)
    spike = np.eye(size, 3, -2, np.float32)
    pull = [jax.linear_transpose(fn, image(20, 3)) for fn in (ours, theirs)]
    np.testing.assert_array_equal(
      np.isnan(pull[0](np.where(spike, np.float32(np.nan), 1))[0]), pull[1](spike)[0] != 0
    )

  @parameterized.parameters("nearest", "cubic")
  def test_the_gradient_scatters_nothing_and_memory_is_linear(self, method):
    x = jax.ShapeDtypeStruct((10240, 10240), np.float32)
    lowered = jax.jit(with_gradients(both((7000, 7000), method)[0])).lower(x)
    self.assertNotRegex(lowered.as_text(), r"stablehlo.(scatter|dot_general)")
    self.assertLess(lowered.compile().memory_analysis().temp_size_in_bytes, 2 * 4 * x.size)

  def test_an_infinity_at_the_border_stays_one(self):
    y = im2jax.resize(np.float32([np.inf, 0, 0, 0]), (8,), "linear")
    np.testing.assert_array_equal(y, [np.inf] * 3 + [0] * 5)

  def test_second_derivatives_under_vmap(self):
    def curvature(fn):
      return jax.vmap(jax.hessian(lambda x: (fn(x) ** 3).sum()), 1)

    self.assert_matches(image(4, 2), (7,), "cubic", transform=curvature)

  @parameterized.product(
    [dict(rows=rows, has_tables=rows != 92) for rows in (20, 100, 92)],
    axis_type=[AxisType.Auto, AxisType.Explicit],
  )
  @pytest.mark.slow
  def test_sharded_rows_need_only_a_halo(self, axis_type, rows, has_tables):
    self.enter_context(contextlib.nullcontext() if has_tables else without_tables())
    x, (ours, theirs) = image(48, 5), map(with_gradients, both((rows, 9), "cubic"))
    with jax.set_mesh(mesh := make_mesh(axis_type)):
      operands = place(mesh, [x], [jax.P("data")])
      compiled = jax.jit(ours).lower(*operands).compile()
    chex.assert_trees_all_close(
      jax.device_get(compiled(*operands)), theirs(x), rtol=1e-5, atol=1e-5
    )
    self.assertEqual(kinds(compiled), {"collective-permute"})

  def test_export_with_symbolic_sizes(self):
    def fn(x):
      return im2jax.resize(x, (x.shape[0], 2 * x.shape[1], 3), "linear")

    for sizes in ("n, 4, 5", "n, h, 5"):
      exported = jax.export.export(jax.jit(fn))(
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(sizes), "float32")
      )
      np.testing.assert_allclose(exported.call(image(2, 4, 5)), fn(image(2, 4, 5)), 1e-5, 1e-5)

  def test_may_be_assigned_to_jax(self):
    with mock.patch.object(jax.image, "resize", im2jax.resize):
      self.assertEqual(jax.image.resize(np.int32([1, 2]), [4], "nearest").tolist(), [1, 1, 2, 2])

  @parameterized.parameters(
    (dict(shape=(4,)), "a size for each axis"),
    (dict(shape=(4, -1)), "at least 0"),
    (dict(shape=(4, 2.5)), "takes integers"),
    (dict(method="best"), 'Unknown resize method "best"'),
    (dict(method=1), "method must be a name"),
    (dict(antialias="no"), "True or False"),
    (dict(precision="finest"), "precision must be"),
  )
  def test_refuses(self, wrong, message):
    with self.assertRaisesRegex((TypeError, ValueError), f"resize: .*{message}"):
      im2jax.resize(image(3, 3), **dict(shape=(4, 4), method="linear") | wrong)


if __name__ == "__main__":
  absltest.main()
