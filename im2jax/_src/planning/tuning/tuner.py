"""Finds a problem's tuned schedule: in memory, in the store, or by measuring."""

from collections.abc import Sequence
import dataclasses
import functools
import pathlib
import threading
from typing import Any

from im2jax._src.planning import formats
from im2jax._src.planning.plan import Catalog, Plan, Problem, Schedule
from im2jax._src.planning.tuning import devices, store, trials
from im2jax._src.planning.tuning.task import Outcome, Task, task_of

# Two measurements at once would spoil each other.
_lock = threading.Lock()
# A process keeps its first choice, even if the store is unwritable or another process changes it.
_outcomes: dict[pathlib.Path, Outcome] = {}


def improve(catalog: Catalog, problem: Problem, plans: Sequence[Plan], may_measure: bool) -> Plan:
  """The stored or measured plan, or else the first of `plans`."""
  default = plans[0]
  if isinstance(outcome := _outcome(catalog, problem, plans, may_measure), str):
    return dataclasses.replace(default, reason=f'as "auto", because {outcome}: {default.reason}')
  if not may_measure:
    reason = "it was found in the store"
  elif outcome.winner == default.schedule:
    reason = "no rival was measured to be faster"
  else:
    reason = "it was measured to be the fastest"
  times = outcome.milliseconds, outcome.baseline_milliseconds
  return Plan(outcome.winner, reason, milliseconds=times[0], xla_milliseconds=times[1])


def _outcome(
  catalog: Catalog, problem: Any, plans: Sequence[Plan], may_measure: bool
) -> Outcome | str:
  """The outcome, or why there is none."""
  if not problem.is_static:
    return "symbolic sizes cannot be measured"
  if obstacle := devices.obstacle(problem.target.platform):
    return obstacle
  device = devices.device_of(problem.target.platform)
  key = {catalog.name: problem.written(), **devices.describe(device)}
  path, read = store.path_of(key), functools.partial(_legal_schedule, catalog, problem)
  with _lock:
    if path not in _outcomes:
      outcome = store.load(key, read) or _of_earlier_releases(catalog, problem, device, key)
      if not outcome:
        task = task_of(catalog, problem, plans) if may_measure else "nothing is stored for it"
        if isinstance(task, str):
          return task
        outcome = _measure(catalog, task, device, key)
      _outcomes[path] = outcome
    outcome = _outcomes[path]
  return outcome if outcome.milliseconds else "its measurement failed"


def _of_earlier_releases(catalog: Catalog, problem: Any, device: Any, tried: Any) -> Outcome | None:
  """The outcome stored under an earlier release's key other than `tried`, or None.

  Each release added a field to its entries when it changed what a key means: the second found
  networks differently, the third counted threads, and the next counted equal layers as a network.
  """
  read = functools.partial(_legal_schedule, catalog, problem)
  elsewhere = dataclasses.replace(problem, in_network=not problem.in_network)
  threads, hardware = devices.describe(device), devices.describe_hardware(device)
  earlier = [(problem, hardware, "counts_threads"), (elsewhere, hardware, "planner")]
  if problem.in_network:
    earlier += [(elsewhere, threads, "counts_layers"), (elsewhere, hardware, "counts_threads")]
  for keyed, machine, later_field in earlier:
    key = {catalog.name: keyed.written(), **machine}
    if key != tried and (outcome := store.load(key, read, unless=later_field)):
      return outcome
  return None


def _measure(catalog: Catalog, task: Task, device: Any, key: dict[str, Any]) -> Outcome:
  outcome, results = trials.measure(task, device)
  # A lack of memory may be temporary, so a race in which a candidate ran out of it is not stored.
  if outcome.milliseconds and trials.OUT_OF_MEMORY not in results.values():
    store.save(key, catalog.kinds, outcome, results)
  return outcome


def _legal_schedule(catalog: Catalog, problem: Problem, data: Any) -> Schedule | None:
  try:
    schedule = formats.read_schedule(catalog.kinds, data)
    return schedule if schedule.supports(problem) else None
  except (LookupError, TypeError, AttributeError):  # The data is from another release.
    return None
