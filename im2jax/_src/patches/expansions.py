"""Expands im2col and col2im. Their arrays have any number of leading batch axes."""

from collections.abc import Sequence
import dataclasses
import functools
import math
import operator
from typing import Literal

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat import fusion
from im2jax._src.target import Target
from im2jax._src.windows import loops, symbolic
from im2jax._src.windows.dtypes import accumulator_of, carrier_of
from im2jax._src.windows.gathers import locate, pad, take
from im2jax._src.windows.geometry import Axis, Windows
from im2jax._src.windows.loops import Span
from im2jax._src.windows.sizes import MAX_INDEX, Size, ceil_div, surely_within

PatchOrder = Literal["channels_last", "channels_first", "taps_last"]
"""`[windows, taps * C]`, `[C * taps, windows]`, and `[windows, C * taps]`, in that order."""

# Past this many overlapping pieces per axis, col2im loops, to keep compile time short.
MAX_UNROLLED_PIECES = 16


def im2col(
  target: Target, windows: Windows, form: PatchOrder, shape: tuple[int, ...], x: jax.Array
) -> jax.Array:
  """The columns of `x`. `shape` is the shape of the result."""
  if 0 in (*shape, *x.shape):
    return lax.full_like(x, 0, shape=shape)
  if (carrier := carrier_of(x.dtype)) != x.dtype:
    bits = lax.bitcast_convert_type(x, carrier)
    return lax.bitcast_convert_type(im2col(target, windows, form, shape, bits), x.dtype)
  if form == "taps_last" and _suits_offsets(windows, x.shape[-1]):
    return _take_at_offsets(target, windows, x, len(shape) - 2)
  # If fused with the producer of `x`, XLA:CPU would recompute `x` for each tap.
  return fusion.unfused(lambda: _take_pixels(windows, form, shape, x), target)


def _take_pixels(
  windows: Windows, form: PatchOrder, shape: tuple[int, ...], x: jax.Array
) -> jax.Array:
  batch, pixels = shape[:-2], math.prod(windows.input_shape)
  index = locate(windows, Span(0, symbolic.as_dimension(windows.positions)), Span(0, windows.taps))
  if form == "channels_first":
    x = symbolic.reshape(x, (*batch, x.shape[len(batch)], pixels))
    return take(x, windows, index, len(batch) + 1).reshape(shape)
  columns = take(symbolic.reshape(x, (*batch, pixels, x.shape[-1])), windows, index.T, len(batch))
  return (columns.mT if form == "taps_last" else columns).reshape(shape)


def _suits_offsets(windows: Windows, channels: Size) -> bool:
  """Whether the padded image is small enough to index, and no more than twice its columns."""
  padded = math.prod(windows.padded_shape)
  return surely_within(padded * channels, MAX_INDEX) and surely_within(
    padded, 2 * windows.positions * windows.taps
  )


def _take_at_offsets(target: Target, windows: Windows, x: jax.Array, first_axis: int) -> jax.Array:
  """Gathers each element at its window's start plus an offset, both from small tables."""
  unfused, channels = functools.partial(fusion.unfused, target=target), x.shape[-1]

  def table(axes: Sequence[Axis]) -> jax.Array:
    """`[taps, windows]`, in elements of the padded image."""
    part = Windows(tuple(axes))
    return locate(part, Span(0, part.positions), Span(0, part.taps)) * channels

  padded = [a.after_padding() for a in windows.axes]
  corners = [dataclasses.replace(a, window=1).with_output(a.output) for a in padded]
  starts = unfused(lambda: table(corners).T)
  first = [a.with_output(1) for a in padded]
  offsets = unfused(lambda: (table(first).T + lax.iota(np.uint32, channels)[:, None]).ravel())
  elements = lax.collapse(unfused(lambda: pad(x, windows.axes, first_axis)), first_axis)
  return elements.at[..., starts + offsets].get(mode="promise_in_bounds")


def col2im(
  _target: Target, windows: Windows, form: PatchOrder, shape: tuple[int, ...], columns: jax.Array
) -> jax.Array:
  """The image of `shape` that sums `columns`, one axis at a time, with no scatter."""
  if 0 in (*shape, *columns.shape):
    return lax.full_like(columns, 0, shape=shape)
  batch, rank = columns.shape[:-2], len(windows.axes)
  first = len(batch) + (form == "channels_first")
  if form == "channels_first":
    x = symbolic.reshape(columns, (*shape[:first], *windows.window_shape, *windows.output_shape))
    pairs = [first + i + side for i in range(rank) for side in (rank, 0)]
  else:
    if form == "taps_last":
      columns = columns.reshape(*columns.shape[:-1], shape[-1], windows.taps).mT
    x = symbolic.reshape(columns, (*batch, *windows.output_shape, *windows.window_shape, shape[-1]))
    pairs = [first + i + side for i in range(rank) for side in (0, rank)]
  x = x.transpose(*range(first), *pairs, *range(first + 2 * rank, x.ndim))
  x = x.astype(accumulator_of(columns.dtype))
  for i, axis in enumerate(windows.axes):
    x = _overlap_add(x, axis, first + i)
  return x.astype(columns.dtype)


def _overlap_add(x: jax.Array, axis: Axis, at: int) -> jax.Array:
  """Folds the two axes `[output, tap]` that start at `at` into one of input positions."""
  if axis.output == 1:  # The stride is unused, and a long one would add padding below.
    axis = dataclasses.replace(axis, stride=axis.window if axis.dilation == 1 else 1).with_output(1)
  # Windows cannot overlap within a piece of `width` taps, so a pad and a reshape place the piece.
  width = axis.stride if axis.dilation == 1 else 1
  pieces, step = ceil_div(axis.window, width), width * axis.dilation
  length = axis.output * axis.stride
  x = _pad(x, at + 1, 0, pieces * width - axis.window)

  def flattened(piece: jax.Array) -> jax.Array:
    piece = _pad(piece, at + 1, 0, axis.stride - width)
    return piece.reshape(*x.shape[:at], length, *x.shape[at + 2 :])

  def placed(i: int) -> jax.Array:
    piece = flattened(lax.slice_in_dim(x, i * width, (i + 1) * width, axis=at + 1))
    return _pad(piece, at, i * step, (pieces - 1 - i) * step)

  def add(i: jax.Array, total: jax.Array) -> jax.Array:
    start = loops.as_index(i * step)
    piece = flattened(Span(i * width, width).of(x, at + 1)) + Span(start, length).of(total, at)
    return lax.dynamic_update_slice_in_dim(total, piece, start, at)

  if pieces <= MAX_UNROLLED_PIECES:
    total = functools.reduce(operator.add, map(placed, range(pieces)))
  else:
    total = lax.fori_loop(1, pieces, add, placed(0))
  return _pad(total, at, -axis.low, axis.size + axis.low - total.shape[at])


def _pad(x: jax.Array, axis: int, low: int, high: int) -> jax.Array:
  if (low, high) == (0, 0):
    return x
  config = [(low, high, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
  return lax.pad(x, jnp.zeros((), x.dtype), config)
