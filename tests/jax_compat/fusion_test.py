"""Reads the optimized HLO, to see that XLA:CPU still honours the hint against fusion."""

import re

from absl.testing import absltest

from im2jax._src.ops.convolution.schedules.tiles import Tiles
from tests.support.cases import make_case
from tests.support.problems import problem_of, run_all

CASE = make_case((12, 10), 3, channels=16, features=8, padding=1)


def gather_results(case):
  """The shape that each fused computation with a gather in it loops over."""
  text = run_all(problem_of(case), [Tiles()]).lower(*case.operands()).compile().as_text()
  gathers = [body for body in text.split("\n\n") if " gather(" in body]
  return [re.search(r"ROOT \S+ = f32\[(.*?)\]", body)[1] for body in gathers]


class FusionTest(absltest.TestCase):
  def test_a_gather_is_not_fused_with_the_reshape_after_it(self):
    # Rows, taps and channels. Fused with the reshape, it would be 240,144 and copy scalars.
    self.assertEqual(gather_results(CASE), ["240,9,16"])


if __name__ == "__main__":
  absltest.main()
