"""Chooses a schedule for a CPU. Every threshold between our own schedules is here."""

from collections.abc import Iterator
import math

import jax

from im2jax._src.convolution.heuristics import common, fast_math, xla_on_cpu
from im2jax._src.convolution.problem import Problem
from im2jax._src.convolution.schedules.gathered_taps import GatheredTaps
from im2jax._src.convolution.schedules.kernel_columns import KernelColumns
from im2jax._src.convolution.schedules.planes import Planes, tap_bytes
from im2jax._src.convolution.schedules.pointwise import Pointwise
from im2jax._src.convolution.schedules.real_parts import RealParts
from im2jax._src.convolution.schedules.reduction import Reduction
from im2jax._src.convolution.schedules.schedule import MAX_UNROLLED
from im2jax._src.convolution.schedules.tap_sums import TapSums
from im2jax._src.convolution.schedules.taps import Taps
from im2jax._src.convolution.schedules.tiles import Tiles
from im2jax._src.convolution.schedules.trimmed import Trimmed
from im2jax._src.tuning.plan import Plan
from im2jax._src.windows.geometry import Geometry
from im2jax._src.windows.sizes import is_static, surely_above, surely_within

# Larger tiles fall out of cache and then page-fault; smaller ones cannot keep the threads of one
# matrix product busy.
TILE_BYTES = 4 * 2**20
# The most that is still in cache when it is read back.
CACHE_BYTES = 2 * TILE_BYTES
# XLA:CPU's vectors have 8 floats. An innermost axis that is shorter leaves lanes idle.
LANES = 8
# Columns with fewer elements are gathered in microseconds, so unrolling cannot repay its compiling.
SMALL_COLUMNS = 2**17
# With one group, a matrix product overtakes fused taps at about this many terms per output.
MAX_DENSE_TERMS = 32
# The same for the kernel gradient of many groups, in channels times features of one group.
MAX_SUMMED_WEIGHTS = 64
# Gathered taps take twice as long to compile as sliced ones, and need an index each.
MAX_GATHERED_TAPS = 9
# An element of a plane is written, padded and read back: the cost of this many gathered ones.
PLANE_COST = 6
# XLA:CPU is slow to contract a left operand's first axis, unless there are this many features.
# Transposing the cotangent avoids that, and pays with as many columns and twice as many rows.
TRANSPOSE_BREAK_EVEN = 256
# Gathering an element takes about as long as this many multiply-adds of a matrix product.
GATHER_COST = 32
# With at most this many channels times features, fused taps beat a matrix product for any window.
MAX_TAP_WEIGHTS = 32
# Past this stride along its vectors, each tap reads a cache line for one number.
MAX_TAP_STRIDE = 4
# Trimming copies the kernel and the result, so it must leave at most this share of the products.
MAX_TRIMMED_SHARE = 0.7


def choose(problem: Problem, allows_xla: bool) -> Plan:
  return common.first_legal(problem, _simplifications(problem, allows_xla))


def _simplifications(problem: Problem, allows_xla: bool) -> Iterator[Plan]:
  """Plans that drop work or change its type, and then the best for the problem as it is."""
  geometry = problem.geometry
  if _suits_kernel_columns(geometry):
    yield Plan(KernelColumns(), "every window covers the whole input")
  for inner in Trimmed.subproblems(problem) or ():
    kept = inner.geometry.taps * inner.geometry.positions
    if kept <= MAX_TRIMMED_SHARE * geometry.taps * geometry.positions:
      parts = (choose(inner, allows_xla).schedule,)
      yield Plan(Trimmed(parts), "many taps meet nothing but padding")
  yield from fast_math.plans(problem)
  ours = _best_of_ours(problem)
  if allows_xla:
    yield from xla_on_cpu.plans(problem, ours.schedule)
  # Real parts copy the kernel four times, and a kernel gradient's may be its largest array.
  x_size, w_size = map(math.prod, geometry.operand_shapes)
  large_cotangent = geometry.channels_lead_batch and surely_above(w_size, 2 * x_size)
  if (geometry.channels != 1 or geometry.features != 1) and not large_cotangent:
    for inner in RealParts.subproblems(problem) or ():
      parts = (choose(inner, allows_xla=False).schedule,)
      yield Plan(RealParts(parts), "real matrix products are faster than complex ones")
  yield ours


def _best_of_ours(problem: Problem) -> Plan:
  return common.first_legal(problem, _preferences(problem))


