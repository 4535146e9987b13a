"""`strategy="tuned"`, from a user's call to the store. No test depends on which candidate wins."""

import dataclasses
import functools
import json
import shutil
from unittest import mock

from absl.testing import absltest, parameterized
import jax
import numpy as np
import pytest

import im2jax
from im2jax._src.conv.planning import CATALOG
from im2jax._src.conv.schedules.planes import Planes
from im2jax._src.conv.schedules.taps import Taps
from im2jax._src.conv.schedules.tiles import Tiles
from im2jax._src.planning import formats, planner
from im2jax._src.planning.plan import Plan
from im2jax._src.planning.tuning import store, trials
from im2jax._src.planning.tuning.task import Outcome, task_of
from tests.support.cases import assert_matches_definition, make_case
from tests.support.meshes import devices
from tests.support.problems import gradient_cases, problem_of
from tests.support.processes import finish, start_python
from tests.support.stores import empty_store

CASE = make_case((32, 32), 1, channels=32, features=48)

LOWER = """
import os, sys
import jax
from tests.support.cases import make_case

os.environ["IM2JAX_CACHE_DIR"] = sys.argv[1]
jax.config.update("jax_compilation_cache_dir", f"{sys.argv[1]}/jax")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
case = make_case((32, 32), 1, channels=32, features=48)
lowered = jax.jit(case.ours(strategy="tuned")).lower(*case.operands())
jax.monitoring.register_event_listener(lambda event, **_: print(event, file=sys.stderr))
lowered.compile()
print(lowered.as_text())
"""

LATE = """
import threading
import im2jax
from tests.support.cases import make_case

def work():
  threading.main_thread().join()
  case = make_case((32, 32), 1, channels=32, features=48)
  im2jax.conv(*case.operands(), strategy="tuned")
  print(im2jax.explain(case.lax(), strategy="tuned")(*case.operands())[0].milliseconds > 0)

threading.Thread(target=work).start()
"""


def record(case=CASE, operands=None, **options):
  (found,) = im2jax.explain(case.lax(), strategy="tuned", **options)(*operands or case.operands())
  return found


def task_for(problem):
  return task_of(CATALOG, problem, planner.ranked(CATALOG, problem, True))


class TunedTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = self.enter_context(empty_store())
    self.measure = self.enter_context(mock.patch.object(trials, "measure", wraps=trials.measure))

  def entries(self):
    return sorted(self.folder.glob("tuned-v1/*.json"))

  def test_values_and_gradients_are_measured_once_each(self):
    assert_matches_definition(CASE, strategy="tuned")
    assert_matches_definition(CASE, strategy="tuned")
    self.assertEqual((self.measure.call_count, len(self.entries())), (3, 3))

  def test_measures_eagerly_in_a_loop_and_in_float64(self):
    x, w = CASE.operands(np.float64)
    x = x + 2**30
    with jax.enable_x64():
      y = jax.lax.map(lambda x: im2jax.conv(x, w, strategy="tuned"), x[None])
      np.testing.assert_array_equal(y[0], CASE.expected(x, w), strict=True)
      np.testing.assert_array_equal(im2jax.conv(x, w, strategy="tuned"), y[0])
    self.assertLen(self.entries(), 1)

  def test_explain_gives_the_stored_times(self):
    found = record()
    (entry,) = (json.loads(path.read_text()) for path in self.entries())
    self.assertEqual(
      (found.schedule, found.milliseconds, found.xla_milliseconds),
      (entry["choice"]["name"], entry["milliseconds"], entry["xla_milliseconds"]),
    )
    self.assertGreater(found.xla_milliseconds, 0)
    self.assertContainsSubset({"device", "cores", "jaxlib"}, entry["key"])
    self.assertNotRegex(str(entry["trials"]), "dropped")

  def test_a_copied_store_decides_the_program(self):
    record()
    (path,) = self.entries()
    for name, has_convolution in (("xla", True), ("pointwise", False)):
      path.write_text(json.dumps(json.loads(path.read_text()) | {"choice": {"name": name}}))
      with empty_store() as copy:
        shutil.copytree(self.folder, copy, dirs_exist_ok=True)
        text = jax.jit(CASE.ours(strategy="tuned")).lower(*CASE.operands()).as_text()
      self.assertEqual("stablehlo.convolution" in text, has_convolution)
    self.assertEqual(self.measure.call_count, 1)

  @parameterized.product(
    strategy=["tuned", "stored"],
    choice=[
      {"name": "banded sums", "parts": [{"name": "reduction"}]},
      {"name": "trimmed", "parts": [{"name": "real parts", "parts": [{"name": "xla"}]}]},
      {"name": "onednn"},
    ],
  )
  def test_a_choice_that_was_withdrawn_opens_as_its_runner_up(self, strategy, choice):
    record()
    (path,) = self.entries()
    results = {
      "BandedSums(parts=(Reduction(tile_bytes=None, transposes=False),))": 1.0,
      "Xla(channels_last=False)": 4.0,
      "Tiles(tile_bytes=4096, by_lines=False, batches_groups=False)": 3.0,
      "GatheredTaps()": 2.0,  # It is not legal here.
      "Planes(taps=80)": "dropped: out of memory",
    }
    fields = dict(choice=choice, milliseconds=1.0, xla_milliseconds=4.0, trials=results)
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    with empty_store() as copy:
      shutil.copytree(self.folder, copy, dirs_exist_ok=True)
      plan = planner.choose(CATALOG, problem_of(CASE), strategy)
    self.assertEqual((plan.schedule, plan.milliseconds, plan.xla_milliseconds), (Tiles(4096), 3, 4))
    self.assertEqual(self.measure.call_count, 1)

  def test_every_trial_is_read_back_from_its_name(self):
    for kind, _ in CATALOG.kinds.values():
      fields = dict(parts=(Taps(),), outputs=(2, 1))
      schedule = kind(
        **{f.name: fields[f.name] for f in dataclasses.fields(kind) if f.name in fields}
      )
      entry = dict(choice={"name": "real parts"}, milliseconds=1, trials={repr(schedule): 2})
      _, (data, _) = store._migrated_choices(entry)
      self.assertEqual(formats.read_schedule(CATALOG.kinds, data), schedule)

  @pytest.mark.slow
  def test_another_process_measures_nothing_and_hits_jaxs_cache(self):
    run = functools.partial(start_python, LOWER, self.folder)
    racing = [run(), run()]
    self.assertNotIn("im2jax", "".join(finish(process)[1] for process in racing))
    (entry,) = self.entries()
    written = entry.stat().st_mtime_ns
    (first, _), (second, errors) = finish(run()), finish(run())
    self.assertEqual(first, second)
    self.assertEqual(entry.stat().st_mtime_ns, written)
    self.assertIn("cache_hits", errors)

  def test_a_thread_that_outlives_the_main_one_measures(self):
    output, errors = finish(start_python(LATE))
    self.assertEqual(output, "True\n", errors)

  def test_options_are_part_of_the_key_and_hold(self):
    case = make_case((640,), 3, channels=32, features=32)
    self.assertLessEqual(record(case, max_column_bytes=9000).column_bytes, 9000)
    task = self.measure.call_args.args[0]
    (path,) = self.entries()
    self.assertEqual(json.loads(path.read_text())["key"]["convolution"]["max_column_bytes"], 9000)
    problem = problem_of(case, max_column_bytes=9000)
    self.assertLessEqual(max(c.workspace(problem) for c in task.candidates), 9000)

  def test_a_race_that_lacked_memory_is_not_stored(self):
    self.measure.side_effect = lambda task, _: (
      Outcome(task.candidates[0], 1.0),
      {task.baseline: trials.OUT_OF_MEMORY},
    )
    self.assertEqual((record().milliseconds, self.entries()), (1.0, []))

  def test_measures_on_the_default_device(self):
    with jax.default_device(device := devices(3)[2]):
      record()
    self.assertEqual(self.measure.call_args.args[1], device)

  def test_stored_takes_what_tuned_stored_and_never_measures_or_writes(self):
    def stored():
      return im2jax.explain(CASE.lax(), strategy="stored")(*CASE.operands())[0]

    self.assert_unmeasured(stored(), "nothing is stored")
    assert_matches_definition(CASE, strategy="stored")
    self.assertEmpty([*self.folder.iterdir()])
    tuned = record()
    with empty_store() as copy:
      shutil.copytree(self.folder, copy, dirs_exist_ok=True)
      found = stored()
    self.assertEqual((found.schedule, found.milliseconds), (tuned.schedule, tuned.milliseconds))
    self.assertEqual((found.reason, self.measure.call_count), ("it was found in the store", 1))

  @parameterized.parameters(
    ({"name": "gone"},), ({"name": "taps", "order": "x"},), ({"name": "tiles", "new": 1},), ("xla",)
  )
  def test_a_stored_choice_that_is_no_schedule_is_measured_again(self, choice):
    record()
    with empty_store() as copy:
      shutil.copytree(self.folder, copy, dirs_exist_ok=True)
      (path,) = copy.rglob("*.json")
      path.write_text(json.dumps(json.loads(path.read_text()) | {"choice": choice}))
      record()
    self.assertEqual(self.measure.call_count, 2)

  @parameterized.parameters("tiles", "pointwise")
  def test_a_stored_setting_of_the_wrong_kind_warns_and_is_not_used(self, name):
    record()
    for value in ("x", 0, -4096, 1.5, True, [4096], {"name": "xla"}):
      with empty_store() as copy:
        shutil.copytree(self.folder, copy, dirs_exist_ok=True)
        (path,) = copy.rglob("*.json")
        choice = {"name": name, "tile_bytes": value}
        path.write_text(json.dumps(json.loads(path.read_text()) | {"choice": choice}))
        with self.assertWarnsRegex(UserWarning, f"unreadable.*tile_bytes of {name} cannot be"):
          (found,) = im2jax.explain(CASE.lax(), strategy="stored")(*CASE.operands())
      self.assertIn("nothing is stored", found.reason)

  def assert_unmeasured(self, found, why):
    self.assertRegex(found.reason, f'as "auto", because.*{why}')
    self.assertEqual((found.milliseconds, found.xla_milliseconds), (None, None))
    self.measure.assert_not_called()

  def test_tiny_convolutions_are_not_measured(self):
    self.assert_unmeasured(record(make_case((8, 8), 3)), "too small")

  def test_symbolic_sizes_are_not_measured(self):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 32, 32, 32"), np.float32)
    self.assert_unmeasured(record(operands=(x, CASE.operands()[1])), "symbolic")

  def test_several_processes_do_not_measure(self):
    with mock.patch.object(jax, "process_count", lambda: 2):
      self.assert_unmeasured(record(), "all processes")

  def test_what_cannot_shrink_is_not_measured(self):
    case = make_case((1,), 1, batch=1, channels=2**16, features=2**16)
    operands = [jax.ShapeDtypeStruct(shape, np.float32) for shape in case.shapes]
    self.assert_unmeasured(record(case, operands), "too large")

  def test_export_for_another_platform_is_as_auto(self):
    def module(strategy):
      lowered = jax.jit(CASE.ours(strategy=strategy)).trace(*CASE.operands())
      return lowered.lower(lowering_platforms=("tpu",)).as_text()

    self.assertEqual(module("tuned"), module("auto"))
    self.measure.assert_not_called()


