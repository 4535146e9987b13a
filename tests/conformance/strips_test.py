"""The long sweeps of `tiled` and `stream`."""

from absl.testing import absltest, parameterized

from tests.support.strip_programs import assert_stream_matches, assert_tiled_matches


class StripsTest(parameterized.TestCase):
  @parameterized.parameters(range(8, 68))
  def test_tiled(self, seed):
    length = 1 + 7 * seed % 41
    in_strips = assert_tiled_matches(seed, length, strip=1 + seed % 5)
    self.assertTrue(in_strips or length < 19)

  @parameterized.parameters(range(103, 111))
  def test_gradients(self, seed):
    self.assertTrue(assert_tiled_matches(seed, 19 + seed % 7, 1 + seed % 3, with_gradients=True))

  @parameterized.parameters(range(10, 26))
  def test_stream(self, seed):
    assert_stream_matches(seed, [1 + seed % 7, 20 + seed % 13])

  def test_stream_at_every_short_length(self):
    assert_stream_matches(13, range(1, 14))


if __name__ == "__main__":
  absltest.main()