def _preferences(problem: Problem) -> Iterator[Plan]:
  """Plans from best to worst. The last two are legal between them for every problem."""
  if _suits_taps_on_holes(problem.geometry):
    yield Plan(Taps(_tap_order(problem)), "too few terms to repay skipping the zeros")
  if problem.geometry.is_transposed:
    for inner in Trimmed.subproblems(problem) or ():  # Or each phase would have to pad its input.
      yield Plan(Trimmed((_best_of_ours(inner).schedule,)), "some outputs read nothing but padding")
  yield from common.phases(problem, _best_of_ours)
  if _skips_most_of_a_large_window(problem):
    yield Plan(TapSums(), "each block of taps would copy the whole input")
  if common.suits_exchange(problem) and not _has_images_to_contract(problem):
    yield from _tap_sums(problem)
    yield from _reductions(problem)
  yield from _taps(problem)
  yield from _planes(problem)
  tiles_groups = problem.geometry.channels_last and surely_above(problem.data_bytes, CACHE_BYTES)
  for tile_bytes in (TILE_BYTES, None) if tiles_groups else (None,):
    yield Plan(Pointwise(tile_bytes), "the input is its own column matrix")
  for tile_bytes, by_lines in _tilings(problem):
    yield Plan(
      Tiles(tile_bytes, by_lines), "each tile of columns is multiplied while it is in cache"
    )
  yield from _reductions(problem)


def _suits_kernel_columns(geometry: Geometry) -> bool:
  """Whether columns of the kernel cost at most half as much as columns of the input."""
  images, features = geometry.batch, geometry.features
  of_kernel = (
    math.prod(geometry.input_shape) * jax.core.max_dim(features, LANES) * (images + GATHER_COST)
  )
  return surely_within(2 * of_kernel, geometry.taps * images * (features + GATHER_COST))


