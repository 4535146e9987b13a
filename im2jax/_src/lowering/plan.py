"""Chooses a convolution's schedule. Every threshold between schedules is here, with its reason."""

from collections.abc import Callable
import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

from im2jax._src.columns import Columns
from im2jax._src.geometry import Geometry
from im2jax._src.lowering import full, native, phases, planes, tap_sums, taps, tiles
from im2jax._src.lowering.budget import fit
from im2jax._src.lowering.column_matrix import Tile
from im2jax._src.lowering.numerics import Numerics
from im2jax._src.lowering.problem import Problem
from im2jax._src.options import Options
from im2jax._src.sizes import MAX_INDEX, Size, is_static, surely_above, surely_within

# A CPU tile. Larger ones fall out of cache and then page-fault; smaller ones cannot keep the
# threads of one matrix product busy. Accelerators take all that max_column_bytes allows.
TILE_BYTES = 4 * 2**20
# The most that is still in cache when it is read back.
CACHE_BYTES = 2 * TILE_BYTES
# The partial sums of a kernel gradient are read and written at each step, so they stay in L2.
PARTIAL_SUM_BYTES = 2**18
# Strips added per step: enough to hide that traffic. More only add compile time.
STRIPS = 8
# XLA:CPU's vectors have 8 floats. An innermost axis that is shorter leaves lanes idle.
LANES = 8
# Multiply-adds unrolled into one fusion, at about 5 ms of compile time each. Past this, we loop.
MAX_UNROLLED = 80
# Columns with fewer elements are gathered in microseconds, so unrolling cannot repay its compiling.
SMALL_COLUMNS = 2**17
# With one group, a matrix product overtakes fused taps at about this many terms per output.
MAX_DENSE_TERMS = 32
# The same for the kernel gradient of many groups, in channels times features of one group.
MAX_SUMMED_WEIGHTS = 64
# Gathered taps take twice as long to compile as sliced ones, and need an index each.
MAX_GATHERED_TAPS = 9
# An element of a plane is written, padded and read back: the cost of this many gathered ones.
PLANE_COST = 6
# Each run of phases is a convolution to compile. Without kernel dilation, three axes have 27.
MAX_PHASE_RUNS = 27
# XLA:CPU is slow to contract a left operand's first axis, unless there are this many features.
# Transposing the cotangent avoids that, and pays with as many columns and twice as many rows.
TRANSPOSE_BREAK_EVEN = 256
# The operand and result types for which XLA:CPU has a direct convolution kernel, and the number of
# features from which tiles are faster all the same: int8 columns are cheap to gather.
XLA_CPU_KERNELS = {
  ("float32", "float32"): math.inf,
  ("bfloat16", "bfloat16"): math.inf,
  ("int8", "int32"): 128,
}


@dataclasses.dataclass(frozen=True)
class Target:
  """Where a program will run."""

  platform: str
  devices: int = 1


@dataclasses.dataclass(frozen=True)
class Plan:
  """A schedule, set up for one convolution. `run` gives the result's type or the accumulator's."""

  schedule: str
  reason: str
  run: Callable[[jax.Array, jax.Array], jax.Array]
  column_bytes: Size = 0


def choose(geometry: Geometry, numerics: Numerics, options: Options, target: Target) -> Plan:
  """The plan for one convolution."""
  # Shardings do not propagate reliably through the calls that guide fusion.
  guides_fusion = target == Target("cpu", devices=1) and options.strategy != "full"
  problem = Problem(geometry, numerics, guides_fusion)
  if 0 in (*geometry.result_shape, *geometry.input_shape, geometry.terms):
    return Plan("zeros", "there is nothing to add up", functools.partial(_zeros, problem))
  if options.strategy == "full":
    size = math.prod(Columns(geometry).shape) * numerics.column.itemsize
    return Plan("full", "the strategy asks for it", functools.partial(full.convolve, problem), size)
  chooser = _Chooser(problem, options, target)
  if geometry.channels_lead_batch:
    ours = chooser.phases() or chooser.tap_sums() or chooser.reduction()
  else:
    ours = chooser.phases() or chooser.taps() or chooser.planes() or chooser.tiles()
  return (options.strategy == "auto" and chooser.xla(ours)) or ours


def _zeros(problem: Problem, x: jax.Array, _: jax.Array) -> jax.Array:
  return jax.lax.full_like(x, 0, problem.numerics.result, problem.geometry.result_shape)


