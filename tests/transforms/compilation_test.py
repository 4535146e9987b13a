"""What is compiled, and what a later process finds in JAX's persistent cache."""

import json
import tempfile

from absl.testing import absltest
import jax
import jax.numpy as jnp
import pytest

import im2jax
from tests.support.processes import finish, start_python

SERVE_AND_TRAIN = """
import collections, json, jax, im2jax
from benchmarks.random_networks import RandomNetwork

events = collections.Counter()
jax.monitoring.register_event_listener(lambda name, **_: events.update([name.split("/")[-1]]))
network = RandomNetwork((0, 15))
for network.trains in (False, True):
  case = network.case()
  jax.jit(im2jax.rewrite(case.fn))(*case.args)
  im2jax.freeze(case.fn, case.args[0], fast_math=True)(case.args[1])
print(json.dumps([events["cache_misses"], events["cache_hits"]]))
"""


class CompilationTest(absltest.TestCase):
  @pytest.mark.slow
  def test_a_second_process_compiles_nothing(self):
    settings = dict(
      JAX_COMPILATION_CACHE_DIR=self.enter_context(tempfile.TemporaryDirectory()),
      JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
    )
    (compiled, _), (again, found) = (
      json.loads(finish(start_python(SERVE_AND_TRAIN, PYTHONHASHSEED=seed, **settings))[0])
      for seed in ("1", "2")
    )
    self.assertGreater(compiled, 3)
    self.assertEqual((again, found), (0, compiled))

  def test_freeze_copies_its_constants_without_compiling(self):
    constants = [jnp.ones((size, 131)) for size in range(1, 5)]
    with jax.log_compiles(), self.assertNoLogs("jax"):
      im2jax.freeze(lambda constants, x: x, constants)


if __name__ == "__main__":
  absltest.main()