class SamplesTest(parameterized.TestCase):
  @parameterized.parameters(
    make_case((224, 224), 3, batch=4096, channels=64, features=64, padding=1),
    make_case((10**9,), 1025, batch=1, channels=1, features=1, stride=64, padding=512),
    make_case((4096, 4096), 4, batch=1, channels=64, features=32, holes=2, padding=2),
    make_case((16, 16), 7, batch=1, channels=1, features=1, groups=2**20, padding=3),
  )
  def test_huge_problems_shrink_to_bounded_ones_with_few_rivals(self, case):
    for part in (case, gradient_cases(case)[1]):
      task = task_for(problem_of(part))
      self.assertBetween(sum(4 * operand.size for operand in task.sample.operands), 2**16, 2**27)
      self.assertBetween(len(task.candidates), 1, 5)

  @parameterized.parameters(
    make_case((20, 20), 2, batch=50, groups=3, channels=1, features=96, stride=2, padding=1),
    make_case((56, 56), 3, batch=1, groups=32, channels=1, features=1),
  )
  def test_xla_races_however_far_behind_it_is_estimated(self, case):
    self.assertIn(CATALOG.xla, task_for(problem_of(case)).candidates)

  def test_the_rivals_span_kinds_of_schedule(self):
    problem, kinds = problem_of(make_case((56, 56), 3, channels=32)), (Planes(), Taps())
    ranked = [*(Tiles(2**n) for n in range(17, 23)), *kinds]
    plans = [Plan(schedule, "", 1e-3 + i * 1e-5) for i, schedule in enumerate(ranked)]
    self.assertContainsSubset([*ranked[:2], *kinds], task_of(CATALOG, problem, plans).candidates)

  def test_an_accelerator_has_sizes_of_its_own(self):
    small, large = (make_case((28, 28), 3, batch=n, channels=32, features=32) for n in (1, 4096))
    self.assertNotIsInstance(task_for(problem_of(small)), str)
    self.assertIn("too small", task_for(problem_of(small, platform="cuda")))
    cpu, cuda = (task_for(problem_of(large, platform=name)) for name in ("cpu", "cuda"))
    self.assertGreaterEqual(cuda.sample.share, 8 * cpu.sample.share)
    self.assertEqual(cuda.candidates[0], CATALOG.xla)


if __name__ == "__main__":
  absltest.main()
