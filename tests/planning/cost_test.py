"""The cost model's coefficients, and the script that fits them. No test reads a clock."""

import dataclasses
import itertools
import json
import pathlib
import tempfile
from unittest import mock

from absl.testing import absltest, parameterized
import chex
import numpy as np
import pytest

from benchmarks.fit import draws, regression, solve, timings
from im2jax._src.conv.planning import CATALOG
from im2jax._src.conv.schedules.tiles import Tiles
from im2jax._src.planning import cost, formats, planner, work
from im2jax._src.planning.terms import TERMS
from im2jax._src.target import Machine
from tests.support.cases import make_case
from tests.support.machines import as_on
from tests.support.problems import problem_of
from tests.support.processes import finish, start_python

SETS = json.loads(cost.COEFFICIENTS.read_bytes())

CHOICES = """
from benchmarks.fit import draws, timings
print([timings.worth_timing(draws.problem(1, i), i) for i in range(12)])
"""


@as_on()  # Another processor may have other candidates.
def made_up_timings(count, speed=1):
  """What a machine would measure that runs `speed` times as fast as the model says."""
  problems = {index: draws.problem(1, index) for index in range(count)}
  return [
    timings.Timing(index, problem, schedule, cost.seconds(schedule, problem) / speed, 2)
    for index, problem in problems.items()
    for schedule in timings.worth_timing(problem, index)
  ]


class CostTest(parameterized.TestCase):
  def test_the_list_of_terms_is_short_and_each_has_a_coefficient(self):
    self.assertLessEqual(len(TERMS), 200)
    for found in SETS:
      self.assertCountEqual(found["seconds"], TERMS)
    self.assertContainsSubset(itertools.chain(*work.INSTRUCTION_SHARES.values()), TERMS)

  def test_a_term_that_is_not_listed_raises(self):
    schedule = mock.Mock(work=lambda _: [("multiply-ads", 1)])
    with self.assertRaisesRegex(KeyError, "'multiply-ads', which planning/terms.py does not list"):
      cost.seconds(schedule, problem_of(make_case((9, 9), 3)))

  @parameterized.parameters(
    ((), (0, 9, 9), 0),
    ((), (0, 12, 1), 0),
    ((), (0, 12, 2), 1),
    ((), (1, 0, 0), 1),
    (("avx512",), (1, 0, 0), 2),
    (("avx512",), (0, 10, 2), 0),
    (("avx512", "vnni"), (1, 0, 0), 1),
  )
  def test_a_set_holds_for_its_instructions_up_to_the_next_one(self, instructions, version, index):
    platforms = ([], [0, 10, 2]), ([], [0, 12, 2]), (["avx512"], [0, 12, 2])
    sets = [dict(instructions=instructions, jax=jax) for instructions, jax in platforms]
    machine = Machine(instructions=instructions, jax_version=version)
    self.assertIs(cost.set_for(sets[::-1], machine), sets[index])

  def test_more_cores_speed_up_products_more_than_gathers_and_avx512_only_products(self):
    problem = problem_of(make_case((28, 28), 3, channels=64, features=64))
    one, *others = (
      cost.terms(Tiles(), cost.assuming(problem, machine))
      for machine in (Machine(1), Machine(16), Machine(1, instructions=("avx512",)))
    )
    names = ("YNNPACK's multiply-adds, float32", "gathered pixels", "calls")
    gains = [[one[name] / terms[name] for name in names] for terms in others]
    np.testing.assert_allclose(gains, [[16, 4, 1], [1 / 0.6, 1, 1]])

  def test_xla_stays_unless_it_is_beaten_by_the_margin(self):
    problem = problem_of(make_case((9, 9), 3, channels=19))

    def choice(xla_seconds):
      with mock.patch.object(cost, "seconds", lambda s, _: xla_seconds if s == CATALOG.xla else 1):
        return planner.ranked.__wrapped__(CATALOG, problem, True)[0].schedule

    margin = cost.margin(problem.target.machine)
    self.assertGreater(margin, 1)
    self.assertEqual(choice(0.99 * margin), CATALOG.xla)
    self.assertNotEqual(choice(1.01 * margin), CATALOG.xla)

  def test_every_process_ranks_alike(self):
    processes = [start_python(CHOICES, PYTHONHASHSEED=seed) for seed in ("1", "2")]
    self.assertEqual(*(finish(process)[0] for process in processes))


