"""Compiles a task's candidates, drops those that fail, and races the rest."""

from collections.abc import Callable, Iterable, Sequence
import functools
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tqdm

from im2jax._src.jax_compat.isolation import isolated
from im2jax._src.tuning.race import race
from im2jax._src.tuning.task import Candidate, Outcome, Sample, Task

# Rivals that are still waiting after this long are not tried.
_MAX_SECONDS = 30.0
# A risky candidate may take this many times as long as the default.
_WORST_RATIO = 300
# It is run if it promises to take at most this long, or this many times as long as the default.
_BEARABLE_SECONDS, _BEARABLE_RATIO = 1.0, 10


class _Dropped(Exception):
  """A candidate is out, for the reason given."""


def hold(task: Task, device: Any) -> tuple[Outcome, dict[Candidate, float | str]]:
  """The outcome, and for each candidate its milliseconds or why it was dropped."""
  entrants = list(dict.fromkeys(filter(None, [*task.candidates, task.baseline])))
  trials, start = _Trials(task, device), time.perf_counter()
  faults: dict[Candidate, float | str] = {}
  for candidate in _with_progress(entrants, f"im2jax: timing {task.label}"):
    if time.perf_counter() - start > _MAX_SECONDS and candidate not in (entrants[0], task.baseline):
      faults[candidate] = "out of time"
    elif error := isolated(functools.partial(trials.enter, candidate)).exception():
      if candidate == entrants[0]:
        return Outcome(candidate), {}
      faults[candidate] = f"dropped: {error}".splitlines()[0]
  try:
    winner, seconds = isolated(trials.finish).result()
  except jax.errors.JaxRuntimeError:  # Memory ran out in the race.
    return Outcome(entrants[0]), {}
  times = {c: float(f"{1e3 * s / task.sample.share:.4g}") for c, s in seconds.items()}
  return Outcome(winner, times[winner], times.get(task.baseline)), {**times, **faults}


def _with_progress(items: Sequence[Candidate], label: str) -> Iterable[Candidate]:
  """Draws a bar where a person watches: on a terminal or in a notebook, and not in a log."""
  in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
  is_watched = in_notebook or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())
  return tqdm.tqdm(items, label, leave=False) if is_watched else items


class _Trials:
  """The candidates that have been compiled and checked so far. The default comes first."""

  def __init__(self, task: Task, device: Any):
    self._task, self._device = task, device
    self._runners: dict[Candidate, Callable[[], float]] = {}
    self._first_with_program: dict[str, Candidate] = {}
    self._same_as: dict[Candidate, Candidate] = {}
    self._expected: np.ndarray | None = None
    self._default_seconds = 0.0

  def finish(self) -> tuple[Candidate, dict[Candidate, float]]:
    eligible = {c: run for c, run in self._runners.items() if c in self._task.candidates}
    winner, seconds = race(eligible, self._task.candidates[0])
    for candidate in self._runners.keys() - eligible.keys():
      seconds[candidate] = self._runners[candidate]()
    return winner, seconds | {c: seconds[o] for c, o in self._same_as.items() if o in seconds}

  def enter(self, candidate: Candidate) -> None:
    task, is_default = self._task, self._expected is None
    lowered = _lower(task.sample, candidate, self._operands)
    if (first := self._first_with_program.setdefault(lowered.as_text(), candidate)) != candidate:
      self._same_as[candidate] = first
      return
    if candidate in task.risky and not is_default:
      self._refuse_if_hopeless(candidate)
    executable = lowered.compile()
    memory = executable.memory_analysis()
    if memory and memory.temp_size_in_bytes > task.max_temporary_bytes and not is_default:
      raise _Dropped(f"it needs {memory.temp_size_in_bytes} bytes of temporaries")
    runner = functools.partial(_seconds, executable, self._operands)
    result = jax.device_get(executable(*self._operands))
    if self._expected is None:
      self._expected, self._default_seconds = result, runner()
    elif candidate in task.candidates and not _agree(result, self._expected):
      raise _Dropped("its result differs from the default's")
    self._runners[candidate] = runner

  def _refuse_if_hopeless(self, candidate: Candidate) -> None:
    sample, probe = self._task.sample, self._task.probe
    if self._default_seconds * _WORST_RATIO < _BEARABLE_SECONDS or probe.share == sample.share:
      return
    operands = _random_operands(probe, self._device)
    executable = _lower(probe, candidate, operands).compile()
    bearable = max(_BEARABLE_SECONDS, _BEARABLE_RATIO * self._default_seconds)
    for _ in range(2):  # The first run may pay for page faults.
      estimate = _seconds(executable, operands) * sample.share / probe.share
      if estimate <= bearable:
        return
    raise _Dropped(f"it would take about {estimate:.2g} s")

  @functools.cached_property
  def _operands(self) -> list[jax.Array]:
    return _random_operands(self._task.sample, self._device)


def _lower(sample: Sample, candidate: Candidate, operands: Sequence[jax.Array]) -> Any:
  return jax.jit(lambda *operands: sample.run(candidate, *operands)).lower(*operands)


def _seconds(executable: Any, operands: Sequence[jax.Array]) -> float:
  start = time.perf_counter()
  jax.block_until_ready(executable(*operands))
  return time.perf_counter() - start


def _random_operands(sample: Sample, device: Any) -> list[jax.Array]:
  """Whole numbers, which add up alike in any order. Integers are large, to show saturation."""
  rng = np.random.default_rng(0)

  def draw(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    bound = 128 if jnp.issubdtype(dtype, jnp.integer) else 3
    values = rng.integers(-bound, bound, shape, np.int8)
    if jnp.issubdtype(dtype, jnp.complexfloating):
      values = values + 1j * draw(shape, np.dtype(np.float32))
    return values.astype(dtype)

  return [jax.device_put(draw(o.shape, o.dtype), device) for o in sample.operands]


def _agree(actual: np.ndarray, expected: np.ndarray) -> bool:
  if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
    return False
  if np.array_equal(actual, expected):
    return True
  if not jnp.issubdtype(expected.dtype, jnp.inexact):
    return False
  # Very long sums round, and so do the algorithms that a GPU's library may pick.
  rounding = min(100 * float(jnp.finfo(expected.dtype).eps), 2**-7)
  wide = np.complex128 if np.iscomplexobj(expected) else np.float64
  actual, expected = actual.astype(wide), expected.astype(wide)
  scale = np.max(abs(expected), initial=0, where=np.isfinite(expected))
  return np.allclose(actual, expected, rtol=0, atol=rounding * scale, equal_nan=True)
