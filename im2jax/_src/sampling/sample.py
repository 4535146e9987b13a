"""`grid_sample`, and the primitive that reads images at computed positions."""

from collections.abc import Sequence
import dataclasses
import functools
import math
from typing import Any, Literal

import jax
from jax import lax
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

from im2jax._src.arguments import layouts
from im2jax._src.arguments.caller import Caller
from im2jax._src.jax_compat import fusion
from im2jax._src.options import Options
from im2jax._src.sampling.positions import Boundary, Interpolation, Neighbourhoods, Position
from im2jax._src.sharding.blockwise import Blockwise, Device
from im2jax._src.windows import loops
from im2jax._src.windows.dtypes import accumulator_of
from im2jax._src.windows.gathers import check_count
from im2jax._src.windows.loops import Span, fit
from im2jax._src.windows.sizes import MIN_CHANNELS

_ORDERS = dict(nearest=0, bilinear=1, linear=1, bicubic=3, cubic=3)

SAMPLE, DEFORM_CONV = Blockwise("im2jax_sample"), Blockwise("im2jax_deform_conv")

_TILE_BYTES = 2**22
COPIES = 4
"""A gradient holds about this many arrays of a tile's size."""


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
  return sample(how, x, positions, fills).astype(dtype)


def sample(how: Interpolation, x: jax.Array, positions: Sequence[Position], fills: Any) -> Any:
  """Interpolates `x[N, *space, C]` at folded positions `[N, *output]`, giving `[N, *output, C]`.

  `fills` are the value of constant padding, and the result at a position that is NaN.
  """
  starts, fractions = (table[..., None] for table in tables_of(how, x, positions))
  operands = x, starts, fractions, jnp.asarray(fills, x.dtype)
  return bind(SAMPLE, Sampling(how), operands, x.shape[-1], Options())


def tables_of(how: Interpolation, x: jax.Array, positions: Sequence[Position]) -> list[jax.Array]:
  return [*map(jnp.stack, zip(*map(how.window, positions, x.shape[1:-1]), strict=True))]


def bind(
  primitive: Blockwise, program: "Sampling", operands: Any, features: int, options: Options
) -> jax.Array:
  """Binds `primitive` with the spatial axes of `x` unsharded, since a position may lie anywhere."""
  x, starts, _, last = operands
  check_count("input pixels", math.prod(x.shape[:-1]) * program.parts)
  check_count("output pixels", math.prod(starts.shape[1:-1]))
  outputs = (*map(str, range(starts.ndim - 2)), "")
  labels = ("0", *[""] * (x.ndim - 1)), *[("", *outputs)] * 2, ("",) * last.ndim, outputs
  result = jax.ShapeDtypeStruct((*starts.shape[1:-1], features), x.dtype)
  return primitive(program, operands, labels, result, options)


@dataclasses.dataclass(frozen=True)
class Sampling:
  """The `Program` of `sample`, on the operands `(x, starts, fractions, fills)`.

  `starts` and `fractions` are as in `Neighbourhoods`, but their rows may span several axes.
  """

  how: Interpolation
  parts: int = 1

  def run(self, device: Device, /, *operands: jax.Array) -> jax.Array:
    pixels, windows = self._flat(*operands[:3])

    def read(span: Span) -> jax.Array:
      return fusion.unfused(lambda: windows.of(span).read(pixels, operands[3]), device.target)

    rows = tile = windows.rows.size
    # XLA stores some weights for each tap. With few channels they outweigh the result, so tile.
    if device.target.is_compiling and pixels.shape[-1] < MIN_CHANNELS:
      tile = self.tile(device, rows, self.how.taps ** len(windows.starts), pixels.dtype)
    y = loops.concatenate_tiles(read, rows, tile, 0, pixels)
    return y.reshape(*operands[1].shape[1:-1], -1)

  def pullback(self, device: Device, wanted: int, cotangent: jax.Array, *operands: Any) -> Any:
    """The cotangent of operand `wanted`. JAX's own transpose would store an image for each tap."""
    (pixels, windows), last = self._flat(*operands[:3]), operands[3]
    dy, rows = lax.collapse(cotangent, 0, cotangent.ndim - 1), windows.rows.size
    tile = self.tile(device, rows, windows.starts.shape[-1] * pixels.shape[-1], pixels.dtype)

    def of_columns(span: Span) -> jax.Array:
      part = self._columns_cotangent(span.of(dy, 0), last)
      return part.reshape(span.size, -1, pixels.shape[-1])

    def of_fractions(span: Span) -> jax.Array:
      part, d_columns, fills = windows.of(span), of_columns(span), self._fills(last)

      def of_row(row: int) -> jax.Array:
        terms = fusion.unfused(lambda: part.slope(pixels, fills, row) * d_columns, device.target)
        return terms.real.sum(-1).astype(part.fractions.dtype)

      return jnp.stack([*map(of_row, range(len(part.fractions)))])

    def of_pixels(total: jax.Array, span: Span) -> jax.Array:
      return windows.of(span).spread(total, of_columns(span))

    if wanted == 0:
      y = loops.fold_tiles(of_pixels, rows, tile, jnp.zeros_like(pixels))
    elif wanted == 2:
      y = loops.concatenate_tiles(of_fractions, rows, tile, 1, pixels)
    else:
      y = loops.sum_tiles(
        lambda span: self._last_operand_cotangent(
          device, windows.of(span), pixels, span.of(dy, 0), last
        ),
        *(rows, tile, pixels),
      )
    return y.reshape(operands[wanted].shape)

  def tile(self, device: Device, rows: int, terms: int, dtype: np.dtype) -> int:
    """How many rows of columns exist at a time."""
    budget = device.options.max_column_bytes // COPIES
    budget = min(budget, _TILE_BYTES) if device.target.platform == "cpu" else budget
    return (
      rows
      if device.options.strategy == "full"
      else fit([rows], budget // (terms * dtype.itemsize))[0]
    )

  def _flat(self, x: jax.Array, starts: Any, fractions: Any) -> tuple[jax.Array, Neighbourhoods]:
    rows, per_image = Span(0, math.prod(starts.shape[1:-1])), math.prod(starts.shape[2:-1])
    tables = (lax.collapse(table, 1, table.ndim - 1) for table in (starts, fractions))
    pixels = x.reshape(-1, x.shape[-1] // self.parts)
    return pixels, Neighbourhoods(self.how, (*x.shape[:-1], self.parts), rows, per_image, *tables)

  def _fills(self, last: jax.Array) -> Any:
    return last

  def _columns_cotangent(self, dy: jax.Array, last: jax.Array) -> jax.Array:
    return dy

  def _last_operand_cotangent(
    self, device: Device, windows: Neighbourhoods, pixels: Any, dy: Any, last: Any
  ) -> Any:
    return jax.vjp(lambda fills: windows.read(pixels, fills)[:, 0], last)[1](dy)[0]
