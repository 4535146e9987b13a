"""Shifts, zooms, rotates and warps images, with splines of order 0 to 5."""

from collections.abc import Sequence
import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

from im2jax._src.arguments.caller import is_sequence
from im2jax._src.jax_compat import sources
from im2jax._src.ndimage.arguments import FilterCall, Mode, Output, Values, documented
from im2jax._src.ndimage.dtypes import keeps_digits
from im2jax._src.ndimage.splines import Spline
from im2jax._src.sampling.positions import Position
from im2jax._src.windows.dtypes import library_of
from im2jax._src.windows.sizes import MAX_INDEX

_documented = documented(
  coordinates="for each axis of `input`, a position or an array of them. They broadcast, and may "
  "be traced.",
  matrix="takes an output's indices to its position in `input`. A vector is a diagonal, and one "
  "more column is the offset. It may be traced.",
  offset="is added to those positions, and may be traced.",
  output_shape="the result's shape, by default the input's.",
  shift="how far to move, on all axes or on each. It may be traced.",
  zoom="the factor for all axes or for each.",
  grid_mode="whether the outer sides of the outer pixels stay in place, and not their centres.",
  angle="in degrees. With `reshape=False` it may be traced.",
  axes="the two axes of the plane of rotation.",
  reshape="whether the result grows to hold the whole input.",
  order="the spline's degree: 0 for the nearest pixel, 1 for linear, 3 for cubic, up to 5.",
  mode='how the input is extended. "constant" gives `cval` from the outer pixels\' centres on, and '
  '"grid-constant" fades into it. "nearest", "mirror", "reflect" and "grid-wrap" continue the '
  'image, and "wrap" repeats it so that the first and the last pixel overlap.',
  cval="the value past the edge, and at a position that is NaN.",
  prefilter="False if `input` already holds the coefficients from `spline_filter`.",
)


@keeps_digits
@_documented
def map_coordinates(
  input: Values,
  coordinates: Values,
  output: Output = None,
  order: int = 3,
  mode: Mode = "constant",
  cval: ArrayLike = 0.0,
  prefilter: bool = True,
) -> jax.Array:
  """Interpolates `input` at the given coordinates, with a spline of degree `order`.

  >>> im2jax.ndimage.map_coordinates(jnp.array([0.0, 8.0]), [[0.25, 2.0]], order=1)
  Array([2., 0.], dtype=float32)
  """
  call = FilterCall("map_coordinates")
  spline = Spline.of(call, input, output, order, mode, cval, prefilter)
  is_list, rank = isinstance(coordinates, list | tuple), spline.x.ndim
  given: Any = coordinates
  whole = given if is_list else _numbers(call, "coordinates", coordinates)
  if not is_sequence(whole) or len(whole) != rank:
    found = f"{len(whole)} entries" if is_list else f"the shape {whole.shape}"
    raise call.value_error(
      f"invalid shape for coordinate array: input has {rank} axes, so it needs [{rank}, *output], "
      f"got {found}."
    )
  places = [_numbers(call, "coordinates", whole[axis]) for axis in range(rank)]
  try:
    shape = jnp.broadcast_shapes(*(place.shape for place in places))
  except ValueError:
    shapes = [place.shape for place in places]
    raise call.value_error(f"coordinates have shapes that do not broadcast: {shapes}.") from None
  spline.check_result(call, "coordinates", shape)
  spline = spline.with_rounding(given, max(spline.x.shape))
  return spline.at([spline.position(place, axis) for axis, place in enumerate(places)])


