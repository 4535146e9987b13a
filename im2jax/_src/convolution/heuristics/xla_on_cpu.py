"""Decides when `"auto"` keeps XLA:CPU's convolution: wherever ours is not known to be faster.

XLA has three kernels. YNNPACK's is a good implicit matrix product, for 2-D layers that are wide
enough. Eigen's takes the other floats: it gathers quickly where a window is contiguous or has many
channels, and slowly elsewhere. Other integers get a naive loop.
"""

from collections.abc import Iterator
import math

import jax.numpy as jnp
import numpy as np

from im2jax._src.convolution.problem import Problem
from im2jax._src.convolution.schedules.planes import Planes
from im2jax._src.convolution.schedules.pointwise import Pointwise
from im2jax._src.convolution.schedules.reduction import Reduction
from im2jax._src.convolution.schedules.schedule import Schedule
from im2jax._src.convolution.schedules.taps import Taps
from im2jax._src.convolution.schedules.tiles import Tiles
from im2jax._src.convolution.schedules.xla import Xla
from im2jax._src.tuning.plan import Plan
from im2jax._src.windows.geometry import Geometry
from im2jax._src.windows.sizes import surely_above, surely_within

# YNNPACK takes a layer with more channels or features than this.
NARROW = 16
# With so few features, a column is hardly used once it is gathered.
FEW_FEATURES = 4
# int8 columns are cheap to gather, so from this many features on tiles overtake YNNPACK.
MANY_INT8_FEATURES = 128
# Left alone, XLA transposes all of a channels-first network's kernels before its first layer. From
# this many weights on, that costs more than sealing each layer does.
MANY_WEIGHTS = 2**17
# A result that is larger than this no longer stays in cache for the next layer.
LARGE_STEM_BYTES = 2**23


def plans(problem: Problem, ours: Schedule) -> Iterator[Plan]:
  """XLA's convolution, unless `ours` is known to beat it."""
  geometry, operand = problem.geometry, problem.numerics.operand
  is_float = jnp.issubdtype(operand, jnp.inexact)
  if geometry.is_transposed:
    keeps = _keeps_transposed(problem)
  elif geometry.groups != 1:
    keeps = _keeps_groups(problem, ours)
  elif not is_float:
    keeps = _keeps_integers(problem, ours)
  else:
    keeps = _has_fast_floats(problem) and _keeps_floats(problem, ours)
  if keeps:
    reason = "no schedule of ours is known to be faster"
    large_kernel = surely_within(MANY_WEIGHTS, geometry.terms * geometry.features)
    if geometry.channels_last or not (
      is_float and large_kernel and geometry.groups == 1 and _reaches_ynnpack(geometry)
    ):
      yield Plan(Xla(), reason)
    yield Plan(Xla(channels_last=True), reason)


def _has_fast_floats(problem: Problem) -> bool:
  """In double precision only dot products are fast: one feature's, or a few of disjoint windows."""
  geometry, operand = problem.geometry, problem.numerics.operand
  if operand not in (np.float64, np.complex128):
    return jnp.issubdtype(operand, jnp.inexact)
  disjoint = _is_strided(geometry) and not _overlaps(geometry)
  return surely_within(geometry.features, FEW_FEATURES if disjoint else 1)


def _reaches_ynnpack(geometry: Geometry) -> bool:
  return (
    len(geometry.axes) == 2
    and not geometry.is_transposed
    and _is_wide(geometry)
    and not any(surely_above(n, a.size) for a in geometry.axes for n in (a.output, a.window))
  )


def _is_wide(geometry: Geometry) -> bool:
  return not all(surely_within(n, NARROW) for n in (geometry.channels, geometry.features))


def _is_strided(geometry: Geometry) -> bool:
  return any(axis.stride > 1 for axis in geometry.axes)


def _overlaps(geometry: Geometry) -> bool:
  return any(surely_above(axis.window, axis.stride) for axis in geometry.axes)


def _keeps_groups(problem: Problem, ours: Schedule) -> bool:
  """Our matrix products first copy each group's channels together, skipped pixels included."""
  geometry = problem.geometry
  if geometry.channels_lead_batch or not isinstance(ours, Tiles | Reduction):
    return False
  skips = _is_strided(geometry) and surely_above(geometry.channels, NARROW)
  if problem.numerics.operand != np.float32:
    return skips and _is_int8_for_ynnpack(problem)
  is_wide = _is_wide(geometry) or geometry.channels == NARROW
  return skips or (len(geometry.axes) == 1 and (is_wide or not isinstance(ours, Tiles)))


