"""How planning counts the cores, and what it does with more of them or with another processor."""

import json
import math
import os
from unittest import mock

from absl.testing import absltest, parameterized
import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pytest

from benchmarks.fit import draws, timings
import im2jax
from im2jax._src import target
from im2jax._src.conv import planning, xla_cost
from im2jax._src.conv.schedules.xla import Xla
from im2jax._src.planning import cost, planner
from im2jax._src.target import Target
from tests.support.cases import make_case
from tests.support.machines import as_on
from tests.support.problems import problem_of
from tests.support.processes import finish, start_python

PARTITIONS = r"""
import json, math, os, re
import jax, numpy as np, im2jax
from im2jax._src.conv.schedules import gathered_taps, tap_sums, taps
from im2jax._src.planning.tuning import devices
from tests.support.cases import make_case
from tests.support.problems import gradient_cases, problem_of

def partitions(fn, *operands, expected=None):
  compiled = jax.jit(fn).lower(*operands).compile()
  if expected:
    np.testing.assert_array_equal(compiled(*operands), jax.jit(expected)(*operands))
  found = re.findall(r'outer_dimension_partitions":\[(.*?)\]', compiled.as_text())
  return max(math.prod(map(int, re.findall(r"\d+", counts))) for counts in found)

def threads(schedule, window, dtype="float32"):
  case = make_case((48, 48), window, batch=4, groups=96, channels=1, features=1, padding=1)
  case = gradient_cases(case)[1] if schedule.name == "tap sums" else case
  problem, (x, w) = problem_of(case, dtype), case.operands(np.dtype(dtype))
  if dtype == "float32":
    x.flat[[5, 999]] = np.nan, np.inf
  definition = lambda *_: case.expected(x, w).astype(dtype)
  return partitions(lambda x, w: schedule.run(problem, x, w), x, w, expected=definition)

counts = [threads(taps.Taps(), n) for n in (3, 7)] + [threads(gathered_taps.GatheredTaps(), 3)]
counts += [threads(taps.Taps(), 3, "int32"), threads(taps.Taps(), 3, "complex64")]
counts += [threads(tap_sums.TapSums(), 3)]
image = np.ones((64, 64, 64, 64), np.float32)
moves = (lambda x: jax.numpy.pad(x, 1), lambda x: x.T, lambda x: x[np.arange(64) // 2])
moved = max(partitions(move, image) for move in moves)
print(json.dumps([devices.describe(jax.devices()[0])["cores"], min(counts), moved]))
"""

PLANS = """
import os, jax, numpy as np, im2jax

before = dict(os.environ)
im2jax.conv(np.ones((1, 9, 3)), np.ones((3, 3, 2)))
print("KMP_INIT_AT_FORK" in os.environ.keys() - before.keys())
"""


