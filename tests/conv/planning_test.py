"""What the planner chooses on each platform, where that is not just a matter of speed."""

import dataclasses
import functools
import re

from absl.testing import absltest, parameterized
import jax
import numpy as np

import im2jax
from im2jax._src.conv import planning
from im2jax._src.conv.schedules.pointwise import Pointwise
from im2jax._src.conv.schedules.tiles import Tiles
from im2jax._src.conv.schedules.xla import Xla
from im2jax._src.planning import cost
from tests.support.cases import make_case, random_case
from tests.support.machines import as_on
from tests.support.problems import gradient_cases, problem_of

_CHWN = ((3, 0, 1, 2), (3, 2, 0, 1), (3, 0, 1, 2))


def module(fn, operands, platform):
  return jax.export.export(jax.jit(fn), platforms=[platform])(*operands).mlir_module()


class PlanningTest(parameterized.TestCase):
  @parameterized.parameters(
    ("cuda", "float32", 3, True),
    ("rocm", "bfloat16", 2, True),
    ("tpu", "float32", 4, True),
    ("tpu", "int8", 2, True),
    ("cuda", "int8", 2, False),
    ("rocm", "int8", 2, False),
    ("cuda", "float32", 4, False),
    ("rocm", "float32", 4, False),
  )
  def test_auto_keeps_the_convolutions_that_a_platform_has(self, platform, dtype, rank, keeps):
    case = make_case((4,) * rank, 2, groups=2)
    fn = case.ours(strategy="auto", preferred_element_type="int32" if dtype == "int8" else None)
    text = module(fn, case.operands(jax.numpy.dtype(dtype)), platform)
    self.assertEqual("stablehlo.convolution" in text, keeps)

  @parameterized.parameters(("cuda", "i8"), ("tpu", "i8"), ("cpu", "f32"))
  def test_int8_columns_of_a_float_result(self, platform, column):
    case = make_case((7, 6), 3, channels=16)
    for function in (case.ours(), im2jax.conv):
      fn = jax.tree_util.Partial(function, preferred_element_type=np.float32)
      self.assertRegex(
        module(fn, case.operands(np.int8), platform), rf"dot_general.*x{column}>, .*x{column}>\)"
      )

  @parameterized.parameters("TF32_TF32_F32", "BF16_BF16_F32", "F32_F32_F32", "highest", "high")
  def test_the_default_precision_means_what_it_does_to_lax(self, name):
    case = make_case((7, 6), 3, channels=16)
    with jax.default_matmul_precision(name):
      texts = [
        module(fn, case.operands(), "tpu")
        for fn in (case.lax(), case.ours(), case.ours(strategy="auto"))
      ]
    asked = [set(re.findall(r"\bHIGH(?:EST)?\b|algorithm", text)) for text in texts]
    self.assertEqual(asked, [asked[0]] * 3)

  @parameterized.parameters(range(600, 608))
  def test_random_geometry_as_scheduled_for_accelerators(self, seed):
    for case in (random_case(seed), *gradient_cases(random_case(seed))):
      problem, (x, w) = problem_of(case, platform="cuda"), case.operands()
      schedule = planning.choose(problem, "im2col").schedule
      y = jax.jit(schedule.run, static_argnums=0)(problem, x, w)
      np.testing.assert_array_equal(y, case.expected(x, w))

  def test_accelerators_get_no_loop_over_cache_sized_tiles(self):
    case = make_case((56, 56), 3, batch=32, channels=64, features=64, groups=2)
    operands = [jax.ShapeDtypeStruct(shape, np.float32) for shape in case.shapes]
    problem = problem_of(case)
    on_cpu = [functools.partial(tiles.run, problem) for tiles in Tiles.candidates(problem)]
    self.assertIn("stablehlo.while", "".join(module(run, operands, "cpu") for run in on_cpu))
    self.assertNotIn("stablehlo.while", module(case.ours(), operands, "cuda"))

  def test_a_channels_first_depthwise_layer_moves_its_channels_only_in_a_network(self):
    depthwise = make_case((28, 28), 3, groups=32, channels=1, features=1, padding=1, layout="first")
    dense = make_case((28, 28), 1, channels=32, features=32, layout="first")
    (x, w), (_, v) = depthwise.operands(), dense.operands()
    alone, network = depthwise.lax(), lambda x, w: dense.lax()(depthwise.lax()(x, w), v)
    self.assertRegex(str(im2jax.decompose(alone)(x, w)), r"f32\[2,32,1,30,30\] = pad")
    self.assertRegex(str(im2jax.decompose(network)(x, w)), r"f32\[2,30,30,1,32\] = pad")
    with im2jax.enabled():  # It cannot see the neighbours, and assumes that there are some.
      self.assertRegex(jax.jit(alone).lower(x, w).as_text(), r"pad.*<2x30x30x1x32xf32>")

  @parameterized.named_parameters(
    ("depthwise", make_case((56, 56), 3, groups=96, channels=1, features=1), "float32"),
    ("filter_bank", make_case((256, 256), 15, channels=1, features=2), "float32"),
    ("int8_signal", make_case((2800,), 3, channels=64, features=64), "int8"),
    ("int8_growing", make_case((28, 28), 3, channels=64, features=64, padding=2), "int8"),
    ("one_pixel", make_case((1, 1), 4, batch=64, channels=100, features=512, padding=3), "float32"),
  )
  def test_auto_on_cpu_leaves_xla_where_that_is_several_times_slower(self, case, dtype):
    problem = problem_of(case, np.dtype(dtype), np.int32 if dtype == "int8" else None)
    self.assertNotEqual(planning.choose(problem, "auto").schedule, Xla())

  @parameterized.parameters(
    ((28, 28), 3, "first"),
    ((28, 28), 1, "first"),
    ((28, 28), 3, ((0, 3, 1, 2),) * 3),
    ((2800,), 1, "last"),
    ((14, 14, 14), 1, "last"),
  )
  def test_xla_never_gets_to_widen_int8_for_its_naive_loop(self, sizes, window, layout):
    case = make_case(sizes, window, channels=64, features=64, layout=layout)
    problem = problem_of(case, np.dtype(np.int8), np.int32)
    prepared = [Xla(channels_last=True)] if len(sizes) == 2 else []
    for schedule in (planning.choose(problem, "auto").schedule, *prepared):
      run = jax.jit(functools.partial(schedule.run, problem))
      text = run.lower(*problem.operand_types).compile().as_text()
      self.assertNotRegex(text, r"= s32\[[\d,]+\]\S* convert\(", schedule)

  def test_only_kernels_under_vmap_keep_each_group_in_one_piece(self):
    def reason(fn, *shapes):
      (found,) = im2jax.explain(fn)(*(jax.ShapeDtypeStruct(s, np.float32) for s in shapes))
      return found.reason

    wide = make_case((20, 20), 2, batch=50, groups=3, channels=1, features=96)
    one = make_case((20, 20), 2, batch=50, channels=1, features=96)
    self.assertNotIn("vmap", reason(wide.lax(), *wide.shapes))
    for convolve in (one.lax(), jax.jit(one.lax()), one.ours()):
      self.assertIn("vmap", reason(jax.vmap(convolve), *((3, *shape) for shape in one.shapes)))

  def test_a_product_of_the_input_itself_pays_for_no_buffer(self):
    problem = problem_of(make_case((56, 56), 1, batch=32, channels=144, features=24))
    self.assertEqual(cost.terms(Pointwise(), problem)["bytes of buffers"], 0)

  def test_xla_is_priced_for_the_holes_that_cropping_stores(self):
    sizes = dict(batch=64, channels=32, features=32)
    cropped = problem_of(make_case((19, 19), 3, holes=3, padding=-3, **sizes))
    plain = problem_of(make_case((49, 49), 3, **sizes))
    self.assertEqual(cropped.geometry.result_shape, plain.geometry.result_shape)
    self.assertGreater(cost.seconds(Xla(), cropped), cost.seconds(Xla(), plain))

  def test_xla_may_not_chain_layers_that_are_mostly_weights(self):
    case = make_case((7, 7), 3, batch=1, channels=512, features=512, padding=1)
    problem = dataclasses.replace(problem_of(case), in_network=True)
    self.assertNotEqual(planning.choose(problem, "auto").schedule, Xla())

  @parameterized.parameters((256, 64, True), (144, 24, True), (1, 3, False))
  def test_a_1x1_layer_in_a_network_is_a_matrix_product_unless_that_is_far_slower(
    self, channels, features, is_product
  ):
    case = make_case((96, 96), 1, batch=8, channels=channels, features=features)
    problem = dataclasses.replace(problem_of(case), in_network=True)
    self.assertEqual(planning.choose(problem, "auto").schedule.name == "pointwise", is_product)

  @as_on(cores=2)
  def test_a_plain_network_stays_whole_for_xla_to_fuse(self):
    def pool(x):
      return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")

    def records(fn, *shapes, dtype=np.float32):
      report = im2jax.explain(fn)(*(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))
      return [*report, *report.pools]

    def network(x, w, v):
      return conv(pool(conv(x, w)), v)

    stem = make_case((224, 224), 3, batch=4, features=32, padding=1)
    conv, second = stem.lax(), (3, 3, 32, 64)
    self.assertNotEqual(records(pool, (4, 224, 224, 32))[0].schedule, "xla")
    self.assertEqual([r.schedule for r in records(network, *stem.shapes, second)], ["xla"] * 3)
    for dtype, fuses in (("bfloat16", True), ("float16", False)):
      pooled = records(network, *stem.shapes, second, dtype=dtype)[-1]
      self.assertEqual("fuses" in pooled.reason, fuses)
    # A small stem too, though `taps` is faster when it is timed alone.
    small = (1, 64, 64, 3), stem.shapes[1], second
    self.assertEqual([r.schedule for r in records(network, *small)], ["xla"] * 3)
    self.assertEqual(records(conv, *small[:2])[0].schedule, "taps")

  @parameterized.parameters(("cpu", 4), ("cuda", 1), ("cuda", 4))
  def test_a_forward_layer_in_chwn_is_no_kernel_gradient(self, platform, devices):
    case = make_case((28, 28), 3, batch=8, channels=32, features=32, layout=_CHWN)

    def name(case):
      problem = problem_of(case, platform=platform, devices=devices)
      return planning.choose(problem, "im2col").schedule.name

    self.assertIn(name(case), ("tiles", "planes"))
    last = make_case((28, 28), 3, batch=8, channels=32, features=32)
    self.assertEqual(name(gradient_cases(last)[1]), "reduction")


if __name__ == "__main__":
  absltest.main()
