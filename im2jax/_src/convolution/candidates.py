"""Lists the schedules that can compute a problem."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from im2jax._src.convolution.problem import Problem
from im2jax._src.convolution.schedules.axis_gathers import AxisGathers
from im2jax._src.convolution.schedules.fft import Fft
from im2jax._src.convolution.schedules.full import Full
from im2jax._src.convolution.schedules.gathered_taps import GatheredTaps
from im2jax._src.convolution.schedules.kernel_columns import KernelColumns
from im2jax._src.convolution.schedules.phases import Phases
from im2jax._src.convolution.schedules.planes import Planes
from im2jax._src.convolution.schedules.pointwise import Pointwise
from im2jax._src.convolution.schedules.real_parts import RealParts
from im2jax._src.convolution.schedules.reduction import Reduction
from im2jax._src.convolution.schedules.schedule import Schedule
from im2jax._src.convolution.schedules.tap_sums import TapSums
from im2jax._src.convolution.schedules.taps import Taps
from im2jax._src.convolution.schedules.tiles import Tiles
from im2jax._src.convolution.schedules.trimmed import Trimmed
from im2jax._src.convolution.schedules.winograd import Winograd, WinogradSums
from im2jax._src.convolution.schedules.xla import Xla
from im2jax._src.convolution.schedules.zeros import Zeros

# These loop over the batch, these over the channels, and these over neither.
DIRECT: Sequence[Any] = (Pointwise, Tiles, Taps, GatheredTaps, Planes, KernelColumns, Winograd)
EXCHANGED: Sequence[Any] = (Reduction, TapSums, WinogradSums)
WHOLE: Sequence[Any] = (Full, Xla, Fft, AxisGathers)
# These hand simpler problems to other schedules, of which only the later ones split again.
SPLITTING: Sequence[Any] = (RealParts, Trimmed, Phases)


def candidates(
  problem: Problem,
  keep: Callable[[Schedule, Problem], bool] = lambda *_: True,
  splits: Sequence[Any] = SPLITTING,
) -> Iterator[Schedule]:
  """Every legal candidate that `keep` accepts. All the parts of a split one have one schedule."""
  return (c for c in _listed(problem, keep, splits) if c.supports(problem) and keep(c, problem))


def _listed(
  problem: Problem, keep: Callable[[Schedule, Problem], bool], splits: Sequence[Any]
) -> Iterator[Schedule]:
  if problem.is_empty:
    yield Zeros()
    return
  forms = (*DIRECT, *EXCHANGED)
  if problem.target.devices > 1:  # The other form's loops would cross the shards.
    forms = (*EXCHANGED,) if problem.geometry.channels_may_be_images else (*DIRECT,)
  for schedule in (*forms, *WHOLE):
    yield from schedule.candidates(problem)
  for split in splits:
    if parts := split.subproblems(problem):
      largest = max(parts, key=lambda part: part.geometry.taps)
      inner = candidates(largest, keep, splits[splits.index(split) + 1 :])
      yield from (split((c,) * len(parts)) for c in inner)
