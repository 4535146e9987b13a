"""`tiled` and `stream` against the whole function, on seeded random programs."""

from absl.testing import absltest, parameterized
import pytest

from tests.support.strip_programs import assert_stream_matches, assert_tiled_matches


class RandomTest(parameterized.TestCase):
  @parameterized.parameters(range(8))
  def test_tiled(self, seed):
    self.assertTrue(assert_tiled_matches(seed, length=29 + seed, strip=1 + seed % 4))

  @pytest.mark.slow
  def test_tiled_at_every_short_length(self):
    in_strips = [assert_tiled_matches(11, length, strip=3) for length in range(1, 10)]
    self.assertEqual((in_strips[0], in_strips[-1]), (False, True))

  @parameterized.parameters(100, 102)
  @pytest.mark.slow
  def test_gradients(self, seed):
    self.assertTrue(assert_tiled_matches(seed, length=31, strip=2, with_gradients=True))

  @parameterized.parameters(4, 5, 9)
  def test_stream(self, seed):
    assert_stream_matches(seed, lengths=[1 + seed % 4, 29])


if __name__ == "__main__":
  absltest.main()
