"""The column tensor: its shape, and which input element each of its entries copies."""

from collections.abc import Sequence
import dataclasses
from typing import Any, Literal

from im2jax._src.windows.geometry import Geometry, in_layout
from im2jax._src.windows.sizes import Size, delinearize

ColumnOrder = Literal["channels_last", "channels_first", "per_channel", "channel_major"]


@dataclasses.dataclass(frozen=True)
class Columns:
  """MLIR's column tensor for a geometry. Its first axis counts planes, each gathered alike."""

  geometry: Geometry

  @property
  def form(self) -> ColumnOrder:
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
    d0, d1, d2 = dimensions = [_Expression(f"d{i}") for i in range(3)]
    source = self.source(d1, d2)
    if self.form == "per_channel":
      source = [*delinearize(d0, (self.images, self.channels)), *source]
    elif self.form == "channel_major":
      source = [*delinearize(d0, (self.channels, self.images))[::-1], *source]
    elif self.form == "channels_last":
      source = [d0, source[-1], *source[:-1]]
    else:
      source = [d0, *source]
    return _format_map(dimensions, in_layout(source, self.geometry.layout.lhs_spec))

  def _pixel(self, position: Any, tap: list[Any]) -> list[Any]:
    """The padded coordinates that a tap of the window at a flat `position` reads."""
    output = delinearize(position, self.geometry.output_shape)
    return [axis.read(o, k) for axis, o, k in zip(self.geometry.axes, output, tap, strict=True)]


@dataclasses.dataclass(frozen=True)
class _Expression:
  """Stands in for an index, and records what is done to it."""

  text: str

  def __add__(self, other: "_Expression") -> "_Expression":
    terms = [term.text for term in (self, other) if term != _ZERO]
    return _Expression(" + ".join(terms)) if terms else _ZERO

  def __mul__(self, factor: Size) -> "_Expression":
    return self if factor == 1 else self._apply("*", factor)

  def __floordiv__(self, divisor: Size) -> "_Expression":
    return self if divisor == 1 else self._apply("floordiv", divisor)

  def __mod__(self, divisor: Size) -> "_Expression":
    return _ZERO if divisor == 1 else self._apply("mod", divisor)

  def _apply(self, operator: str, constant: Size) -> "_Expression":
    if self == _ZERO or constant == 0:
      return _ZERO
    return _Expression(f"{_operand(self.text)} {operator} {_operand(str(constant))}")


_ZERO = _Expression("0")


def _operand(text: str) -> str:
  return text if text.isalnum() else f"({text})"


def _format_map(dimensions: Sequence[_Expression], results: Sequence[_Expression]) -> str:
  return " -> ".join(f"({', '.join(e.text for e in side)})" for side in (dimensions, results))
