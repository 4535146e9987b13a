"""Filters that pick one value of each window: ranks and extremes."""

from collections.abc import Callable, Sequence
import dataclasses
import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

from im2jax._src.arguments.caller import is_sequence
from im2jax._src.ndimage import boxes, dtypes, filtering, heights, selection
from im2jax._src.ndimage.arguments import (
  FilterCall,
  Integers,
  Mode,
  Modes,
  Output,
  Values,
  Window,
  documented,
)
from im2jax._src.ndimage.dtypes import clipped, convert, float_type, number_type, picks_exactly
from im2jax._src.ndimage.filtering import Core, Footprint
from im2jax._src.ndimage.heights import Morphology
from im2jax._src.windows.dtypes import accumulator_of, is_integer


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
  return _of_rank(FilterCall("median_filter"), input, output, window, lambda count: count // 2)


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
  call = FilterCall("rank_filter")
  rank = call.integer("rank", rank)
  window = Window(size, footprint, None, mode, cval, origin, axes)
  return _of_rank(call, input, output, window, lambda count: rank + count * (rank < 0))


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
  call = FilterCall("percentile_filter")
  share = call.scalar("percentile", call.static("percentile", percentile))
  share += 100 * (share < 0)
  if not 0 <= share <= 100:
    raise call.value_error(f"invalid percentile: it must be from -100 to 100, got {percentile!r}.")
  window = Window(size, footprint, None, mode, cval, origin, axes)
  return _of_rank(call, input, output, window, lambda n: min(n - 1, int(n * share / 100)))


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
  return extremes(FilterCall("minimum_filter"), input, output, window, "min")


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
  return extremes(FilterCall("maximum_filter"), input, output, window, "max")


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
  call = FilterCall("minimum_filter1d")
  axes = call.axes(axis, call.values("input", input), "axis")
  window = Window(call.integer("size", size, 1), None, None, mode, cval, origin, axes)
  return extremes(call, input, output, window, "min")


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
  call = FilterCall("maximum_filter1d")
  axes = call.axes(axis, call.values("input", input), "axis")
  window = Window(call.integer("size", size, 1), None, None, mode, cval, origin, axes)
  return extremes(call, input, output, window, "max")


def _of_rank(
  call: FilterCall, input: Any, output: Any, window: Window, rank_of: Callable[[int], int]
) -> jax.Array:
  """A rank filter. `rank_of` maps the number of values in a window to the rank to select."""

  def compute(x: jax.Array, window: Window, dtype: np.dtype) -> jax.Array:
    axes, mask = window.axes, window.mask(call, x)
    count = int(mask.sum())
    if not 0 <= (place := rank_of(count)) < count:
      raise call.value_error(f"rank not within filter footprint size, which is {count}.")
    # SciPy runs the first and last rank as minimum and maximum filters, which accept a mode for
    # each axis. Floats otherwise stay with the rank filter, which treats a NaN differently.
    is_extreme = mask.all() and mask.ndim == len(axes) and place in (0, count - 1)
    if is_extreme and (is_sequence(window.mode) or is_integer(x.dtype)):
      # Those get the axes in ascending order, with the modes sorted to match.
      ascending, by_axis = (
        sorted(axes),
        dict(zip(axes, call.each("mode", window.mode, axes), strict=True)),
      )
      origins = window.origins(call, x)
      modes, origin = ([values[axis] for axis in ascending] for values in (by_axis, origins))
      window = dataclasses.replace(window, mode=modes, origin=origin, axes=tuple(ascending))
      return _of_box(call, x, window, mask.shape, place > 0, dtype)
    taps = window.taps(call, x, mask)
    fill = _fill(call, window.cval, x, taps.mode)
    return pick(x, fill, taps, selection.rank(taps, fill.dtype, place), dtype)

  return _run(call, compute, input, output, window)


def extremes(
  call: FilterCall, input: Any, output: Any, window: Window, *steps: Literal["min", "max", "dilate"]
) -> jax.Array:
  """Applies the filters in `steps` in order. A dilation is a maximum over the reversed window."""

  def compute(x: jax.Array, window: Window, dtype: np.dtype) -> jax.Array:
    windows = [window.reversed(call) if step == "dilate" else window for step in steps]
    types = [x.dtype] * (len(steps) - 1) + [dtype]
    plan = [*zip(windows, (step != "min" for step in steps), types, strict=True)]
    if window.structure is not None:
      return _with_structure(call, x, plan)
    for arguments in plan:
      x = _flat(call, x, *arguments)
    return x

  return _run(call, compute, input, output, window)


def _run(
  call: FilterCall, compute: Callable[..., jax.Array], input: Any, output: Any, window: Window
) -> jax.Array:
  """Checks the arguments, and returns `compute(x, window, dtype)`.

  For integer input, derivatives in `cval` and `structure` are computed on the input as floats.
  """
  x = call.values("input", input, is_real=True)
  window, dtype = window.on(call, x), call.result_type(output, x)
  if window.structure is not None:
    structure = call.values("structure", window.structure, is_real=True)
    window = dataclasses.replace(window, structure=structure)
  numbers = dict(cval=window.cval, structure=window.structure)
  traced = {name: value for name, value in numbers.items() if isinstance(value, jax.core.Tracer)}
  if not traced or not dtypes.is_whole(x.dtype) or dtypes.is_whole(dtype):
    return compute(x, window, dtype)

  def of(x: jax.Array, traced: dict[str, Any]) -> jax.Array:
    return compute(x, dataclasses.replace(window, **traced), dtype)

  exact = jax.custom_jvp(of)

  @exact.defjvp
  def jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    of_floats = functools.partial(of, primals[0].astype(float_type(x.dtype, dtype)))
    return exact(*primals), jax.jvp(of_floats, primals[1:], tangents[1:])[1]

  return exact(x, traced)


def _flat(
  call: FilterCall, x: jax.Array, window: Window, is_max: bool, dtype: np.dtype
) -> jax.Array:
  if window.footprint is None and window.size is not None:
    return _of_box(call, x, window, window.size, is_max, dtype)
  if (mask := _mask_of_extreme(call, x, window)).all():
    return _of_box(call, x, window, mask.shape, is_max, dtype)
  taps = window.taps(call, x, mask)
  return pick(x, _fill(call, window.cval, x, taps.mode), taps, selection.extreme(is_max), dtype)


def _mask_of_extreme(call: FilterCall, x: jax.Array, window: Window) -> np.ndarray:
  if not (mask := window.mask(call, x)).any():
    raise call.value_error("All-zero footprint is not supported.")
  if window.structure is not None and window.structure.shape != mask.shape:
    raise call.value_error(
      f"structure has shape {window.structure.shape}, but footprint {mask.shape}."
    )
  return mask


def _of_box(
  call: FilterCall, x: jax.Array, window: Window, size: Any, is_max: bool, dtype: np.dtype
) -> jax.Array:
  if jnp.issubdtype(dtype, jnp.floating) or np.can_cast(x.dtype, dtype):
    x = convert(x, dtype)  # This cast is monotonic, and `cval` may fit only the result's type.
  for line in dataclasses.replace(window, size=size).lines(call):
    if line.size > 1:
      box = line.line(call, x)
      # In any mode, a window meets no new values past twice the axis's length, so cut it there.
      sides = np.minimum(box.sides, 2 * np.array(x.shape)[:, None]).tolist()
      box = dataclasses.replace(box, sides=tuple(map(tuple, sides)))
      fill = _fill(call, window.cval, x, box.mode, clips=True)
      x = pick(x, fill, box, boxes.extreme("max" if is_max else "min"), dtype)
  return convert(x, dtype)


def _with_structure(
  call: FilterCall, x: jax.Array, plan: Sequence[tuple[Window, bool, np.dtype]]
) -> jax.Array:
  steps, (first, _, _), result = [], plan[0], plan[-1][2]
  fill = _fill(call, first.cval, x, call.mode(first.mode))
  for window, is_max, dtype in plan:
    taps = window.taps(call, x, mask := _mask_of_extreme(call, x, window))
    values = window.structure.ravel()
    values = values if mask.all() else values[np.flatnonzero(mask)]
    if not x.ndim:  # A scalar is filtered as a vector of length 1.
      taps = dataclasses.replace(taps, sides=((0, 0),))
    if dtypes.is_whole(x.dtype):
      real = jnp.finfo(float_type(x.dtype, result)).dtype
      keeps_fraction = not dtypes.is_whole(dtype)
      steps.append(heights.step_on_integers(taps, is_max, values, real, keeps_fraction))
    else:
      steps.append(Morphology(taps, is_max, (1 if is_max else -1) * values.astype(fill.dtype)))
  if dtypes.is_whole(x.dtype):
    steps = [*heights.simplified(steps, x.dtype, result)]
  return _add_heights(x, fill, steps, result) if x.size else convert(x, result)


@functools.partial(jax.jit, static_argnums=3)
def _add_heights(
  x: jax.Array, fill: jax.Array, steps: Sequence[Morphology], dtype: np.dtype
) -> jax.Array:
  return convert(heights.apply(jnp.atleast_1d(x), fill, steps, dtype), dtype).reshape(x.shape)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def pick(x: jax.Array, fill: jax.Array, taps: Footprint, core: Core, dtype: np.dtype) -> jax.Array:
  """Runs `core` on `x`, comparing in the type of `fill`, and converts the result to `dtype`."""
  if x.size == 0 or not x.ndim:
    return convert(x, dtype)
  return convert(filtering.apply(core, taps, x.astype(fill.dtype), fill), dtype)


def _fill(call: FilterCall, cval: Any, x: jax.Array, mode: str, clips: bool = False) -> jax.Array:
  """`cval` in the type to compare in. `clips` saturates it, since SciPy's boxes use float64."""
  dtype, value = number_type(x.dtype), call.scalar("cval", cval) if mode == "constant" else 0
  if not is_integer(dtype):
    return convert(value, accumulator_of(dtype))
  if isinstance(value, float) and (math.isnan(value) or (math.isinf(value) and not clips)):
    raise call.value_error(f"cval must fit the input's type, {x.dtype}, got {cval!r}.")
  return (clipped if clips else convert)(value, dtype)
