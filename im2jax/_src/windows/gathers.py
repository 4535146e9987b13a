"""Reads windows out of an image, and refuses the sizes that its 32-bit indices cannot count."""

from collections.abc import Callable, Sequence
import functools
import math
import operator
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.windows import symbolic
from im2jax._src.windows.geometry import Axis, Windows
from im2jax._src.windows.loops import Span, as_index
from im2jax._src.windows.sizes import (
  MAX_INDEX,
  Size,
  dilated,
  is_static,
  linearize,
  surely_above,
  surely_within,
  without_ones,
)

_NOWHERE = np.uint32(MAX_INDEX)


def pad(x: jax.Array, axes: Sequence[Axis], first_axis: int, value: Any = 0) -> jax.Array:
  """Dilates, pads and crops the spatial axes of `x`, which start at `first_axis`."""
  config = [(0, 0, 0)] * x.ndim
  for i, axis in enumerate(axes, first_axis):
    config[i] = (axis.low, axis.high, axis.input_dilation - 1)
  return _pad(x, config, value)


def pad_if_symbolic(
  x: jax.Array, axes: Sequence[Axis], spatial: Sequence[int]
) -> tuple[jax.Array, tuple[Axis, ...]]:
  """Applies the padding that is symbolic, which `lax.conv_general_dilated` refuses."""
  return pad_axes(x, axes, spatial, lambda axis: not is_static(axis.low, axis.high))


def pad_axes(
  x: jax.Array, axes: Sequence[Axis], spatial: Sequence[int], chosen: Callable[[Axis], bool]
) -> tuple[jax.Array, tuple[Axis, ...]]:
  """Dilates, pads and crops the chosen axes.

  Returns `x`, whose spatial axes are `spatial`, and the axes that are left to convolve over.
  """
  config, rest = [(0, 0, 0)] * x.ndim, []
  for i, axis in zip(spatial, axes, strict=True):
    if chosen(axis):
      config[i] = (axis.low, axis.high, axis.input_dilation - 1)
      axis = axis.after_padding()
    rest.append(axis)
  return _pad(x, config), tuple(rest)


def _pad(x: jax.Array, config: Sequence[tuple[Size, Size, int]], value: Any = 0) -> jax.Array:
  return (
    lax.pad(x, jnp.full((), value, x.dtype), config) if any(c != (0, 0, 0) for c in config) else x
  )


def locate(windows: Windows, rows: Span, taps: Span) -> jax.Array:
  """The table `[taps, rows]` of the pixels that windows read, or `_NOWHERE` in padding and holes.

  Rows index the windows of all images, and the entries index the pixels of all images, flattened.
  """
  tap, row = (
    lax.broadcasted_iota(np.uint32, (taps.size, rows.size), axis) + as_index(span.start)
    for axis, span in enumerate((taps, rows))
  )
  image, *output = _coordinates(row, windows.output_shape)
  offsets = _coordinates(tap, windows.window_shape[1:])[: len(windows.axes)]
  reads = [
    _unpadded(a, a.read(o, k)) for a, o, k in zip(windows.axes, output, offsets, strict=True)
  ]
  index = linearize([image, *(position for position, _ in reads)], (None, *windows.input_shape))
  conditions = [condition for _, inside in reads for condition in inside]
  if not conditions:
    return index
  return jnp.where(functools.reduce(operator.and_, conditions), index, _NOWHERE)


def take(pixels: jax.Array, windows: Windows, index: jax.Array, axis: int) -> jax.Array:
  """Gathers along `axis` by an `index` from `locate`. Padding gives zeros, with no padded copy."""
  before, after = pixels.shape[:axis], pixels.shape[axis + 1 :]
  at = len(without_ones(before))
  flat = pixels.reshape(*without_ones(before), pixels.shape[axis], *without_ones(after))
  taken = symbolic.take(flat, index, at)
  if windows.is_transposed or any(map(_reads_padding, windows.axes)):
    inside = lax.broadcast_in_dim(index != _NOWHERE, taken.shape, range(at, at + index.ndim))
    taken = jnp.where(inside, taken, jnp.zeros((), taken.dtype))
  return taken.reshape(*before, *index.shape, *after)


