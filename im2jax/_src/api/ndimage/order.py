"""Filters that pick one value of each window: ranks and extremes."""

import jax
from jax.typing import ArrayLike

from im2jax._src.api.ndimage import picks
from im2jax._src.api.ndimage.arguments import Filter
from im2jax._src.api.ndimage.interface import Integers, Mode, Modes, Output, Values, documented
from im2jax._src.api.ndimage.precision import picks_exactly
from im2jax._src.api.ndimage.window import Window


@picks_exactly
@documented()
def median_filter(
  input: Values,
  size: Integers | None = None,
  footprint: Values | None = None,
  output: Output = None,
  mode: Mode = "reflect",
  cval: ArrayLike = 0.0,
  origin: Integers = 0,
  *,
  axes: Integers | None = None,
) -> jax.Array:
  """The median of each window; for an even count, the greater middle value. A NaN sorts last.

  >>> im2jax.ndimage.median_filter(jnp.array([1, 9, 2, 3]), 3)
  Array([1, 2, 3, 3], dtype=int32)
  """
  window = Window(size, footprint, None, mode, cval, origin, axes)
  return picks.rank(Filter("median_filter"), input, output, window, lambda count: count // 2)


@picks_exactly
@documented(rank="which value, from 0 for the least. A negative one counts from the greatest.")
def rank_filter(
  input: Values,
  rank: int,
  size: Integers | None = None,
  footprint: Values | None = None,
  output: Output = None,
  mode: Mode = "reflect",
  cval: ArrayLike = 0.0,
  origin: Integers = 0,
  *,
  axes: Integers | None = None,
) -> jax.Array:
  """The value at index `rank` of each sorted window. A negative rank counts from the greatest."""
  call = Filter("rank_filter")
  rank = call.integer("rank", rank)
  window = Window(size, footprint, None, mode, cval, origin, axes)
  return picks.rank(call, input, output, window, lambda count: rank + count * (rank < 0))


@picks_exactly
@documented(percentile="from -100 to 100.")
def percentile_filter(
  input: Values,
  percentile: float,
  size: Integers | None = None,
  footprint: Values | None = None,
  output: Output = None,
  mode: Mode = "reflect",
  cval: ArrayLike = 0.0,
  origin: Integers = 0,
  *,
  axes: Integers | None = None,
) -> jax.Array:
  """The given percentile of each window, not interpolated. A negative percentile has 100 added."""
  call = Filter("percentile_filter")
  share = call.scalar("percentile", call.static("percentile", percentile))
  share += 100 * (share < 0)
  if not 0 <= share <= 100:
    raise call.value_error(f"invalid percentile: it must be from -100 to 100, got {percentile!r}.")
  window = Window(size, footprint, None, mode, cval, origin, axes)
  return picks.rank(call, input, output, window, lambda n: min(n - 1, int(n * share / 100)))


@picks_exactly
@documented()
def minimum_filter(
  input: Values,
  size: Integers | None = None,
  footprint: Values | None = None,
  output: Output = None,
  mode: Modes = "reflect",
  cval: ArrayLike = 0.0,
  origin: Integers = 0,
  *,
  axes: Integers | None = None,
) -> jax.Array:
  """The least value of each window. A window that contains a NaN gives NaN."""
  window = Window(size, footprint, None, mode, cval, origin, axes)
  return picks.extremes(Filter("minimum_filter"), input, output, window, "min")


@picks_exactly
@documented()
def maximum_filter(
  input: Values,
  size: Integers | None = None,
  footprint: Values | None = None,
  output: Output = None,
  mode: Modes = "reflect",
  cval: ArrayLike = 0.0,
  origin: Integers = 0,
  *,
  axes: Integers | None = None,
) -> jax.Array:
  """The greatest value of each window. A window that contains a NaN gives NaN."""
  window = Window(size, footprint, None, mode, cval, origin, axes)
  return picks.extremes(Filter("maximum_filter"), input, output, window, "max")


@picks_exactly
@documented()
def minimum_filter1d(
  input: Values,
  size: int,
  axis: int = -1,
  output: Output = None,
  mode: Mode = "reflect",
  cval: ArrayLike = 0.0,
  origin: int = 0,
) -> jax.Array:
  """The least of `size` neighbours along one axis, or NaN if any of them is NaN."""
  call = Filter("minimum_filter1d")
  axes = call.axes(axis, call.values("input", input), "axis")
  window = Window(call.integer("size", size, 1), None, None, mode, cval, origin, axes)
  return picks.extremes(call, input, output, window, "min")


@picks_exactly
@documented()
def maximum_filter1d(
  input: Values,
  size: int,
  axis: int = -1,
  output: Output = None,
  mode: Mode = "reflect",
  cval: ArrayLike = 0.0,
  origin: int = 0,
) -> jax.Array:
  """The greatest of `size` neighbours along one axis, or NaN if any of them is NaN."""
  call = Filter("maximum_filter1d")
  axes = call.axes(axis, call.values("input", input), "axis")
  window = Window(call.integer("size", size, 1), None, None, mode, cval, origin, axes)
  return picks.extremes(call, input, output, window, "max")
