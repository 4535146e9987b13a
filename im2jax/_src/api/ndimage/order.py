"""Filters that pick one value of each window: ranks, extremes and grey morphology."""

from collections.abc import Callable
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

from im2jax._src.api.arguments import is_sequence
from im2jax._src.api.ndimage.arguments import Filter, convert, mirrored
from im2jax._src.api.ndimage.boxes import pool_along
from im2jax._src.ops.filters import order
from im2jax._src.ops.filters.footprint import Footprint, Views
from im2jax._src.windows.dtypes import accumulator_of, is_integer


def median_filter(
  input: ArrayLike,
  size: Any = None,
  footprint: Any = None,
  output: Any = None,
  mode: Any = "reflect",
  cval: Any = 0.0,
  origin: Any = 0,
  *,
  axes: Any = None,
) -> jax.Array:
  """The middle value of each window, and of an even number the greater. A NaN sorts last.

  >>> im2jax.ndimage.median_filter(jnp.array([1, 9, 2, 3]), 3)
  Array([1, 2, 3, 3], dtype=int32)
  """
  return _rank(
    Filter("median_filter"),
    input,
    lambda count: count // 2,
    size,
    footprint,
    output,
    mode,
    cval,
    origin,
    axes,
  )


def rank_filter(
  input: ArrayLike,
  rank: int,
  size: Any = None,
  footprint: Any = None,
  output: Any = None,
  mode: Any = "reflect",
  cval: Any = 0.0,
  origin: Any = 0,
  *,
  axes: Any = None,
) -> jax.Array:
  """The value with `rank` others of its window below it. A negative rank counts from the top."""
  call = Filter("rank_filter")
  rank = call.integer("rank", rank)
  return _rank(
    call,
    input,
    lambda count: rank + count * (rank < 0),
    size,
    footprint,
    output,
    mode,
    cval,
    origin,
    axes,
  )


def percentile_filter(
  input: ArrayLike,
  percentile: float,
  size: Any = None,
  footprint: Any = None,
  output: Any = None,
  mode: Any = "reflect",
  cval: Any = 0.0,
  origin: Any = 0,
  *,
  axes: Any = None,
) -> jax.Array:
  """The value with `percentile` percent of its window below it. A negative one has 100 added."""
  call = Filter("percentile_filter")
  share = call.scalar("percentile", call.static("percentile", percentile))
  share += 100 * (share < 0)
  if not 0 <= share <= 100:
    raise call.value_error(f"invalid percentile: it must be from -100 to 100, got {percentile!r}.")
  return _rank(
    call,
    input,
    lambda count: min(count - 1, int(count * share / 100)),
    size,
    footprint,
    output,
    mode,
    cval,
    origin,
    axes,
  )


def minimum_filter(
  input: ArrayLike,
  size: Any = None,
  footprint: Any = None,
  output: Any = None,
  mode: Any = "reflect",
  cval: Any = 0.0,
  origin: Any = 0,
  *,
  axes: Any = None,
) -> jax.Array:
  """The least value of each window. A NaN wins."""
  return _extreme(
    Filter("minimum_filter"), "min", input, size, footprint, None, output, mode, cval, origin, axes
  )


def maximum_filter(
  input: ArrayLike,
  size: Any = None,
  footprint: Any = None,
  output: Any = None,
  mode: Any = "reflect",
  cval: Any = 0.0,
  origin: Any = 0,
  *,
  axes: Any = None,
) -> jax.Array:
  """The greatest value of each window. A NaN wins."""
  return _extreme(
    Filter("maximum_filter"), "max", input, size, footprint, None, output, mode, cval, origin, axes
  )


def grey_erosion(
  input: ArrayLike,
  size: Any = None,
  footprint: Any = None,
  structure: Any = None,
  output: Any = None,
  mode: Any = "reflect",
  cval: Any = 0.0,
  origin: Any = 0,
  *,
  axes: Any = None,
) -> jax.Array:
  """The least value of each window, after subtracting `structure`."""
  return _extreme(
    Filter("grey_erosion"),
    "min",
    input,
    size,
    footprint,
    structure,
    output,
    mode,
    cval,
    origin,
    axes,
  )


