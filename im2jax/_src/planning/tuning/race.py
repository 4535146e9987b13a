"""Finds the fastest of several functions, on a machine that may be noisy."""

from collections.abc import Callable, Mapping, Sequence
import math
import statistics
from typing import TypeVar

T = TypeVar("T")

# A turn is several calls, so that short ones are timed with warm caches and threads.
_TURN_SECONDS = 0.004
_MAX_CALLS = 25
_MIN_ROUNDS, _MAX_ROUNDS = 3, 21
_MAX_SECONDS = 0.4
# Even a steady gain below this is not worth leaving the default for.
_MIN_GAIN = math.log(1.03)
# A runner whose best turn takes this many times as long as the leader's median is dropped early.
_FAR_BEHIND = 2.5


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
    if done >= _MIN_ROUNDS and (len(running) == 1 or spent > _MAX_SECONDS):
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
