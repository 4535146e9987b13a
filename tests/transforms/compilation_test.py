"""What is compiled, and what a later process finds in JAX's persistent cache."""

import json
import tempfile
from unittest import mock

from absl.testing import absltest
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import im2jax
from im2jax._src.jax_compat import jaxprs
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

  def test_a_repeated_call_of_a_frozen_function_skips_the_search_for_its_program(self):
    serve = im2jax.freeze(lambda w, x: jnp.convolve(x, w / w.sum(), "valid"), jnp.ones(2))
    signals = np.float32([0, 2]), jnp.arange(3.0), jax.device_put(np.ones(2), jax.devices()[0])
    first = [serve(x).tolist() for x in signals]
    with mock.patch.object(jaxprs, "current_settings", side_effect=AssertionError):
      self.assertEqual([serve(x).tolist() for x in signals], first)
    self.assertEqual(first, [[1], [0.5, 1.5], [1]])

  def test_a_repeated_call_of_a_frozen_function_follows_jaxs_settings(self):
    serve, x = im2jax.freeze(lambda w, x: x * w + jnp.zeros(2), np.float32(2)), np.ones(2, "f4")
    for is_wide in (False, False, True, True, False):
      with jax.enable_x64(is_wide):
        self.assertEqual(serve(x).dtype, np.float64 if is_wide else np.float32)
    with jax.disable_jit():
      np.testing.assert_array_equal(serve(x), [2, 2])

  def test_a_repeated_call_of_a_frozen_function_follows_weak_types_and_names(self):
    serve = im2jax.freeze(lambda w, x=1, y=0: w * x + y, jnp.ones((), jnp.float16))
    weak, strong = jnp.asarray(3.0), jnp.float32(3)
    for _ in range(2):
      self.assertEqual([serve(v).dtype for v in (weak, strong)], [np.float16, np.float32])
      self.assertEqual([serve(x=strong), serve(y=strong)], [3, 4])


if __name__ == "__main__":
  absltest.main()