def grey_dilation(
  input: ArrayLike,
  size: Any = None,
  footprint: Any = None,
  structure: Any = None,
  output: Any = None,
  mode: Any = "reflect",
  cval: Any = 0.0,
  origin: Any = 0,
  *,
  axes: Any = None,
) -> jax.Array:
  """The greatest value of each reversed window, after adding `structure`."""
  return _dilate(
    Filter("grey_dilation"), input, size, footprint, structure, output, mode, cval, origin, axes
  )


def grey_opening(
  input: ArrayLike,
  size: Any = None,
  footprint: Any = None,
  structure: Any = None,
  output: Any = None,
  mode: Any = "reflect",
  cval: Any = 0.0,
  origin: Any = 0,
  *,
  axes: Any = None,
) -> jax.Array:
  """An erosion, and then a dilation."""
  call = Filter("grey_opening")
  eroded = _extreme(call, "min", input, size, footprint, structure, None, mode, cval, origin, axes)
  return _dilate(call, eroded, size, footprint, structure, output, mode, cval, origin, axes)


def grey_closing(
  input: ArrayLike,
  size: Any = None,
  footprint: Any = None,
  structure: Any = None,
  output: Any = None,
  mode: Any = "reflect",
  cval: Any = 0.0,
  origin: Any = 0,
  *,
  axes: Any = None,
) -> jax.Array:
  """A dilation, and then an erosion."""
  call = Filter("grey_closing")
  dilated = _dilate(call, input, size, footprint, structure, None, mode, cval, origin, axes)
  return _extreme(
    call, "min", dilated, size, footprint, structure, output, mode, cval, origin, axes
  )


def _rank(
  call: Filter,
  input: Any,
  rank_of: Callable[[int], int],
  size: Any,
  footprint: Any,
  output: Any,
  mode: Any,
  cval: Any,
  origin: Any,
  axes: Any,
) -> jax.Array:
  x = call.values("input", input, is_real=True)
  axes, dtype = call.axes(axes, x), call.result_type(output, x)
  mask = call.mask(size, footprint, axes)
  count = int(mask.sum())
  if not 0 <= (rank := rank_of(count)) < count:
    raise call.value_error(f"rank not within filter footprint size, which is {count}.")
  # SciPy takes these for extremes, which may mix modes. For floats they differ at a NaN.
  is_extreme = mask.all() and mask.ndim == len(axes) and rank in (0, count - 1)
  if is_extreme and (is_sequence(mode) or is_integer(x.dtype)):
    sizes = [mask.shape[sorted(axes).index(axis)] for axis in axes]
    return _extreme(
      call, "max" if rank else "min", x, sizes, None, None, output, mode, cval, origin, axes
    )
  taps = call.footprint(x, mask, axes, origin, mode)
  return _pick(x, _fill(call, cval, x, taps.mode), None, taps, rank, dtype)


def _dilate(
  call: Filter,
  input: Any,
  size: Any,
  footprint: Any,
  structure: Any,
  output: Any,
  mode: Any,
  cval: Any,
  origin: Any,
  axes: Any,
) -> jax.Array:
  def reversed_(array: Any) -> Any:
    return array[(slice(None, None, -1),) * array.ndim]

  x = call.values("input", input, is_real=True)
  structure = None if structure is None else reversed_(call.values("structure", structure, True))
  footprint = (
    None if footprint is None else reversed_(np.asarray(call.static("footprint", footprint)))
  )
  chosen = call.axes(axes, x)
  shapes = [array.shape for array in (footprint, structure) if array is not None]
  sizes = shapes[0] if shapes else call.each("size", call.static("size", size), chosen)
  if len(sizes) == len(chosen) and None not in sizes:
    origin = mirrored(call, origin, sizes)
  return _extreme(call, "max", x, size, footprint, structure, output, mode, cval, origin, axes)


