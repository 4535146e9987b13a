"""Multiplies spectra, so that the work grows with the input but hardly with the window."""

from collections.abc import Iterator, Sequence
import dataclasses
import functools
import itertools
import math
from typing import ClassVar, Self

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.conv import scaling
from im2jax._src.conv.layouts import arrange_input, arrange_kernel, merged, moves, restore_result
from im2jax._src.conv.problem import Problem
from im2jax._src.planning import work
from im2jax._src.planning.work import Work
from im2jax._src.windows import blocks, gathers, loops
from im2jax._src.windows.geometry import Axis
from im2jax._src.windows.loops import Span, fit
from im2jax._src.windows.sizes import MAX_INDEX, ceil_div, dilated

# Shorter transforms than this are mostly overhead.
_MIN_BLOCK = 64
# The blocks and spectra of one step are about this large, so that they stay in cache.
_STEP_BYTES = 2**23
# Up to this many channels are summed elementwise. With more, each frequency is a matrix product.
MAX_SUMMED_CHANNELS = 16


@dataclasses.dataclass(frozen=True)
class AxisBlocks:
  """How one axis is transformed: in blocks of `length`, each of which gives `outputs` outputs."""

  axis: Axis
  length: int
  outputs: int
  first: int  # Where the first output lies in a block's circular convolution.

  @classmethod
  def of(cls, axis: Axis, windows: int | None) -> Self:
    """Blocks about `windows` windows long, or one block if those would exceed half the axis."""
    axis, extent = axis.with_output(axis.output), dilated(axis.window, axis.dilation)
    if axis.window == 1:
      return cls(axis, axis.padded, axis.output, 0)
    # The transform wraps around, so one stretch of zeros serves as the padding of both sides.
    shared = max(0, min(axis.low, axis.high, extent - 1, axis.padded - extent))
    whole = _fast_length(axis.padded - shared)
    length = whole if windows is None else _fast_length(max(windows * extent, _MIN_BLOCK))
    if 2 * length > whole:
      return cls(axis, whole, axis.output, extent - 1 - shared)
    return cls(axis, length, (length - extent) // axis.stride + 1, extent - 1)

  @property
  def count(self) -> int:
    return ceil_div(self.axis.output, self.outputs)

  @property
  def step(self) -> int:
    return self.outputs * self.axis.stride

  @property
  def sides(self) -> Axis:
    """How to pad the input, so that the blocks cover it exactly."""
    axis = self.axis
    low = axis.low - (dilated(axis.window, axis.dilation) - 1 - self.first)
    size = (self.count - 1) * self.step + self.length
    return dataclasses.replace(
      axis, low=low, high=size - low - dilated(axis.size, axis.input_dilation)
    )


@dataclasses.dataclass(frozen=True)
class Fft:
  """Transforms both operands, multiplies them for each frequency, and transforms back.

  Attributes:
    windows: how many windows a block of a long axis spans (overlap-save), or None for no blocks.
  """

  name: ClassVar[str] = "fft"
  reason: ClassVar[str] = "a long window is cheaper as a product of spectra"
  windows: int | None = None

  @classmethod
  def candidates(cls, problem: Problem) -> Iterator[Self]:
    if problem.allows_transforms:
      by_cuts = {tuple(cls(n).cuts(problem)): cls(n) for n in (2, 4, 8, 16, None)}
      yield from by_cuts.values()

  def cuts(self, problem: Problem) -> list[AxisBlocks]:
    return [AxisBlocks.of(axis, self.windows) for axis in problem.geometry.axes]

  def supports(self, problem: Problem) -> bool:
    return (
      problem.allows_transforms
      and problem.geometry.taps > 1
      and all(cut.count * cut.length <= MAX_INDEX for cut in self.cuts(problem))
      and self.workspace(problem) <= problem.max_column_bytes
    )

  def workspace(self, problem: Problem) -> int:
    channels, features, rows, groups = self.tile(problem)
    planes = groups * (rows * channels + channels * features + rows * features)
    geometry, cuts = problem.geometry, self.cuts(problem)
    pixels = geometry.groups * geometry.batch * math.prod(cut.count * cut.length for cut in cuts)
    all_blocks = pixels * geometry.channels * problem.numerics.accumulator.itemsize
    copies = all_blocks + problem.padded_bytes * any(cut.count > 1 for cut in cuts)
    return planes * self._plane_bytes(problem) + problem.oversized(copies)

  def tile(self, problem: Problem) -> tuple[int, int, int, int]:
    """The channels, features, blocks and groups whose spectra exist at one time."""
    geometry, plane = problem.geometry, self._plane_bytes(problem)
    room = problem.max_column_bytes // plane // 3
    channels, features = fit((geometry.channels, geometry.features), room)
    if problem.target.platform == "cpu":
      # A step stays in cache, but has enough blocks to amortise reading the kernel's spectra.
      room = min(room, max(_STEP_BYTES // plane, channels * features))
    all_rows = geometry.batch * math.prod(cut.count for cut in self.cuts(problem))
    (rows,) = fit([all_rows], room // max(channels, features))
    widest = max(rows * channels, rows * features, channels * features)
    return channels, features, rows, fit([geometry.groups], room // widest)[0]

  def work(self, problem: Problem) -> Work:
    geometry, cuts, dtype = problem.geometry, self.cuts(problem), problem.numerics.accumulator
    lengths = [cut.length for cut in cuts if cut.axis.window > 1]
    rows, weights = (
      geometry.batch * math.prod(c.count for c in cuts),
      geometry.channels * geometry.features,
    )
    points = geometry.groups * math.prod(cut.length for cut in cuts) * dtype.itemsize / 4
    transformed = points * (rows * (geometry.channels + geometry.features) + weights)
    yield from moves(problem, "gnc*", "gfc*", "gnf*")
    yield "transforms", 1
    yield work.BUFFERS, self.workspace(problem) + 4 * points * rows * geometry.channels
    yield "butterflies", transformed * math.log2(math.prod(lengths))
    yield "short transforms", transformed / min(lengths)
    yield "points of long transforms", transformed * work.uncached(64 * math.prod(lengths))
    kind = "summed" if geometry.channels <= MAX_SUMMED_CHANNELS else "contracted"
    yield work.arithmetic(f"{kind} products of spectra", points * rows * weights)

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    cuts, dtype = self.cuts(problem), problem.numerics.accumulator
    x, w = arrange_input(x, problem, "gnc*"), arrange_kernel(w, problem, "gfc*")

    def convolve() -> jax.Array:
      parts = _split(x.astype(dtype), cuts)
      y = _convolve(problem, cuts, self.tile(problem), parts, w.astype(dtype))
      return _join(y, cuts, problem.geometry.batch)

    return restore_result(problem.unfused(convolve), problem, "gnf*")

  def _plane_bytes(self, problem: Problem) -> int:
    """The size of a block and its spectrum, which has `n // 2 + 1` values for `n` real ones."""
    points = math.prod(cut.length + 2 for cut in self.cuts(problem))
    return 2 * points * problem.numerics.accumulator.itemsize


def _fast_length(least: int) -> int:
  """The shortest even length from `least` on that is a power of two times a divisor of 27 * 25."""
  odd = (3**i * 5**j for i, j in itertools.product(range(4), range(3)))
  return min(n << max(1, (ceil_div(least, n) - 1).bit_length()) for n in odd)


def _split(x: jax.Array, cuts: Sequence[AxisBlocks]) -> jax.Array:
  """From `[g, n, c, *image]` to `[g, n * blocks, c, *block]`."""
  tight = [cut.axis for cut in cuts]
  # Pixels that no window reads are cropped first, or the circular convolution would wrap them in.
  crops = [dataclasses.replace(a, low=min(a.low, 0), high=min(a.high, 0)) for a in tight]
  rest = [
    Axis(crop.padded, 1, low=cut.sides.low - crop.low, high=cut.sides.high - crop.high)
    for cut, crop in zip(cuts, crops, strict=True)
  ]
  x = gathers.pad(gathers.pad(x, crops, 3), rest, 3)
  for i, cut in enumerate(cuts, 3):
    if cut.count > 1:
      starts = lax.iota(np.uint32, cut.count) * cut.step
      take = functools.partial(lax.dynamic_slice_in_dim, x, slice_size=cut.length, axis=i)
      x = lax.collapse(jax.vmap(take, out_axes=2)(starts), 1, 3)
  return x


def _join(y: jax.Array, cuts: Sequence[AxisBlocks], images: int) -> jax.Array:
  """From `[g, n * blocks, f, *outputs]` to `[g, n, f, *result]`."""
  rank = len(cuts)
  y = y.reshape(len(y), images, *(cut.count for cut in cuts), *y.shape[2:])
  pairs = (axis for i in range(2, rank + 2) for axis in (i, i + rank + 1))
  y = merged(y.transpose(0, 1, rank + 2, *pairs), 1, 1, 1, *[2] * rank)
  return lax.slice(y, [0] * y.ndim, [*y.shape[:3], *(cut.axis.output for cut in cuts)])


def _convolve(
  problem: Problem, cuts: Sequence[AxisBlocks], tile: Sequence[int], x: jax.Array, w: jax.Array
) -> jax.Array:
  geometry, (channel_tile, feature_tile, row_tile, group_tile) = problem.geometry, tile
  lengths = {i: cut.length for i, cut in enumerate(cuts, 3) if cut.axis.window > 1}
  join = functools.partial(loops.concatenate_tiles, like=x)

  def over_rows(groups: Span, features: Span, channels: Span) -> jax.Array:
    kernel = jnp.flip(channels.of(features.of(groups.of(w, 0), 1), 2), tuple(lengths))
    holes = [Axis(a.window, 1, input_dilation=a.dilation) for a in geometry.axes]
    kernel_exponent = scaling.exponent_of(problem, kernel, range(2, w.ndim))
    kernel = scaling.scaled_down(kernel, kernel_exponent)
    kernel = _spectrum(gathers.pad(kernel, holes, 3), lengths)

    def result(rows: Span) -> jax.Array:
      block = channels.of(rows.of(groups.of(x, 0), 1), 2)
      exponent = scaling.exponent_of(problem, block, range(2, x.ndim))
      spectrum = _spectrum(scaling.scaled_down(block, exponent), lengths)
      y = _signal(_product(spectrum, kernel), lengths, x.dtype)
      for i, cut in enumerate(cuts, 3):
        stop = cut.first + dilated(cut.outputs, cut.axis.stride)
        y = lax.slice_in_dim(y, cut.first, stop, cut.axis.stride, axis=i)
      return scaling.scaled_up(y, exponent + kernel_exponent.swapaxes(1, 2))

    return join(result, x.shape[1], row_tile, axis=1)

  def over_channels(groups: Span, features: Span) -> jax.Array:
    body = functools.partial(over_rows, groups, features)
    return loops.sum_tiles(body, geometry.channels, channel_tile, like=x)

  def over_features(groups: Span) -> jax.Array:
    return join(functools.partial(over_channels, groups), geometry.features, feature_tile, axis=2)

  return join(over_features, geometry.groups, group_tile, axis=0)


def _product(x: jax.Array, w: jax.Array) -> jax.Array:
  """From `[g, n, c, *]` and `[g, f, c, *]` to `[g, n, f, *]`."""
  if x.shape[2] <= MAX_SUMMED_CHANNELS:
    return blocks.total([x[:, :, None, c] * w[:, None, :, c] for c in range(x.shape[2])])
  return jnp.einsum("gnc...,gfc...->gnf...", x, w, precision=lax.Precision.HIGHEST)


def _spectrum(x: jax.Array, lengths: dict[int, int]) -> jax.Array:
  """The FFT over the axes in `lengths`, in calls of at most three axes, which is XLA's limit.

  For a real signal, only half of the last axis is kept.
  """
  *outer, inner = _in_threes(lengths)
  x = (jnp.fft.fftn if jnp.iscomplexobj(x) else jnp.fft.rfftn)(x, *inner)
  return functools.reduce(lambda x, some: jnp.fft.fftn(x, *some), outer, x)


def _signal(spectrum: jax.Array, lengths: dict[int, int], dtype: np.dtype) -> jax.Array:
  *outer, inner = _in_threes(lengths)
  spectrum = functools.reduce(lambda x, some: jnp.fft.ifftn(x, *some), outer, spectrum)
  return (jnp.fft.ifftn if dtype.kind == "c" else jnp.fft.irfftn)(spectrum, *inner)


def _in_threes(lengths: dict[int, int]) -> list[tuple[list[int], list[int]]]:
  parts = [[*lengths][i : i + 3] for i in range(0, len(lengths), 3)]
  return [([lengths[axis] for axis in axes], axes) for axes in parts]
