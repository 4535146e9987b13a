"""Reads the optimized HLO, to see that XLA:CPU still honours the hint against fusion."""

import re
from unittest import mock

from absl.testing import absltest, parameterized
import jax

import im2jax
from im2jax._src.conv import planning
from im2jax._src.conv.schedules.gathered_taps import GatheredTaps
from im2jax._src.conv.schedules.tiles import Tiles
from im2jax._src.planning.plan import Plan
from tests.support.cases import make_case
from tests.support.problems import problem_of, run_all

CASE = make_case((12, 10), 3, channels=16, features=8, padding=1)


def gather_results(case):
  """The shape that each fused computation with a gather in it loops over."""
  text = run_all(problem_of(case), [Tiles()]).lower(*case.operands()).compile().as_text()
  gathers = [body for body in text.split("\n\n") if " gather(" in body]
  return [re.search(r"ROOT \S+ = f32\[(.*?)\]", body)[1] for body in gathers]


class FusionTest(parameterized.TestCase):
  def test_a_gather_is_not_fused_with_the_reshape_after_it(self):
    # Rows, taps and channels. Fused with the reshape, it would be 240,144 and copy scalars.
    self.assertEqual(gather_results(CASE), ["240,9,16"])

  @parameterized.parameters(False, True)
  def test_a_costly_activation_is_computed_once_and_not_for_each_tap(self, in_network):
    dense = make_case((40, 40), 1, channels=8, features=32)
    strided = make_case((40, 40), 3, groups=32, channels=1, features=1, stride=2, padding=1)
    (x, v), (y, w) = dense.operands(), strided.operands()

    def model(x, y):
      return strided.lax()(jax.nn.mish(dense.lax()(x, v) if in_network else y), w)

    def choose(problem, _):
      return Plan(GatheredTaps() if problem.geometry.groups > 1 else Tiles(), "")

    with mock.patch.object(planning, "choose", choose):
      text = jax.jit(im2jax.rewrite(model)).lower(x, y).compile().as_text()
    self.assertGreaterEqual(text.count(" gather("), 9)
    self.assertFalse(
      [body for body in text.split("\n\n") if " gather(" in body and "tanh(" in body]
    )


if __name__ == "__main__":
  absltest.main()
