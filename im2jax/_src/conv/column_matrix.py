"""The column matrix of an input, of which only one tile at a time exists."""

from collections.abc import Iterator
import dataclasses
import itertools
import math
from typing import Any

import jax
from jax import lax

from im2jax._src.conv.layouts import merged
from im2jax._src.conv.problem import Problem
from im2jax._src.planning import work
from im2jax._src.planning.work import LANES, Work
from im2jax._src.windows import gathers
from im2jax._src.windows.geometry import Axis, Windows
from im2jax._src.windows.loops import Span, fit
from im2jax._src.windows.sizes import (
  MAX_INDEX,
  Size,
  ceil_div,
  is_static,
  surely_above,
  surely_within,
)

# The tile sizes to try, from one that fits a core's own cache to one that fits the shared cache.
_TILE_BYTES = (2**20, 2**22, 2**23)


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
    tile_bytes: the largest size of a tile, or None if only `max_column_bytes` limits it.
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
      pixel_bytes = shards * geometry.channels * itemsize  # Each pixel also has a 4-byte index.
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

  def gather_work(self, problem: Problem) -> Work:
    """The work of gathering each tile once."""
    geometry, tile, steps = problem.geometry, self.tile(problem), self.steps(problem)
    size = tile.size * problem.numerics.column.itemsize
    if geometry.reads_each_pixel_once:
      yield from work.copy(size, steps * (steps > 1))
      return
    line = geometry.axes[-1].window if self.by_lines else 1
    run = tile.channels * line
    runs = steps * tile.size / run
    yield from work.copy(size, steps)
    yield work.UNROLLED, 8
    yield work.BUFFERS, 4 * tile.rows * tile.taps / line
    yield work.movement("gathered lines" if self.by_lines else "gathered pixels", runs)
    yield work.movement("gathered short runs", runs * min(run, 4 * LANES))
    if self.by_lines and geometry.padded_shape != geometry.input_shape:
      yield from work.copy(problem.padded_bytes)
    if tile.groups < geometry.groups or tile.channels < geometry.channels:
      pixels = geometry.batch * math.prod(geometry.input_shape)  # Each step slices its part out.
      yield work.movement("sliced group bytes", steps * pixels * tile.channels * 4)

  def reorder_work(self, problem: Problem) -> Work:
    """The work that `take_by_channel` adds to `gather_work`."""
    tile, itemsize = self.tile(problem), problem.numerics.column.itemsize
    if 1 not in (tile.taps, tile.channels):
      yield from work.transpose(
        tile.size, tile.taps * tile.channels, 1, itemsize, self.steps(problem)
      )

  def steps(self, problem: Problem) -> int:
    """How many tiles there are."""
    geometry, tile = problem.geometry, self.tile(problem)
    sizes = (geometry.groups, geometry.rows // tile.shards, geometry.taps, geometry.channels)
    return math.prod(map(ceil_div, sizes, (tile.groups, tile.rows, tile.taps, tile.channels)))

  def column_bytes(self, problem: Problem) -> Size:
    """The size of one tile and its table of indices."""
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


def has_few_rows(problem: Problem) -> bool:
  """Whether moving the columns or the result may cost less than moving the kernel."""
  return surely_within(problem.geometry.rows, 2 * problem.geometry.features)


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
      x = problem.unfused(lambda: gathers.pad(lines, axes, 2))
      *outer, last = (a.after_padding() for a in axes)
      starts = dataclasses.replace(last, window=1).with_output(last.output)
      self._windows, self._line = Windows((*outer, starts)), last.window
    pixels = images * math.prod(self._windows.input_shape)
    # Lines have no axis of channels. XLA:CPU would copy them all to add one of size 1.
    channels = () if tiling.by_lines else (geometry.channels,)
    self._pixels = x.reshape(geometry.groups, tile.shards, pixels, *channels)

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
        columns = gathers.take_slices(pixels, index.T, self._line)
      return columns.view(self._dtype).astype(self._problem.numerics.column)

    return merged(self._problem.unfused(gather), 1, 1, 1, 2)

  def take_by_channel(self, groups: Span, rows: Span, taps: Span, channels: Span) -> jax.Array:
    """The same tile as `[groups, shards, rows, channels * taps]`, the order of an OIHW kernel."""
    columns = self.take(groups, rows, taps, channels)
    if 1 in (taps.size, channels.size):
      return columns
    pixels = columns.reshape(*columns.shape[:3], taps.size, channels.size)
    return merged(self._problem.unfused(lambda: pixels.mT), 1, 1, 1, 2)
