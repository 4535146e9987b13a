"""What the heuristics of all platforms share."""

from collections.abc import Callable, Iterator

from im2jax._src.convolution.plan import Plan
from im2jax._src.convolution.problem import Problem
from im2jax._src.convolution.schedules.phases import Phases
from im2jax._src.windows.geometry import Geometry


def first_legal(problem: Problem, preferences: Iterator[Plan]) -> Plan:
  return next(plan for plan in preferences if plan.schedule.supports(problem))


def phases(problem: Problem, choose: Callable[[Problem], Plan]) -> Iterator[Plan]:
  if (parts := Phases.subproblems(problem)) is not None:
    schedule = Phases(tuple(choose(part).schedule for part in parts))
    yield Plan(schedule, "plain convolutions skip the inserted zeros")


def suits_exchange(geometry: Geometry) -> bool:
  """Whether to treat a convolution as a kernel gradient."""
  return geometry.channels_lead_batch
