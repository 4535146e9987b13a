"""Sharded operands give lax's numbers, and a sharded batch costs only the kernel's all-reduce."""

import functools

from absl.testing import absltest, parameterized
import chex
import jax
from jax.extend import core
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
import numpy as np

import im2jax
from tests.support.meshes import BATCH, COLLECTIVE, DATA_PARALLEL, collectives, make_mesh, place
from tests.support.variants import OPTIONS, VARIANTS, cases, lax_conv


@functools.cache
def expected(variant, batch):
  return jax.device_get(jax.jit(variant.with_gradients(variant.lax))(*variant.operands(batch)))


class ShardingTest(parameterized.TestCase):
  def assert_data_parallel(self, variant, fn, mesh, batch=8):
    x, w = place(mesh, variant.operands(batch))
    compiled = jax.jit(fn).lower(x, w).compile()
    results = compiled(x, w)
    chex.assert_trees_all_equal(jax.device_get(results), expected(variant, batch))
    y = jax.tree.leaves(results)[0]
    self.assertTrue(y.sharding.is_equivalent_to(x.sharding, y.ndim), y.sharding)
    found = collectives(compiled)
    if variant.dtype == np.float32:
      self.assertEqual({kind for kind, _ in found}, {"all-reduce"})
      # A transposed convolution's window is first rounded up to whole strides.
      self.assertBetween(sum(size for _, size in found), w.size, w.size * 4 // 3)
      loop_bodies, _ = compiled.as_text().split("\nENTRY ")
      self.assertNotRegex(loop_bodies, COLLECTIVE)
    else:
      self.assertEmpty(found)

  @parameterized.named_parameters(cases("looped", "full"))
  def test_automatic_mesh(self, variant, options):
    fn = variant.with_gradients(functools.partial(variant.ours, **options))
    self.assert_data_parallel(variant, fn, make_mesh(AxisType.Auto))

  @parameterized.named_parameters(cases("auto"))
  def test_explicit_mesh(self, variant, options):
    fn = variant.with_gradients(functools.partial(variant.ours, **options))
    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit)):
      self.assert_data_parallel(variant, fn, mesh)

  @parameterized.named_parameters(cases("looped"))
  def test_gradient_inside_shard_map(self, variant, options):
    fn = variant.with_gradients(functools.partial(variant.ours, **options))
    mesh = make_mesh(AxisType.Auto)
    out_specs = (BATCH, BATCH, P()) if variant.dtype == np.float32 else BATCH
    mapped = jax.shard_map(fn, mesh=mesh, in_specs=DATA_PARALLEL, out_specs=out_specs)
    self.assert_data_parallel(variant, mapped, mesh)

  @parameterized.parameters(True, False)
  def test_gradient_of_rewritten_shard_map(self, check_vma):
    variant, mesh = VARIANTS["grouped"], make_mesh(AxisType.Explicit)
    mapped = jax.shard_map(
      variant.lax, mesh=mesh, in_specs=DATA_PARALLEL, out_specs=BATCH, check_vma=check_vma
    )
    fn = variant.with_gradients(im2jax.rewrite(mapped, strategy="im2col"))
    with jax.set_mesh(mesh):
      self.assert_data_parallel(variant, fn, mesh)
      text = jax.jit(fn).lower(*place(mesh, variant.operands(8))).as_text()
    self.assertNotIn("stablehlo.convolution", text)

  @parameterized.parameters((AxisType.Auto, 2), (AxisType.Explicit, 8))
  def test_batch_on_one_axis_of_two(self, axis_type, batch):
    variant = VARIANTS["dense"]
    fn = variant.with_gradients(functools.partial(variant.ours, **OPTIONS["looped"]))
    with jax.set_mesh(mesh := make_mesh(axis_type, data=2, model=2)):
      self.assert_data_parallel(variant, fn, mesh, batch)

  def test_shard_map_over_one_axis_of_two(self):
    variant = VARIANTS["dense"]
    fn = variant.with_gradients(functools.partial(variant.ours, **OPTIONS["looped"]))
    mapped = jax.shard_map(
      fn, in_specs=DATA_PARALLEL, out_specs=(BATCH, BATCH, P()), axis_names={"data"}
    )
    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit, data=2, model=2)):
      self.assert_data_parallel(variant, mapped, mesh)

  @parameterized.parameters((AxisType.Auto, "quantized"), (AxisType.Explicit, "depthwise"))
  def test_vmap_over_a_sharded_axis(self, axis_type, name):
    variant = VARIANTS[name]

    def one_image(x, w):
      return variant.ours(x[None], w, **OPTIONS["looped"])[0]

    with jax.set_mesh(mesh := make_mesh(axis_type)):
      self.assert_data_parallel(
        variant, variant.with_gradients(jax.vmap(one_image, (0, None))), mesh
      )

  @parameterized.parameters("quantized", "patches")
  def test_explicit_mesh_that_is_not_the_current_one(self, name):
    variant = VARIANTS[name]
    y = variant.ours(*place(make_mesh(AxisType.Explicit), variant.operands(8)))
    self.assertEqual(jax.typeof(y).sharding.spec, P("data", None, None, None))
    np.testing.assert_array_equal(y, jax.tree.leaves(expected(variant, 8))[0])

  def test_out_sharding(self):
    variant, spec = VARIANTS["grouped"], P("data", None, None, "model")
    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit, data=2, model=2)):
      fn = jax.jit(variant.with_gradients(functools.partial(variant.ours, out_sharding=spec)))
      results = fn(*place(mesh, variant.operands(8)))
    self.assertEqual(jax.typeof(results[0]).sharding.spec, spec)
    chex.assert_trees_all_equal(jax.device_get(results), expected(variant, 8))

  @parameterized.named_parameters(
    ("rows", (P(None, None, "data"), P())),
    ("channels", (P(None, None, None, "data"), P(None, None, "data"))),
  )
  def test_other_shardings_keep_the_numbers(self, specs):
    variant = VARIANTS["dense"]
    operands = place(make_mesh(AxisType.Auto), variant.operands(8), specs)
    results = jax.jit(variant.with_gradients(variant.ours))(*operands)
    chex.assert_trees_all_equal(jax.device_get(results), expected(variant, 8))


