"""The sizes that im2jax refuses, checked when a function is called or traced."""

import math

from im2jax._src.columns import Columns
from im2jax._src.geometry import Geometry, Windows
from im2jax._src.lowering.numerics import Numerics
from im2jax._src.options import Options
from im2jax._src.sizes import MAX_INDEX, Size, dilated, surely_above


def check_indices(windows: Windows, images: Size) -> None:
  """Gathers address pixels, however many channels they have, with 32-bit indices."""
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
    _check_count(name, count)


def check_convolution(geometry: Geometry, numerics: Numerics, options: Options) -> None:
  images = geometry.channels if geometry.channels_lead_batch else geometry.batch
  check_indices(geometry.exchanged() if geometry.channels_lead_batch else geometry, images)
  if options.max_column_bytes < numerics.column.itemsize:
    raise ValueError(
      f"im2jax: max_column_bytes={options.max_column_bytes} is less than one {numerics.column} "
      "element. Raise it; the default is 2**30."
    )
  if options.strategy != "full":
    return
  columns = Columns(geometry)
  size = math.prod(columns.shape) * numerics.column.itemsize
  if surely_above(size, options.max_column_bytes):
    raise ValueError(
      f'im2jax: strategy="full" needs a column tensor of {size} bytes ({size / 2**20:,.1f} MiB, '
      f"shape {columns.shape}, {numerics.column}), but max_column_bytes is "
      f'{options.max_column_bytes}. Use strategy="im2col", which tiles, or raise max_column_bytes.'
    )
  for count in (math.prod(columns.plane_shape), *columns.shape[1:]):
    _check_count('elements per image with strategy="full"', count)


def _check_count(name: str, count: Size) -> None:
  if surely_above(count, MAX_INDEX):
    raise ValueError(
      f"im2jax: {count} {name} is past the limit of 2**31 - 1, set by 32-bit indices. "
      "Split the batch or the image into smaller calls."
    )