class CoresTest(parameterized.TestCase):
  @parameterized.parameters(
    ({}, 64, 64),
    ({}, 2, 2),
    (dict(NPROC="8"), 64, 8),
    (dict(PJRT_NPROC=" 4 ", NPROC="8"), 64, 4),
    (dict(PJRT_NPROC="many", NPROC="8"), 64, 8),
    (dict(PJRT_NPROC="0"), 64, 1),
  )
  def test_they_are_counted_as_xla_uses_them(self, environment, quota, cores):
    with (
      mock.patch.dict(os.environ, environment),
      mock.patch.object(os, "cpu_count", lambda: 64),
      mock.patch.object(os, "sched_getaffinity", lambda _: range(64), create=True),
      mock.patch.object(joblib, "cpu_count", lambda: quota),
    ):
      self.assertEqual(target.this_machine.__wrapped__().cores, cores)

  def test_counting_leaves_the_environment_as_it_is(self):
    with mock.patch.dict(os.environ):
      os.environ.pop("KMP_INIT_AT_FORK", None)
      self.assertEqual(finish(start_python(PLANS))[0], "False\n")

  @pytest.mark.slow
  def test_a_sum_of_taps_gets_most_of_16_cores_and_no_fewer_of_64_but_a_move_is_capped(self):
    processes = [start_python(PARTITIONS, PJRT_NPROC=cores) for cores in ("16", "64")]
    (few, of_few, _), (many, of_many, moved) = (json.loads(finish(p)[0]) for p in processes)
    self.assertEqual((few, many), (16, 64))
    self.assertBetween(of_few, 12, of_many)
    # JAX 0.10 takes the root of the real cores, and later ones that of the pool.
    self.assertLessEqual(moved, math.ceil(math.sqrt(max(64, os.cpu_count()))))

  def test_more_cores_change_a_choice_only_for_one_that_gains_more_than_it_loses_on_two(self):
    for index in range(40):
      problem = draws.problem(9, index)
      catalog, changed = timings.Timing(0, problem, None, 0, 2).catalog, {}
      for cores in (2, 16):
        assumed = cost.assuming(problem, target.Machine(cores))
        changed[cores] = assumed, planner.choose(catalog, assumed, "auto").schedule
      (on_two, before), (on_many, after) = changed.values()
      gains = [cost._estimate(before, p) / cost._estimate(after, p) for p in (on_two, on_many)]
      self.assertGreater(math.prod(gains), cost.margin(target.Machine()) ** -2, problem)

  @parameterized.parameters((2, False), (4, True))
  def test_two_cores_get_no_hint(self, cores, has_hint):
    case = make_case((56, 56), 7, groups=96, channels=1, features=1)
    with as_on(cores=cores):
      jax.clear_caches()
      text = jax.jit(case.ours()).lower(*case.operands()).as_text()
    jax.clear_caches()
    self.assertEqual("reduce_precision" in text, has_hint)

  @parameterized.parameters(
    make_case((64, 64), 1, batch=8, groups=2, channels=256, features=64),
    make_case((56, 56), 3, batch=8, channels=64, features=64, padding=1),
  )
  def test_a_kernel_on_one_thread_gets_no_layer_from_many_cores(self, case):
    self.enter_context(mock.patch.object(xla_cost, "_NEWER", (99,)))
    with as_on(cores=2):
      on_two = cost.seconds(Xla(), problem_of(case))
    for cores in (8, 16, 64):
      with as_on(cores=cores):
        self.assertGreater(cost.seconds(Xla(), problem_of(case)), 0.8 * on_two)
        self.assertNotIsInstance(planning.choose(problem_of(case), "auto").schedule, Xla)


class OtherMachinesTest(parameterized.TestCase):
  @parameterized.parameters(
    (make_case((28, 28), 3, batch=7, channels=128, features=128), jnp.bfloat16),
    (make_case((56, 56), 7, groups=96, channels=1, features=1), np.float32),
    (make_case((56, 56), 3, batch=8, channels=64, features=64, padding=1), np.float32),
  )
  def test_an_export_is_the_same_from_every_machine(self, case, dtype):
    operands, texts = [jax.ShapeDtypeStruct(shape, dtype) for shape in case.shapes], set()
    for fields in (dict(cores=1), dict(cores=64, multiplies_bfloat16=True), dict(is_timed=False)):
      with as_on(**fields):
        fn = jax.jit(case.ours(strategy="auto"))
        im2jax.explain(fn)(*operands)  # What was planned for this machine must not carry over.
        module = jax.export.export(fn)(*operands).mlir_module()
      texts.add("\n".join(line.partition("loc(")[0] for line in module.splitlines()).strip())
      jax.clear_caches()
    self.assertLen(texts, 1)

  def test_several_processes_plan_alike(self):
    with as_on(cores=64, multiplies_bfloat16=True):
      with mock.patch.object(jax, "process_count", lambda: 2):
        self.assertEqual(Target("cpu").machine, target.Machine())
      self.assertEqual(Target("cpu").machine.cores, 64)

  @parameterized.parameters((True, False), (False, True))
  def test_without_timings_xla_stays_longer_and_explain_suggests_tuning(self, is_timed, stays):
    case = make_case((9, 9), 3, channels=19)
    with (
      as_on(is_timed=is_timed),
      mock.patch.object(cost, "seconds", lambda schedule, _: 1.6 if schedule == Xla() else 1),
    ):
      report = im2jax.explain(case.lax())(*case.operands())
      self.assertEqual(planning.choose(problem_of(case), "auto").schedule == Xla(), stays)
      self.assertEqual('try strategy="tuned"' in str(report), stays)


if __name__ == "__main__":
  absltest.main()