def _keeps_transposed(problem: Problem) -> bool:
  """Eigen multiplies first and scatters afterwards, which is cheap beside many channels."""
  geometry = problem.geometry
  crops = not all(surely_within(0, side) for a in geometry.axes for side in (a.low, a.high))
  if crops or geometry.groups != 1:
    return False
  channels, features = geometry.channels, geometry.features
  if geometry.channels_lead_batch:  # Each phase would copy its part of a large cotangent.
    is_wide = surely_within(2 * NARROW, features) and len(geometry.axes) == 2
    return is_wide and surely_within(geometry.batch, FEW_FEATURES) and _has_fast_floats(problem)
  if len(geometry.axes) > 2:
    return geometry.taps == features == 1 and surely_above(channels, 2 * NARROW)
  if not _has_fast_floats(problem):
    # Beside a window that is longer than the input, phases are mostly padding.
    is_short = any(surely_above(axis.window, 2 * axis.size) for axis in geometry.axes)
    is_short &= jnp.issubdtype(problem.numerics.operand, jnp.inexact)
    few = surely_within(features, 2 * FEW_FEATURES)
    return few and (is_short or surely_above(channels, 2 * NARROW))
  narrows = surely_within(2 * features, channels) and surely_above(channels, NARROW // 2)
  holes = math.prod(axis.input_dilation for axis in geometry.axes)
  hardly_overlaps = surely_within(geometry.taps, 2 * holes)
  is_plain = all(axis.stride == axis.dilation == 1 for axis in geometry.axes)
  return is_plain and (surely_within(2 * NARROW, channels) or narrows or hardly_overlaps)


def _keeps_floats(problem: Problem, ours: Schedule) -> bool:
  geometry, rank = problem.geometry, len(problem.geometry.axes)
  match ours:
    case Tiles() if rank > 2:
      # Windows that do not overlap are no larger than the input, and moving that costs the most.
      return _is_strided(geometry) and (
        geometry.features == 1 or not (_overlaps(geometry) or geometry.channels_last)
      )
    case Tiles() if rank == 2:
      # Packing such a kernel is most of XLA's work. Complex ones take it 3 products to our 4.
      large_kernel = (
        surely_within(geometry.rows, geometry.features) and problem.numerics.operand.kind != "c"
      )
      return not large_kernel and (_is_wide(geometry) or _is_strided(geometry))
    case Tiles():
      return rank == 1
    case Reduction(by_lines=by_lines):
      is_dilated = any(axis.dilation > 1 for axis in geometry.axes)
      gathers_slowly = not by_lines or (rank == 2 and not is_dilated)
      few = surely_within(geometry.features, 2) and surely_within(geometry.batch, FEW_FEATURES)
      long_line = rank == 1 and surely_within(4 * NARROW, geometry.positions)
      long_line &= surely_within(NARROW // 2, geometry.batch)
      return not geometry.channels_lead_batch or long_line or (few and gathers_slowly)
    case Taps(order=order):
      gathers_channels = order != "ngf*" and surely_above(geometry.channels, 1)
      is_large = all(surely_above(n, NARROW) for n in (geometry.terms, geometry.features))
      if rank == 1:
        return is_large or (gathers_channels and _is_strided(geometry))
      # XLA fuses a stem with the layers after it, and so never stores its far larger result.
      is_stem = problem.in_network and _reaches_ynnpack(geometry) and not _is_strided(geometry)
      return is_stem and surely_above(problem.data_bytes, LARGE_STEM_BYTES)
    case Planes():
      few = surely_within(geometry.features, FEW_FEATURES) and surely_above(geometry.taps, 9)
      is_slow = few or not _reaches_ynnpack(geometry)
      return _is_strided(geometry) or surely_above(8, geometry.taps) or not is_slow
  return False


def _keeps_integers(problem: Problem, ours: Schedule) -> bool:
  geometry = problem.geometry
  if isinstance(ours, Pointwise) and problem.numerics.operand == problem.numerics.result:
    return surely_within(geometry.features, FEW_FEATURES) and not geometry.channels_last
  if not isinstance(ours, Tiles | Reduction | Planes):
    return False
  if surely_within(geometry.features, FEW_FEATURES):  # The naive loop is a fair dot product.
    is_long = geometry.features == 1 and surely_above(geometry.channels, 2 * NARROW)
    is_long &= problem.numerics.operand == problem.numerics.result
    return is_long or _is_strided(geometry) or isinstance(ours, Reduction)
  few_features = surely_above(MANY_INT8_FEATURES, geometry.features)
  return _is_int8_for_ynnpack(problem) and geometry.taps != 1 and few_features


def _is_int8_for_ynnpack(problem: Problem) -> bool:
  geometry, numerics = problem.geometry, problem.numerics
  types = (numerics.operand, numerics.result)
  return types == (np.int8, np.int32) and geometry.channels_last and _reaches_ynnpack(geometry)
