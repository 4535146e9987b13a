"""Refuses the sizes and steps that 32-bit indices cannot count."""

import math

from im2jax._src.windows.geometry import Windows
from im2jax._src.windows.sizes import MAX_INDEX, Size, dilated, surely_above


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
