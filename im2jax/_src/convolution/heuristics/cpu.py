"""Chooses a schedule for a CPU. Every threshold between schedules is here, with its reason."""

from collections.abc import Iterator
import functools
import math

from im2jax._src.convolution.heuristics import common
from im2jax._src.convolution.plan import Plan
from im2jax._src.convolution.problem import Problem
from im2jax._src.convolution.schedules.gathered_taps import GatheredTaps
from im2jax._src.convolution.schedules.planes import Planes, tap_bytes
from im2jax._src.convolution.schedules.pointwise import Pointwise
from im2jax._src.convolution.schedules.reduction import Reduction
from im2jax._src.convolution.schedules.schedule import MAX_UNROLLED
from im2jax._src.convolution.schedules.tap_sums import TapSums
from im2jax._src.convolution.schedules.taps import Taps
from im2jax._src.convolution.schedules.tiles import Tiles
from im2jax._src.convolution.schedules.xla import Xla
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
# The operand and result types for which XLA:CPU has a direct convolution kernel, and the number of
# features from which tiles are faster all the same: int8 columns are cheap to gather.
XLA_KERNELS = {
  ("float32", "float32"): math.inf,
  ("bfloat16", "bfloat16"): math.inf,
  ("int8", "int32"): 128,
}


def choose(problem: Problem, allows_xla: bool) -> Plan:
  ours = common.first_legal(problem, _preferences(problem))
  xla = Plan(Xla(), "its dense kernel has no columns to gather")
  return xla if allows_xla and _xla_wins(problem, ours) and xla.schedule.supports(problem) else ours


def _preferences(problem: Problem) -> Iterator[Plan]:
  """Plans from best to worst. The last two are legal between them for every problem."""
  yield from common.phases(problem, functools.partial(choose, allows_xla=False))
  if common.suits_exchange(problem):
    yield from _tap_sums(problem)
    yield from _reductions(problem)
  yield from _taps(problem)
  yield from _planes(problem)
  yield Plan(Pointwise(), "the input is its own column matrix")
  for tile_bytes, by_lines in _tilings(problem):
    yield Plan(
      Tiles(tile_bytes, by_lines), "each tile of columns is multiplied while it is in cache"
    )
  yield from _reductions(problem)


def _xla_wins(problem: Problem, ours: Plan) -> bool:
  geometry, numerics = problem.geometry, problem.numerics
  types = (numerics.operand.name, numerics.result.name)
  has_direct_kernel = (
    geometry.groups == 1
    and len(geometry.axes) <= 2
    and not geometry.is_transposed
    and surely_above(XLA_KERNELS.get(types, 0), geometry.features)
  )
  large_kernel = surely_within(geometry.rows, geometry.features) or surely_above(
    geometry.taps, math.prod(geometry.input_shape)
  )
  gathers_windows = isinstance(ours.schedule, Tiles) and geometry.taps != 1
  return has_direct_kernel and gathers_windows and not large_kernel


def _is_small(geometry: Geometry) -> bool:
  images = geometry.batch if is_static(geometry.batch) else 1
  elements = geometry.groups * images * geometry.positions * geometry.terms
  return not surely_within(SMALL_COLUMNS, elements)


def _taps(problem: Problem) -> Iterator[Plan]:
  geometry = problem.geometry
  if geometry.variant == "depthwise":
    # A long window with hardly any outputs is a dot product, and would loop over scalars here.
    few_outputs = surely_above(LANES, geometry.rows * geometry.groups)
    suits = not (few_outputs and surely_above(geometry.taps, MAX_UNROLLED))
  elif _is_small(geometry):
    suits = False
  elif geometry.groups != 1:
    suits = surely_within(geometry.terms, MAX_UNROLLED)
  else:
    suits = geometry.taps != 1 and surely_within(geometry.terms, MAX_DENSE_TERMS)
  reason = "each group has too few channels for a matrix product"
  if suits and _gathers_taps(problem):
    yield Plan(GatheredTaps(), reason)
  if suits:
    yield Plan(Taps(_tap_order(geometry)), reason)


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


def _tap_order(geometry: Geometry) -> str:
  """Puts an axis innermost that fills vectors, if possible without a transpose."""
  long_rows = bool(geometry.axes) and not surely_above(LANES, geometry.axes[-1].output)
  if (
    long_rows
    and not geometry.features_last
    and surely_above(2 * LANES, geometry.groups * geometry.features)
  ):
    return "ngf*"
  if not surely_above(LANES // 2, geometry.features):
    return "n*gf"
  return "ngf*" if long_rows and surely_above(LANES, geometry.groups) else "n*fg"


def _planes(problem: Problem) -> Iterator[Plan]:
  geometry = problem.geometry
  plane = geometry.batch * math.prod(geometry.padded_shape) * geometry.features
  cheaper = surely_within(PLANE_COST * plane, geometry.rows * geometry.channels)
  windowed = surely_above(geometry.taps, 1) and is_static(geometry.groups)
  if cheaper and windowed and not _is_small(geometry):
    # Each block of taps reads the whole input again, so its planes may be as large as that.
    taps = max(TILE_BYTES // max(1, tap_bytes(problem)), geometry.channels // geometry.features)
    yield Plan(Planes(min(taps, MAX_UNROLLED)), "there are far fewer features than channels")


def _tap_sums(problem: Problem) -> Iterator[Plan]:
  forward = problem.geometry.exchanged()
  fills_vectors = forward.groups != 1 and surely_within(LANES, forward.groups * forward.features)
  if fills_vectors and surely_within(forward.channels * forward.features, MAX_SUMMED_WEIGHTS):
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
  if surely_above(LANES, geometry.channels):
    yield tile_bytes, True
  yield tile_bytes, False
