"""Lists the schedules of a convolution, and makes the choices that the cost model cannot."""

from collections.abc import Iterator, Sequence
import dataclasses
import math
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp

from im2jax._src.conv.problem import Problem
from im2jax._src.conv.schedules.axis_gathers import AxisGathers
from im2jax._src.conv.schedules.fft import Fft
from im2jax._src.conv.schedules.full import Full
from im2jax._src.conv.schedules.gathered_taps import GatheredTaps
from im2jax._src.conv.schedules.kernel_columns import KernelColumns
from im2jax._src.conv.schedules.onednn import OneDnn
from im2jax._src.conv.schedules.phases import Phases
from im2jax._src.conv.schedules.planes import Planes
from im2jax._src.conv.schedules.pointwise import Pointwise
from im2jax._src.conv.schedules.polyphase import Polyphase, PolyphaseSums
from im2jax._src.conv.schedules.reduction import Reduction
from im2jax._src.conv.schedules.schedule import Narrow, Schedule, Trimmed, Zeros
from im2jax._src.conv.schedules.tap_sums import TapSums
from im2jax._src.conv.schedules.taps import Taps
from im2jax._src.conv.schedules.tiles import Tiles
from im2jax._src.conv.schedules.winograd import Winograd, WinogradSums
from im2jax._src.conv.schedules.xla import Xla
from im2jax._src.conv.xla_cost import reaches_ynnpack
from im2jax._src.options import Strategy
from im2jax._src.planning import cost, planner
from im2jax._src.planning.formats import REQUIRED, Kinds
from im2jax._src.planning.plan import UNKNOWN_SHARDING, Catalog, Plan
from im2jax._src.windows.blocks import MAX_UNROLLED
from im2jax._src.windows.geometry import channels_last
from im2jax._src.windows.sizes import surely_above, surely_within

# `DIRECT` schedules loop over the batch, `EXCHANGED` over the channels, and `WHOLE` over neither.
DIRECT: Sequence[Any] = (Pointwise, Tiles, Taps, GatheredTaps, Planes, KernelColumns, Winograd)
EXCHANGED: Sequence[Any] = (Reduction, TapSums, WinogradSums)
WHOLE: Sequence[Any] = (Xla, OneDnn, Fft, Polyphase, PolyphaseSums)
# These hand simpler problems to other schedules.
SPLITTING: Sequence[Any] = (Trimmed, Phases, Narrow)
# Only these gain from bfloat16 columns.
_NARROW: Sequence[Any] = (Pointwise, Tiles, Reduction, OneDnn)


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

# Left alone, XLA transposes all of a channels-first network's kernels before its first layer. From
# this many weights on, that costs more than putting each layer in an `unfused` call.
_MANY_WEIGHTS = 2**17
# In a network, XLA fuses its best kernel with the norms and activations around it. Our schedules
# must be estimated this many times as fast to make up for that, or its square if the result is
# large or pooled.
_FUSION_GAIN = 1.7
# A result that is larger than this no longer stays in cache for the next layer.
_LARGE_RESULT_BYTES = 2**23
# Nothing was timed on accelerators, so an FFT must gain this much by a CPU's estimate. It is
# also where `explain` starts to advise one.
_ACCELERATOR_FFT_GAIN = 3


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


def _rules(problem: Problem, allows_xla: bool, ranking: Sequence[Plan]) -> Iterator[Plan]:
  """The choices that no timing of one layer on a CPU shows."""
  on_cpu = problem.target.platform == "cpu"
  return (_among_neighbours if on_cpu else _on_accelerators)(problem, allows_xla, ranking)


def _among_neighbours(
  problem: Problem, allows_xla: bool, ranking: Sequence[Plan]
) -> Iterator[Plan]:
  geometry = problem.geometry
  if allows_xla and problem.target.devices > 1:
    yield Plan(Xla(), UNKNOWN_SHARDING, is_final=True)
  if geometry.is_kernel_gradient:  # Its result goes to no other layer.
    return
  # Groups with this many features per channel come from `vmap` over kernels, which then moves the
  # group axis back to the front.
  widens = geometry.groups != 1 and surely_within(16 * (geometry.channels + 1), geometry.features)
  if problem.is_mapped and widens and surely_within(geometry.terms, MAX_UNROLLED):
    yield Plan(Taps("gn*f"), "under vmap, each group's result should be contiguous", is_final=True)
  if allows_xla and problem.in_network and geometry.groups == 1:
    yield from _dense_in_network(problem, ranking)