@pytest.mark.slow
class FitTest(absltest.TestCase):
  def test_the_coefficients_are_what_the_committed_timings_give(self):
    timed = timings.load_all(timings.FOLDER)
    solved = solve.solved(timed, regression.Table.of(timed))
    self.assertContainsSubset({1, 2}, {timing.cores for timing in timed})
    for found, committed in zip(solved, SETS, strict=True):
      self.assertEqual(found["instructions"], committed["instructions"])
      # Another BLAS may round the last of three digits the other way.
      figures = (each | dict(instructions=0) for each in (found, committed))
      chex.assert_trees_all_close(*figures, rtol=0.011, atol=0)

  def test_each_class_of_instructions_gets_its_own_coefficients(self):
    plain = made_up_timings(100)
    is_xla = np.array([timing.schedule.name == "xla" for timing in plain])
    other = [
      dataclasses.replace(t, instructions=("neon",), processor="arm", seconds=t.seconds / speed)
      for t, speed in zip(plain, np.where(is_xla, 3, 1), strict=True)
    ]
    table = regression.Table.of(plain + other)
    speeds = np.divide(*table.estimates(regression.fit(table)).reshape(2, -1))
    self.assertGreater(np.median(speeds[is_xla]), 2 * np.median(speeds[~is_xla]))

  def test_it_finds_the_machine_behind_its_timings(self):
    table = regression.Table.of(made_up_timings(200, speed=3))
    errors = abs(np.log(table.estimates(regression.fit(table)) / table.seconds))
    self.assertLess(np.median(errors), 0.1)

  def test_choices_are_scored_against_the_fastest_and_against_xla(self):
    seconds, is_xla = np.array([2.0, 1, 4, 3, 6]), np.array([1, 0, 0, 0, 0], bool)
    table = regression.Table([], None, seconds, is_xla, np.array([0, 0, 0, 1, 1]), None)
    estimates = np.array([1.5, 2, 1, 2, 1])
    np.testing.assert_equal(regression.speeds(table, estimates, 1), ([0.25, 0.5], [0.5]))
    np.testing.assert_equal(regression.speeds(table, estimates, 2), ([0.5, 0.5], [1]))

  def test_timings_are_added_to_and_read_back(self):
    folder = self.enter_context(tempfile.TemporaryDirectory())
    path = pathlib.Path(folder, f"cpu-{timings.JAX}.jsonl.gz")
    on_two = [dataclasses.replace(t, cores=2, processor="cpu") for t in made_up_timings(12)]
    on_one = [dataclasses.replace(timing, cores=1) for timing in on_two]
    timings.append(path, on_two)
    with mock.patch.object(formats, "written_schedule", lambda *_: {"name": "deleted since"}):
      timings.append(path, on_two[:1])
    timings.append(path, on_one)
    self.assertEqual(timings.load(path), on_two + on_one)

  def test_a_model_is_written_only_if_enough_problems_show_that_it_chooses_no_worse(self):
    output = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "fitted.json")
    timed = made_up_timings(40)
    self.assertIn("takes 200 problems", solve.update(output, timed))
    self.enter_context(mock.patch.object(solve, "MIN_PROBLEMS", 10))
    solved = solve.solved(timed, regression.Table.of(timed))
    (found,) = solved
    self.enter_context(mock.patch.object(solve, "solved", lambda *_: solved))
    present = [cost.set_for(SETS, Machine()) | {"held_out": dict(mean=0.6, worst=0.3)}]
    output.write_text(json.dumps(present))
    for mean, worst, answer in ((0.5, 0.3, "Refused"), (0.6, 0.2, "Refused"), (0.6, 0.3, "Wrote")):
      found["held_out"] = dict(mean=mean, worst=worst)
      self.assertIn(answer, solve.update(output, timed))
      self.assertEqual(json.loads(output.read_text()), solved if answer == "Wrote" else present)

  def test_it_measures_each_schedule_that_it_is_given(self):
    problem = problem_of(make_case((9, 9), 3))
    found = timings.measure(problem, 7, [Tiles(), CATALOG.xla])
    self.assertEqual(
      [(timing.index, timing.schedule, timing.seconds > 0) for timing in found],
      [(7, Tiles(), True), (7, CATALOG.xla, True)],
    )


if __name__ == "__main__":
  absltest.main()
