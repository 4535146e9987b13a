"""The benchmark's cases and checks. Nothing here depends on a timing."""

import pathlib
import tempfile

from absl.testing import absltest, parameterized
import jax
import numpy as np
import pytest

from benchmarks import (
  cases,
  chart,
  cores,
  docs,
  equinox_network,
  networks,
  report,
  results,
  sweep,
  timing,
)
from tests.support.processes import finish, start_python


class BenchmarksTest(parameterized.TestCase):
  @parameterized.parameters(
    (networks.mobilenet_v2, 3_504_872),
    (networks.convnext_atto, 3_695_520),
    (networks.resnet18, 11_689_512),
    (networks.resnet50, 25_557_032),
  )
  def test_network_has_its_published_size(self, network, count):
    params = network.init()
    self.assertEqual(sum(p.size for name, p in params.items() if "running" not in name), count)

  @parameterized.parameters(
    (networks.convnext_atto, networks.NETWORKS[3]),
    (networks.resnet18, networks.NETWORKS[5]),
    (networks.mobilenet_v2, equinox_network.mobilenet_v2),
  )
  @pytest.mark.slow
  def test_channels_first_network_is_the_same_network(self, last, first):
    images = np.random.default_rng(0).normal(size=(1, 32, 32, 3)).astype(np.float32)
    actual = jax.jit(first.apply)(first.init(), np.moveaxis(images, -1, 1))
    np.testing.assert_allclose(actual, jax.jit(last.apply)(last.init(), images), atol=1e-4)

  def test_sweep_is_seeded_and_valid(self):
    layers = list(sweep.sweep(6, seed=1))
    self.assertEqual(layers, list(sweep.sweep(6, seed=1)))
    for layer in layers:
      case = cases.layer_case(layer)
      self.assertTrue(all(y.size for y in jax.tree.leaves(jax.eval_shape(case.fn, *case.args))))

  @parameterized.parameters(1.001, np.nan)
  def test_check_refuses_a_wrong_result(self, wrong):
    def constant(value):
      return timing.Contender(lambda: np.full(3, value), lambda y: [np.ones(2), y])

    timing.check({"lax": constant(1.0), "ours": constant(1.00001)}, 1e-4)
    with self.assertRaisesRegex(AssertionError, "ours differs from lax"):
      timing.check({"lax": constant(1.0), "ours": constant(wrong)}, 1e-4)
    exact = lambda: [np.ones(2), np.ones(3)]  # noqa: E731
    timing.check({"lax": constant(wrong), "ours": constant(1.0)}, 1e-4, exact)
    with self.assertRaisesRegex(AssertionError, "ours differs from lax"):
      timing.check({"lax": constant(1.0), "ours": constant(wrong)}, 1e-4, exact)

  @pytest.mark.slow
  def test_no_import_starts_a_thread_before_keep_memory_on_a_new_machine(self):
    code = "import benchmarks.run, im2jax; im2jax.keep_memory()"
    with tempfile.TemporaryDirectory() as empty:
      self.assertNotIn("too late", finish(start_python(code, MPLCONFIGDIR=empty))[1])

  @parameterized.named_parameters(("_readme", docs.README), ("_performance", docs.PAGE))
  def test_the_manual_shows_the_recorded_results(self, path):
    page, runs = path.read_text("utf-8"), results.load(results.RECORDED)
    self.assertEqual(docs.filled(page, runs), page, "Run: python -m benchmarks.docs")
    runs["oldest kept"].suites["programs"][0].seconds["lax"] *= 2
    self.assertNotEqual(docs.filled(page, runs), page)

  def test_a_prediction_divides_each_operation_by_its_threads(self):
    runs = {"pad_fusion": [1.0], "add_fusion": [1.0] * 2, "ynn_fusion": [1.0], "copy": [1.0]}
    seconds = cores.predicted(runs, {"pad_fusion": 2, "add_fusion": 16}, 16, library_threads=2)
    self.assertEqual(seconds, 1 / 4 + 2 / 16 + 1 / 2 + 1)

  def test_report(self):
    measured = [
      results.Result("a", "dense", {"lax": 0.004, "auto": 0.002}, {}, {}),
      results.Result("b", "dense", {"lax": 0.008, "auto": 0.004, "torch": 0.002}, {}, {}),
      results.Result("c", "dense", {"lax": 0.016, "auto": 0.001}, {}, {}),
    ]
    self.assertRegex(report.table(measured), r"\| b +\| 8.00 \| +4.00 \| +2.00 \| +2.00 \|")
    self.assertRegex(report.summary(measured), r"all \(3\) +\| +4.00 / 2.00 / 2.00")
    with tempfile.TemporaryDirectory() as folder:
      path, runs = pathlib.Path(folder, "file.png"), {"a": results.Run("b", {"layers": measured})}
      chart.draw(measured, "a machine", path)
      self.assertStartsWith(path.read_bytes(), b"\x89PNG")
      results.save(runs, path)
      self.assertEqual(results.load(path), runs)


if __name__ == "__main__":
  absltest.main()