def _dense_in_network(problem: Problem, ranking: Sequence[Plan]) -> Iterator[Plan]:
  geometry, cheapest = problem.geometry, ranking[0].schedule
  products = (p for p in ranking if isinstance(p.schedule, Pointwise | Narrow | OneDnn))
  product = next(products, None) if Pointwise().supports(problem) else None
  # With a few channels, multiply-adds can be many times as fast as a matrix product.
  taps = min((p.seconds or 0 for p in ranking if isinstance(p.schedule, Taps)), default=math.inf)
  if product and (product.seconds or 0) < _FUSION_GAIN * taps:
    yield Plan(product.schedule, "a matrix product, not fused with its neighbours", is_final=True)
  xla = next((plan for plan in ranking if isinstance(plan.schedule, Xla)), None)
  if not (xla and reaches_ynnpack(problem)):
    return
  has_many_weights = surely_within(_MANY_WEIGHTS, geometry.terms * geometry.features)
  if has_many_weights and surely_above(geometry.terms, geometry.rows):
    # The kernel is larger than the result, so fusion saves little and can cost much: JAX 0.10
    # chains such layers into one call, which takes several times as long as separate calls.
    best = min((p for p in ranking if p.schedule != Xla()), key=lambda p: p.seconds or 0)
    yield Plan(best.schedule, "its kernel is larger than its result, so fusion would not help")
    return
  saves_much = problem.fusion == "pool" or surely_above(problem.result_bytes, _LARGE_RESULT_BYTES)
  gain = _FUSION_GAIN ** (1 + saves_much)
  is_close = problem.fusion and (xla.seconds or 0) < gain * (ranking[0].seconds or 0)
  # What an option asks for gives way only to a pool.
  is_other = isinstance(cheapest, Winograd | Fft | OneDnn | Narrow) and problem.fusion != "pool"
  if isinstance(cheapest, Xla) or (is_close and not is_other):
    seals = has_many_weights and not geometry.channels_last
    reason = "XLA's kernel is about as fast, and fuses with its neighbours"
    yield Plan(Xla(seals), reason, is_final=bool(is_close and saves_much))


def _on_accelerators(problem: Problem, allows_xla: bool, ranking: Sequence[Plan]) -> Iterator[Plan]:
  """The plans for a GPU or TPU, best first. Nothing was timed there, so the rules are simple."""
  geometry = problem.geometry
  ffts = [plan for plan in ranking if isinstance(plan.schedule, Fft)]
  others = (plan.seconds or 0 for plan in ranking if plan not in ffts)
  if ffts and min(others) > _ACCELERATOR_FFT_GAIN * (ffts[0].seconds or 0):
    yield ffts[0]
  if allows_xla:
    yield Plan(Xla(), "accelerators have tuned kernels")
  if (parts := Phases.subproblems(problem)) is not None:
    yield Plan(Phases(tuple(_best_on_accelerators(part) for part in parts)), Phases.reason)
  polyphase = PolyphaseSums if geometry.is_kernel_gradient else Polyphase
  yield from (Plan(schedule, schedule.reason) for schedule in polyphase.candidates(problem))
  # A loop would wait for each small kernel in turn, so tiles are as large as is allowed.
  reduction = Plan(Reduction(batches_groups=True), Reduction.reason)
  if geometry.is_kernel_gradient or surely_above(geometry.taps, 4 * geometry.positions + 4):
    yield reduction
  narrow = geometry.groups != 1 and surely_within(geometry.terms, MAX_UNROLLED)
  if narrow or geometry.variant == "depthwise":
    yield Plan(Taps("n*gf" if geometry.features_last else "ngf*"), Taps.reason)
  yield Plan(Pointwise(), Pointwise.reason)
  yield Plan(Tiles(batches_groups=True), "one matrix product of the columns")
  yield reduction


def _best_on_accelerators(problem: Problem) -> Schedule:
  schedules = (plan.schedule for plan in _on_accelerators(problem, False, ()))
  return next(schedule for schedule in schedules if schedule.supports(problem))


CATALOG = Catalog("convolution", _KINDS, Xla(), _candidates, _rules, run, AxisGathers())
