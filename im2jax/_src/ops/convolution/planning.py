"""Lists the schedules of a convolution, for the planner to choose among."""

from collections.abc import Iterator, Sequence
import dataclasses
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp

from im2jax._src.ops.convolution import rules
from im2jax._src.ops.convolution.problem import Problem
from im2jax._src.ops.convolution.schedules.axis_gathers import AxisGathers
from im2jax._src.ops.convolution.schedules.fft import Fft
from im2jax._src.ops.convolution.schedules.full import Full
from im2jax._src.ops.convolution.schedules.gathered_taps import GatheredTaps
from im2jax._src.ops.convolution.schedules.kernel_columns import KernelColumns
from im2jax._src.ops.convolution.schedules.narrow import Narrow
from im2jax._src.ops.convolution.schedules.onednn import OneDnn
from im2jax._src.ops.convolution.schedules.phases import Phases
from im2jax._src.ops.convolution.schedules.planes import Planes
from im2jax._src.ops.convolution.schedules.pointwise import Pointwise
from im2jax._src.ops.convolution.schedules.polyphase import Polyphase, PolyphaseSums
from im2jax._src.ops.convolution.schedules.reduction import Reduction
from im2jax._src.ops.convolution.schedules.schedule import Schedule
from im2jax._src.ops.convolution.schedules.tap_sums import TapSums
from im2jax._src.ops.convolution.schedules.taps import Taps
from im2jax._src.ops.convolution.schedules.tiles import Tiles
from im2jax._src.ops.convolution.schedules.trimmed import Trimmed
from im2jax._src.ops.convolution.schedules.winograd import Winograd, WinogradSums
from im2jax._src.ops.convolution.schedules.xla import Xla
from im2jax._src.ops.convolution.schedules.zeros import Zeros
from im2jax._src.options import Strategy
from im2jax._src.planning import cost, planner
from im2jax._src.planning.formats import REQUIRED, Kinds
from im2jax._src.planning.plan import Catalog, Plan
from im2jax._src.windows.geometry import channels_last

# `DIRECT` schedules loop over the batch, `EXCHANGED` over the channels, and `WHOLE` over neither.
DIRECT: Sequence[Any] = (Pointwise, Tiles, Taps, GatheredTaps, Planes, KernelColumns, Winograd)
EXCHANGED: Sequence[Any] = (Reduction, TapSums, WinogradSums)
WHOLE: Sequence[Any] = (Xla, OneDnn, Fft, Polyphase, PolyphaseSums)
# These hand simpler problems to other schedules.
SPLITTING: Sequence[Any] = (Trimmed, Phases, Narrow)
# Only these gain from bfloat16 columns.
_NARROW: Sequence[Any] = (Pointwise, Tiles, Reduction, OneDnn)


def choose(problem: Problem, strategy: Strategy) -> Plan:
  if problem.is_empty:
    return Plan(Zeros(), "there is nothing to add up")
  if strategy == "full":
    return Plan(Full(), "the strategy asks for it")
  return planner.choose(CATALOG, problem, strategy)


def gain_of_fft(problem: Problem) -> float:
  """The speed-up that `fast_math` would give by an FFT, or 0 if no FFT would be chosen."""
  allowed = dataclasses.replace(problem, fast_math=True)
  if problem.is_empty or not allowed.allows_transforms:
    return 0
  exact, fast = (planner.ranked(CATALOG, p, True) for p in (problem, allowed))
  exact_seconds, fast_seconds = (min(p.seconds for p in ps if p.seconds) for ps in (exact, fast))
  return isinstance(fast[0].schedule, Fft) * exact_seconds / fast_seconds


def copies(problem: Problem, schedule: Schedule) -> tuple[bool, bool]:
  """Whether a CPU does avoidable transposes: a flag for the kernel, and one for the images."""
  geometry = problem.geometry
  is_priced = hasattr(schedule, "work") and not problem.is_empty
  if problem.target.platform != "cpu" or geometry.is_kernel_gradient or not is_priced:
    return False, False
  given = problem.typical()
  frozen = dataclasses.replace(given, has_constant_kernel=True)
  images = channels_last(len(geometry.axes)).lhs_spec
  layout = lax.ConvDimensionNumbers(images, geometry.layout.rhs_spec, images)
  last = frozen.with_geometry(dataclasses.replace(frozen.geometry, layout=layout))
  moved = [cost.terms(schedule, p)["moved bytes"] for p in (given, frozen, last)]
  return moved[0] > moved[1], moved[1] > moved[2]


def unsplit_candidates(problem: Problem) -> Iterator[Schedule]:
  forms = (*DIRECT, *EXCHANGED)
  if problem.target.devices > 1:  # The other form's loops would cross the shards.
    forms = (*EXCHANGED,) if problem.geometry.is_kernel_gradient else (*DIRECT,)
  is_narrow = problem.target.platform == "cpu" and problem.numerics.column == jnp.bfloat16
  for kind in (*forms, *WHOLE):
    if kind in _NARROW or not is_narrow:
      yield from kind.candidates(problem)


def _candidates(problem: Problem, allows_xla: bool) -> Iterator[Schedule]:
  yield from (c for c in unsplit_candidates(problem) if allows_xla or not isinstance(c, Xla))
  for split in SPLITTING:
    parts = split.subproblems(problem)
    if parts is not None and not any(part.is_empty for part in parts):
      yield split(
        tuple(choose(part, "auto" if allows_xla else "im2col").schedule for part in parts)
      )


def run(problem: Problem, schedule: Schedule, x: jax.Array, w: jax.Array) -> jax.Array:
  y = schedule.run(problem, x, w).reshape(problem.geometry.result_shape)
  return y.astype(problem.numerics.result)


_TILING = dict(tile_bytes=None, by_lines=False, batches_groups=False)
_KERNEL = dict(kernel_order="g*cf", kernel_first=False)
_KINDS: Kinds = {
  "pointwise": (Pointwise, dict(tile_bytes=None, **_KERNEL)),
  "tiles": (Tiles, dict(**_TILING, **_KERNEL)),
  "taps": (Taps, dict(order="n*gf")),
  "gathered": (GatheredTaps, {}),
  "planes": (Planes, dict(taps=80)),
  "kernel columns": (KernelColumns, {}),
  "winograd": (Winograd, dict(outputs=REQUIRED)),
  "reduction": (Reduction, dict(**_TILING, transposes=False, by_channel=False)),
  "tap sums": (TapSums, {}),
  "winograd sums": (WinogradSums, dict(outputs=REQUIRED)),
  "xla": (Xla, dict(channels_last=False)),
  "onednn": (OneDnn, {}),
  "fft": (Fft, dict(windows=None)),
  "polyphase": (Polyphase, dict(is_fused=False)),
  "polyphase sums": (PolyphaseSums, {}),
  "trimmed": (Trimmed, dict(parts=REQUIRED)),
  "phases": (Phases, dict(parts=REQUIRED)),
  "bfloat16": (Narrow, dict(parts=REQUIRED)),
}
CATALOG = Catalog("convolution", _KINDS, Xla(), _candidates, rules.plans, run, AxisGathers())
