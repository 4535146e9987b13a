"""The column matrix of an input, of which only one tile at a time exists."""

import dataclasses
import math

import jax
from jax import lax

from im2jax._src.geometry import Axis, Geometry, Windows
from im2jax._src.lowering import windows
from im2jax._src.lowering.layouts import merged
from im2jax._src.lowering.loops import Span
from im2jax._src.lowering.problem import Problem
from im2jax._src.sizes import Size


@dataclasses.dataclass(frozen=True)
class Tile:
  """The sizes of a tile.

  Attributes:
    shards: how many parts of the batch a tile spans. They line up with the devices, so no loop
      cuts across a sharded axis, and none communicates.
    by_lines: whether a line of a window, with its channels, is gathered as one slice. The tile must
      then have all the taps and channels.
  """

  groups: Size
  shards: Size
  rows: Size
  taps: Size
  channels: Size
  by_lines: bool = False

  @property
  def size(self) -> Size:
    return math.prod((self.groups, self.shards, self.rows, self.taps, self.channels))


class ColumnMatrix:
  """The columns of `geometry` over `x`, which is `[groups, images, *spatial, channels]`."""

  def __init__(self, problem: Problem, geometry: Geometry, tile: Tile, x: jax.Array):
    images = geometry.batch // tile.shards
    self.rows = images * geometry.positions
    self._problem, self._windows, self._line = problem, Windows(geometry.axes), None
    if tile.by_lines:
      # Once padded, a line of a window is contiguous: one wide tap on an axis that counts elements.
      *outer, last = geometry.axes
      size, stride, low, high = (
        n * geometry.channels for n in (last.size, last.stride, last.low, last.high)
      )
      axes = (*outer, Axis(size, last.window * geometry.channels, stride, 1, low, high))
      lines = lax.collapse(x, x.ndim - 2)
      x = problem.unfused(lambda: windows.pad(lines, axes, 2))[..., None]
      *outer, last = (Axis(a.padded, a.window, a.stride, a.dilation) for a in axes)
      starts = dataclasses.replace(last, window=1).with_output(last.output)
      self._windows, self._line = Windows((*outer, starts)), last.window
    pixels = images * math.prod(self._windows.input_shape)
    self._pixels = x.reshape(geometry.groups, tile.shards, pixels, x.shape[-1])

  def take(self, groups: Span, rows: Span, taps: Span, channels: Span) -> jax.Array:
    """One tile, as `[groups, shards, rows, taps * channels]`."""
    if self._line is not None:
      taps = Span(0, self._windows.taps)
    elif self._windows.reads_each_pixel_once:
      return channels.of(rows.of(groups.of(self._pixels, 0), 2), 3)
    index = self._problem.unfused(lambda: windows.locate(self._windows, rows, taps))

    def gather() -> jax.Array:
      pixels = groups.of(self._pixels, 0)
      if self._line is None:
        columns = windows.take(channels.of(pixels, 3), self._windows, index.T, axis=2)
      else:
        columns = windows.take_slices(pixels[..., 0], index.T, self._line)
      return columns.astype(self._problem.numerics.column)

    return merged(self._problem.unfused(gather), 1, 1, 1, 2)
