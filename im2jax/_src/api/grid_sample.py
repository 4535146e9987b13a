"""`grid_sample`."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

from im2jax._src.api import layouts
from im2jax._src.api.arguments import Caller
from im2jax._src.ops.sampling import sampling
from im2jax._src.ops.sampling.positions import Boundary, Interpolation, Position
from im2jax._src.windows.dtypes import accumulator_of

_ORDERS = dict(nearest=0, bilinear=1, linear=1, bicubic=3, cubic=3)


def grid_sample(
  x: ArrayLike,
  grid: ArrayLike,
  *,
  mode: Literal["nearest", "bilinear", "bicubic", "linear", "cubic"] = "bilinear",
  padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
  align_corners: bool = False,
  layout: str | None = None,
) -> jax.Array:
  """Samples images at the positions in `grid`, as PyTorch's `grid_sample` and ONNX's GridSample do.

  >>> x, grid = jnp.array([[[0.0], [8.0]]]), jnp.array([[[-1.0], [0.5]]])
  >>> im2jax.grid_sample(x, grid, align_corners=True).ravel()
  Array([0., 6.], dtype=float32)

  Args:
    x: images with any number of spatial axes. Integers give floats, except with `"nearest"`.
    grid: the positions, as `[N, *output, rank]` whatever `layout` is. Coordinates run from -1 to 1
      across the image, and the last spatial axis comes first: `(x, y)` in 2-D. A NaN coordinate
      gives NaN, or 0 in an integer result.
    mode: the interpolation. ONNX's `"linear"` and `"cubic"` mean `"bilinear"` and `"bicubic"`.
    padding_mode: how the image is extended past its edges.
    align_corners: whether -1 and 1 are the centres of the edge pixels, or else their outer sides.
    layout: the axes of `x` and the result, as for `conv`. If it lacks N, so does `grid`.
  """
  caller = Caller("grid_sample")
  x, grid = caller.array("x", x), caller.real("grid", grid)
  image = layouts.layout_of(caller, x, layout)
  rank, batch = len(image.spatial), () if "N" in image.lacks else (x.shape[image.typed.index("N")],)
  if grid.ndim != len(batch) + rank + 1 or (*grid.shape[: len(batch)], grid.shape[-1]) != (
    *batch,
    rank,
  ):
    raise caller.value_error(
      f"x has {image.describe(image.complete(x))}, so grid needs the shape "
      f"[{', '.join(map(str, (*batch, *image.letters, rank)))}], but it has {grid.shape}."
    )
  order = _ORDERS[caller.choice("mode", mode, [*_ORDERS])]
  is_aligned = caller.flag("align_corners", align_corners)
  boundaries: dict[str, Boundary] = dict(zeros="constant", border="edge")
  boundaries["reflection"] = "reflect" if is_aligned else "symmetric"
  boundary = boundaries[caller.choice("padding_mode", padding_mode, [*boundaries])]
  images, grid = layouts.to_channels_last(caller, image, x), grid if batch else grid[None]
  if grid.size and 0 in images.shape[1:-1]:
    raise caller.value_error(f"x has no pixel to read (shape {x.shape}).")
  y = _grid_sample(images, grid, Interpolation(order, boundary, order < 3), is_aligned)
  return image.from_channels_last(y)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _grid_sample(x: jax.Array, grid: jax.Array, how: Interpolation, is_aligned: bool) -> jax.Array:
  is_float = jnp.issubdtype(x.dtype, jnp.inexact)
  dtype = x.dtype if is_float or how.order == 0 else jnp.result_type(float)
  if 0 in (*x.shape, *grid.shape):
    return jnp.zeros((*grid.shape[:-1], x.shape[-1]), dtype)
  real, positions = np.promote_types(accumulator_of(grid.dtype), np.float32), []
  for axis, size in enumerate(x.shape[1:-1]):
    across = grid[..., -1 - axis].astype(real) + 1
    place = across / 2 * (size - 1) if is_aligned else (across * size - 1) / 2
    whole, fraction = how.folded(Position.of(place, real, how.period(size)), size)
    if how.order == 0:  # A tie goes to the even pixel.
      fraction = jnp.where((fraction == 0.5) & (whole % 2 == 0), 0, fraction)
    elif how.order == 1 and how.boundary != "constant":  # As in PyTorch, no slope at an edge.
      is_edge = (fraction == 0) & ((whole == 0) | (whole == size - 1))
      fraction = jnp.where(is_edge, 0, fraction)
    positions.append(Position(whole, fraction))
  x = x.astype(accumulator_of(dtype) if how.order else dtype)
  fills = np.array([0, np.nan if jnp.issubdtype(dtype, jnp.inexact) else 0]).astype(x.dtype)
  return sampling.sample(how, x, positions, fills).astype(dtype)
