"""The primitives that read images at computed positions, and multiply what they read."""

from collections.abc import Sequence
import dataclasses
import math
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat import fusion
from im2jax._src.ops.blockwise.primitives import Blockwise
from im2jax._src.ops.blockwise.programs import Device
from im2jax._src.ops.sampling.positions import Interpolation, Position
from im2jax._src.ops.sampling.windows import Windows
from im2jax._src.options import Options
from im2jax._src.windows import loops
from im2jax._src.windows.budget import fit
from im2jax._src.windows.geometry import Geometry
from im2jax._src.windows.indices import check_count
from im2jax._src.windows.loops import Span
from im2jax._src.windows.sizes import MIN_CHANNELS

SAMPLE, DEFORM_CONV = Blockwise("im2jax_sample"), Blockwise("im2jax_deform_conv")

_TILE_BYTES = 2**22
COPIES = 4
"""A gradient holds about this many arrays of a tile's size."""


def sample(how: Interpolation, x: jax.Array, positions: Sequence[Position], fills: Any) -> Any:
  """Interpolates `x[N, *space, C]` at folded positions `[N, *output]`, giving `[N, *output, C]`.

  `fills` are the value of constant padding, and the result at a position that is NaN.
  """
  starts, fractions = (table[..., None] for table in _tables(how, x, positions))
  operands = x, starts, fractions, jnp.asarray(fills, x.dtype)
  return _bind(SAMPLE, Sampling(how), operands, x.shape[-1], Options())


def deform_conv(
  program: "DeformConv",
  x: jax.Array,
  w: jax.Array,
  positions: Sequence[Position],
  mask: jax.Array | None,
  options: Options,
) -> jax.Array:
  """A deformable convolution of `x` with the kernel `w[taps, C, F]`.

  The positions and the mask have the shape `[N, *output, taps, offset groups]`.
  """
  starts, fractions = _tables(program.how, x, positions)
  fractions = fractions if mask is None else jnp.concatenate([fractions, mask[None]])
  operands = x, lax.collapse(starts, x.ndim), lax.collapse(fractions, x.ndim), w
  return _bind(DEFORM_CONV, program, operands, w.shape[-1], options)


def _tables(how: Interpolation, x: jax.Array, positions: Sequence[Position]) -> list[jax.Array]:
  return [*map(jnp.stack, zip(*map(how.window, positions, x.shape[1:-1]), strict=True))]


def _bind(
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

  `starts` and `fractions` are as in `Windows`, but their rows may span several axes.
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
        lambda span: self._of_last(device, windows.of(span), pixels, span.of(dy, 0), last),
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

  def _flat(self, x: jax.Array, starts: Any, fractions: Any) -> tuple[jax.Array, Windows]:
    rows, per_image = Span(0, math.prod(starts.shape[1:-1])), math.prod(starts.shape[2:-1])
    tables = (lax.collapse(table, 1, table.ndim - 1) for table in (starts, fractions))
    pixels = x.reshape(-1, x.shape[-1] // self.parts)
    return pixels, Windows(self.how, (*x.shape[:-1], self.parts), rows, per_image, *tables)

  def _fills(self, last: jax.Array) -> Any:
    return last

  def _columns_cotangent(self, dy: jax.Array, last: jax.Array) -> jax.Array:
    return dy

  def _of_last(self, device: Device, windows: Windows, pixels: Any, dy: Any, last: Any) -> Any:
    return jax.vjp(lambda fills: windows.read(pixels, fills)[:, 0], last)[1](dy)[0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeformConv(Sampling):
  """Like `Sampling`, with a kernel in place of `fills`. `geometry` is the layer without offsets."""

  geometry: Geometry
  precision: Any

  def run(self, device: Device, /, *operands: jax.Array) -> jax.Array:
    (pixels, windows), w = self._flat(*operands[:3]), operands[3]
    transposed = fusion.unfused(lambda: w.transpose(2, 0, 1), device.target)

    def product(span: Span) -> jax.Array:
      columns = self._columns(device, windows.of(span), pixels)
      return self._einsum("mtgc,gftc->mgf", columns, transposed).reshape(span.size, -1)

    rows = windows.rows.size
    tile = self.tile(device, rows, windows.starts.shape[-1] * pixels.shape[-1], pixels.dtype)
    y = loops.concatenate_tiles(product, rows, tile, 0, pixels)
    return y.reshape(*operands[1].shape[1:-1], -1)

  def _columns(self, device: Device, windows: Windows, pixels: jax.Array) -> jax.Array:
    return fusion.unfused(lambda: windows.read(pixels, self._fills(pixels)), device.target)

  def _fills(self, last: jax.Array) -> Any:
    return np.array([0, np.nan], last.dtype)

  def _columns_cotangent(self, dy: jax.Array, last: jax.Array) -> jax.Array:
    return self._einsum("mgf,tcgf->mtgc", dy, last)

  def _of_last(self, device: Device, windows: Windows, pixels: Any, dy: Any, last: Any) -> Any:
    transposed = fusion.unfused(lambda: dy.T, device.target)  # The plain product is the fastest.
    columns = self._columns(device, windows, pixels)
    y = fusion.unfused(lambda: self._einsum("gfm,mtgc->gftc", transposed, columns), device.target)
    return y.reshape(last.shape[-1], -1).T

  def _einsum(self, subscripts: str, *operands: jax.Array) -> jax.Array:
    """`jnp.einsum`, after reshaping the operands to fit. With one group they are plain matrices."""
    layer = self.geometry
    sizes = dict(m=-1, t=layer.taps * layer.channels, c=1, g=layer.groups, f=layer.features)
    if layer.groups == 1:
      subscripts = subscripts.replace("g", "").replace("c", "")
    else:
      sizes |= dict(t=layer.taps, c=layer.channels)
    pairs = zip(operands, subscripts.split("->")[0].split(","), strict=True)
    shaped = (operand.reshape([sizes[label] for label in labels]) for operand, labels in pairs)
    return jnp.einsum(subscripts, *shaped, precision=self.precision)
