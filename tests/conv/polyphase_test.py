"""Rational resampling: against the definition and SciPy, with code that does not grow."""

from absl.testing import absltest, parameterized
import jax
from jax import lax
import numpy as np
import pytest
from scipy import signal

import im2jax
from im2jax._src.conv.schedules.polyphase import Polyphase, PolyphaseSums
from tests.support.cases import make_case
from tests.support.problems import assert_schedules_match, gradient_cases, problem_of, run_all


def upfirdn(x, taps, up, down):
  sides = [(len(taps) - 1,) * 2]
  return lax.conv_general_dilated(x[None, None], taps[None, None, ::-1], (down,), sides, (up,))[
    0, 0
  ]


class PolyphaseTest(parameterized.TestCase):
  @parameterized.parameters(range(10))
  @pytest.mark.slow
  def test_random_geometry_and_its_gradients(self, seed):
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 2

    def draw(low, high):
      return tuple(map(int, rng.integers(low, high, rank)))

    counts = dict(
      zip(("channels", "features", "groups"), map(int, rng.integers(1, 4, 3)), strict=True)
    )
    steps = dict(holes=draw(2, 9), stride=draw(1, 8), dilation=draw(1, 3))
    padding = [*zip(draw(-2, 9), draw(8, 14), strict=True)]
    case = make_case(draw(4, 9), draw(1, 9), **counts, **steps, padding=padding)
    forward = [Polyphase(), Polyphase(is_fused=True)]
    for part, chosen in zip(
      (case, *gradient_cases(case)), (forward, forward, [PolyphaseSums()]), strict=True
    ):
      assert_schedules_match(part, problem_of(part), chosen)

  def test_a_nan_in_any_pixel_reaches_only_what_reads_it(self):
    layer = make_case((7,), 8, batch=1, channels=1, features=1, holes=5, stride=3, padding=[(1, 0)])
    forward = [Polyphase(), Polyphase(is_fused=True)]
    for case, chosen in ((layer, forward), (gradient_cases(layer)[1], [PolyphaseSums()])):
      run, (pixels, w) = run_all(problem_of(case), chosen), case.operands()
      for i in range(pixels.size):
        x = pixels.copy()
        x.flat[i] = np.nan
        for y in run(x, w):
          np.testing.assert_array_equal(y, case.expected(x, w), f"pixel {i}")

  @parameterized.parameters((160, 147), (147, 160), (80, 441), (37, 35))
  def test_audio_rates_through_rewrite(self, up, down):
    rng = np.random.default_rng(0)
    x, taps = (np.float32(rng.integers(-4, 5, n)) for n in (20000, 20 * max(up, down) + 1))

    def fn(x, taps):
      return upfirdn(x, taps, up, down)

    np.testing.assert_array_equal(
      jax.jit(im2jax.rewrite(fn))(x, taps), signal.upfirdn(taps, x, up, down)
    )
    report = im2jax.explain(jax.value_and_grad(lambda *args: fn(*args).sum(), (0, 1)))(x, taps)
    self.assertCountEqual([r.schedule for r in report], ["polyphase"] * 2 + ["polyphase sums"])

  @parameterized.parameters(
    (dict(), dict(max_column_bytes=64)),
    (dict(), dict(devices=4)),
    (dict(channels=33), dict()),
    (dict(window=2**23, padding=2**22), dict(max_column_bytes=2**40)),
  )
  def test_what_it_cannot_hold_is_not_legal(self, changes, options):
    layer = dict(sizes=(9,), window=7, holes=5, stride=3)
    self.assertTrue(Polyphase(is_fused=True).supports(problem_of(make_case(**layer))))
    problem = problem_of(make_case(**layer | changes), **options)
    self.assertFalse(Polyphase(is_fused=True).supports(problem))

  def test_code_does_not_grow_with_the_phases(self):
    def lines(up):
      case = make_case((40 * up,), 20 * up, channels=1, features=1, holes=up, stride=up - 1)
      problem = problem_of(case)
      jaxpr = jax.make_jaxpr(lambda x, w: Polyphase(True).run(problem, x, w))(
        *problem.operand_types
      )
      return len(str(jaxpr).splitlines())

    self.assertLess(lines(640), 1.5 * lines(10))


if __name__ == "__main__":
  absltest.main()
