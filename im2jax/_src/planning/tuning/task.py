"""What to measure for an operation: which schedules, and on how large a sample of it."""

from collections.abc import Callable, Sequence
import dataclasses
import functools
import math

import jax

from im2jax._src.planning import cost
from im2jax._src.planning.plan import Catalog, Plan, Problem, Schedule

# At most `_ENTRANTS` of our schedules race. On a CPU, those that are estimated to take more than
# `_HOPELESS` times as long as the cheapest are left out.
_ENTRANTS, _HOPELESS = 4, 4.0
# This many entrants are simply the model's cheapest, even if they are of the same kind.
_BEST = 2
# A problem is halved until it is within this time on a CPU, and this size. Where XLA is timed only
# for comparison, it gets its own sample, which may be smaller.
_SAMPLE_SECONDS, _SAMPLE_BYTES = 0.03, 2**27
# A problem that cannot shrink is still measured if it is within this many times those limits.
_STRETCH = 20
# Below this, a call's overhead hides the differences.
_TINY_SECONDS = 5e-5
# Estimates are a CPU's. An accelerator needs this many times the work to be kept as busy, and this
# many times the data.
_ACCELERATOR_WORK, _ACCELERATOR_DATA = 64, 8


@dataclasses.dataclass(frozen=True)
class Sample:
  """An operation, or a smaller one like it, to run schedules on.

  Attributes:
    operands: the operands' shapes and types.
    run: maps `(schedule, *operands)` to the result.
    share: the sample's fraction of the whole operation's work.
  """

  operands: Sequence[jax.ShapeDtypeStruct]
  run: Callable[..., jax.Array]
  share: float = 1.0


@dataclasses.dataclass(frozen=True)
class Task:
  """One choice to make.

  Attributes:
    candidates: the default, then its rivals.
    sample: what they are timed on.
    max_temporary_bytes: a rival that needs more for the sample is dropped.
    baseline: the schedule that leaves the operation to XLA.
    baseline_sample: what to time the baseline on, for comparison only, if it is not a candidate.
  """

  candidates: Sequence[Schedule]
  sample: Sample
  max_temporary_bytes: float
  baseline: Schedule
  baseline_sample: Sample | None = None


@dataclasses.dataclass(frozen=True)
class Outcome:
  """The winner. Times are scaled up to the whole operation, and None where nothing was timed."""

  winner: Schedule
  milliseconds: float | None = None
  baseline_milliseconds: float | None = None


def task_of(catalog: Catalog, problem: Problem, plans: Sequence[Plan]) -> Task | str:
  """The task, or why there is none."""
  whole, default, on_cpu = problem.typical(), plans[0].schedule, problem.target.platform == "cpu"
  speed, room = (1, 1) if on_cpu else (_ACCELERATOR_WORK, _ACCELERATOR_DATA)
  estimates = {plan.schedule: plan.seconds for plan in plans if plan.seconds is not None}
  yardstick = min(estimates, key=estimates.__getitem__, default=default)

  def excess(schedule: Schedule, part: Problem) -> float:
    seconds = cost.seconds(schedule, part) / speed
    return max(seconds / _SAMPLE_SECONDS, part.data_bytes / room / _SAMPLE_BYTES)

  def shrunk(schedule: Schedule) -> Problem:
    part = whole
    while excess(schedule, part) > 1 and (half := part.halved()):
      if not (schedule.supports(half) and default.supports(half)):
        break
      part = half
    return part

  def sample(part: Problem) -> Sample:
    run = functools.partial(catalog.run, part)
    return Sample(part.operand_types, run, part.reads / whole.reads)

  if not whole.reads or estimates.get(yardstick, 0) / speed < _TINY_SECONDS:
    return "it is too small to measure"
  if excess(yardstick, small := shrunk(yardstick)) > _STRETCH:
    return "it is too large to measure"
  bound = _HOPELESS * estimates[yardstick] if on_cpu else math.inf
  legal = [s for s in dict.fromkeys(plan.schedule for plan in plans) if s.supports(small)]
  hopeful = [s for s in legal if s != catalog.xla and estimates.get(s, 0) <= bound]
  # The best of each kind come before a kind's other settings, in case the model misjudges a kind.
  kinds = {type(schedule): schedule for schedule in reversed(hopeful)}
  firsts = [schedule for schedule in hopeful if kinds[type(schedule)] == schedule]
  ours = [*dict.fromkeys([*hopeful[:_BEST], *firsts, *hopeful])][:_ENTRANTS]
  # "tuned" must not lose to XLA, so XLA races whatever its estimate, unless that would take long.
  is_close = estimates.get(catalog.xla, 0) <= bound
  with_xla = catalog.xla in legal and (is_close or excess(catalog.xla, small) < _STRETCH)
  candidates = [*dict.fromkeys([default, *ours, *[catalog.xla] * with_xla])]
  for_xla = None if catalog.xla in candidates else shrunk(catalog.xla)
  return Task(
    candidates,
    sample(small),
    max_temporary_bytes=4 * room * _SAMPLE_BYTES + 3 * small.data_bytes,
    baseline=catalog.xla,
    baseline_sample=sample(for_xla)
    if for_xla and excess(catalog.xla, for_xla) < _STRETCH
    else None,
  )
