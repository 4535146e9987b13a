"""The column matrix of an input, of which only one tile at a time exists."""

from collections.abc import Iterator
import dataclasses
import itertools
import math
from typing import Any

import jax
from jax import lax

from im2jax._src.convolution.layouts import merged
from im2jax._src.convolution.problem import Problem
from im2jax._src.windows import gathers
from im2jax._src.windows.budget import fit
from im2jax._src.windows.geometry import Axis, Windows
from im2jax._src.windows.loops import Span
from im2jax._src.windows.sizes import MAX_INDEX, Size, is_static, surely_above, surely_within

# From what stays in a core's L2 cache to the whole matrix.
_TILE_BYTES = (2**20, 2**22, 2**24, None)


@dataclasses.dataclass(frozen=True)
class Tile:
  """The sizes of a tile.

  It spans `shards` parts of the batch. They line up with the devices, so no loop cuts across a
  sharded axis, and none communicates.
  """

  groups: Size
  shards: Size
  rows: Size
  taps: Size
  channels: Size

  @property
  def size(self) -> Size:
    return math.prod((self.groups, self.shards, self.rows, self.taps, self.channels))


@dataclasses.dataclass(frozen=True)
class Tiling:
  """The settings of the schedules that gather columns.

  Attributes:
    tile_bytes: the most that a tile holds, or None for all that `max_column_bytes` allows.
    by_lines: whether a line of a window, with its channels, is gathered as one slice.
    batches_groups: whether a tile may span several groups, for a batched matrix product.
  """

  tile_bytes: int | None = None
  by_lines: bool = False
  batches_groups: bool = False

  def tile(self, problem: Problem) -> Tile:
    geometry, shards, itemsize = problem.geometry, problem.shards, problem.numerics.column.itemsize
    budget = problem.max_column_bytes
    if is_static(geometry.channels) and not geometry.reads_each_pixel_once:
      pixel_bytes = shards * geometry.channels * itemsize  # Each comes with an index of 4 bytes.
      budget = budget * pixel_bytes // (pixel_bytes + 4)
    budget = min(budget, self.tile_bytes or budget)
    sizes = (geometry.channels, geometry.taps, geometry.batch // shards * geometry.positions)
    channels, taps, rows, groups = fit((*sizes, geometry.groups), budget // itemsize // shards)
    return Tile(groups if self.batches_groups else 1, shards, rows, taps, channels)

  def can_gather(self, problem: Problem) -> bool:
    geometry = problem.geometry
    if not self.by_lines:
      pixels = (math.prod(geometry.input_shape), geometry.positions)
      return not any(surely_above(geometry.batch * count, MAX_INDEX) for count in pixels)
    tile, padded = self.tile(problem), geometry.batch * math.prod(geometry.padded_shape)
    return (
      (tile.channels, tile.taps) == (geometry.channels, geometry.taps)
      and surely_within(padded * geometry.channels, MAX_INDEX)
      and any(axis.window > 1 and axis.dilation == 1 for axis in geometry.axes[-1:])
      and not geometry.is_transposed
    )

  def column_bytes(self, problem: Problem) -> Size:
    """A tile, with the table of its indices."""
    tile, gathers = self.tile(problem), not problem.geometry.reads_each_pixel_once
    return tile.size * problem.numerics.column.itemsize + gathers * 4 * tile.rows * tile.taps


def tilings(problem: Problem) -> Iterator[dict[str, Any]]:
  """The settings of a `Tiling` that give different tiles."""
  seen, switch = set(), (False, True)
  for tile_bytes, by_lines, batches_groups in itertools.product(_TILE_BYTES, switch, switch):
    tiling = Tiling(tile_bytes, by_lines, batches_groups)
    if (key := (tiling.tile(problem), by_lines)) not in seen:
      seen.add(key)
      yield dataclasses.asdict(tiling)


class ColumnMatrix:
  """The columns of a problem over `x`, which is `[groups, images, *spatial, channels]`."""

  def __init__(self, problem: Problem, tiling: Tiling, x: jax.Array):
    geometry, tile = problem.geometry, tiling.tile(problem)
    images = geometry.batch // tile.shards
    self.rows = images * geometry.positions
    self._problem, self._windows, self._line = problem, Windows(geometry.axes), None
    self._dtype = x.dtype
    if not geometry.reads_each_pixel_once:
      x = x.view(problem.carrier_of(x.dtype))
    if tiling.by_lines:
      # Once padded, a line of a window is contiguous: one wide tap on an axis that counts elements.
      *outer, last = geometry.axes
      size, stride, low, high = (
        n * geometry.channels for n in (last.size, last.stride, last.low, last.high)
      )
      axes = (*outer, Axis(size, last.window * geometry.channels, stride, 1, low, high))
      lines = lax.collapse(x, x.ndim - 2)
      x = problem.unfused(lambda: gathers.pad(lines, axes, 2))[..., None]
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
    index = self._problem.unfused(lambda: gathers.locate(self._windows, rows, taps))

    def gather() -> jax.Array:
      pixels = groups.of(self._pixels, 0)
      if self._line is None:
        columns = gathers.take(channels.of(pixels, 3), self._windows, index.T, axis=2)
      else:
        columns = gathers.take_slices(pixels[..., 0], index.T, self._line)
      return columns.view(self._dtype).astype(self._problem.numerics.column)

    return merged(self._problem.unfused(gather), 1, 1, 1, 2)
