"""Reads windows out of an image."""

from collections.abc import Sequence
import dataclasses
import functools
import math
import operator
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp

from im2jax._src.geometry import Axis, Windows
from im2jax._src.lowering.loops import Span, as_index
from im2jax._src.sizes import Size, delinearize, is_static, linearize, surely_within


def pad(x: jax.Array, axes: Sequence[Axis], first_axis: int) -> jax.Array:
  """Dilates, pads and crops the spatial axes of `x`, which start at `first_axis`."""
  config = [(0, 0, 0)] * x.ndim
  for i, axis in enumerate(axes, first_axis):
    config[i] = (axis.low, axis.high, axis.input_dilation - 1)
  return _pad(x, config)


def pad_if_symbolic(
  x: jax.Array, axes: Sequence[Axis], spatial: Sequence[int]
) -> tuple[jax.Array, tuple[Axis, ...]]:
  """Applies the padding that is symbolic, which `lax.conv_general_dilated` refuses.

  Returns `x`, whose spatial axes are `spatial`, and the axes that are left to convolve over.
  """
  config, rest = [(0, 0, 0)] * x.ndim, []
  for i, axis in zip(spatial, axes, strict=True):
    if not is_static(axis.low, axis.high):
      config[i] = (axis.low, axis.high, axis.input_dilation - 1)
      axis = dataclasses.replace(axis, size=axis.padded, low=0, high=0, input_dilation=1)
    rest.append(axis)
  return _pad(x, config), tuple(rest)


def _pad(x: jax.Array, config: Sequence[tuple[Size, Size, int]]) -> jax.Array:
  return lax.pad(x, jnp.zeros((), x.dtype), config) if any(c != (0, 0, 0) for c in config) else x


def take_windows(
  pixels: jax.Array, windows: Windows, images: Size, rows: Span, taps: Span, axis: int
) -> jax.Array:
  """Gathers part of the column matrix, with zeros for padding and holes but no padded copy.

  Args:
    pixels: an array whose `axis` runs over all the pixels of `images` unpadded images.
    windows: where the windows lie in each image.
    images: how many images there are.
    rows: which windows to read, counting through all the images.
    taps: which pixels of each window to read.
    axis: the axis of `pixels` to replace by the two axes `[rows, taps]`.
  """
  image, *output = delinearize(rows.indices()[:, None], (images, *windows.output_shape))
  tap = delinearize(taps.indices()[None, :], windows.window_shape)
  reads = [_unpadded(a, a.read(o, k)) for a, o, k in zip(windows.axes, output, tap, strict=True)]
  index = linearize([image, *(position for position, _ in reads)], (images, *windows.input_shape))
  shape = (rows.size, taps.size)
  columns = jnp.take(pixels, jnp.broadcast_to(index, shape), axis=axis, mode="clip")
  conditions = [condition for _, inside in reads for condition in inside]
  if not conditions:
    return columns
  inside = jnp.broadcast_to(functools.reduce(operator.and_, conditions), shape)
  inside = lax.broadcast_in_dim(inside, columns.shape, (axis, axis + 1))
  return jnp.where(inside, columns, jnp.zeros((), columns.dtype))


def _unpadded(axis: Axis, padded_position: jax.Array) -> tuple[jax.Array, list[Any]]:
  """The input position at a padded position, and the conditions on which there is one."""
  position, conditions = padded_position - as_index(axis.low), []
  if axis.input_dilation > 1:
    conditions.append(position % axis.input_dilation == 0)
    position //= axis.input_dilation
  if not (surely_within(axis.low, 0) and surely_within(axis.high, 0)):
    conditions.append(position < as_index(axis.size))  # Negative positions have wrapped.
  return position, conditions


def reads_each_pixel_once(windows: Windows) -> bool:
  """Whether the column matrix is the input itself."""
  untouched = windows.input_shape == windows.output_shape and math.prod(windows.window_shape) == 1
  return untouched and all((a.low, a.stride, a.input_dilation) == (0, 1, 1) for a in windows.axes)
