"""Holds every candidate to its workspace, for gradients and under a small limit too."""

from absl.testing import absltest, parameterized
import numpy as np

from tests.support.problems import (
  MEMORY_CASES,
  assert_memory_is_bounded,
  gradient_cases,
  problem_of,
)


class MemoryTest(parameterized.TestCase):
  @parameterized.product(name=list(MEMORY_CASES), part=[0, 1, 2], limit=[2**20, 2**30])
  def test_temporaries(self, name, part, limit):
    case, dtype = MEMORY_CASES[name]
    case = (case, *gradient_cases(case))[part]
    problem = problem_of(case, np.dtype(dtype), max_column_bytes=limit, fast_math=True)
    assert_memory_is_bounded(problem)


if __name__ == "__main__":
  absltest.main()