def _suits_taps_on_holes(geometry: Geometry) -> bool:
  """Interleaving the phases is a pass over the result, which a few wasted terms cost less than."""
  few_terms = geometry.groups == 1 and surely_within(geometry.terms, MAX_DENSE_TERMS // 2)
  holes = math.prod(axis.input_dilation for axis in geometry.axes)
  return few_terms and holes > 1 and surely_within(2 * geometry.channels, geometry.features)


def _skips_most_of_a_large_window(problem: Problem) -> bool:
  geometry = problem.geometry
  return (
    geometry.channels == problem.target.devices == 1
    and surely_within(LANES, geometry.groups)
    and surely_above(geometry.taps, MAX_UNROLLED)
    and math.prod(axis.stride for axis in geometry.axes) > 2 * LANES
  )


def _has_images_to_contract(problem: Problem) -> bool:
  """A depthwise kernel gradient with a long window: only its images fill a matrix product."""
  geometry = problem.geometry
  return (
    geometry.batch == problem.target.devices == 1
    and surely_above(LANES, geometry.groups)
    and surely_within(geometry.features, 2)
    and surely_within(2 * LANES, geometry.channels)
    and surely_within(geometry.taps, 4 * geometry.positions)
  )


def _is_small(geometry: Geometry) -> bool:
  images = geometry.batch if is_static(geometry.batch) else 1
  elements = geometry.groups * images * geometry.positions * (geometry.terms + geometry.features)
  return not surely_within(SMALL_COLUMNS, elements)


def _taps(problem: Problem) -> Iterator[Plan]:
  geometry, order = problem.geometry, _tap_order(problem)
  long_window = surely_above(geometry.taps, 2 * LANES)
  along_rows = order == "ngf*" or geometry.groups * geometry.features == 1
  stride = geometry.axes[-1].stride if along_rows and geometry.axes else 1
  if long_window and (
    stride > MAX_TAP_STRIDE or surely_above(LANES, geometry.rows * geometry.groups)
  ):
    suits = False  # These are dot products, and would loop over scalars here.
  elif geometry.variant == "depthwise":
    suits = True
  elif _is_small(geometry):
    suits = False
  else:
    weights = geometry.channels * geometry.features
    limit = MAX_TAP_WEIGHTS * (2 if surely_within(geometry.features, LANES // 2) else 1)
    few_weights = surely_within(weights, limit) and surely_within(geometry.features, LANES)
    few_weights &= along_rows and not geometry.is_transposed
    if geometry.groups != 1:
      suits = surely_within(geometry.terms, MAX_UNROLLED) or (few_weights and stride <= 2)
    else:
      few_terms = geometry.taps != 1 and surely_within(geometry.terms, MAX_DENSE_TERMS)
      suits = (few_terms or few_weights) and surely_within(geometry.channels, LANES)
  reason = "each group has too few channels for a matrix product"
  if suits and _gathers_taps(problem):
    yield Plan(GatheredTaps(), reason)
  if suits:
    yield Plan(Taps(order), reason)


def _gathers_taps(problem: Problem) -> bool:
  """A padded copy costs more than the taps if strides skip most of it, or if it is large."""
  geometry = problem.geometry
  elements = geometry.batch * math.prod(geometry.padded_shape) * geometry.groups
  large = surely_above(elements * problem.numerics.operand.itemsize, CACHE_BYTES)
  return (
    (large or any(axis.stride > 1 for axis in geometry.axes))
    and surely_within(geometry.taps, MAX_GATHERED_TAPS)
    and surely_above(geometry.groups, max(LANES, geometry.taps))
  )


def _tap_order(problem: Problem) -> str:
  """Puts an axis innermost that fills vectors, if possible without a transpose."""
  geometry = problem.geometry
  long_rows = bool(geometry.axes) and not surely_above(LANES, geometry.axes[-1].output)
  few_channels = surely_within(geometry.groups * geometry.features, LANES)
  long_stride = any(axis.stride > MAX_TAP_STRIDE for axis in geometry.axes[-1:])
  # Along a signal's rows, taps share cache lines. Across its channels, each has lines of its own.
  is_signal = len(geometry.axes) == geometry.channels == 1 and surely_within(
    8 * LANES, geometry.positions
  )
  # Two transposes cost little beside a long window.
  is_long = surely_above(geometry.terms, MAX_DENSE_TERMS) and not long_stride
  repays_transposes = is_long and (few_channels or (is_signal and geometry.axes[0].stride == 1))
  if long_rows and (
    repays_transposes or not (geometry.features_last or common.follows_network(problem))
  ):
    return "ngf*"
  # Groups that widen so much come from kernels under `vmap`, which wants each one's result whole.
  if geometry.groups != 1 and surely_within(2 * LANES * (geometry.channels + 1), geometry.features):
    return "gn*f"
  if not surely_above(LANES // 2, geometry.features):
    return "n*gf"
  few_groups = surely_above(LANES, geometry.groups) and surely_above(geometry.terms, LANES // 2)
  moves = geometry.groups == 1 or not long_stride
  if geometry.groups == 1 and surely_within(geometry.terms, 2 * LANES) and geometry.features != 1:
    moves = False  # So few terms do not repay transposing the result.
  return "ngf*" if long_rows and few_groups and moves else "n*fg"


def _planes(problem: Problem) -> Iterator[Plan]:
  geometry = problem.geometry
  pixels = geometry.batch * math.prod(
    map(jax.core.max_dim, geometry.padded_shape, geometry.input_shape)
  )
  # Pixels that strides or crops skip are multiplied too.
  plane = pixels * geometry.features * (PLANE_COST * GATHER_COST + geometry.channels)
  cheaper = surely_within(
    plane, geometry.rows * geometry.channels * (GATHER_COST + geometry.features)
  )
  windowed = surely_above(geometry.taps, 2) and is_static(geometry.groups)
  if cheaper and windowed and not _is_small(geometry):
    # Each block of taps reads the whole input again, so its planes may be as large as that.
    taps = max(2 * TILE_BYTES // max(1, tap_bytes(problem)), geometry.channels // geometry.features)
    yield Plan(Planes(min(taps, MAX_UNROLLED)), "there are far fewer features than channels")


def _tap_sums(problem: Problem) -> Iterator[Plan]:
  forward = problem.geometry.exchanged()
  # With few groups the vectors are short, which only the narrowest matrix products are worse than.
  limit = MAX_SUMMED_WEIGHTS if surely_within(LANES, forward.groups) else 2
  if surely_above(forward.groups, 2) and surely_within(forward.channels * forward.features, limit):
    yield Plan(TapSums(), "a kernel gradient with few channels per group")


def _reductions(problem: Problem) -> Iterator[Plan]:
  forward = problem.geometry.exchanged()
  transposes = surely_above(TRANSPOSE_BREAK_EVEN, forward.features) and not any(
    surely_above(TRANSPOSE_BREAK_EVEN, n) for n in (forward.terms, forward.rows // 2)
  )
  for tile_bytes, by_lines in _tilings(problem.exchanged()):
    schedule = Reduction(tile_bytes, by_lines, transposes=transposes)
    yield Plan(schedule, "a kernel gradient, added up over tiles of columns")


def _tilings(problem: Problem) -> Iterator[tuple[int | None, bool]]:
  """Tile bytes, and whether to gather by lines."""
  geometry = problem.geometry
  # A loop zeroes its result and then copies each tile into it, which two tiles do not repay.
  column_bytes = geometry.rows * geometry.terms * problem.numerics.column.itemsize
  whole = surely_within(column_bytes, CACHE_BYTES) or geometry.reads_each_pixel_once
  tile_bytes = None if whole else TILE_BYTES
  # A pixel's channels are too few to copy as a vector; a line of a window is not.
  line = geometry.axes[-1].window if geometry.axes else 1
  narrow = surely_within(geometry.channels, 2 * LANES) and surely_above(line, 3)
  if narrow or surely_above(LANES, geometry.channels):
    yield tile_bytes, True
  yield tile_bytes, False
