"""The benchmark's cases and checks. Nothing here depends on a timing."""

import pathlib
import tempfile

from absl.testing import absltest, parameterized
import jax
import numpy as np

from benchmarks import cases, layers, networks, report, timing


class BenchmarksTest(parameterized.TestCase):
  @parameterized.parameters(
    (networks.mobilenet_v2, 3_504_872),
    (networks.convnext_atto, 3_695_520),
    (networks.resnet18, 11_689_512),
  )
  def test_network_has_its_published_size(self, network, count):
    params = network.init()
    self.assertEqual(sum(p.size for name, p in params.items() if "running" not in name), count)

  def test_sweep_is_seeded_and_valid(self):
    sweep = list(layers.sweep(6, seed=1))
    self.assertEqual(sweep, list(layers.sweep(6, seed=1)))
    for layer in sweep:
      case = cases.layer_case(layer)
      self.assertTrue(all(y.size for y in jax.tree.leaves(jax.eval_shape(case.fn, *case.args))))

  @parameterized.parameters(1.001, np.nan)
  def test_check_refuses_a_wrong_result(self, wrong):
    def constant(value):
      return timing.Contender(lambda: np.full(3, value), lambda y: [np.ones(2), y])

    timing.check({"lax": constant(1.0), "ours": constant(1.00001)}, 1e-4)
    with self.assertRaisesRegex(AssertionError, "ours differs from lax"):
      timing.check({"lax": constant(1.0), "ours": constant(wrong)}, 1e-4)

  def test_report(self):
    results = [
      report.Result("a", "dense", {"lax": 0.004, "im2col": 0.002}, {}, {}),
      report.Result("b", "dense", {"lax": 0.008, "im2col": 0.001, "torch": 0.002}, {}, {}),
    ]
    self.assertRegex(report.table(results), r"\| b +\| 8.00 \| +1.00 \| +2.00 \| +8.00 \| +2.00 \|")
    self.assertRegex(report.summary(results), r"all \(2\) +\| +4.00 \(2.00\)")
    with tempfile.TemporaryDirectory() as folder:
      path = pathlib.Path(folder, "chart.png")
      report.chart(results, "a machine", path)
      self.assertStartsWith(path.read_bytes(), b"\x89PNG")


if __name__ == "__main__":
  absltest.main()
