"""The few candidates that are worth the time of measuring them."""

from collections.abc import Iterator
import dataclasses
import math

from im2jax._src.convolution.candidates import candidates
from im2jax._src.convolution.column_matrix import Tiling
from im2jax._src.convolution.heuristics import common, fast_math
from im2jax._src.convolution.problem import Problem
from im2jax._src.convolution.schedules.fft import Fft
from im2jax._src.convolution.schedules.gathered_taps import GatheredTaps
from im2jax._src.convolution.schedules.kernel_columns import KernelColumns
from im2jax._src.convolution.schedules.phases import Phases
from im2jax._src.convolution.schedules.planes import Planes
from im2jax._src.convolution.schedules.pointwise import Pointwise
from im2jax._src.convolution.schedules.reduction import Reduction
from im2jax._src.convolution.schedules.schedule import MAX_UNROLLED, Schedule, Split
from im2jax._src.convolution.schedules.tap_sums import TapSums
from im2jax._src.convolution.schedules.taps import Taps
from im2jax._src.convolution.schedules.tiles import Tiles
from im2jax._src.convolution.schedules.winograd import Winograd
from im2jax._src.convolution.schedules.xla import Xla

# How many FFT and Winograd candidates are tried, and how slow their estimate may say that they are.
_MAX_TRANSFORMS, _LEAST_GAIN = 3, 0.7


def rivals(sample: Problem, whole: Problem) -> Iterator[Schedule]:
  """The promising candidates for a sample that are legal for the whole problem too."""
  for candidate in candidates(sample, keep=_is_promising):
    if sample != whole:
      candidate = _as_measured(candidate, sample)
    if candidate.supports(whole):
      yield candidate


def uses_xla(schedule: Schedule) -> bool:
  return isinstance(schedule, Xla) or (
    isinstance(schedule, Split) and any(map(uses_xla, schedule.parts))
  )


def _as_measured(schedule: Schedule, sample: Problem) -> Schedule:
  """A tile that holds a whole sample stays that large, and does not grow with the problem."""
  if isinstance(schedule, Tiles | Reduction) and schedule.tile_bytes is None:
    return dataclasses.replace(schedule, tile_bytes=schedule.workspace(sample))
  if isinstance(schedule, Split):
    parts = map(_as_measured, schedule.parts, schedule.subproblems(sample) or ())
    return dataclasses.replace(schedule, parts=tuple(parts))
  return schedule


def _is_promising(schedule: Schedule, problem: Problem) -> bool:
  geometry = problem.geometry
  forward = geometry.exchanged()
  # Both forms are tried where the window and the result are about as large.
  direct = geometry.taps <= 4 * geometry.positions or geometry.taps <= MAX_UNROLLED
  exchanged = common.suits_exchange(problem) or 4 * geometry.taps > geometry.positions > 1
  multiplies_holes = math.prod(axis.input_dilation for axis in geometry.axes) > 4
  match schedule:
    case Fft() | Winograd():
      best = [*fast_math.gains(problem).items()][:_MAX_TRANSFORMS]
      return dict(best).get(schedule, 0) > _LEAST_GAIN
    case _ if problem.fast_math and fast_math.fft_is_far_ahead(problem):
      return False
    case Xla() | Split() | Pointwise():
      return True
    case KernelColumns():
      return geometry.taps > math.prod(geometry.input_shape)
    case Planes() if 2 * geometry.features <= geometry.channels:
      return direct and geometry.taps > 1
    case _ if multiplies_holes and Phases.subproblems(problem):
      return False
    case Tiles():
      return direct and not geometry.reads_each_pixel_once and _tiling_promises(schedule, problem)
    case Reduction():
      return exchanged and _tiling_promises(schedule, problem.exchanged())
    case Taps(order="ngf*") if common.follows_network(problem):
      return False  # Timed alone it would win, and then cost its neighbours more.
    case Taps():
      return direct and geometry.channels <= 16 and geometry.channels * geometry.features <= 256
    case GatheredTaps() if problem.in_network and all(a.stride == 1 for a in geometry.axes):
      return False  # Each gather would compute the layer before it again.
    case GatheredTaps():
      return direct and geometry.taps <= 27 and geometry.groups >= 4
    case TapSums():
      return exchanged and forward.channels * forward.features <= 256
  return False  # `Full` is a slower `Tiles`.


def _tiling_promises(tiling: Tiling, problem: Problem) -> bool:
  geometry = problem.geometry
  if geometry.groups > 8 and geometry.terms * geometry.features <= MAX_UNROLLED:
    return False  # Many products, each of a few numbers.
  if tiling.batches_groups and tiling.tile(problem).groups == 1:
    return False
  # Lines help where pixels are narrow. In between, both ways to gather are tried.
  return (
    geometry.channels <= 32
    if tiling.by_lines
    else (
      geometry.channels >= 3 or not dataclasses.replace(tiling, by_lines=True).can_gather(problem)
    )
  )
