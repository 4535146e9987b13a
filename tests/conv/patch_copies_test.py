"""`rewrite` makes `lax.conv_general_dilated_patches` a copy."""

import functools

from absl.testing import absltest, parameterized
import chex
from flax import linen
import jax
from jax import lax
import jax.numpy as jnp
from jax.sharding import AxisType
import numpy as np

import im2jax
from tests.support.arrays import whole_numbers
from tests.support.cases import random_case
from tests.support.meshes import BATCH, collectives, make_mesh, place

LAST = ("NHWC", "HWIO", "NHWC")
X = whole_numbers((4, 6, 5, 3))


def patches(x, **keywords):
  return lax.conv_general_dilated_patches(
    x, (3, 2), (1, 2), "SAME", dimension_numbers=LAST, **keywords
  )


def schedules(fn, *args, **options):
  return [record.schedule for record in im2jax.explain(fn, **options)(*args)]


class PatchCopiesTest(parameterized.TestCase):
  def assert_copies(self, fn, *args):
    lowered = jax.jit(im2jax.rewrite(fn)).lower(*args)
    self.assertNotRegex(lowered.as_text(), "stablehlo.(convolution|dot_general)")
    chex.assert_trees_all_equal(lowered.compile()(*args), jax.jit(fn)(*args), strict=True)
    self.assertEqual(schedules(fn, *args), ["copy"])
    self.assertNotRegex(str(im2jax.decompose(fn)(*args)), "im2jax|conv_general")

  @parameterized.parameters(range(700, 710))
  def test_random_geometry_and_its_gradient(self, seed):
    case = random_case(seed)
    a, (x, _) = case.arguments, case.operands()
    window = [case.w_shape[axis] for axis in a["dimension_numbers"].rhs_spec[2:]]
    names = ("window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers")

    def fn(x):
      return lax.conv_general_dilated_patches(x, window, *(a[name] for name in names))

    def with_gradient(fn):
      return jax.jit(lambda x: (fn(x), jax.grad(lambda x: (fn(x) ** 2).sum())(x)))(x)

    self.assertEqual(schedules(fn, x), ["copy"])
    expected = with_gradient(im2jax.rewrite(fn, strategy="full"))  # lax's crops are wrong.
    chex.assert_trees_all_equal(with_gradient(im2jax.rewrite(fn)), expected, strict=True)

  @parameterized.parameters((np.int8, np.int32), (jnp.bfloat16, None), (np.complex64, None))
  def test_types(self, dtype, result):
    self.assert_copies(functools.partial(patches, preferred_element_type=result), X.astype(dtype))

  def test_under_vmap_and_in_a_scan(self):
    self.assert_copies(jax.vmap(patches), X[:, None])
    self.assert_copies(lambda xs: lax.map(patches, xs), X[:, None])

  def test_an_infinity_stays_one(self):
    x = X.copy()
    x[0, 2, 2, 1] = np.inf
    expected = np.where(patches(np.float32(x == np.inf)), np.inf, patches(X))
    np.testing.assert_array_equal(im2jax.rewrite(patches)(x), expected)

  def test_flax_conv_local(self):
    layer = linen.ConvLocal(2, (3, 3))
    params = jax.tree.map(
      lambda p: whole_numbers(p.shape), jax.eval_shape(layer.init, jax.random.key(0), X)
    )
    self.assertEqual(schedules(layer.apply, params, X), ["copy"])
    np.testing.assert_array_equal(im2jax.rewrite(layer.apply)(params, X), layer.apply(params, X))

  @parameterized.parameters(
    lambda w: w,
    lambda w: jnp.eye(4, k=1),
    lambda w: jnp.eye(4) + 1,
    lambda w: jnp.eye(4) + w,
  )
  def test_other_kernels_of_that_shape_are_convolved(self, make):
    def fn(x, w):
      return lax.conv(x, make(w).reshape(4, 1, 4), (1,), "VALID")

    operands = whole_numbers((2, 1, 9)), whole_numbers((4, 4))
    self.assertNotEqual(schedules(fn, *operands), ["copy"])
    np.testing.assert_array_equal(im2jax.rewrite(fn)(*operands), fn(*operands))

  @parameterized.parameters(
    lambda eye: lax.broadcast_in_dim(eye.reshape(4, 2, 2), (4, 1, 2, 2), (0, 3, 2)),
    lambda eye: lax.broadcast_in_dim(eye, (1, 4, 4), (1, 2)).reshape(4, 1, 2, 2).swapaxes(2, 3),
    lambda eye: lax.reshape(eye.reshape(4, 2, 2), (4, 1, 2, 2), (0, 2, 1)),
    lambda eye: (eye + 256).astype(np.uint8).astype(np.float32).reshape(4, 1, 2, 2),
    lambda eye: lax.broadcast_in_dim(eye * 2, (1, 4, 4), (1, 2)).reshape(4, 1, 2, 2),
    lambda eye: lax.broadcast_in_dim(jnp.eye(4, k=1), (1, 4, 4), (1, 2)).reshape(4, 1, 2, 2),
  )
  def test_kernels_that_only_look_like_that_of_lax_are_convolved(self, make):
    def fn(x):
      return lax.conv(x, make(jnp.eye(4)), (1, 1), "VALID")

    x = jnp.arange(4.0).reshape(1, 1, 2, 2)
    self.assertNotEqual(schedules(fn, x), ["copy"])
    np.testing.assert_array_equal(im2jax.rewrite(fn)(x), jax.jit(fn)(x))

  def test_the_kernel_is_never_built(self):
    def fn(x):  # Its kernel would take 4 TiB.
      return lax.conv_general_dilated_patches(x, (512, 256), (1, 1), "VALID")

    self.assertEqual(schedules(fn, jax.ShapeDtypeStruct((1, 64, 512, 256), "f")), ["copy"])

  def test_full_and_where_keep_the_convolution(self):
    self.assertEqual(schedules(patches, X, strategy="full"), ["full"])
    self.assertEqual(schedules(patches, X, where=lambda record: record.schedule != "copy"), ["xla"])

  @parameterized.product(axis_type=[AxisType.Auto, AxisType.Explicit], mapped=[False, True])
  def test_a_sharded_batch_needs_no_collective(self, axis_type, mapped):
    expected = patches(X)
    with jax.set_mesh(mesh := make_mesh(axis_type)):
      fn = jax.shard_map(patches, in_specs=BATCH, out_specs=BATCH) if mapped else patches
      (x,) = place(mesh, [X], [BATCH])
      self.assertEqual(schedules(fn, x), ["copy"])
      compiled = jax.jit(im2jax.rewrite(fn)).lower(x).compile()
      np.testing.assert_array_equal(compiled(x), expected)
    self.assertEmpty(collectives(compiled))

  def test_a_result_that_is_sharded_otherwise_is_convolved(self):
    def fn(x):
      kernel = lax.broadcast_in_dim(jnp.eye(4), (1, 4, 4), (1, 2)).reshape(4, 1, 2, 2)
      return lax.conv_general_dilated(x, kernel, (1, 1), "VALID", out_sharding=jax.P(None, "data"))

    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit)):
      (x,) = place(mesh, [whole_numbers((4, 1, 3, 3))], [BATCH])
      self.assertNotEqual(schedules(fn, x), ["copy"])
      self.assertEqual(jax.typeof(im2jax.rewrite(fn)(x)), jax.typeof(fn(x)))

  def test_symbolic_sizes(self):
    shape = jax.export.symbolic_shape("n, h, 5, 3", constraints=["h >= 3"])
    program = jax.export.export(jax.jit(im2jax.rewrite(patches)))(
      jax.ShapeDtypeStruct(shape, X.dtype)
    )
    np.testing.assert_array_equal(program.call(X), patches(X))


if __name__ == "__main__":
  absltest.main()
