"""Compiles a task's candidates, drops those that fail, and races the rest."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent import futures
import functools
import math
import re
import statistics
import sys
import time
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import tqdm

from im2jax._src.jax_compat.isolation import isolated
from im2jax._src.planning.plan import Schedule
from im2jax._src.planning.tuning.task import Outcome, Sample, Task

OUT_OF_MEMORY = "dropped: out of memory"

# Rivals that are still waiting after this long are not tried.
_MAX_SECONDS = 30.0
# An accelerator gets this many calls in a row, so that launch overhead does not dominate the time.
_QUEUED_CALLS = 8

T = TypeVar("T")

# A turn is several calls, so that short ones are timed with warm caches and threads.
_TURN_SECONDS = 0.004
_MAX_CALLS = 25
_MIN_ROUNDS, _MAX_ROUNDS = 3, 21
_MAX_RACE_SECONDS = 0.4
# Even a steady gain below this is not worth leaving the default for.
_MIN_GAIN = math.log(1.03)
# A runner whose best turn takes this many times as long as the leader's median is dropped early.
_FAR_BEHIND = 2.5


class _Dropped(Exception):
  """A candidate is out, for the reason given."""


def measure(task: Task, device: Any) -> tuple[Outcome, dict[Schedule, float | str]]:
  """The outcome, and for each candidate its milliseconds or why it was dropped."""
  trials, start, default = _Trials(task, device), time.perf_counter(), task.candidates[0]
  faults: dict[Schedule, float | str] = {}
  compiling: dict[Schedule, futures.Future[Any]] = {}
  for candidate in task.candidates:
    if time.perf_counter() - start > _MAX_SECONDS and candidate not in (default, task.baseline):
      faults[candidate] = "out of time"
    else:
      compiling[candidate] = trials.start_compiling(task.sample, candidate)
  baseline = task.baseline_sample and trials.start_compiling(task.baseline_sample, task.baseline)
  label = " by ".join("x".join(map(str, operand.shape)) for operand in task.sample.operands)
  for candidate in _with_progress([*compiling], f"im2jax: timing {label}"):
    step = functools.partial(trials.enter, candidate, compiling[candidate])
    if error := isolated(step).exception():
      lacks_memory = re.search("RESOURCE_EXHAUSTED|MemoryError", repr(error))
      faults[candidate] = OUT_OF_MEMORY if lacks_memory else f"dropped: {error}".splitlines()[0]
  futures.wait([baseline] if baseline else [])  # Nothing may compile during the race.
  if default in faults:
    return Outcome(default), {}
  try:
    winner, seconds = isolated(trials.finish).result()
  except jax.errors.JaxRuntimeError:  # Memory ran out in the race.
    return Outcome(default), {}
  if baseline and (sample := task.baseline_sample):
    alone = isolated(lambda: trials.time_alone(sample, baseline.result()))
    seconds |= {} if alone.exception() else {task.baseline: alone.result()}
  times = {candidate: float(f"{1e3 * s:.4g}") for candidate, s in seconds.items()}
  return Outcome(winner, times[winner], times.get(task.baseline)), {**times, **faults}


def _with_progress(items: Sequence[Schedule], label: str) -> Iterable[Schedule]:
  """Draws a bar where a person watches: on a terminal or in a notebook, and not in a log."""
  in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
  is_watched = in_notebook or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())
  return tqdm.tqdm(items, label, leave=False) if is_watched else items


class _Trials:
  """The candidates that have been compiled and checked so far. The default comes first."""

  def __init__(self, task: Task, device: Any):
    self._task, self._device = task, device
    self._runners: dict[Schedule, Callable[[], float]] = {}
    self._programs: dict[str, futures.Future[Any]] = {}
    self._first_with_program: dict[futures.Future[Any], Schedule] = {}
    self._same_as: dict[Schedule, Schedule] = {}
    self._expected: np.ndarray | None = None

  def start_compiling(self, sample: Sample, candidate: Schedule) -> futures.Future[Any]:
    """The future executable. Compiling takes most of the time, so on a CPU it runs in parallel."""
    lowering = isolated(lambda: _lower(sample, candidate, self._device))
    if lowering.exception():
      return lowering
    if (text := lowering.result().as_text()) not in self._programs:
      self._programs[text] = isolated(lowering.result().compile)
    if self._device.platform != "cpu":  # An accelerator's compiler times kernels on the device.
      futures.wait([self._programs[text]])
    return self._programs[text]

  def enter(self, candidate: Schedule, program: futures.Future[Any]) -> None:
    executable = program.result()
    if (first := self._first_with_program.setdefault(program, candidate)) != candidate:
      self._same_as[candidate] = first
      return
    memory = executable.memory_analysis()
    is_greedy = memory and memory.temp_size_in_bytes > self._task.max_temporary_bytes
    if is_greedy and self._expected is not None:
      raise _Dropped(f"it needs {memory.temp_size_in_bytes} bytes of temporaries")
    result = jax.device_get(executable(*self._operands))
    if self._expected is None:
      self._expected = result
    elif not _agree(result, self._expected):
      raise _Dropped("its result differs from the default's")
    self._runners[candidate] = functools.partial(_seconds, executable, self._operands)

  def finish(self) -> tuple[Schedule, dict[Schedule, float]]:
    """The winner, and the seconds that each would take for the whole operation."""
    winner, seconds = race(self._runners, self._task.candidates[0])
    seconds |= {c: seconds[first] for c, first in self._same_as.items() if first in seconds}
    return winner, {c: s / self._task.sample.share for c, s in seconds.items()}

  def time_alone(self, sample: Sample, executable: Any) -> float:
    operands = _random_operands(sample, self._device)
    return min(_seconds(executable, operands) for _ in range(2)) / sample.share

  @functools.cached_property
  def _operands(self) -> list[jax.Array]:
    return _random_operands(self._task.sample, self._device)


def _lower(sample: Sample, candidate: Schedule, device: Any) -> Any:
  sharding = jax.sharding.make_single_device_sharding(device)
  operands = (operand.update(sharding=sharding) for operand in sample.operands)
  return jax.jit(lambda *operands: sample.run(candidate, *operands)).lower(*operands)


def _seconds(executable: Any, operands: Sequence[Any]) -> float:
  calls = 1 if operands[0].device.platform == "cpu" else _QUEUED_CALLS
  start = time.perf_counter()
  for _ in range(calls):
    result = executable(*operands)
  jax.block_until_ready(result)
  return (time.perf_counter() - start) / calls


def _random_operands(sample: Sample, device: Any) -> list[jax.Array]:
  """Random whole numbers, which sum alike in any order. Integers are large, to show saturation."""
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


def race(runners: Mapping[T, Callable[[], float]], default: T) -> tuple[T, dict[T, float]]:
  """The winner, and each runner's median seconds. A runner returns the seconds that it took.

  They take turns, so that all meet the same noise. The default wins unless it is surely slower.
  """
  turns: dict[T, list[float]] = {name: [] for name in runners}
  running, spent = list(runners), 0.0
  for done in range(1, _MAX_ROUNDS + 1):
    for name in running if done % 2 else reversed(running):
      calls = _turn(runners[name])
      turns[name].append(statistics.median(calls))
      spent += sum(calls)
    leader = turns[min(running, key=lambda name: statistics.median(turns[name]))]
    running = [name for name in running if not _is_behind(turns[name], leader)]
    if done >= _MIN_ROUNDS and (len(running) == 1 or spent > _MAX_RACE_SECONDS):
      break
  medians = {name: statistics.median(seconds) for name, seconds in turns.items()}
  best = min(running, key=medians.__getitem__)
  keeps_default = default in running and not _is_surely_slower(turns[default], turns[best], 2)
  return (default if keeps_default else best), medians


def _turn(runner: Callable[[], float]) -> list[float]:
  calls = [runner()]
  while sum(calls) < _TURN_SECONDS and len(calls) < _MAX_CALLS:
    calls.append(runner())
  return calls


def _is_behind(these: Sequence[float], leader: Sequence[float]) -> bool:
  # Two turns at least, since one may have been interrupted. A very long one is not repeated.
  if min(these) > _FAR_BEHIND * statistics.median(leader) and (len(these) > 1 or these[0] > 0.1):
    return True
  return len(these) >= _MIN_ROUNDS and _is_surely_slower(these, leader, 4)


def _is_surely_slower(these: Sequence[float], those: Sequence[float], errors: float) -> bool:
  """Whether the median ratio, round by round, is above 1 by more than `errors` standard errors."""
  ratios = [math.log(a / b) for a, b in zip(these, those, strict=True)]
  middle = statistics.median(ratios)
  # 1.86 turns a median deviation into the standard error of a median. Few rounds understate it.
  deviation = statistics.median(abs(ratio - middle) for ratio in ratios)
  error = max(1.86 * deviation, 0.15 / len(ratios)) / math.sqrt(len(ratios))
  return middle > max(_MIN_GAIN, errors * error)
