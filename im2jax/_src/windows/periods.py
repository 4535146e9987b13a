"""The periodic pattern of which taps meet real pixels in a transposed convolution."""

from collections.abc import Sequence
import math

import jax
from jax import lax
import numpy as np

from im2jax._src.windows import gathers
from im2jax._src.windows.geometry import Axis, Windows
from im2jax._src.windows.sizes import ceil_div, dilated


class Periods:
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
