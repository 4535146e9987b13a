"""Decides when `"auto"` keeps XLA:CPU's convolution: wherever ours is not known to be faster.

XLA has three kernels. YNNPACK's is a good implicit matrix product, for 2-D layers that are wide
enough. Eigen's takes the other floats: it gathers quickly where a window is contiguous or has many
channels, and slowly elsewhere. Other integers get a naive loop.
"""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from im2jax._src.convolution.plan import Plan
from im2jax._src.convolution.problem import Problem
from im2jax._src.convolution.schedules.phases import Phases
from im2jax._src.convolution.schedules.planes import Planes
from im2jax._src.convolution.schedules.reduction import Reduction
from im2jax._src.convolution.schedules.schedule import Schedule
from im2jax._src.convolution.schedules.tap_sums import TapSums
from im2jax._src.convolution.schedules.taps import Taps
from im2jax._src.convolution.schedules.tiles import Tiles
from im2jax._src.convolution.schedules.xla import Xla
from im2jax._src.windows.geometry import Geometry
from im2jax._src.windows.sizes import surely_above, surely_within

# YNNPACK takes a layer with more channels or features than this.
NARROW = 16
# With so few features, a column is hardly used once it is gathered.
FEW_FEATURES = 4
# int8 columns are cheap to gather, so from this many features on tiles overtake YNNPACK.
MANY_INT8_FEATURES = 128


def plans(problem: Problem, ours: Schedule) -> Iterator[Plan]:
  """XLA's convolution, unless `ours` is known to beat it."""
  geometry = problem.geometry
  is_float = jnp.issubdtype(problem.numerics.operand, jnp.inexact)
  if geometry.groups != 1:
    keeps = _keeps_groups(problem, ours)
  else:
    keeps = _keeps_floats(geometry, ours) if is_float else _keeps_integers(problem, ours)
  if keeps:
    reason = "no schedule of ours is known to be faster"
    # Left alone, XLA transposes all of a network's kernels before it runs the first layer.
    if geometry.channels_last or not (
      is_float and geometry.groups == 1 and _reaches_ynnpack(geometry)
    ):
      yield Plan(Xla(), reason)
    yield Plan(Xla(channels_last=True), reason)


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


def _keeps_groups(problem: Problem, ours: Schedule) -> bool:
  """Our matrix products first copy each group's channels together, skipped pixels included."""
  geometry = problem.geometry
  if geometry.channels_lead_batch or not isinstance(ours, Tiles | Reduction | TapSums):
    return False
  skips = _is_strided(geometry) and surely_above(geometry.channels, NARROW)
  if problem.numerics.operand != np.float32:
    return skips and _is_int8_for_ynnpack(problem)
  is_wide_signal = len(geometry.axes) == 1 and _is_wide(geometry)
  return skips or is_wide_signal or not isinstance(ours, Tiles)


def _keeps_floats(geometry: Geometry, ours: Schedule) -> bool:
  rank = len(geometry.axes)
  match ours:
    case Tiles() if rank > 2:
      return _is_strided(geometry)
    case Tiles() if rank == 2:
      large_kernel = surely_within(geometry.rows, geometry.features)
      return not large_kernel and (_is_wide(geometry) or _is_strided(geometry))
    case Tiles():
      return rank == 1
    case Reduction():
      return not geometry.channels_lead_batch
    case Taps(order=order):
      gathers_channels = order != "ngf*" and surely_above(geometry.channels, 1)
      return rank == 1 and gathers_channels and _is_strided(geometry)
    case Planes():
      few = surely_within(geometry.features, FEW_FEATURES) or not _reaches_ynnpack(geometry)
      return _is_strided(geometry) or surely_above(8, geometry.taps) or not few
    case Phases():  # Eigen multiplies first and scatters afterwards, which few features make cheap.
      few = surely_within(geometry.features, FEW_FEATURES) and surely_above(
        geometry.channels, NARROW
      )
      return few and rank <= 2 and not geometry.channels_lead_batch
  return False


def _keeps_integers(problem: Problem, ours: Schedule) -> bool:
  geometry = problem.geometry
  if not isinstance(ours, Tiles | Reduction | Planes):
    return False
  if surely_within(geometry.features, FEW_FEATURES):  # The naive loop is a fair dot product.
    return _is_strided(geometry) or isinstance(ours, Reduction)
  few_features = surely_above(MANY_INT8_FEATURES, geometry.features)
  return _is_int8_for_ynnpack(problem) and geometry.taps != 1 and few_features


def _is_int8_for_ynnpack(problem: Problem) -> bool:
  geometry, numerics = problem.geometry, problem.numerics
  types = (numerics.operand, numerics.result)
  return types == (np.int8, np.int32) and geometry.channels_last and _reaches_ynnpack(geometry)
