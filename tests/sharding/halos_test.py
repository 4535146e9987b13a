"""Any axis may be sharded: each device works alone, on its shard and a thin halo."""

import dataclasses
import functools
import tempfile
from unittest import mock

from absl.testing import absltest, parameterized
import chex
import jax
from jax import lax
from jax.experimental import sparse
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
import numpy as np
import pytest

import im2jax
from im2jax._src import boundaries
from im2jax._src.conv import planning
from im2jax._src.windows.geometry import Axis
from tests.support import sharding
from tests.support.meshes import devices, make_mesh, place
from tests.support.processes import finish, start_python
from tests.support.sharding import (
  Program,
  assert_right,
  assert_sends_little,
  bounded,
  compile_on_mesh,
  convolution,
  kinds,
  pool,
  sent,
  with_gradients,
)

BOTH = (AxisType.Auto, AxisType.Explicit)
ROWS, GRID = (None, "a"), dict(a=2, b=2)
DEPTHWISE = convolution((1, 40, 12, 8), (3, 3), ROWS, features=8, groups=8)
PROGRAMS = {
  "depthwise": DEPTHWISE,
  "causal": convolution((2, 64, 8), (4,), ROWS, features=8, groups=8, padding=[(3, 0)]),
  "grid": convolution((2, 16, 16, 4), (3, 3), (None, "a", "b"), GRID),
  "wide_halo": convolution((8, 8, 4), (7,), ROWS),
  "transposed": convolution((1, 8, 4), (4,), ROWS, lhs_dilation=(2,), padding=[(2, 2)]),
  "maximum": pool((1, 16, 9, 4), (1, 3, 3, 1), (1, 2, 2, 1), "SAME", ROWS),
}
_UNFOLD = functools.partial(im2jax.im2col, window=3, padding=1)


def _reflected(x):
  return boundaries.pad(x, [1], [Axis(x.shape[1], 1, low=2, high=1)], ["reflect"])[0]


UNEVEN = {
  "padding": Program(_reflected, _reflected, ((1, 12, 2),), (P(*ROWS),), dict(a=4)),
  **{mode: bounded((1, 12, 4), (4,), (mode,), ROWS) for mode in ("constant", *sharding.MODES)},
  "channels": convolution((1, 5, 12), (3,), (None, None, "a"), w_spec=(None, "a")),
  "pool": pool((1, 12, 4), (1, 3, 1), (1, 1, 1), "SAME", ROWS),
  "patches": Program(_UNFOLD, _UNFOLD, ((1, 12, 2),), (P(*ROWS),), dict(a=4)),
}

GROWING = """
import jax
from tests.support.sharding import *

for count in (4, 32):
  shape, spec, mesh = (1, 16 * count, 8), (None, "a"), dict(a=count)
  programs = (
    convolution(shape, (3,), spec, mesh, features=8, groups=8),
    bounded(shape, (3,), ("wrap",), spec, mesh),
    pool(shape, (1, 3, 1), (1, 2, 1), "SAME", spec, mesh),
  )
  print([sent(compile_on_mesh(p, with_gradients(p.ours))[0]) for p in programs])
"""

CACHED = """
import sys
import jax, scipy.ndimage, im2jax
from tests.support.sharding import *

jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
for sides in ((2, 0), (0, 2)):
  assert_right(convolution((1, 16, 4), (3,), (None, "a"), padding=[sides]), transform=lambda f: f)
x = np.float32(np.arange(16) ** 2)
for weights in ([1, 0, 1, 1], [1, 1, 0, 1]):
  with jax.set_mesh(mesh := make_mesh(AxisType.Auto)):
    y = jax.jit(lambda x: im2jax.ndimage.correlate(x, weights))(*place(mesh, [x], [P("data")]))
  np.testing.assert_array_equal(y, scipy.ndimage.correlate(x, weights))
"""


