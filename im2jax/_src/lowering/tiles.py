"""Gathers the column matrix one tile at a time, and contracts each tile while it is in cache.

A tile is `[groups, shards, rows, taps, channels]`. The shards split the batch between devices; no
loop cuts across them, so none communicates.
"""

import dataclasses
import functools
import math

import jax

from im2jax._src.geometry import Geometry
from im2jax._src.lowering import loops, windows
from im2jax._src.lowering.layouts import arrange_input, arrange_kernel, merged, restore_result
from im2jax._src.lowering.loops import Span
from im2jax._src.lowering.numerics import Numerics
from im2jax._src.sizes import Size


@dataclasses.dataclass(frozen=True)
class Tile:
  groups: Size
  shards: Size
  rows: Size
  taps: Size
  channels: Size

  @property
  def size(self) -> Size:
    return math.prod((self.groups, self.shards, self.rows, self.taps, self.channels))


def convolve(
  geometry: Geometry, numerics: Numerics, tile: Tile, x: jax.Array, w: jax.Array
) -> jax.Array:
  """Contracts taps and channels: each tile of rows gives rows of the result."""
  x = _pixels(arrange_input(x, geometry, "gn*c"), geometry, tile)
  w = merged(arrange_kernel(w, geometry, "g*cf"), 1, len(geometry.axes), 1, 1)
  add = functools.partial(loops.sum_tiles, like=x)
  join = functools.partial(loops.concatenate_tiles, like=x)

  def product(groups: Span, rows: Span, taps: Span, channels: Span) -> jax.Array:
    columns = _columns(channels.of(groups.of(x, 0), 3), geometry, rows, taps)
    kernel = channels.of(taps.of(groups.of(w, 0), 1), 2)
    return numerics.einsum("gbmk,gkn->gbmn", columns, merged(kernel, 1, 2, 1))

  def result_rows(groups: Span, rows: Span) -> jax.Array:
    return add(
      lambda taps: add(
        functools.partial(product, groups, rows, taps), geometry.channels, tile.channels
      ),
      geometry.taps,
      tile.taps,
    ).astype(numerics.result)

  def result_groups(groups: Span) -> jax.Array:
    return join(functools.partial(result_rows, groups), _rows(geometry, tile), tile.rows, axis=2)

  return restore_result(join(result_groups, geometry.groups, tile.groups, axis=0), geometry, "gn*f")


def reduce(
  geometry: Geometry, numerics: Numerics, tile: Tile, x: jax.Array, w: jax.Array
) -> jax.Array:
  """Contracts rows, for a kernel gradient: `tile` is of the exchanged geometry's columns."""
  forward = geometry.exchanged()
  x = _pixels(arrange_input(x, geometry, "gc*n"), forward, tile)
  w = arrange_kernel(w, geometry, "gc*f")
  w = w.reshape(geometry.groups, tile.shards, _rows(forward, tile), geometry.features)
  join = functools.partial(loops.concatenate_tiles, like=x)

  def product(groups: Span, taps: Span, channels: Span, rows: Span) -> jax.Array:
    columns = _columns(channels.of(groups.of(x, 0), 3), forward, rows, taps)
    y = numerics.einsum("gbmk,gbmn->gbkn", columns, rows.of(groups.of(w, 0), 2))
    return y.reshape(groups.size, tile.shards, taps.size, channels.size, geometry.features)

  def total(groups: Span, taps: Span, channels: Span) -> jax.Array:
    body = functools.partial(product, groups, taps, channels)
    return loops.sum_tiles(body, _rows(forward, tile), tile.rows, like=x)

  def result_groups(groups: Span) -> jax.Array:
    return join(
      lambda taps: join(
        functools.partial(total, groups, taps), forward.channels, tile.channels, axis=3
      ),
      forward.taps,
      tile.taps,
      axis=2,
    )

  per_shard = join(result_groups, geometry.groups, tile.groups, axis=0)
  return restore_result(per_shard.sum(1, dtype=numerics.accumulator), geometry, "g*nf")


def _rows(geometry: Geometry, tile: Tile) -> Size:
  return geometry.batch // tile.shards * geometry.positions


def _pixels(x: jax.Array, geometry: Geometry, tile: Tile) -> jax.Array:
  pixels = geometry.batch // tile.shards * math.prod(geometry.input_shape)
  return x.reshape(geometry.groups, tile.shards, pixels, geometry.channels)


def _columns(x: jax.Array, geometry: Geometry, rows: Span, taps: Span) -> jax.Array:
  if windows.reads_each_pixel_once(geometry):
    return rows.of(x, 2)
  images = geometry.batch // x.shape[1]
  return merged(windows.take_windows(x, geometry, images, rows, taps, axis=2), 1, 1, 1, 2)
