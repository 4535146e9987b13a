"""What the heuristics of all platforms share."""

from collections.abc import Callable, Iterator

from im2jax._src.convolution.problem import Problem
from im2jax._src.convolution.schedules.phases import Phases
from im2jax._src.convolution.schedules.schedule import MAX_UNROLLED
from im2jax._src.tuning.plan import Plan
from im2jax._src.windows.sizes import is_static, surely_within


def first_legal(problem: Problem, preferences: Iterator[Plan]) -> Plan:
  return next(plan for plan in preferences if plan.schedule.supports(problem))


def phases(problem: Problem, choose: Callable[[Problem], Plan]) -> Iterator[Plan]:
  if (parts := Phases.subproblems(problem)) is not None:
    schedule = Phases(tuple(choose(part).schedule for part in parts))
    yield Plan(schedule, "plain convolutions skip the inserted zeros")


def suits_exchange(problem: Problem) -> bool:
  """Whether to treat a convolution as a kernel gradient: one with more taps than outputs.

  Where that is close, the form that needs no transposed input wins.
  """
  geometry = problem.geometry
  taps, positions = geometry.taps, geometry.positions
  if problem.target.devices > 1 or not is_static(taps, positions):
    return geometry.channels_may_be_images
  if geometry.channels_lead_batch:
    return 4 * taps >= positions
  return taps > max(4 * positions, MAX_UNROLLED) and positions > 1


def follows_network(problem: Problem) -> bool:
  """Whether a layer should run channels-last, as its neighbours do, even if alone it would not."""
  geometry = problem.geometry
  return (
    problem.in_network
    and geometry.groups != 1
    and len(geometry.axes) > 1
    and surely_within(16, geometry.groups * geometry.features)
    and surely_within(geometry.taps, MAX_UNROLLED)
  )
