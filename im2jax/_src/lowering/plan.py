"""Chooses a convolution's schedule. Every threshold is here, with its reason."""

from collections.abc import Callable
import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

from im2jax._src.columns import Columns
from im2jax._src.geometry import Geometry
from im2jax._src.lowering import full, native, phases, taps, tiles
from im2jax._src.lowering.numerics import Numerics
from im2jax._src.options import Options
from im2jax._src.sizes import Size, ceil_div, is_static

TILE_BYTES = 4 * 2**20
MAX_UNROLLED_TAPS = 64
MAX_PHASE_RUNS = 27


@dataclasses.dataclass(frozen=True)
class Target:
  """Where a program will run."""

  platform: str
  devices: int = 1


@dataclasses.dataclass(frozen=True)
class Plan:
  """A schedule, set up for one convolution."""

  schedule: str
  reason: str
  run: Callable[[jax.Array, jax.Array], jax.Array]
  column_bytes: Size = 0


def choose(geometry: Geometry, numerics: Numerics, options: Options, target: Target) -> Plan:
  """The plan for a convolution. Its `run` gives the result's type or the accumulator's."""
  if any(
    n == 0
    for n in (*geometry.result_shape, *geometry.input_shape, geometry.taps, geometry.channels)
  ):
    zeros = lambda x, w: jax.lax.full_like(x, 0, numerics.result, geometry.result_shape)
    return Plan("zeros", "nothing to add up", zeros)
  if options.strategy == "full":
    size = math.prod(Columns(geometry).shape) * numerics.column.itemsize
    return Plan("full", "asked for", functools.partial(full.convolve, geometry, numerics), size)
  if options.strategy == "auto" and target.platform != "cpu":
    if jnp.issubdtype(numerics.operand, jnp.inexact) and (
      target.devices == 1 or geometry.groups == 1
    ):
      return Plan("xla", "vendor kernels", functools.partial(native.convolve, geometry, numerics))
  if geometry.is_transposed and is_static(*(n for a in geometry.axes for n in (a.window, a.low))):
    if math.prod(len(phases.runs(axis)) for axis in geometry.axes) <= MAX_PHASE_RUNS:
      plans = {
        runs: choose(part, numerics, options, target)
        for runs, part in phases.parts(geometry).items()
      }
      plain = {
        runs: lambda x, w, p=p: p.run(x, w).astype(numerics.result) for runs, p in plans.items()
      }
      run = functools.partial(phases.convolve, geometry, numerics.result, plain)
      size = functools.reduce(jax.core.max_dim, (p.column_bytes for p in plans.values()), 0)
      return Plan("phases", "skips the inserted zeros", run, size)
  if geometry.batch == 1 and geometry.groups_split_batch and is_static(geometry.positions):
    return Plan(
      "tap sums",
      "a sum per tap",
      functools.partial(taps.reduce, geometry, numerics, MAX_UNROLLED_TAPS),
    )
  if (
    geometry.variant == "depthwise"
    and is_static(geometry.taps)
    and not geometry.channels_lead_batch
  ):
    return Plan(
      "taps",
      "one channel per group",
      functools.partial(taps.convolve, geometry, numerics, MAX_UNROLLED_TAPS),
    )
  if geometry.channels_lead_batch:
    tile = _tile(geometry.exchanged(), numerics, options, target)
    run = functools.partial(tiles.reduce, geometry, numerics, tile)
    return Plan("reduction", "a kernel gradient", run, tile.size * numerics.column.itemsize)
  tile = _tile(geometry, numerics, options, target)
  run = functools.partial(tiles.convolve, geometry, numerics, tile)
  return Plan("tiles", "columns stay in cache", run, tile.size * numerics.column.itemsize)


def _tile(geometry: Geometry, numerics: Numerics, options: Options, target: Target) -> tiles.Tile:
  shards = math.gcd(geometry.batch, target.devices) if is_static(geometry.batch) else 1
  limit = (
    min(options.max_column_bytes, TILE_BYTES)
    if target.platform == "cpu"
    else options.max_column_bytes
  )
  room = max(1, limit // numerics.column.itemsize // shards)
  sizes = []
  for size in (
    geometry.channels,
    geometry.taps,
    geometry.batch // shards * geometry.positions,
    geometry.groups,
  ):
    sizes.append(ceil_div(size, ceil_div(size, room)) if is_static(size) else room)
    room //= sizes[-1]
  channels, taps, rows, groups = sizes
  return tiles.Tile(1 if target.platform == "cpu" else groups, shards, rows, taps, channels)
