"""Rational resampling: a transposed convolution of which only every n-th output is kept.

Outputs that lie a period apart use the same taps. So the input is cut into blocks, one for each
period, which form the columns of a matrix. Each tap of each phase then reads a whole row of it, and
a table says which. The code does not grow with the phases, and no inserted zero is multiplied.
"""

from collections.abc import Iterator, Sequence
import dataclasses
import functools
import math
from typing import ClassVar, Self

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.conv.column_matrix import Tiling
from im2jax._src.conv.layouts import arrange_input, arrange_kernel, moves, restore_result
from im2jax._src.conv.problem import Problem
from im2jax._src.conv.schedules.phases import Phases
from im2jax._src.jax_compat import fusion
from im2jax._src.planning import work
from im2jax._src.planning.work import Work
from im2jax._src.windows import blocks, gathers, loops
from im2jax._src.windows.geometry import Axis, Windows
from im2jax._src.windows.loops import Span, fit
from im2jax._src.windows.sizes import Size, ceil_div, dilated

_TILE_BYTES = 2**21
# A fused step unrolls this many terms, and a table has at most this many entries.
_MAX_TERMS, _MAX_TABLE = 32, 2**22


@dataclasses.dataclass(frozen=True)
class Polyphase:
  """The forward pass, which is also the input's gradient.

  Attributes:
    is_fused: whether to add up rows times weights, in place of a matrix product for each phase.
  """

  name: ClassVar[str] = "polyphase"
  reason: ClassVar[str] = "each output meets only the taps of its phase"
  is_fused: bool = False

  @classmethod
  def candidates(cls, problem: Problem) -> Iterator[Self]:
    if _has_many_phases(problem):
      yield from (cls(), cls(is_fused=True))

  def supports(self, problem: Problem) -> bool:
    return _fits(problem) and (not self.is_fused or problem.geometry.channels <= _MAX_TERMS)

  def workspace(self, problem: Problem) -> Size:
    return _Rows(problem, self.is_fused).workspace

  def work(self, problem: Problem) -> Work:
    rows, geometry = _Rows(problem, self.is_fused), problem.geometry
    yield from moves(problem, "gcn*", "gc*f", "n*gf")
    yield from rows.work()
    if self.is_fused:
      yield work.UNROLLED, 2 * min(_MAX_TERMS, rows.taps * geometry.channels)
      yield work.arithmetic("polyphase: fused products", rows.columns * geometry.features)
    else:
      yield from rows.products()

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    geometry, numerics, rows = problem.geometry, problem.numerics, _Rows(problem, self.is_fused)
    pixel_table, tap_table = map(jnp.asarray, rows.periods.tables())
    w = arrange_kernel(w, problem, "gc*f").reshape(
      geometry.groups, geometry.channels, -1, geometry.features
    )
    weights = jnp.take(w, tap_table, 2, mode="fill", fill_value=0)  # [g, c, phases, taps, f]
    x = arrange_input(x, problem, "gcn*")

    def fused(matrix: jax.Array, taps: Span) -> jax.Array:
      table, part = taps.of(pixel_table, 1), taps.of(weights, 3).astype(numerics.accumulator)
      terms = (
        jnp.take(matrix[:, c], table[:, k], 1, mode="clip")[:, :, None] * part[:, c, :, k, :, None]
        for c, k in np.ndindex(geometry.channels, taps.size)
      )
      return problem.unfused(lambda: blocks.total(fusion.on_all_cores([*terms], problem.target)))

    def tile(span: Span) -> jax.Array:
      if self.is_fused:
        body = functools.partial(fused, rows.matrix(x, span).astype(numerics.accumulator))
        y = loops.sum_tiles(
          body, rows.taps, fit([rows.taps], _MAX_TERMS // geometry.channels)[0], x
        )
      else:
        y = problem.einsum("gcptf,gptcm->gpfm", weights, rows.columns_of(x, span, pixel_table))
      return problem.unfused(lambda: y.transpose(3, 1, 0, 2))

    y = problem.unfused(lambda: problem.join_results(tile, rows.count, rows.tile, 0, x))
    return restore_result(rows.periods.interleave(y, geometry.batch), problem, "n*gf")


@dataclasses.dataclass(frozen=True)
class PolyphaseSums:
  """The kernel gradient of `Polyphase`: the same columns, contracted over the blocks."""

  name: ClassVar[str] = "polyphase sums"
  reason: ClassVar[str] = "a kernel gradient in which each tap meets only its phase"

  @classmethod
  def candidates(cls, problem: Problem) -> Iterator[Self]:
    if _has_many_phases(problem.exchanged()):
      yield cls()

  def supports(self, problem: Problem) -> bool:
    return _fits(problem.exchanged())

  def workspace(self, problem: Problem) -> Size:
    return _Rows(problem.exchanged(), False).workspace

  def work(self, problem: Problem) -> Work:
    rows = _Rows(problem.exchanged(), False)
    yield from moves(problem, "gnc*", "c*gf", "gn*f")
    yield from rows.work()
    yield from rows.products()

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    rows, forward = _Rows(problem.exchanged(), False), problem.geometry.exchanged()
    periods, (pixel_table, tap_table) = rows.periods, rows.periods.tables()
    x, w = arrange_input(x, problem, "gnc*"), arrange_kernel(w, problem, "c*gf")
    cotangent = periods.separate(w)  # [blocks, phases, g, f]
    # Mask the columns of outputs past the end. Their cotangent is 0, but 0 times NaN is NaN.
    is_output = periods.separate(jnp.ones((forward.batch, *forward.output_shape), bool))

    def tile(span: Span) -> jax.Array:
      columns = rows.columns_of(x, span, jnp.asarray(pixel_table), span.of(is_output, 0).T)
      return problem.einsum("gptcm,mpgf->gcptf", columns, span.of(cotangent, 0))

    sums = problem.unfused(lambda: loops.sum_tiles(tile, rows.count, rows.tile, x))
    # Each tap has one place in the table, or none if it never meets a pixel.
    places = np.full(forward.taps + 1, tap_table.size, np.int32)
    places[tap_table.ravel()] = np.arange(tap_table.size)
    y = jnp.take(lax.collapse(sums, 2, 4), places[:-1], 2, mode="fill", fill_value=0)
    return restore_result(y, problem, "gn*f")


def _has_many_phases(problem: Problem) -> bool:
  """Whether the layer resamples rationally, or is a transposed one that `Phases` cannot split.

  Otherwise `Phases` does the same work, with better schedules for its parts.
  """
  geometry = problem.geometry
  is_rational = any(axis.stride > 1 and axis.input_dilation > 1 for axis in geometry.axes)
  return is_rational or (geometry.is_transposed and Phases.subproblems(problem) is None)


def _fits(problem: Problem) -> bool:
  if not (problem.is_static and problem.target.devices == 1 and Tiling().can_gather(problem)):
    return False
  rows = _Rows(problem, False)
  is_small = max(rows.phases * rows.taps, problem.geometry.taps) <= _MAX_TABLE
  return is_small and rows.workspace <= problem.max_column_bytes


class _Rows:
  """The blocks of all the images, and the tiles in which they are gathered."""

  def __init__(self, problem: Problem, is_fused: bool):
    geometry, itemsize = problem.geometry, problem.numerics.accumulator.itemsize
    self._problem, self.periods = problem, _Periods(geometry.axes)
    self._windows, self.phases, self.taps = (
      self.periods.blocks,
      self.periods.phases,
      self.periods.taps,
    )
    self.count = geometry.batch * self._windows.positions
    planes, table = geometry.groups * geometry.channels, self.phases * self.taps
    self.columns = self.count * planes * table
    results = 3 * self.phases * geometry.groups * geometry.features
    row_bytes = itemsize * (
      (2 * planes + 1) * self._windows.taps + results + 2 * planes * table * (not is_fused)
    )
    kernel = problem.oversized(4 * itemsize * table * planes * geometry.features)
    room = problem.max_column_bytes - kernel
    cached = self.count if problem.target.is_accelerator else max(_TILE_BYTES // row_bytes, 64)
    (self.tile,) = fit([self.count], min(room // row_bytes, cached))
    self.workspace = self.tile * row_bytes + kernel

  def work(self) -> Work:
    geometry = self._problem.geometry
    planes, results = geometry.groups * geometry.channels, geometry.groups * geometry.features
    yield work.UNROLLED, 12
    yield work.movement("polyphase: pixels", self.count * self._windows.taps * planes)
    yield work.movement("polyphase: results", self.count * self.phases * results)
    yield work.movement("picked weights", self.phases * self.taps * planes * geometry.features)

  def products(self) -> Work:
    features = self._problem.geometry.features
    yield work.movement("polyphase: columns", self.columns)
    yield work.arithmetic("polyphase: multiply-adds", self.columns * features)

  def matrix(self, x: jax.Array, span: Span) -> jax.Array:
    """`[g, c, pixels of a block and a row of zeros, blocks]`."""
    unfused, windows = self._problem.unfused, self._windows
    index = unfused(
      lambda: gathers.pad(
        gathers.locate(windows, span, Span(0, windows.taps)), [Axis(windows.taps, 1, high=1)], 0
      )
    )
    is_pixel = lax.broadcasted_iota(np.int32, (1, 1, windows.taps + 1, 1), 2) < windows.taps
    taken = functools.partial(gathers.take, lax.collapse(x, 2), windows, index, 2)
    return unfused(lambda: jnp.where(is_pixel, taken(), jnp.zeros((), x.dtype)))

  def columns_of(
    self, x: jax.Array, span: Span, table: jax.Array, mask: jax.Array | None = None
  ) -> jax.Array:
    """`[g, phases, taps, c, blocks]`. The `mask` is `[phases, blocks]`."""
    matrix = self.matrix(x, span).swapaxes(1, 2)

    def gather() -> jax.Array:
      columns = jnp.take(matrix, table, 1, mode="clip")
      if mask is None:
        return columns
      return jnp.where(mask[None, :, None, None], columns, jnp.zeros((), x.dtype))

    return self._problem.unfused(gather)


class _Periods:
  """Cuts the outputs of each axis into blocks of one period. Sizes must be static.

  Attributes:
    blocks: the windows that hold all the pixels that one block of outputs reads.
    phases: the number of outputs in a block.
    taps: the most taps of one window that meet pixels.
  """

  def __init__(self, axes: Sequence[Axis]):
    self._axes = axes
    self._periods = [
      min(a.input_dilation // math.gcd(a.input_dilation, a.stride), a.output) for a in axes
    ]
    self.blocks = Windows(tuple(map(_block, axes, self._periods)))
    self.phases = math.prod(self._periods)
    self.taps = math.prod(ceil_div(axis.window, _tap_step(axis)) for axis in axes)

  def tables(self) -> tuple[np.ndarray, np.ndarray]:
    """Two `[phases, taps]` tables: the pixel's index in its block, and the kernel's tap index.

    Where a phase has fewer taps, both hold an index one past the end.
    """
    pixels, taps, is_real = np.zeros((1, 1), int), np.zeros((1, 1), int), np.ones((1, 1), bool)
    for axis, period, block in zip(self._axes, self._periods, self.blocks.axes, strict=True):
      step, divisor = _tap_step(axis), math.gcd(axis.input_dilation, axis.dilation)
      start = np.arange(period)[:, None] * axis.stride - axis.low
      first = -(start // divisor) % step * pow(axis.dilation // divisor, -1, step) % step
      tap = first + step * np.arange(ceil_div(axis.window, step))
      pixel = (start + tap * axis.dilation) // axis.input_dilation + block.low
      pixels, taps = _outer(pixels, block.window, pixel), _outer(taps, axis.window, tap)
      is_real = np.kron(is_real, (start % divisor == 0) & (tap < axis.window))
    ends = self.blocks.taps, Windows(tuple(self._axes)).taps
    pixels, taps = np.where(is_real, pixels, ends[0]), np.where(is_real, taps, ends[1])
    return pixels.astype(np.int32), taps.astype(np.int32)

  def interleave(self, y: jax.Array, images: int) -> jax.Array:
    """From `[images * blocks, phases, ...]` to `[images, *outputs, ...]`."""
    rank, rest = len(self._axes), y.shape[2:]
    y = y.reshape(images, *self.blocks.output_shape, *self._periods, *rest)
    y = y.transpose(self._order(y.ndim)).reshape(images, *self._sizes(), *rest)
    return lax.slice(
      y, [0] * y.ndim, (images, *(a.output for a in self._axes), *y.shape[1 + rank :])
    )

  def separate(self, y: jax.Array) -> jax.Array:
    """The reverse of `interleave`, with zeros past the last output."""
    rest = y.shape[1 + len(self._axes) :]
    sides = [
      Axis(a.output, 1, high=n - a.output) for a, n in zip(self._axes, self._sizes(), strict=True)
    ]
    pairs = (n for pair in zip(self.blocks.output_shape, self._periods, strict=True) for n in pair)
    y = gathers.pad(y, sides, 1).reshape(len(y), *pairs, *rest)
    return y.transpose(np.argsort(self._order(y.ndim))).reshape(-1, self.phases, *rest)

  def _sizes(self) -> list[int]:
    return [n * period for n, period in zip(self.blocks.output_shape, self._periods, strict=True)]

  def _order(self, ndim: int) -> list[int]:
    rank = len(self._axes)
    return [
      0,
      *(1 + i + side for i in range(rank) for side in (0, rank)),
      *range(1 + 2 * rank, ndim),
    ]


def _block(axis: Axis, period: int) -> Axis:
  holes = axis.input_dilation
  first = ceil_div(-axis.low, holes)
  last = ((period - 1) * axis.stride + dilated(axis.window, axis.dilation) - 1 - axis.low) // holes
  stride = axis.stride // math.gcd(holes, axis.stride)
  block = Axis(axis.size, max(1, last + 1 - first), stride, low=-first)
  return block.with_output(ceil_div(axis.output, period))


def _tap_step(axis: Axis) -> int:
  return axis.input_dilation // math.gcd(axis.input_dilation, axis.dilation)


def _outer(table: np.ndarray, size: int, inner: np.ndarray) -> np.ndarray:
  """Row-major indices over one more axis, for each pair of phases and each pair of taps."""
  combined = table[:, None, :, None] * size + inner[None, :, None, :]
  return combined.reshape(len(table) * len(inner), -1)
