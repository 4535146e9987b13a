"""A long seeded sweep of geometries and shardings, against lax's numbers and traffic."""

from absl.testing import absltest, parameterized

from tests.support import sharding


class ShardingSweepTest(parameterized.TestCase):
  @parameterized.parameters(range(5, 65))
  def test_random_program(self, seed):
    sharding.assert_sends_little(sharding.random_program(seed))


if __name__ == "__main__":
  absltest.main()