class HalosTest(parameterized.TestCase):
  @parameterized.product(name=[*PROGRAMS], axis_type=BOTH)
  def test_is_sharded_as_lax_and_sends_little(self, name, axis_type):
    if (name, axis_type) == ("maximum", AxisType.Explicit):  # lax refuses this gradient.
      self.assertEqual(kinds(assert_right(PROGRAMS[name], axis_type)), {"collective-permute"})
    else:
      assert_sends_little(PROGRAMS[name], axis_type)

  @parameterized.parameters(range(5))
  @pytest.mark.slow
  def test_random_program(self, seed):
    assert_sends_little(sharding.random_program(seed))

  @parameterized.parameters("grid", "maximum")
  def test_a_mesh_with_an_explicit_and_an_automatic_axis(self, name):
    program = PROGRAMS[name]
    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit, AxisType.Auto), devices=devices(4))
    with jax.set_mesh(mesh):
      y = jax.jit(program.ours)(*place(mesh, program.operands(), program.specs))
    np.testing.assert_array_equal(y, program.theirs(*program.operands()))

  def test_the_switch_gives_the_same_halos(self):
    with im2jax.enabled():
      compiled, operands = compile_on_mesh(DEPTHWISE, lambda x, w: DEPTHWISE.theirs(x, w))
    self.assertNotIn("convolution(", compiled.as_text())
    self.assertEqual(sent(compiled), 2 * 12 * 8)
    np.testing.assert_array_equal(compiled(*operands), DEPTHWISE.theirs(*DEPTHWISE.operands()))

  def test_temporaries_follow_the_shard(self):
    program = convolution((1, 400, 64, 16), (3, 3), ROWS, features=16, groups=16)
    memory = compile_on_mesh(program, program.ours)[0].memory_analysis()
    self.assertLess(memory.temp_size_in_bytes, 3 * 4 * np.prod(program.shapes[0]) / 4)

  def test_traffic_does_not_grow_with_the_devices(self):
    flags = "--xla_force_host_platform_device_count=32"
    output, _ = finish(start_python(GROWING, XLA_FLAGS=flags))
    few, many = output.splitlines()
    self.assertEqual(few, many)

  @parameterized.parameters(
    dict(spec=(None, None, "a"), groups=4, w_spec=(None, None, "a")),
    dict(spec=("a", None, "b"), mesh=GRID, groups=8, w_spec=(None, None, "b")),
  )
  def test_groups_stay_on_their_devices(self, **keywords):
    program = convolution((2, 9, 8), (3,), features=8, **keywords)
    assert_sends_little(program)
    self.assertEmpty(kinds(compile_on_mesh(program, program.ours)[0]))

  def test_sharded_channels_cost_one_sum(self):
    program = convolution((2, 9, 8), (3,), (None, None, "a"), w_spec=(None, "a"))
    assert_sends_little(program)

  def test_a_device_gets_hints_and_fast_math(self):
    program = convolution((1, 4096, 1), (257,), ROWS, features=1)
    with mock.patch.object(planning, "choose", wraps=planning.choose) as choose:
      compiled, _ = compile_on_mesh(program, im2jax.rewrite(program.theirs, fast_math=True))
    problem = choose.call_args.args[0]
    self.assertEqual(problem.geometry.output_shape, (1024,))
    self.assertTrue(problem.target.takes_fusion_hints and problem.allows_transforms)
    self.assertEqual(kinds(compiled), {"collective-permute"})

  def test_a_nan_reaches_no_tap_that_does_not_read_it(self):
    program = convolution((1, 12, 4), (3,), ROWS, padding="VALID")  # 10 outputs on 4 devices.

    def gradient(fn):
      return jax.grad(lambda x, w: fn(x.at[0, -1].set(np.nan), w).sum(), 1)

    assert_right(program, transform=gradient)

  @parameterized.parameters(jnp.bfloat16, np.int8, np.float64, np.complex64)
  def test_types_are_summed_wide_and_rounded_once(self, dtype):
    x, w = np.full((1, 1, 1028), 1, dtype), np.ones((1, 1028, 1), dtype)
    x[..., 257:] = 0  # The first device's sum, 257, does not fit bfloat16. The total, 1, does.
    x[..., -256:] = -1
    with jax.enable_x64(dtype == np.float64):
      operands = place(make_mesh(AxisType.Auto, a=4), (x, w), (P(None, None, "a"), P(None, "a")))
      expected, lowered = im2jax.conv(x, w), jax.jit(im2jax.conv).lower(*operands)
    np.testing.assert_array_equal(lowered.compile()(*operands), expected, strict=True)
    np.testing.assert_array_equal(expected, 1)

  @pytest.mark.slow
  def test_the_persistent_cache_tells_apart_operations_of_equal_shapes(self):
    devices(4)
    folder = self.enter_context(tempfile.TemporaryDirectory())
    finish(start_python(CACHED, folder))

  @parameterized.parameters(*BOTH)
  def test_devices_and_mesh_axes_in_another_order(self, axis_type):
    mesh = jax.sharding.Mesh(np.array(devices(4))[[[2, 0], [3, 1]]], ("b", "a"), (axis_type,) * 2)
    x, w = DEPTHWISE.operands()
    y = jax.jit(DEPTHWISE.ours)(jax.device_put(x, NamedSharding(mesh, P(None, ("a", "b")))), w)
    np.testing.assert_array_equal(y, DEPTHWISE.theirs(x, w))