class _Chooser:
  """Each public method gives the plan of one schedule, or None where that one does not suit."""

  def __init__(self, problem: Problem, options: Options, target: Target):
    self.problem, self.options, self.target = problem, options, target
    self.geometry, self.numerics = problem.geometry, problem.numerics
    self.on_cpu = target.platform == "cpu"
    images = self.geometry.batch if is_static(self.geometry.batch) else 1
    elements = self.geometry.groups * images * self.geometry.positions * self.geometry.terms
    self.is_small = not surely_within(SMALL_COLUMNS, elements)

  def xla(self, ours: Plan) -> Plan | None:
    geometry, numerics = self.geometry, self.numerics
    if not self.on_cpu:
      # XLA lacks most integer convolutions there, and gathers a sharded batch to convolve groups.
      inexact = jnp.issubdtype(numerics.operand, jnp.inexact)
      if not inexact or (geometry.groups != 1 and self.target.devices > 1):
        return None
      reason = "accelerators have tuned kernels for floats"
      return Plan("xla", reason, functools.partial(native.convolve, self.problem))
    types = (numerics.operand.name, numerics.result.name)
    has_direct_kernel = (
      geometry.groups == 1
      and len(geometry.axes) <= 2
      and not geometry.is_transposed
      and surely_above(XLA_CPU_KERNELS.get(types, 0), geometry.features)
    )
    # It gives wrong numbers with negative padding, and is slow with a kernel larger than the data.
    never_crops = all(surely_within(0, side) for a in geometry.axes for side in (a.low, a.high))
    large_kernel = surely_within(geometry.rows, geometry.features) or surely_above(
      geometry.taps, math.prod(geometry.input_shape)
    )
    gathers_windows = ours.schedule == "tiles" and geometry.taps != 1
    if not (has_direct_kernel and never_crops and gathers_windows) or large_kernel:
      return None
    run = self.problem.sealed(functools.partial(native.convolve_channels_last, self.problem))
    return Plan("xla", "its dense kernel has no columns to gather", run)

  def phases(self) -> Plan | None:
    axes = self.geometry.axes
    if not self.geometry.is_transposed or not all(is_static(a.window, a.low) for a in axes):
      return None
    if math.prod(len(phases.runs(axis)) for axis in axes) > MAX_PHASE_RUNS:
      return None
    options = dataclasses.replace(self.options, strategy="im2col")
    parts = phases.parts(self.geometry)
    plans = {runs: choose(parts[runs], self.numerics, options, self.target) for runs in parts}
    run = functools.partial(phases.convolve, self.problem, {r: p.run for r, p in plans.items()})
    size = functools.reduce(jax.core.max_dim, (plan.column_bytes for plan in plans.values()), 0)
    return Plan("phases", "plain convolutions skip the inserted zeros", run, size)

  def taps(self) -> Plan | None:
    geometry = self.geometry
    if geometry.variant == "depthwise":
      # A long window with hardly any outputs is a dot product, and would loop over scalars here.
      few_outputs = surely_above(LANES, geometry.rows * geometry.groups)
      suits = is_static(geometry.taps) and not (few_outputs and geometry.taps > MAX_UNROLLED)
    elif self.is_small:
      suits = False
    elif geometry.groups != 1:
      suits = surely_within(geometry.terms, MAX_UNROLLED)
    else:
      suits = self.on_cpu and geometry.taps != 1 and surely_within(geometry.terms, MAX_DENSE_TERMS)
    if not suits:
      return None
    if self._gathers_taps():
      run = functools.partial(taps.convolve_gathered, self.problem, self._shards(geometry))
    else:
      block = self._block(MAX_UNROLLED // geometry.channels)
      run = functools.partial(taps.convolve_sliced, self.problem, block, self._tap_order())
    return Plan("taps", "each group has too few channels for a matrix product", run)

  def planes(self) -> Plan | None:
    geometry = self.geometry
    plane = geometry.batch * math.prod(geometry.padded_shape) * geometry.features
    cheaper = surely_within(PLANE_COST * plane, geometry.rows * geometry.channels)
    windowed = surely_above(geometry.taps, 1) and is_static(geometry.groups)
    if self.is_small or not (self.on_cpu and cheaper and windowed):
      return None
    tap_bytes = plane * geometry.groups * self.numerics.accumulator.itemsize
    # Each block of taps reads the whole input again, so its planes may be as large as that.
    budget = self._budget(max(TILE_BYTES, tap_bytes * geometry.channels // geometry.features))
    if budget < tap_bytes:
      return None
    block = self._block(min(budget // tap_bytes, MAX_UNROLLED))
    run = self.problem.sealed(functools.partial(planes.convolve, self.problem, block))
    reason = "there are far fewer features than channels"
    return Plan("planes", reason, run, math.prod(block) * tap_bytes)

  def tiles(self) -> Plan:
    tile, size = self._tile(self.geometry)
    run = self.problem.sealed(functools.partial(tiles.convolve, self.problem, tile))
    if self.geometry.reads_each_pixel_once:
      return Plan("pointwise", "the input is its own column matrix", run)
    return Plan("tiles", "each tile of columns is multiplied while it is in cache", run, size)

  def tap_sums(self) -> Plan | None:
    forward = self.geometry.exchanged()
    weights = forward.channels * forward.features
    if not is_static(forward.rows, forward.taps, forward.groups, weights):
      return None
    fills_vectors = forward.groups > 1 and forward.groups * forward.features >= LANES
    shards = self._shards(forward)
    tap_bytes = shards * forward.groups * weights * self.numerics.accumulator.itemsize
    if (
      not fills_vectors or weights > MAX_SUMMED_WEIGHTS or tap_bytes > self.options.max_column_bytes
    ):
      return None
    count = min(STRIPS, forward.rows // shards)
    room = self._budget(PARTIAL_SUM_BYTES) // tap_bytes
    taps, rows = fit((forward.taps, forward.rows // shards // count), room)
    strips = tap_sums.Strips(shards, rows, taps, count)
    run = functools.partial(tap_sums.reduce, self.problem, strips)
    reason = "a kernel gradient with few channels per group"
    return Plan("tap sums", reason, run, rows * taps * tap_bytes)

  def reduction(self) -> Plan:
    forward = self.geometry.exchanged()
    tile, size = self._tile(forward)
    transposes = (
      self.on_cpu
      and surely_above(TRANSPOSE_BREAK_EVEN, forward.features)
      and not any(surely_above(TRANSPOSE_BREAK_EVEN, n) for n in (forward.terms, forward.rows // 2))
    )
    run = self.problem.sealed(functools.partial(tiles.reduce, self.problem, tile, transposes))
    return Plan("reduction", "a kernel gradient, added up over tiles of columns", run, size)

  def _gathers_taps(self) -> bool:
    """A padded copy costs more than the taps if strides skip most of it, or if it is large."""
    geometry = self.geometry
    elements = geometry.batch * math.prod(geometry.padded_shape) * geometry.groups
    large = self.on_cpu and surely_above(elements * self.numerics.operand.itemsize, CACHE_BYTES)
    return (
      (geometry.channels, geometry.features) == (1, 1)
      and geometry.channels_last
      and (large or any(axis.stride > 1 for axis in geometry.axes))
      and geometry.taps <= MAX_GATHERED_TAPS
      and not surely_above(4 * geometry.taps * geometry.rows, self.options.max_column_bytes)
      and surely_above(geometry.groups, max(LANES, geometry.taps))
    )

  def _tap_order(self) -> str:
    """Puts an axis innermost that fills vectors, if possible without a transpose."""
    geometry = self.geometry
    long_rows = bool(geometry.axes) and not surely_above(LANES, geometry.axes[-1].output)
    if long_rows and not geometry.features_last:
      return "ngf*"
    if not surely_above(LANES // 2, geometry.features):
      return "n*gf"
    return "ngf*" if long_rows and surely_above(LANES, geometry.groups) else "n*fg"

  def _tile(self, geometry: Geometry) -> tuple[Tile, Size]:
    """A tile of the columns, and its bytes."""
    shards, itemsize = self._shards(geometry), self.numerics.column.itemsize
    # A loop zeroes its result and then copies each tile into it, which two tiles do not repay.
    few_tiles = surely_within(geometry.rows * geometry.terms * itemsize, CACHE_BYTES)
    whole = few_tiles or geometry.reads_each_pixel_once
    budget = self.options.max_column_bytes
    if is_static(geometry.channels) and not geometry.reads_each_pixel_once:
      pixel_bytes = shards * geometry.channels * itemsize  # Each comes with an index of 4 bytes.
      budget = budget * pixel_bytes // (pixel_bytes + 4)
    budget = budget if whole else min(budget, self._budget(TILE_BYTES))
    sizes = (geometry.channels, geometry.taps, geometry.batch // shards * geometry.positions)
    channels, taps, rows, groups = fit((*sizes, geometry.groups), budget // itemsize // shards)
    by_lines = (  # A pixel's channels are too few to copy as a vector; a line of a window is not.
      channels < LANES
      and (channels, taps) == sizes[:2]
      and any(axis.window > 1 and axis.dilation == 1 for axis in geometry.axes[-1:])
      and not geometry.is_transposed
      and surely_within(geometry.batch * math.prod(geometry.padded_shape) * channels, MAX_INDEX)
    )
    # XLA:CPU's batched matrix product is slower than a loop over plain ones.
    tile = Tile(1 if self.on_cpu else groups, shards, rows, taps, channels, by_lines)
    return tile, tile.size * itemsize

  def _block(self, room: int) -> list[int]:
    return fit(self.geometry.window_shape[::-1], room)[::-1]

  def _budget(self, cache_bytes: int) -> int:
    limit = self.options.max_column_bytes
    return min(limit, cache_bytes) if self.on_cpu else limit

  def _shards(self, geometry: Geometry) -> int:
    return math.gcd(geometry.batch, self.target.devices) if is_static(geometry.batch) else 1