def take_along(x: jax.Array, at: int, axis: Axis, padded_positions: jax.Array) -> jax.Array:
  """Gathers positions of one padded axis, which is axis `at` of `x`. Padding gives zeros."""
  position, conditions = _unpadded(axis, padded_positions)
  taken = symbolic.take(x, position, at)
  inside = functools.reduce(operator.and_, conditions, position < as_index(axis.size))
  inside = lax.broadcast_in_dim(inside, taken.shape, range(at, at + position.ndim))
  return jnp.where(inside, taken, jnp.zeros((), taken.dtype))


def take_slices(elements: jax.Array, starts: jax.Array, length: int) -> jax.Array:
  """`jnp.take` on the last axis, of a whole slice for each index."""
  before = without_ones(elements.shape[:-1])
  at = len(before)
  numbers = lax.GatherDimensionNumbers((*range(at), at + starts.ndim), (), (at,))
  flat = elements.reshape(*before, elements.shape[-1])
  taken = lax.gather(flat, starts[..., None], numbers, (*before, length), mode="clip")
  return taken.reshape(*elements.shape[:-1], *starts.shape, length)


def _coordinates(index: jax.Array, inner_shape: Sequence[Size]) -> list[jax.Array]:
  """Row-major coordinates. `//` and `%` would add sign handling that is slow to compile."""
  coordinates = []
  for size in reversed(inner_shape):
    coordinates.append(lax.rem(index, as_index(size)))
    index = lax.div(index, as_index(size))
  return [index, *reversed(coordinates)]


def _reads_padding(axis: Axis) -> bool:
  return not (surely_within(axis.low, 0) and surely_within(axis.high, 0))


def _unpadded(axis: Axis, padded_position: jax.Array) -> tuple[jax.Array, list[Any]]:
  """The input position at a padded position, and the conditions on which there is one."""
  position, conditions = padded_position - as_index(axis.low), []
  if axis.input_dilation > 1:
    conditions.append(position % axis.input_dilation == 0)
    position //= axis.input_dilation
  if _reads_padding(axis):
    conditions.append(position < as_index(axis.size))  # Negative positions have wrapped.
  return position, conditions


def check_indices(windows: Windows, images: Size) -> None:
  """Refuses pixel counts that overflow a gather's 32-bit indices. Channels do not count."""
  counts = {
    "input pixels": images * math.prod(windows.input_shape),
    "output pixels": images * windows.positions,
    "pixels in a window": windows.taps,
  }
  for i, axis in enumerate(windows.axes):
    extent = dilated(axis.size, axis.input_dilation)
    counts[f"positions on spatial axis {i}, once dilated"] = extent
    counts[f"positions on spatial axis {i}, once padded"] = axis.padded
    counts[f"positions in a stride of spatial axis {i}"] = axis.stride
    counts[f"positions in a dilation step of spatial axis {i}"] = axis.dilation
  for name, count in counts.items():
    check_count(name, count)


def check_steps(windows: Windows) -> None:
  """Refuses strides and dilations below 1. lax leaves this to XLA, which never sees ours."""
  for name in ("stride", "dilation", "input_dilation"):
    steps = tuple(getattr(axis, name) for axis in windows.axes)
    if any(surely_above(1, step) for step in steps):
      raise ValueError(f"im2jax: each {name.replace('_', ' ')} must be at least 1, got {steps}.")


def check_count(name: str, count: Size) -> None:
  if surely_above(count, MAX_INDEX):
    raise ValueError(
      f"im2jax: {count} {name} is past the limit of 2**31 - 1, set by 32-bit indices. "
      "Split the batch or the image into smaller calls."
    )
