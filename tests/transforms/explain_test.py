"""The records that `explain` gives, and its tables."""

import dataclasses
import functools
import inspect
from unittest import mock

from absl.testing import absltest, parameterized
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import networks
import im2jax
from im2jax._src.conv import planning
from im2jax._src.conv.schedules.xla import Xla
from im2jax._src.jax_compat import primitives
from im2jax._src.planning.plan import Plan
from tests.support.cases import make_case
from tests.support.programs import equations


def struct(*shape, dtype=jnp.float32):
  return jax.ShapeDtypeStruct(shape, dtype)


class ExplainTest(parameterized.TestCase):
  def test_lists_each_convolution_in_order(self):
    def model(x, q):
      x = jax.jit(make_case((8, 8), 3, channels=4, padding=1).lax())(x, jnp.ones((3, 3, 4, 4)))
      x = im2jax.conv(x, jnp.ones((1, 1, 2, 4)), groups=2, strategy="full")
      x, _ = jax.lax.scan(
        lambda x, w: (im2jax.depthwise_conv(x, w, padding=1), None), x, jnp.ones((5, 3, 3, 4))
      )
      return im2jax.conv_transpose(x, jnp.ones((2, 2, 4, 6)), strides=2), im2jax.conv(q, q)

    report = im2jax.explain(model)(struct(2, 8, 8, 4), struct(1, 1, 1, dtype=jnp.int8))
    variants = ["dense", "grouped", "depthwise", "transposed", "quantized"]
    self.assertEqual([record.variant for record in report], variants)
    self.assertEqual(report[1].schedule, "full")
    self.assertEqual(report[0].flops, 2 * (2 * 8 * 8) * (3 * 3 * 4) * 4)
    self.assertEqual(report[-2].output_shape, (2, 16, 16, 6))
    self.assertLen(report[1:], 4)

  def test_source_is_the_users_line(self):
    def model(signal):
      return jnp.convolve(signal, signal[:3])

    (record,) = im2jax.explain(model)(struct(16))
    self.assertEqual(record.source, f"{__file__}:{inspect.getsourcelines(model)[1] + 1}")

  def test_where_gets_the_same_records(self):
    def model(signal):
      with jax.named_scope("first"):
        signal = jnp.convolve(signal, signal[:3], "same")
      signal = jnp.convolve(signal, signal[:3], "same")
      return jax.named_scope("last")(jnp.convolve)(signal, signal[:3], "same")

    seen, signal = [], jnp.ones(16)
    chosen = im2jax.rewrite(model, where=lambda r: seen.append(r) or r.name == "first")
    program = jax.make_jaxpr(chosen)(signal)
    self.assertEqual(seen, list(im2jax.explain(model)(signal)))
    self.assertEqual([r.name for r in seen], ["first", "", "last"])
    self.assertLen({r.source for r in seen}, 3)
    ours = [
      eqn.primitive.name.startswith("im2jax")
      for eqn in equations(program)
      if "conv_g" in eqn.primitive.name or "im2jax" in eqn.primitive.name
    ]
    self.assertEqual(ours, [True, False, False])

  def test_takes_numpy_arrays_as_settings_and_as_data(self):
    x, w = np.ones((1, 2, 8), np.float32), struct(4, 2, 3)
    (record,) = im2jax.explain(jax.lax.conv)(x, w, np.array([2]), "SAME")
    self.assertEqual(record.strides, (2,))
    self.assertLen(
      im2jax.explain(lambda x, w: jax.lax.conv(x.at[0].set(0), w, [1], "SAME"))(x, w), 1
    )

  def test_where_leaves_convolutions_to_xla(self):
    model = networks.mobilenet_v2
    explain = im2jax.explain(model.apply, where=lambda conv: conv.variant == "depthwise")
    report = explain(model.init(), struct(4, 224, 224, 3))
    self.assertLen(report, 52)
    self.assertEqual([r.schedule != "xla" for r in report], [r.groups > 1 for r in report])

  def test_names_are_the_scopes_without_the_transforms(self):
    convolve = make_case((8,), 3, channels=4, padding=1).lax()

    def model(x, w):
      with jax.named_scope("block_3"):
        x = jax.jit(jax.named_scope("Conv_0")(convolve))(x, w)
      return convolve(x, w).sum()

    operands = struct(2, 8, 4), struct(3, 4, 4)
    self.assertEqual([r.name for r in im2jax.explain(model)(*operands)], ["block_3/Conv_0", ""])
    names = {record.name for record in im2jax.explain(jax.grad(model))(*operands)}
    self.assertEqual(names, {"block_3/Conv_0", ""})

  def test_table_folds_identical_layers_and_adds_them_up(self):
    model = networks.mobilenet_v2
    report = im2jax.explain(model.apply)(model.init(), struct(4, 224, 224, 3))
    *rows, total = str(report).split("\n\n")[0].splitlines()[1:]
    self.assertLen(rows, 30)
    self.assertEqual(sum(int(row.split()[1]) for row in rows), 52)
    self.assertRegex(total, r"52 +total .* 2\.4 G$")
    self.assertIn(">blocks.2.*.project<", report._repr_html_())
    self.assertEqual({(r.milliseconds, r.xla_milliseconds) for r in report}, {(None, None)})

  def test_table_sets_measured_times_beside_xlas(self):
    (record,) = im2jax.explain(im2jax.conv)(struct(1, 8, 2), struct(3, 2, 4))
    timed = dataclasses.replace(record, name="<b>", milliseconds=1.5, xla_milliseconds=12.0, gain=8)
    report = im2jax.Report((timed, timed, record))
    self.assertRegex(
      str(report), r"0 +2 +<b> .* 1.50 +12.0 +8.0\n.* - +- +[\d.]+\n +3 +total +3.00 +24.0\n"
    )
    self.assertRegex(str(report), r"2 of 3 layers(.|\n)*8.0\s+times")
    self.assertNotIn("<b>", report._repr_html_())

  def test_a_loop_slows_laxs_gradients_and_so_raises_the_gain(self):
    layer = make_case((16, 16), 3, batch=8, channels=32, features=32, padding=1).lax()
    gradient = jax.grad(lambda x, w: (layer(x, w) ** 2).sum(), (0, 1))
    operands = struct(8, 16, 16, 32), struct(3, 3, 32, 32)
    alone = im2jax.explain(gradient)(*operands)
    looped = im2jax.explain(lambda x, w: jax.lax.map(lambda _: gradient(x, w), jnp.ones(5)))(
      *operands
    )
    self.assertCountEqual([r.is_kernel_gradient for r in looped], [False, False, True])
    self.assertEqual(alone[0].gain, looped[0].gain)
    self.assertTrue(all(a.gain > 3 * b.gain for a, b in zip(looped[1:], alone[1:], strict=True)))
    self.assertRegex(str(looped), r"dense grad(.|\n)*should run [\d.]+ times as fast as lax's\.$")

  def test_says_why_xlas_own_convolution_can_gain(self):
    layer = make_case((16, 16), 3, batch=8, channels=32, features=32, layout="first").lax()
    x, w, why = struct(8, 32, 16, 16), struct(32, 32, 3, 3), "An xla layer gains in a loop"

    def looped(x, w):
      return jax.lax.map(lambda _: layer(x, w), jnp.ones(5))

    with mock.patch.object(planning, "choose", return_value=Plan(Xla(), "")):
      self.assertIn(why, str(im2jax.explain(looped)(x, w)))
      self.assertNotIn(why, str(im2jax.explain(layer)(x, w)))

  def test_a_causal_depthwise_layer_that_pads_both_sides_has_laxs_slowest_gradient(self):
    def gain(padding):
      layer = make_case((256,), 4, batch=8, channels=1, features=1, groups=256, padding=padding)
      gradient = jax.grad(lambda w, x: layer.lax()(x, w).sum())
      *_, record = im2jax.explain(gradient)(struct(4, 1, 256), struct(8, 256, 256))
      self.assertTrue(record.is_kernel_gradient)
      return record.gain

    self.assertGreater(gain(3), 20 * gain(1))

  @parameterized.parameters(("cpu", "histogram"), ("cuda", "bisection"))
  def test_a_long_median_is_named_as_it_runs_on_the_platform(self, platform, method):
    median = functools.partial(im2jax.ndimage.median_filter, size=21)
    with mock.patch.object(primitives, "default_platform", lambda: platform):
      (record,) = im2jax.explain(median)(np.zeros((64, 64), np.uint8)).filters
    self.assertEqual(record.schedule, method)

  def test_what_stays_laxs_gains_nothing_and_symbolic_sizes_have_no_estimate(self):
    conv, w = functools.partial(jax.lax.conv, window_strides=[1], padding="SAME"), struct(4, 2, 3)
    (kept,) = im2jax.explain(conv, where=lambda _: False)(struct(1, 2, 8), w)
    (symbolic,) = im2jax.explain(conv)(struct(*jax.export.symbolic_shape("n"), 2, 8), w)
    self.assertEqual((kept.gain, symbolic.gain), (1, None))

  def test_large_temporaries_call_for_advice(self):
    model = networks.convnext_atto
    small, large = (
      " ".join(str(im2jax.explain(model.apply)(model.init(), struct(1, n, n, 3))).split())
      for n in (224, 2048)
    )
    self.assertNotRegex(small, "keep_memory|kernel gradient")
    self.assertEndsWith(large, "call im2jax.keep_memory() first, or use im2jax.tiled.")

  def test_table_fits_100_columns(self):
    explain = im2jax.explain(im2jax.conv)
    x, w = struct(2, 100, 100, 100, 30, 12345), struct(11, 12, 13, 14, 12345, 7)
    lines = str(explain(x, w, strides=(2, 3, 4, 5), dilation=(5, 4, 3, 2))).splitlines()
    self.assertIn("dense", lines[1])
    self.assertBetween(max(map(len, lines)), 90, 100)

  def test_html_keeps_file_names_as_text(self):
    scope = {"im2jax": im2jax}
    exec(compile("model = lambda x, w: im2jax.conv(x, w)", '<img src="x">.py', "exec"), scope)
    html = im2jax.explain(scope["model"])(struct(1, 8, 2), struct(3, 2, 4))._repr_html_()
    self.assertIn("&lt;img src=&quot;x&quot;&gt;.py:1", html)
    self.assertNotIn("<img", html)

  def test_column_bytes_cover_the_zero_points_corrections(self):
    x, w = struct(1, 32, 32, 1, dtype=jnp.uint8), struct(3, 3, 1, 8, dtype=jnp.int8)
    (record,) = im2jax.explain(im2jax.conv)(x, w, x_zero_point=3, strategy="full")
    self.assertEqual(record.column_bytes, 30 * 30 * 9 * 4)

  def test_says_what_is_copied_into_another_layout(self):
    def notes(layout, freezes=False):
      case = make_case((28, 28), 3, batch=4, channels=32, features=32, layout=layout)
      x, w = case.operands()
      serve = im2jax.freeze(lambda w, x: case.lax()(x, w), w)
      text = str(im2jax.explain(serve)(x) if freezes else im2jax.explain(case.lax())(x, w))
      return "copies a kernel" in text, "copies images" in text

    self.assertEqual(notes("first"), (True, True))
    self.assertEqual(notes("first", freezes=True), (False, True))
    self.assertEqual(notes("last"), (False, False))

  def test_does_not_advise_freezing_kernels_that_are_trained(self):
    case = make_case((28, 28), 3, batch=4, channels=32, features=32, layout="first")
    for argument, advises in ((0, True), (1, False)):
      gradient = jax.grad(lambda x, w: jnp.sum(case.lax()(x, w) ** 2), argument)
      self.assertEqual(
        "copies a kernel" in str(im2jax.explain(gradient)(*case.operands())), advises
      )

  def test_kernels_name_the_layers_that_share_a_scope(self):
    def model(weights, x):
      for w in weights.values():
        x = jax.named_scope("aten::convolution")(jax.lax.conv)(x, w, (1,), "VALID")
      return x

    names, x = ("encoder.0.weight", "decoder.head.weight"), struct(1, 2, 9)
    weights = {name: jnp.ones((2, 2, 3)) for name in names}
    for report in (
      im2jax.explain(model)(dict(sorted(weights.items())), x),
      im2jax.explain(im2jax.freeze(model, dict(sorted(weights.items()))))(x),
    ):
      self.assertRegex(str(report), r" decoder.head .*\n.* encoder.0 ")
      self.assertEqual({record.name for record in report}, {"aten::convolution"})

  def test_says_when_there_is_nothing(self):
    report = im2jax.explain(jnp.sin)(struct(3))
    self.assertEmpty(report)
    self.assertEqual(str(report), "No convolutions found.")


if __name__ == "__main__":
  absltest.main()
