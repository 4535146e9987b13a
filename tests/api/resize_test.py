"""`resize` against `jax.image.resize`."""

import functools
from unittest import mock

from absl.testing import absltest, parameterized
import chex
import jax
from jax.image import ResizeMethod
import jax.numpy as jnp
from jax.sharding import AxisType
import numpy as np

import im2jax
from tests.support.meshes import make_mesh, place
from tests.support.processes import finish, start_python
from tests.support.sharding import kinds, with_gradients

LARGE = """
import jax, numpy as np, im2jax

for method in ("nearest", "linear", "lanczos3", "area"):
  for size, output in ((4096, 1111), (1501, 4000)):
    x = np.random.default_rng(0).random(size, np.float32)
    results = (resize(x, (output,), method) for resize in (im2jax.resize, jax.image.resize))
    np.testing.assert_allclose(*results, 0, 1e-5)
"""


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
  def test_values_and_gradient(self, method, antialias):
    self.assert_matches(image(2, 61, 7, 3), (2, 9, 20, 3), method, antialias)

  def test_positions_round_as_in_jax(self):
    finish(
      start_python(LARGE, XLA_FLAGS="")
    )  # JAX's own values depend on XLA's optimization level.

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

  @parameterized.product(axis_type=[AxisType.Auto, AxisType.Explicit], rows=[20, 100])
  def test_sharded_rows_need_only_a_halo(self, axis_type, rows):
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
    (dict(antialias="no"), "True or False"),
    (dict(precision="finest"), "precision must be"),
  )
  def test_refuses(self, wrong, message):
    with self.assertRaisesRegex((TypeError, ValueError), f"resize: .*{message}"):
      im2jax.resize(image(3, 3), **dict(shape=(4, 4), method="linear") | wrong)


if __name__ == "__main__":
  absltest.main()