@keeps_digits
@_documented
def affine_transform(
  input: Values,
  matrix: Values,
  offset: Values = 0.0,
  output_shape: Sequence[int] | None = None,
  output: Output = None,
  order: int = 3,
  mode: Mode = "constant",
  cval: ArrayLike = 0.0,
  prefilter: bool = True,
) -> jax.Array:
  """Warps the image: the output at index `i` is `input` interpolated at `matrix @ i + offset`."""
  call = FilterCall("affine_transform")
  spline = Spline.of(call, input, output, order, mode, cval, prefilter)
  given, rank, matrix = (matrix, offset), spline.x.ndim, _numbers(call, "matrix", matrix)
  sizes = (
    spline.x.shape if output_shape is None else np.ravel(call.static("output_shape", output_shape))
  )
  shape = [call.integer("output_shape", size, 0) for size in sizes]
  offset = _per_axis(call, "offset", offset, rank)
  if matrix.shape in ((rank, rank + 1), (rank + 1, rank + 1)) and len(shape) == rank:
    is_known = isinstance(matrix, np.ndarray)
    if is_known and len(matrix) > rank and (matrix[rank] != np.eye(rank + 1)[rank]).any():
      raise call.value_error(f"matrix is homogeneous, but its bottom row is {matrix[rank]}.")
    matrix, offset = matrix[:rank, :rank], matrix[:rank, rank]
  if not shape or matrix.shape not in [(rank, len(shape)), *[(rank,)] * (len(shape) == rank)]:
    raise call.value_error(
      f"the affine matrix needs a row for each of the input's {rank} axes, and a column for each "
      f"of the output's {len(shape)}, got shape {matrix.shape}."
    )
  spline.check_result(call, "output_shape", shape)
  spline = spline.with_rounding(given, max(*spline.x.shape, *shape))
  if matrix.ndim == 2:
    return _affine(spline, matrix, offset, shape)
  lines = zip(range(rank), matrix, offset, shape, strict=True)
  return spline.on_grid([_line(spline, *line) for line in lines])


@keeps_digits
@_documented
def shift(
  input: Values,
  shift: Values,
  output: Output = None,
  order: int = 3,
  mode: Mode = "constant",
  cval: ArrayLike = 0.0,
  prefilter: bool = True,
) -> jax.Array:
  """Moves the image towards higher indices, by whole pixels or fractions."""
  call = FilterCall("shift")
  spline = Spline.of(call, input, output, order, mode, cval, prefilter)
  steps, shape = _per_axis(call, "shift", shift, spline.x.ndim), spline.x.shape
  spline = spline.with_rounding(shift, sum(map(abs, steps)))
  return spline.on_grid([_line(spline, i, 1, -steps[i], size) for i, size in enumerate(shape)])


@keeps_digits
@_documented
def zoom(
  input: Values,
  zoom: Values,
  output: Output = None,
  order: int = 3,
  mode: Mode = "constant",
  cval: ArrayLike = 0.0,
  prefilter: bool = True,
  *,
  grid_mode: bool = False,
) -> jax.Array:
  """Resizes the image by a factor. Unlike `im2jax.resize`, it does not blur before it shrinks."""
  call = FilterCall("zoom")
  spline = Spline.of(call, input, output, order, mode, cval, prefilter)
  factors = [
    call.finite("zoom", z) for z in call.each("zoom", call.static("zoom", zoom), spline.x.shape)
  ]
  # One past the limit on integers stands for any product that is larger, or infinite.
  shape = [
    call.integer("zoom", round(np.clip(float(n) * z, -1, MAX_INDEX + 1)), 0, z)
    for n, z in zip(spline.x.shape, factors, strict=True)
  ]
  spline.check_result(call, "zoom", shape)
  if {*factors} == {1} and prefilter:
    spline = Spline.of(call, input, output, 0, mode, cval, False)
  elif call.flag("grid_mode", grid_mode) and mode in ("constant", "wrap"):
    advice = (
      f"It is recommended to use mode = grid-{mode} instead of {mode} when grid_mode is True."
    )
    sources.warn(f"ndimage.zoom: {advice}", UserWarning)

  def places(size: int, output: int) -> np.ndarray:
    if grid_mode:
      return (np.arange(output) + 0.5) * (size / max(1, output)) - 0.5
    return np.linspace(0, size - 1, output)  # Ends exactly on the last pixel, never outside.

  lines = map(places, spline.x.shape, shape)
  return spline.on_grid([spline.position(line, axis) for axis, line in enumerate(lines)])


