"""The column tensor: its shape, and which input element each of its entries copies."""

import dataclasses
from typing import Any, Literal

from im2jax._src.ops.convolution.affine import Expression, format_map
from im2jax._src.windows.geometry import Geometry, in_layout
from im2jax._src.windows.sizes import Size, delinearize

Form = Literal["channels_last", "channels_first", "per_channel", "channel_major"]


@dataclasses.dataclass(frozen=True)
class Columns:
  """MLIR's column tensor for a geometry. Its first axis counts planes, each gathered alike."""

  geometry: Geometry

  @property
  def form(self) -> Form:
    if self.geometry.is_kernel_gradient:
      return "channel_major"  # Its channels may be sharded, so no plane mixes them.
    if self.geometry.variant == "depthwise" and not self.geometry.groups_split_batch:
      return "per_channel"
    return "channels_last" if self.geometry.channels_last else "channels_first"

  @property
  def images(self) -> Size:
    return self.geometry.batch * (self.geometry.groups if self.geometry.groups_split_batch else 1)

  @property
  def channels(self) -> Size:
    return self.geometry.channels * (
      1 if self.geometry.groups_split_batch else self.geometry.groups
    )

  @property
  def shape(self) -> tuple[Size, Size, Size]:
    positions, taps = self.geometry.positions, self.geometry.taps
    return {
      "per_channel": (self.images * self.channels, positions, taps),
      "channel_major": (self.channels * self.images, positions, taps),
      "channels_last": (self.images, positions, taps * self.channels),
      "channels_first": (self.images, self.channels * taps, positions),
    }[self.form]

  @property
  def plane_shape(self) -> tuple[Size, ...]:
    """The shape of the part of the padded input that one plane reads."""
    padded = self.geometry.padded_shape
    return {
      "per_channel": padded,
      "channel_major": padded,
      "channels_last": (*padded, self.channels),
      "channels_first": (self.channels, *padded),
    }[self.form]

  def source(self, d1: Any, d2: Any) -> list[Any]:
    """Where in `plane_shape` entry `(d1, d2)` comes from.

    The gather calls this with arrays and `index_map` with symbols, so the two cannot differ.
    """
    window = self.geometry.window_shape
    if self.form in ("per_channel", "channel_major"):
      return self._pixel(d1, delinearize(d2, window))
    if self.form == "channels_last":
      *tap, channel = delinearize(d2, (*window, self.channels))
      return [*self._pixel(d1, tap), channel]
    channel, *tap = delinearize(d1, (self.channels, *window))
    return [channel, *self._pixel(d2, tap)]

  @property
  def index_map(self) -> str:
    """Column index to padded input index, in MLIR's affine syntax."""
    d0, d1, d2 = dimensions = [Expression(f"d{i}") for i in range(3)]
    source = self.source(d1, d2)
    if self.form == "per_channel":
      source = [*delinearize(d0, (self.images, self.channels)), *source]
    elif self.form == "channel_major":
      source = [*delinearize(d0, (self.channels, self.images))[::-1], *source]
    elif self.form == "channels_last":
      source = [d0, source[-1], *source[:-1]]
    else:
      source = [d0, *source]
    return format_map(dimensions, in_layout(source, self.geometry.layout.lhs_spec))

  def _pixel(self, position: Any, tap: list[Any]) -> list[Any]:
    """The padded coordinates that a tap of the window at a flat `position` reads."""
    output = delinearize(position, self.geometry.output_shape)
    return [axis.read(o, k) for axis, o, k in zip(self.geometry.axes, output, tap, strict=True)]