@pytest.mark.slow
class BoundariesTest(parameterized.TestCase):
  @parameterized.product(mode=sharding.MODES, axis_type=BOTH)
  def test_each_mode_talks_only_to_neighbours(self, mode, axis_type):
    program = bounded((1, 16, 5, 4), (4, 3), (mode, "edge"), ROWS)
    compiled = assert_right(program, axis_type)
    self.assertEqual(kinds(compiled), {"collective-permute", "all-reduce"})

  @parameterized.parameters(*BOTH)
  def test_wrap_is_a_ring(self, axis_type):
    program = bounded((1, 16, 5, 4), (3, 3), ("wrap", "wrap"), ROWS)
    compiled, _ = compile_on_mesh(program, program.ours, axis_type)
    self.assertEqual(sent(compiled), 2 * 5 * 4)
    self.assertIn("{3,0}", compiled.as_text())

  @parameterized.parameters(*UNEVEN)
  def test_an_axis_that_the_devices_do_not_divide(self, name):
    """The last device's block then ends in values that must not be read."""

    def on_ten_of_twelve(fn):
      def run(*operands):
        cut = (v[tuple(slice(10 if n == 12 else n) for n in v.shape)] + 1 for v in operands)
        y, pullback = jax.vjp(fn, *cut)
        return y, pullback(y + 1)

      return run

    assert_right(UNEVEN[name], transform=on_ten_of_twelve)

  def test_sparsify_does_not_drop_a_mode(self):
    program = bounded((1, 8, 2), (3,), ("wrap",), ROWS)
    with jax.set_mesh(mesh := make_mesh(AxisType.Auto, a=4)):
      x, w = place(mesh, program.operands(), program.specs)
      with self.assertRaisesRegex(NotImplementedError, "no rule for a pad_mode"):
        sparse.sparsify(lambda w: program.ours(x, w))(sparse.BCOO.fromdense(w))

  def test_second_derivatives_and_vmap(self):
    def second(fn):
      def first(x, w):
        return jax.grad(lambda w: jnp.sum(fn(x, w) ** 2))(w)

      return lambda x, w: jax.vmap(lambda x: jax.vjp(first, x, w)[1](w))(jnp.stack([x, -x]))

    assert_right(bounded((1, 8, 2), (3,), ("wrap",), ROWS), transform=second)

  @parameterized.product(
    keywords=[{}, dict(pad_mode="wrap"), dict(pad_value=2), dict(strides=2, layout="NCHW")],
    axis_type=BOTH,
  )
  def test_patches(self, keywords, axis_type):
    fn = functools.partial(im2jax.im2col, window=3, padding=1, **keywords)
    shape, spec = (
      ((1, 2, 16, 6), P(None, None, "a")) if "layout" in keywords else ((1, 16, 6, 2), P(*ROWS))
    )
    compiled = assert_right(Program(fn, fn, (shape,), (spec,), dict(a=4)), axis_type)
    self.assertEqual(kinds(compiled), {"collective-permute"})

  @parameterized.parameters(*BOTH)
  def test_col2im_with_a_mode(self, axis_type):
    fn = functools.partial(im2jax.col2im, spatial_shape=(16,), window=3, padding=1, pad_mode="edge")
    compiled = assert_right(Program(fn, fn, ((1, 16, 6),), (P(*ROWS),), dict(a=4)), axis_type)
    self.assertEqual(kinds(compiled), {"collective-permute"})

  def test_blocks_of_windows_that_end_inside_a_row(self):
    fn = functools.partial(im2jax.im2col, window=3)
    assert_right(Program(fn, fn, ((1, 12, 8, 2),), (P(*ROWS),), dict(a=4)))

  def test_laxs_patches_on_a_grid(self):
    fn = functools.partial(
      lax.conv_general_dilated_patches, filter_shape=(3, 3), window_strides=(1, 1), padding="SAME"
    )
    spec = P(None, None, "a", "b")
    assert_sends_little(Program(im2jax.rewrite(fn), fn, ((1, 2, 8, 8),), (spec,), GRID))

  @parameterized.parameters(*BOTH)
  def test_padding_never_wins_a_tie_at_the_ends(self, axis_type):
    fn = functools.partial(im2jax.max_pool, window=3, padding=1, return_indices=True)
    x = np.full((1, 8, 1), -np.inf, np.float32)
    with jax.set_mesh(mesh := make_mesh(axis_type, a=4)):
      _, indices = jax.jit(fn)(*place(mesh, [x], [P(*ROWS)]))
    self.assertEqual(np.ravel(jax.device_get(indices)).tolist(), [0, 0, 1, 2, 3, 4, 5, 6])


