"""`im2jax.ndimage` against a long seeded sweep, and against the tests that SciPy ships."""

import pathlib
import re
import subprocess
import sys

from absl.testing import absltest, parameterized

from tests.support import binary
from tests.support.filters import FILTERS, assert_matches_scipy, random_call


class NdimageTest(parameterized.TestCase):
  @parameterized.parameters(*FILTERS)
  def test_random_arguments(self, name):
    for seed in range(2, 14):
      assert_matches_scipy(name, *random_call(name, seed))

  @parameterized.parameters(*binary.NAMES)
  def test_random_binary_morphology(self, name):
    for seed in range(2, 14):
      binary.assert_matches_scipy(name, seed)

  @parameterized.parameters(range(4, 20))
  def test_random_distances(self, seed):
    binary.assert_distances_match(seed)

  # Those of interpolation are 800 like cases, each of which compiles.
  @parameterized.parameters(
    ("filters", 1, 1000), ("morphology", 1, 1000), ("interpolation", 7, 100)
  )
  def test_scipys_own_tests(self, name, every, at_least):
    options = [
      "-q",
      f"--every={every}",
      "-rs",
      "-p",
      "tests.support.scipy_plugin",
      "-p",
      "no:cacheprovider",
      "-c",
      "/dev/null",
    ]
    command = [
      sys.executable,
      "-m",
      "pytest",
      *options,
      "--pyargs",
      f"scipy.ndimage.tests.test_{name}",
    ]
    done = subprocess.run(
      command, cwd=pathlib.Path(__file__).parents[2], capture_output=True, text=True
    )
    self.assertEqual(done.returncode, 0, done.stdout[-8000:])
    self.assertGreater(int(re.search(r"(\d+) passed", done.stdout)[1]), at_least)


if __name__ == "__main__":
  absltest.main()
