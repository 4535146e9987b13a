"""Answers a task from memory, from the store, or by measuring."""

import pathlib
import threading

from im2jax._src.tuning import devices, store, trials
from im2jax._src.tuning.task import Outcome, Task

# Two measurements at once would spoil each other.
_lock = threading.Lock()
# One process gives one answer, even if the store cannot be written or another process changes it.
_outcomes: dict[pathlib.Path, Outcome] = {}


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
