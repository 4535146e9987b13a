"""The choices that the cost model cannot make: no timing of one layer on a CPU shows them."""

from collections.abc import Iterator, Sequence
import math

from im2jax._src.ops.convolution.problem import Problem
from im2jax._src.ops.convolution.schedules.fft import Fft
from im2jax._src.ops.convolution.schedules.narrow import Narrow
from im2jax._src.ops.convolution.schedules.onednn import OneDnn
from im2jax._src.ops.convolution.schedules.phases import Phases
from im2jax._src.ops.convolution.schedules.planes import Planes
from im2jax._src.ops.convolution.schedules.pointwise import Pointwise
from im2jax._src.ops.convolution.schedules.polyphase import Polyphase, PolyphaseSums
from im2jax._src.ops.convolution.schedules.reduction import Reduction
from im2jax._src.ops.convolution.schedules.schedule import Schedule
from im2jax._src.ops.convolution.schedules.taps import Taps
from im2jax._src.ops.convolution.schedules.tiles import Tiles
from im2jax._src.ops.convolution.schedules.xla import Xla
from im2jax._src.ops.convolution.xla_cost import reaches_ynnpack, threads_of
from im2jax._src.planning.plan import UNKNOWN_SHARDING, Plan
from im2jax._src.windows.blocks import MAX_UNROLLED
from im2jax._src.windows.sizes import surely_above, surely_within

# Left alone, XLA transposes all of a channels-first network's kernels before its first layer. From
# this many weights on, that costs more than putting each layer in an `unfused` call.
_MANY_WEIGHTS = 2**17
# In a network, XLA fuses its best kernel with the norms and activations around it. Our schedules
# must be estimated this many times as fast to make up for that, and more for a large result.
_FUSION_GAIN = 1.7
# A result that is larger than this no longer stays in cache for the next layer.
_LARGE_RESULT_BYTES = 2**23
# Nothing was timed on accelerators, so an FFT must gain this much by a CPU's estimate.
_ACCELERATOR_FFT_GAIN = 16


def plans(problem: Problem, allows_xla: bool, ranking: Sequence[Plan]) -> Iterator[Plan]:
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
  is_large = surely_above(problem.result_bytes, _LARGE_RESULT_BYTES)
  is_stem = isinstance(cheapest, Taps) and all(axis.stride == 1 for axis in geometry.axes)
  has_threads = 2 * threads_of(problem.typical()) >= problem.target.machine.cores
  if is_large and is_stem and has_threads:
    reason = "XLA fuses it with the next layer, and never stores its result"
    yield Plan(Xla(), reason, is_final=True)
  has_many_weights = surely_within(_MANY_WEIGHTS, geometry.terms * geometry.features)
  if has_many_weights and surely_above(geometry.terms, geometry.rows):
    # The kernel is larger than the result, so fusion saves little and can cost much: JAX 0.10
    # chains such layers into one call, which takes several times as long as separate calls.
    best = min((p for p in ranking if p.schedule != Xla()), key=lambda p: p.seconds or 0)
    yield Plan(best.schedule, "its kernel is larger than its result, so fusion would not help")
    return
  gain = _FUSION_GAIN**2 if is_large else _FUSION_GAIN
  is_close = (xla.seconds or 0) < gain * (ranking[0].seconds or 0)
  if isinstance(cheapest, Xla) or (is_close and isinstance(cheapest, Tiles | Reduction | Planes)):
    seals = has_many_weights and not geometry.channels_last
    yield Plan(Xla(seals), "XLA's kernel is about as fast, and fuses with its neighbours")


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
