"""Estimates when FFT or Winograd repays its transforms.

Costs count the multiply-adds of a CPU's matrix product that would take as long.
"""

from collections.abc import Iterator
import dataclasses
import math

from im2jax._src.convolution.heuristics import common
from im2jax._src.convolution.problem import Problem
from im2jax._src.convolution.schedules.fft import Fft
from im2jax._src.convolution.schedules.winograd import Winograd, WinogradSums
from im2jax._src.tuning.plan import Plan
from im2jax._src.windows.sizes import ceil_div

# Narrower groups than this are fused sums, whose multiply-adds take this many times as long.
NARROW, NARROW_COST = 16, 3
# A matrix product first packs each weight.
WEIGHT_COST = 30
# One point of a transform for each doubling of its size; a product of two points; a call.
BUTTERFLY_COST, PRODUCT_COST, CALL_COST = 16, 30, 3e6
# One transform that is longer than this falls out of cache, and is not vectorised.
LONG_TRANSFORM, LONG_COST = 2**15, 3
# Cutting several axes into blocks, and joining them again, about doubles the time.
BLOCKS_COST = 2
# An element that a Winograd pass writes: of a tile, which is in cache, and of the kernel.
PASS_COST, KERNEL_PASS_COST = 14, 60
# Winograd's many small products take this many times as long as one large one.
BATCHED_COST = 1.25
# The least gain that is chosen, since estimates are rough. Nothing was timed on accelerators.
MIN_GAIN, MIN_ACCELERATOR_GAIN = 1.15, 16
SEVERALFOLD = 3


def plans(problem: Problem) -> Iterator[Plan]:
  on_cpu = problem.target.platform == "cpu"
  for schedule, gain in gains(problem).items():
    if isinstance(schedule, Fft) and gain > (MIN_GAIN if on_cpu else MIN_ACCELERATOR_GAIN):
      yield Plan(schedule, "a long window is cheaper as a product of spectra")
    elif on_cpu and gain > MIN_GAIN:
      yield Plan(schedule, "patches of 3-tap windows share their products")


def gains(problem: Problem) -> dict[Fft | Winograd, float]:
  """The legal candidates, from best to worst, with their estimated speed over a direct sum."""
  if not problem.allows_transforms:
    return {}
  winograd = WinogradSums if common.suits_exchange(problem) else Winograd
  costs: dict[Fft | Winograd, float] = {
    **{c: _fft_cost(problem, c) for c in Fft.candidates(problem) if c.supports(problem)},
    **{c: _winograd_cost(problem, c) for c in winograd.candidates(problem) if c.supports(problem)},
  }
  direct = _direct_cost(problem) if costs else 0
  return {c: direct / costs[c] for c in sorted(costs, key=costs.__getitem__)}


def fft_is_far_ahead(problem: Problem) -> bool:
  """Whether an FFT is several times faster than any direct sum, or would be if it were allowed."""
  allowed = gains(dataclasses.replace(problem, fast_math=True))
  least = SEVERALFOLD if problem.target.platform == "cpu" else MIN_ACCELERATOR_GAIN
  return any(isinstance(schedule, Fft) and gain > least for schedule, gain in allowed.items())


def _direct_cost(problem: Problem) -> float:
  geometry = problem.geometry
  # Taps that meet only padding are trimmed.
  reach = math.prod(
    min(1, (a.size * a.input_dilation + a.output * a.stride) / a.window) for a in geometry.axes
  )
  products = reach * geometry.flops / 2 * (NARROW_COST if geometry.features < NARROW else 1)
  weights = min(
    geometry.taps * geometry.channels, geometry.rows if common.suits_exchange(problem) else math.inf
  )
  is_complex = problem.numerics.operand.kind == "c"
  return (1 + is_complex) * products + WEIGHT_COST * weights * geometry.groups * geometry.features


def _fft_cost(problem: Problem, schedule: Fft) -> float:
  geometry, cuts = problem.geometry, schedule.cuts(problem)
  lengths = [cut.length for cut in cuts if cut.axis.window > 1]
  point = BUTTERFLY_COST * math.log2(math.prod(lengths))
  point *= LONG_COST if max(lengths) > LONG_TRANSFORM else 1
  point *= BLOCKS_COST if len(lengths) > 1 and any(cut.count > 1 for cut in cuts) else 1
  rows = geometry.batch * math.prod(cut.count for cut in cuts)
  weights = geometry.channels * geometry.features
  transforms = rows * (geometry.channels + geometry.features) + weights
  points = geometry.groups * math.prod(cut.length for cut in cuts)
  return CALL_COST + points * (point * transforms + PRODUCT_COST * rows * weights)


def _winograd_cost(problem: Problem, schedule: Winograd) -> float:
  forward = schedule.forward(problem).geometry
  if min(forward.channels, forward.features) < NARROW or problem.numerics.operand.kind == "c":
    return math.inf
  chosen = [m for m in schedule.outputs if m > 1]
  patches = forward.batch * math.prod(map(ceil_div, forward.output_shape, schedule.outputs))
  points, terms = math.prod(m + 2 for m in chosen), forward.terms // 3 ** len(chosen)
  # Each pass has more elements than the one before. One more pads, or copies into the result.
  passes = sum(
    math.prod(chosen[i:]) * math.prod(m + 2 for m in chosen[:i]) for i in range(len(chosen) + 1)
  )
  gathered = points * terms * (terms != forward.channels)
  moved = patches * (passes * (forward.channels + forward.features) + gathered)
  weights = points * terms * forward.features
  each_group = weights * (BATCHED_COST * patches + KERNEL_PASS_COST) + PASS_COST * moved
  return CALL_COST + forward.groups * each_group
