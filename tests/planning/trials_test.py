"""Which candidates the trials drop. The clock is made up, so nothing depends on a timing."""

import contextlib
import dataclasses
import io
import itertools
import time
from unittest import mock

from absl.testing import absltest, parameterized
import jax
import jax.numpy as jnp
import numpy as np

from im2jax._src.planning.tuning import trials
from im2jax._src.planning.tuning.task import Sample, Task


def out_of_memory(x):
  def fail(x):
    raise MemoryError

  return jax.pure_callback(fail, x, x)


def failing(x):
  raise NotImplementedError("no kernel")


# Each doubles its operand, or claims to.
FUNCTIONS = {
  "default": lambda x: 2 * x,
  "same": lambda x: 2 * x,
  "right": lambda x: x + x,
  "wrong": lambda x: (2 * x).at[-1].add(1),
  "nearly": lambda x: 2.002 * x,
  "failing": failing,
  "out_of_memory": out_of_memory,
  "greedy": lambda x: 2 * x + 0 * jnp.sort(jnp.tile(x, 64))[0],
}


def sample(size, share, dtype):
  def run(name, x):
    return FUNCTIONS[name](x)

  return Sample([jax.ShapeDtypeStruct((size,), dtype)], run, share)


def hold(*names, rival_seconds=0.001, dtype=np.float32, **changes):
  """The default takes 10 ms for the sample's 64 elements, and any rival `rival_seconds`."""
  task = Task(names, sample(64, 0.5, dtype), 1024, baseline=names[0])
  timed = []

  def seconds(executable, operands):
    timed.append((executable, operands[0].size))
    return (0.01 if executable is timed[0][0] else rival_seconds) * operands[0].size / 64

  with mock.patch.object(trials, "_seconds", seconds):
    outcome, results = trials.measure(dataclasses.replace(task, **changes), jax.devices()[0])
  return outcome, results, [size for executable, size in timed if executable is not timed[0][0]]


class TrialsTest(parameterized.TestCase):
  def test_a_rival_with_the_defaults_program_is_not_raced(self):
    with mock.patch.object(trials, "race", wraps=trials.race) as race:
      hold("default", "same", "right")
    self.assertEqual([*race.call_args.args[0]], ["default", "right"])

  def test_a_faster_rival_wins_and_times_are_scaled_to_the_whole(self):
    outcome, _, _ = hold("default", "right")
    self.assertEqual(dataclasses.astuple(outcome), ("right", 2.0, 20.0))

  @parameterized.parameters(
    ("wrong", np.float32, "differs"),
    ("wrong", np.int32, "differs"),
    ("nearly", np.float32, "differs"),
    ("failing", np.float32, "no kernel"),
    ("out_of_memory", np.float32, "out of memory"),
    ("greedy", np.float32, "temporaries"),
  )
  def test_a_faulty_rival_is_dropped_however_fast(self, name, dtype, fault):
    outcome, results, _ = hold("default", name, dtype=dtype)
    self.assertEqual(outcome.winner, "default")
    self.assertIn(fault, results[name])

  def test_a_baseline_that_is_no_candidate_runs_on_its_own_sample_and_cannot_win(self):
    outcome, _, sizes = hold("default", baseline="wrong", baseline_sample=sample(2, 1 / 64, "f"))
    self.assertEqual((dataclasses.astuple(outcome), set(sizes)), (("default", 20.0, 2.0), {2}))

  def test_nothing_compiles_during_the_race(self):
    compile_program, compiled, race = jax.stages.Lowered.compile, [], trials.race

    def slowly(lowered):
      time.sleep(0.3 * ("2xf32" in lowered.as_text()))  # The baseline's.
      compiled.append(compile_program(lowered))
      return compiled[-1]

    def counting(*args):
      self.assertLen(compiled, 3)
      return race(*args)

    with mock.patch.object(jax.stages.Lowered, "compile", slowly):
      self.enter_context(mock.patch.object(trials, "race", counting))
      hold("default", "right", baseline="wrong", baseline_sample=sample(2, 1 / 64, "f"))

  def test_one_program_is_timed_once(self):
    outcome, _, sizes = hold("default", "same", baseline="same")
    self.assertEqual((dataclasses.astuple(outcome), sizes), (("default", 20.0, 20.0), []))

  def test_a_default_that_cannot_run_stays_unmeasured(self):
    outcome, _, _ = hold("failing", "right")
    self.assertEqual(dataclasses.astuple(outcome), ("failing", None, None))

  def test_past_the_deadline_only_the_default_and_the_baseline_run(self):
    with mock.patch.object(trials.time, "perf_counter", itertools.count(step=100).__next__):
      outcome, results, _ = hold("default", "nearly", "right", baseline="right")
    self.assertEqual(dataclasses.astuple(outcome), ("right", 2.0, 2.0))
    self.assertEqual(results["nearly"], "out of time")

  @parameterized.parameters(True, False)
  def test_shows_progress_on_a_terminal_only(self, is_terminal):
    with contextlib.redirect_stderr(io.StringIO()) as errors:
      errors.isatty = lambda: is_terminal
      hold("default", "right")
    self.assertEqual("im2jax: timing 64" in errors.getvalue(), is_terminal)

  def test_an_accelerator_gets_several_calls_before_each_wait(self):
    executable, operand = mock.Mock(return_value=None), mock.Mock()
    operand.device.platform = "gpu"
    with mock.patch.object(jax, "block_until_ready") as wait:
      trials._seconds(executable, [operand])
    self.assertGreater(executable.call_count, wait.call_count)

  def test_needs_no_stderr(self):
    with contextlib.redirect_stderr(None):
      self.assertEqual(hold("default", "right")[0].winner, "right")


if __name__ == "__main__":
  absltest.main()
