"""Answers a task from memory, from the store, or by measuring."""

from collections.abc import Callable
import dataclasses
import pathlib
import threading

from im2jax._src.tuning import devices, store, trials
from im2jax._src.tuning.plan import Plan
from im2jax._src.tuning.task import Outcome, Task

# Two measurements at once would spoil each other.
_lock = threading.Lock()
# One process gives one answer, even if the store cannot be written or another process changes it.
_outcomes: dict[pathlib.Path, Outcome] = {}


def improve(default: Plan, platform: str, make_task: Callable[[], Task | str]) -> Plan:
  """The measured plan, or else the default. `make_task` gives a task, or why there is none."""

  def unmeasured(why: str) -> Plan:
    return dataclasses.replace(default, reason=f'as "auto", because {why}: {default.reason}')

  if isinstance(task := devices.obstacle(platform) or make_task(), str):
    return unmeasured(task)
  if (outcome := tune(task, platform)).milliseconds is None:
    return unmeasured("it did not run when it was to be measured")
  kept = outcome.winner == default.schedule
  reason = "no rival was measured to be faster" if kept else "it was measured to be the fastest"
  if task.sample.share < 1:
    reason += ", on a sample from which the times are scaled"
  return Plan(outcome.winner, reason, outcome.milliseconds, outcome.baseline_milliseconds)


def tune(task: Task, platform: str) -> Outcome:
  device = devices.device_of(platform)
  key = {**task.key, **devices.describe(device)}
  path = store.path_of(key)
  with _lock:
    if path not in _outcomes:
      outcome = store.load(key, task.candidates)
      if outcome is None:
        outcome, results = trials.hold(task, device)
        if outcome.milliseconds is None:  # Perhaps for lack of memory, which may pass.
          return _outcomes.setdefault(path, outcome)
        store.save(key, outcome, results)
      _outcomes[path] = outcome
    return _outcomes[path]
