"""Stores of earlier releases still decide. Each release wrote the folder of `stores/` it names."""

import dataclasses
import json
import os
import pathlib
import shutil
from unittest import mock

from absl.testing import absltest, parameterized
from jax import lax
import numpy as np

import im2jax
from im2jax._src.conv.planning import CATALOG
from im2jax._src.planning import formats, planner
from im2jax._src.planning.tuning import devices, trials
from tests.support.cases import make_case
from tests.support.problems import problem_of
from tests.support.stores import empty_store
from tests.support.tuned_programs import MACHINE, records

STORES = pathlib.Path(__file__).with_name("stores")
CASES = (
  make_case((48, 48), 3, channels=24, features=24, padding=1),
  make_case((32, 32), 4, channels=8, features=8, holes=2, padding=2),
  make_case((48, 48), 3, groups=24, channels=1, features=1, padding=1),
)


def program(*pairs):
  pool = lax.reduce_window(pairs[0][0], -np.inf, lax.max, (1, 5, 5, 1), (1,) * 4, "SAME")
  return [case.lax()(*pair) for case, pair in zip(CASES, pairs, strict=True)], pool


class StoreTestCase(parameterized.TestCase):
  def open_store(self, release):
    shutil.copytree(STORES / release, self.enter_context(empty_store()), dirs_exist_ok=True)
    self.enter_context(mock.patch.object(devices, "describe_hardware", lambda _: MACHINE))
    self.enter_context(mock.patch.object(devices, "describe", lambda _: self.today))
    self.today = MACHINE
    self.enter_context(mock.patch.object(trials, "measure", side_effect=AssertionError))
    entries = (json.loads(path.read_text()) for path in (STORES / release).rglob("*.json"))
    self.choices = {entry["milliseconds"]: entry["choice"] for entry in entries}


class LaterReleasesTest(StoreTestCase):
  @parameterized.parameters("9eb0512", "228465e")
  def test_each_entry_is_found(self, release):
    self.open_store(release)
    found = {r.milliseconds: r.schedule for r in records("stored") if r.milliseconds}
    self.assertEqual(found, {ms: choice["name"] for ms, choice in self.choices.items()})


class FirstReleaseTest(StoreTestCase):
  def setUp(self):
    super().setUp()
    self.open_store("df96939")

  @parameterized.parameters("tuned", "stored")
  def test_each_entry_is_found(self, strategy):
    report = im2jax.explain(program, strategy=strategy)(*(case.operands() for case in CASES))
    self.assertEqual(
      {record.milliseconds: record.schedule for record in (*report, *report.pools)},
      {milliseconds: choice["name"] for milliseconds, choice in self.choices.items()},
    )

  @parameterized.product(case=CASES, in_network=[False, True])
  def test_its_settings_hold_whatever_the_neighbours_now_are(self, case, in_network):
    problem = dataclasses.replace(problem_of(case), in_network=in_network)
    plan = planner.choose(CATALOG, problem, "stored")
    self.assertEqual(
      formats.written_schedule(CATALOG.kinds, plan.schedule), self.choices[plan.milliseconds]
    )

  @parameterized.parameters(({"planner": "cost model"}, True), ({"counts_threads": True}, False))
  def test_an_entry_is_found_under_a_smaller_pool_only_if_that_was_not_counted(self, fields, found):
    self.today = MACHINE | {"cores": 1}
    for path in pathlib.Path(os.environ["IM2JAX_CACHE_DIR"]).rglob("*.json"):
      entry = json.loads(path.read_text()) | {"planner": "cost model"} | fields
      path.write_text(json.dumps(entry))
    problems = (dataclasses.replace(problem_of(CASES[2]), in_network=b) for b in (False, True))
    self.assertEqual(
      any(planner.choose(CATALOG, p, "stored").milliseconds for p in problems), found
    )

  def test_an_entry_of_a_later_release_holds_only_among_its_own_neighbours(self):
    fields = {"planner": "cost model", "counts_threads": True, "counts_layers": True}
    for path in pathlib.Path(os.environ["IM2JAX_CACHE_DIR"]).rglob("*.json"):
      path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    problems = (dataclasses.replace(problem_of(CASES[2]), in_network=b) for b in (False, True))
    found = [planner.choose(CATALOG, p, "stored").milliseconds is not None for p in problems]
    self.assertCountEqual(found, [False, True])


if __name__ == "__main__":
  absltest.main()