class InspectionTest(parameterized.TestCase):
  """`decompose` and `explain` see through meshes."""

  def assert_inspectable(self, variant, fn, x, w):
    jaxpr = im2jax.decompose(fn, **OPTIONS["looped"])(x, w)
    self.assertNotRegex(str(jaxpr), "im2jax_|conv_general_dilated")
    y = jax.jit(core.jaxpr_as_fun(jaxpr))(x, w)[0]
    self.assertLen(im2jax.explain(fn)(x, w), int(variant is not VARIANTS["patches"]))
    return y

  @parameterized.parameters(
    ("grouped", "mesh"),
    ("patches", "mesh"),
    ("transposed", "inside_shard_map"),
    ("depthwise", "around_shard_map"),
    ("quantized", "around_shard_map"),
    ("patches", "around_shard_map"),
  )
  def test_decomposed_program_runs(self, name, place_of):
    variant = VARIANTS[name]
    mapped = functools.partial(jax.shard_map, in_specs=DATA_PARALLEL, out_specs=BATCH)
    inspect = functools.partial(self.assert_inspectable, variant)
    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit)):
      run = {
        "mesh": functools.partial(inspect, variant.ours),
        "around_shard_map": functools.partial(inspect, mapped(variant.ours)),
        "inside_shard_map": jax.jit(mapped(functools.partial(inspect, variant.ours))),
      }[place_of]
      y = run(*place(mesh, variant.operands(8)))
    np.testing.assert_array_equal(y, jax.tree.leaves(expected(variant, 8))[0])

  def test_explain_describes_one_shard(self):
    mapped = jax.shard_map(
      lax_conv, mesh=make_mesh(AxisType.Auto), in_specs=DATA_PARALLEL, out_specs=BATCH
    )
    (record,) = im2jax.explain(mapped)(*VARIANTS["dense"].operands(batch=8))
    self.assertEqual(record.input_shape, (2, 5, 4, 4))


if __name__ == "__main__":
  absltest.main()
