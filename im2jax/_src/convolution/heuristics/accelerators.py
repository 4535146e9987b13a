"""Chooses a schedule for a GPU or a TPU. Nothing here was timed, so it keeps to simple rules."""

from collections.abc import Iterator
import functools

from im2jax._src.convolution.heuristics import common, fast_math
from im2jax._src.convolution.problem import Problem
from im2jax._src.convolution.schedules.pointwise import Pointwise
from im2jax._src.convolution.schedules.reduction import Reduction
from im2jax._src.convolution.schedules.schedule import MAX_UNROLLED
from im2jax._src.convolution.schedules.taps import Taps
from im2jax._src.convolution.schedules.tiles import Tiles
from im2jax._src.convolution.schedules.xla import Xla
from im2jax._src.tuning.plan import Plan
from im2jax._src.windows.sizes import surely_within


def choose(problem: Problem, allows_xla: bool) -> Plan:
  return common.first_legal(problem, _preferences(problem, allows_xla))


def _preferences(problem: Problem, allows_xla: bool) -> Iterator[Plan]:
  """Plans from best to worst. The last two are legal between them for every problem."""
  geometry = problem.geometry
  yield from fast_math.plans(problem)
  if allows_xla:
    yield Plan(Xla(), "accelerators have tuned kernels")
  yield from common.phases(problem, functools.partial(choose, allows_xla=False))
  # A loop would wait for each small kernel in turn, so a tile takes all that it may.
  reduction = Plan(Reduction(batches_groups=True), "the window is larger than the result")
  if common.suits_exchange(problem):
    yield reduction
  narrow = geometry.groups != 1 and surely_within(geometry.terms, MAX_UNROLLED)
  if narrow or geometry.variant == "depthwise":
    order = "n*gf" if geometry.features_last else "ngf*"
    yield Plan(Taps(order), "each group has too few channels for a matrix product")
  yield Plan(Pointwise(), "the input is its own column matrix")
  yield Plan(Tiles(batches_groups=True), "one matrix product of the columns")
  yield reduction