@keeps_digits
@_documented
def rotate(
  input: Values,
  angle: ArrayLike,
  axes: Sequence[int] = (1, 0),
  reshape: bool = True,
  output: Output = None,
  order: int = 3,
  mode: Mode = "constant",
  cval: ArrayLike = 0.0,
  prefilter: bool = True,
) -> jax.Array:
  """Rotates the image about its centre, anticlockwise when row 0 is shown at the top."""
  call = FilterCall("rotate")
  spline = Spline.of(call, input, output, order, mode, cval, prefilter)
  if len(plane := sorted(call.axes(axes, spline.x))) != 2:
    raise call.value_error(f"axes should contain exactly two values, got {axes!r}.")
  sizes = outputs = np.array([spline.x.shape[axis] for axis in plane])
  angle = call.scalar("angle", angle)
  if call.flag("reshape", reshape) or not isinstance(angle, jax.core.Tracer):
    angle = call.finite("with reshape=True, angle" if reshape else "angle", angle)
  matrix = _rotation(angle)
  if reshape:
    outputs = (abs(matrix) @ sizes + 0.5).astype(int)
  spline = dataclasses.replace(spline, x=jnp.moveaxis(spline.x, plane, (0, 1)))
  spline.check_result(call, "angle", [*outputs.tolist(), *spline.x.shape[2:]])
  spline = spline.with_rounding(matrix, max(sizes.tolist()))
  # Positions are measured from the centres, which minimises the rounding for a traced angle.
  y = _affine(spline, matrix, (sizes - 1) / 2, outputs.tolist(), (outputs - 1) / 2)
  return jnp.moveaxis(y, (0, 1), plane)


def _rotation(degrees: Any) -> Any:
  """The 2x2 rotation matrix, which is exact for multiples of 90 degrees."""
  xp, quarters = library_of(degrees), library_of(degrees).round(degrees / 90)
  rest = (degrees - 90 * quarters) * (math.pi / 180)
  cos, sin = xp.cos(rest), xp.sin(rest)
  cosines, turn = xp.stack([cos, -sin, -cos, sin]), (quarters % 4).astype(np.int32)
  return xp.stack([cosines[turn], cosines[turn - 1], -cosines[turn - 1], cosines[turn]]).reshape(
    2, 2
  )


def _numbers(call: FilterCall, argument: str, value: Any) -> Any:
  """A real array. Unless `value` holds JAX arrays it becomes NumPy's float64, to lose no bits."""
  if isinstance(value, jax.Array) and not jnp.iscomplexobj(value):
    return value
  if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
    return value.astype(np.float64, copy=False)
  array = call.values(argument, value, is_real=True)
  return array if isinstance(array, jax.Array) else np.asarray(array, np.float64)


def _per_axis(call: FilterCall, argument: str, value: Any, rank: int) -> Any:
  values = _numbers(call, argument, value)
  if values.ndim > 1:
    raise call.value_error(f"{argument} must be a number or a vector, got shape {values.shape}.")
  return call.each(argument, values, range(rank))


def _multiples(spline: Spline, axis: int, step: Any, count: int, first: float = 0) -> Position:
  is_known = not isinstance(step, jax.Array)
  indices = np.arange(count) - first
  return spline.position(step * (indices if is_known else jnp.asarray(indices, float)), axis)


def _line(spline: Spline, axis: int, step: Any, start: Any, count: int) -> Position:
  if not (isinstance(step, jax.Array) or isinstance(start, jax.Array)):
    return spline.position(np.arange(count) * step + start, axis)
  return _multiples(spline, axis, step, count).plus(
    spline.position(library_of(start).asarray(start), axis)
  )


def _affine(
  spline: Spline, matrix: Any, offset: Any, shape: Sequence[int], centre: Any = 0
) -> jax.Array:
  """Interpolates at `matrix @ (i - centre) + offset`, summed from a table for each output axis."""
  centre = np.broadcast_to(centre, len(shape))
  terms = [
    [
      spline.position(library_of(offset[i]).asarray(offset[i]), i),
      *(_multiples(spline, i, row[j], size, centre[j]) for j, size in enumerate(shape)),
    ]
    for i, row in enumerate(matrix)
  ]
  return _at_sums(spline, terms)


@jax.jit
def _at_sums(spline: Spline, terms: Sequence[Sequence[Position]]) -> jax.Array:
  def total(start: Position, *tables: Position) -> Position:
    wholes, fractions = (
      jnp.meshgrid(*part, indexing="ij", sparse=True) for part in zip(*tables, strict=True)
    )
    return functools.reduce(Position.plus, map(Position, wholes, fractions), start)

  return spline.at([total(*row) for row in terms])
