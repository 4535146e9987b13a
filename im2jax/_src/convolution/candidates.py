"""Lists the schedules that can compute a problem."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from im2jax._src.convolution.problem import Problem
from im2jax._src.convolution.schedules.full import Full
from im2jax._src.convolution.schedules.gathered_taps import GatheredTaps
from im2jax._src.convolution.schedules.phases import Phases
from im2jax._src.convolution.schedules.planes import Planes
from im2jax._src.convolution.schedules.pointwise import Pointwise
from im2jax._src.convolution.schedules.reduction import Reduction
from im2jax._src.convolution.schedules.schedule import Schedule
from im2jax._src.convolution.schedules.tap_sums import TapSums
from im2jax._src.convolution.schedules.taps import Taps
from im2jax._src.convolution.schedules.tiles import Tiles
from im2jax._src.convolution.schedules.xla import Xla
from im2jax._src.convolution.schedules.zeros import Zeros

DIRECT: Sequence[Any] = (
  Pointwise,
  Tiles,
  Taps,
  GatheredTaps,
  Planes,
  Reduction,
  TapSums,
  Full,
  Xla,
)
SPLITTING: Sequence[Any] = (Phases,)


def candidates(
  problem: Problem, keep: Callable[[Schedule, Problem], bool] = lambda *_: True
) -> Iterator[Schedule]:
  """Every legal candidate that `keep` accepts. All the parts of a split one have one schedule."""
  for kind in (Zeros,) if problem.is_empty else DIRECT:
    yield from (c for c in kind.candidates(problem) if c.supports(problem) and keep(c, problem))
  for kind in () if problem.is_empty else SPLITTING:
    if parts := kind.subproblems(problem):
      largest = max(parts, key=lambda part: part.geometry.taps)
      split = (kind((c,) * len(parts)) for c in candidates(largest, keep))
      yield from (c for c in split if c.supports(problem) and keep(c, problem))
