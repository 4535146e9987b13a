"""The race, between runners whose times are made up."""

from absl.testing import absltest, parameterized
import numpy as np

from im2jax._src.planning.tuning.trials import race


def runners(seed, noise, calls=None, **seconds):
  rng = np.random.default_rng(seed)

  def runner(name):
    def run():
      if calls is not None:
        calls.append(name)
      interrupted = 4 if noise and rng.random() < 0.05 else 1
      return seconds[name] * rng.lognormal(0, noise) * interrupted

    return run

  return {name: runner(name) for name in seconds}


class RaceTest(parameterized.TestCase):
  def share_of_wins(self, rival, noise):
    races = (race(runners(seed, noise, a=0.005, b=rival, c=0.007), "a") for seed in range(200))
    return np.mean([winner == "b" for winner, _ in races])

  def test_a_clear_gain_wins_through_noise(self):
    self.assertGreater(self.share_of_wins(0.004, noise=0.08), 0.97)

  def test_noise_alone_seldom_beats_the_default(self):
    self.assertLess(self.share_of_wins(0.005, noise=0.08), 0.1)

  def test_a_steady_but_tiny_gain_does_not_win(self):
    self.assertEqual(self.share_of_wins(0.00495, noise=0), 0)

  def test_a_slow_runner_runs_once(self):
    calls = []
    winner, seconds = race(runners(0, 0, calls, a=0.01, b=0.9), "a")
    self.assertEqual((winner, seconds, calls.count("b")), ("a", dict(a=0.01, b=0.9), 1))

  def test_slow_equals_stop_early(self):
    calls = []
    race(runners(0, 0, calls, a=1.0, b=1.0), "a")
    self.assertLen(calls, 6)


if __name__ == "__main__":
  absltest.main()