def _extreme(
  call: Filter,
  reducer: str,
  input: Any,
  size: Any,
  footprint: Any,
  structure: Any,
  output: Any,
  mode: Any,
  cval: Any,
  origin: Any,
  axes: Any,
) -> jax.Array:
  x = call.values("input", input, is_real=True)
  axes, dtype = call.axes(axes, x), call.result_type(output, x)
  if structure is not None:
    structure = call.values("structure", structure, is_real=True)
    size, footprint = (None, np.ones(structure.shape)) if footprint is None else (size, footprint)
  if footprint is not None or size is None:
    mask = call.mask(size, footprint, axes)
    if not mask.any():
      raise call.value_error("All-zero footprint is not supported.")
    if structure is not None and structure.shape != mask.shape:
      raise call.value_error(f"structure has shape {structure.shape}, but footprint {mask.shape}.")
    if structure is not None or not mask.all():
      heights = None if structure is None else structure.ravel()[np.flatnonzero(mask)]
      taps = call.footprint(x, mask, axes, origin, mode)
      return _pick(x, _fill(call, cval, x, taps.mode), heights, taps, reducer, dtype)
    size = mask.shape
  if jnp.issubdtype(dtype, jnp.floating) or np.can_cast(x.dtype, dtype):
    x = convert(x, dtype)  # That keeps the order, and `cval` may fit only the result's type.
  sizes, origins = call.box(size, axes), call.each("origin", origin, axes)
  for axis, n, shift, edge in zip(axes, sizes, origins, call.each("mode", mode, axes), strict=True):
    if n > 1:
      fill = _fill(call, cval, x, call.mode(edge), clips=True)
      y = pool_along(
        x.astype(fill.dtype), reducer, axis, call.sides(n, shift), call.mode(edge), fill
      )
      x = convert(y, dtype)
  return convert(x, dtype)


def _fill(call: Filter, cval: Any, x: jax.Array, mode: str, clips: bool = False) -> jax.Array:
  """`cval` in the type to compare in. SciPy compares a box in float64, where it does not wrap."""
  dtype = np.dtype(np.uint8) if x.dtype == np.bool_ else x.dtype
  value = call.scalar("cval", cval) if mode == "constant" else 0
  if not is_integer(dtype):
    return convert(value, accumulator_of(dtype))
  low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
  if isinstance(value, jax.core.Tracer):
    if clips and is_integer(value.dtype):
      value = value.clip(max(low, np.iinfo(value.dtype).min), min(high, np.iinfo(value.dtype).max))
    return value.astype(dtype) if clips else convert(value, dtype)  # XLA saturates floats.
  value = min(max(value, low), high) if clips else value
  if not math.isfinite(value):
    raise call.value_error(f"cval must fit the input's type, {x.dtype}, got {cval!r}.")
  return convert(value, dtype)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _pick(
  x: jax.Array,
  fill: jax.Array,
  heights: jax.Array | None,
  footprint: Footprint,
  which: int | str,
  dtype: np.dtype,
) -> jax.Array:
  """`which` is a rank, "min" or "max"."""
  if x.size == 0 or not x.ndim:
    return convert(x, dtype)
  taps, is_max = footprint.taps, which == "max"

  def pick(views: Views, heights: jax.Array | None) -> jax.Array:
    if isinstance(which, int):
      return order.rank(views, taps, which)
    if heights is None:
      return order.extreme(views, taps, is_max)
    signed = (1 if is_max else -1) * heights.astype(jnp.promote_types(heights.dtype, np.int32))
    if is_integer(fill.dtype):
      return _with_integer_heights(views, footprint, is_max, signed, dtype)
    return order.extreme(views, taps, is_max, signed.astype(fill.dtype))

  return convert(footprint.apply(pick, x.astype(fill.dtype), fill, heights), dtype)


def _with_integer_heights(
  views: Views, footprint: Footprint, is_max: bool, heights: jax.Array, result: np.dtype
) -> jax.Array:
  """SciPy adds the first height in float64, and the others in the image's type, where they wrap."""
  (first, *others), dtype = footprint.taps, views.padded.dtype
  if jnp.issubdtype(result, jnp.inexact):
    wide = accumulator_of(result)
    y = views.fuse([first], lambda view: view[0].astype(wide) + heights[0].astype(wide))
  else:
    wide, whole = np.dtype(np.int32) if dtype.itemsize < 4 else dtype, jnp.floor(heights[0])
    y = views.fuse([first], lambda view: view[0].astype(wide) + convert(whole, wide))
    y += ((y < 0) & (whole != heights[0])).astype(wide)  # The fraction is cut off towards zero.
  if not others:
    return y
  rest = order.extreme(views, others, is_max, convert(heights[1:], dtype)).astype(wide)
  return jnp.maximum(y, rest) if is_max else jnp.minimum(y, rest)
