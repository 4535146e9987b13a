"""PyTorch's side of the benchmark computes what lax's does."""

from absl.testing import absltest, parameterized

from benchmarks import cases, timing
from benchmarks.layers import Layer
from tests.support.conformance import require


class RivalsTest(parameterized.TestCase):
  @parameterized.product(groups=(1, 3), channels_first=(False, True), mode=("forward", "train"))
  def test_a_transposed_layer(self, groups, channels_first, mode):
    form = dict(groups=groups, transposed=True, channels_first=channels_first, mode=mode)
    layer = Layer("", "", (2, 9, 6), 12, (5,), stride=2, **form)
    case = cases.layer_case(layer)
    theirs = require("benchmarks.pytorch").layer_contender(layer, *case.args)
    timing.check({"lax": timing.compiled(case.fn, *case.args), "torch": theirs}, 1e-5)


if __name__ == "__main__":
  absltest.main()