class UnseenShardingTest(parameterized.TestCase):
  @parameterized.parameters((AxisType.Auto, True), (AxisType.Explicit, False))
  def test_export(self, axis_type, keeps_lax):
    with jax.set_mesh(mesh := make_mesh(axis_type, a=4)):
      operands = place(mesh, DEPTHWISE.operands(), DEPTHWISE.specs)
      exported = jax.export.export(jax.jit(im2jax.rewrite(DEPTHWISE.theirs)))(*operands)
      compiled = (
        jax.jit(jax.export.deserialize(exported.serialize()).call).lower(*operands).compile()
      )
    self.assertEqual("stablehlo.convolution" in exported.mlir_module(), keeps_lax)
    self.assertEqual(sent(compiled), 2 * 12 * 8)
    np.testing.assert_array_equal(compiled(*operands), DEPTHWISE.theirs(*DEPTHWISE.operands()))

  def test_without_shardy(self):
    self.addCleanup(jax.config.update, "jax_use_shardy_partitioner", True)
    jax.config.update("jax_use_shardy_partitioner", False)
    assert_right(DEPTHWISE)

  @parameterized.parameters(["cpu"], ["tpu"])
  def test_lowering_for_more_devices_than_there_are(self, platform):
    mesh = jax.sharding.AbstractMesh((8,), ("a",), (AxisType.Auto,))
    shardings = [NamedSharding(mesh, spec) for spec in DEPTHWISE.specs]
    operands = (
      jax.ShapeDtypeStruct(shape, np.float32, sharding=s)
      for shape, s in zip(DEPTHWISE.shapes, shardings, strict=True)
    )
    lowered = jax.jit(DEPTHWISE.ours).trace(*operands).lower(lowering_platforms=(platform,))
    self.assertNotIn("CustomSPMDPartitioning", lowered.as_text())

  def test_an_accelerator_partitions_its_own_convolution(self):
    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit, a=4)):
      fn = jax.jit(im2jax.rewrite(DEPTHWISE.theirs))
      operands = place(mesh, DEPTHWISE.operands(), DEPTHWISE.specs)
      texts = [
        jax.export.export(fn, platforms=[p])(*operands).mlir_module() for p in ("cpu", "cuda")
      ]
    self.assertEqual(["manual_computation" in text for text in texts], [True, False])

  def test_explain_says_where_lax_stays(self):
    program = dataclasses.replace(DEPTHWISE, mesh=GRID)
    mapped = jax.shard_map(program.theirs, in_specs=P(), out_specs=P(), axis_names={"b"})
    with jax.set_mesh(mesh := make_mesh(AxisType.Auto, **GRID)):
      operands = place(mesh, program.operands(), program.specs)
      (record,) = im2jax.explain(mapped)(*operands)
      y = jax.jit(im2jax.rewrite(mapped))(*operands)
    self.assertEqual(record.schedule, "xla")
    self.assertIn("sharding cannot be seen", record.reason)
    chex.assert_trees_all_equal(jax.device_get(y), program.theirs(*program.operands()))

  @parameterized.parameters((8, 3), (16, 2))
  def test_accelerators_keep_all_but_the_gradient_that_gathers(self, features, convolutions):
    program = convolution((8, 9, 9, 8), (7, 7), ("a",), features=features, groups=8)
    operands = place(make_mesh(AxisType.Auto, a=4), program.operands(), program.specs)
    fn = jax.jit(with_gradients(im2jax.rewrite(program.theirs)))
    text = jax.export.export(fn, platforms=["cuda"])(*operands).mlir_module()
    self.assertEqual(text.count("stablehlo.convolution"), convolutions)
    gathers = "all-gather" in kinds(compile_on_mesh(program, with_gradients(program.theirs))[0])
    self.assertEqual(gathers, convolutions < 3)


if __name__ == "__main__":
  absltest.main()
