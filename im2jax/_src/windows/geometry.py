"""A frozen description of one convolution: sizes and layout, and no arrays."""

import dataclasses
import functools
import math
from typing import Any, Literal, Self

import jax
from jax import lax

from im2jax._src.windows.sizes import Size, ceil_div, dilated, is_static, known_or, surely_above

Variant = Literal["dense", "grouped", "depthwise", "transposed", "quantized", "deformable"]

_TYPICAL_SIZE, _TYPICAL_COUNT = 64, 8


@dataclasses.dataclass(frozen=True)
class Axis:
  """How windows slide along one spatial axis."""

  size: Size
  window: Size
  stride: int = 1
  dilation: int = 1
  low: Size = 0
  high: Size = 0
  input_dilation: int = 1

  @functools.cached_property
  def padded(self) -> Size:
    return dilated(self.size, self.input_dilation) + self.low + self.high

  @functools.cached_property
  def output(self) -> Size:
    slack = self.padded - dilated(self.window, self.dilation)
    # Argument order matters: JAX treats symbolic `max(n, 0)` and `max(0, n)` as different sizes.
    return jax.core.max_dim(slack // self.stride + 1, 0)

  def read(self, output: Any, tap: Any) -> Any:
    """The padded input position that a tap of an output's window reads."""
    return output * self.stride + tap * self.dilation

  def with_output(self, output: Size) -> Self:
    """This axis with its far side padded or cropped to fit exactly `output` windows."""
    extent = self.read(output - 1, self.window - 1) + 1
    return dataclasses.replace(self, high=self.high + extent - self.padded)

  def after_padding(self) -> Self:
    """The same windows, over an input that already has its holes and its padding."""
    return dataclasses.replace(self, size=self.padded, low=0, high=0, input_dilation=1)

  def typical(self) -> Self:
    """This axis with likely numbers in place of its symbolic sizes."""
    low, high = (known_or(side, 0) for side in (self.low, self.high))
    if is_static(self.window):
      size = known_or(self.size, _TYPICAL_SIZE + dilated(self.window, self.dilation))
      return dataclasses.replace(self, size=size, low=low, high=high)
    axis = dataclasses.replace(self, size=known_or(self.size, _TYPICAL_SIZE), low=low, high=high)
    room = axis.padded - (known_or(self.output, 3) - 1) * self.stride
    return dataclasses.replace(axis, window=max(1, ceil_div(room, self.dilation)))

  def halved(self) -> Self:
    """A shorter axis like this one, with half the windows."""
    lost = self.output // 2
    size = max(1, self.size - ceil_div(lost * self.stride, self.input_dilation))
    shorter = dataclasses.replace(self, size=size)
    is_usable = 0 < shorter.output <= self.output - lost
    return shorter if is_usable else shorter.with_output(self.output - lost)

  def transposed(self) -> Self:
    """The axis of the transposed operation, which maps outputs to inputs with reversed windows."""
    low = dilated(self.window, self.dilation) - 1 - self.low
    back = type(self)(
      self.output, self.window, self.input_dilation, self.dilation, low, 0, self.stride
    )
    return back.with_output(self.size)

  def exchanged(self) -> Self:
    """The same reads, with taps as outputs and outputs as taps."""
    return dataclasses.replace(
      self, window=self.output, stride=self.dilation, dilation=self.stride
    ).with_output(self.window)


@dataclasses.dataclass(frozen=True)
class Windows:
  """How windows slide over all the spatial axes of an image."""

  axes: tuple[Axis, ...]

  @functools.cached_property
  def input_shape(self) -> tuple[Size, ...]:
    return tuple(axis.size for axis in self.axes)

  @functools.cached_property
  def padded_shape(self) -> tuple[Size, ...]:
    return tuple(axis.padded for axis in self.axes)

  @functools.cached_property
  def window_shape(self) -> tuple[Size, ...]:
    return tuple(axis.window for axis in self.axes)

  @functools.cached_property
  def output_shape(self) -> tuple[Size, ...]:
    return tuple(axis.output for axis in self.axes)

  @functools.cached_property
  def taps(self) -> Size:
    """The number of pixels in a window."""
    return math.prod(self.window_shape)

  @functools.cached_property
  def positions(self) -> Size:
    """The number of windows in an image."""
    return math.prod(self.output_shape)

  @functools.cached_property
  def is_transposed(self) -> bool:
    return any(axis.input_dilation > 1 for axis in self.axes)

  @functools.cached_property
  def reads_each_pixel_once(self) -> bool:
    """Whether the column matrix is the input itself."""
    return all(axis == Axis(axis.size, 1, dilation=axis.dilation) for axis in self.axes)


@dataclasses.dataclass(frozen=True)
class Geometry(Windows):
  """The sizes of a convolution. `batch`, `channels` and `features` are per group."""

  batch: Size
  channels: Size
  features: Size
  groups: Size
  groups_split_batch: bool
  layout: lax.ConvDimensionNumbers

  @functools.cached_property
  def variant(self) -> Variant:
    if self.is_transposed:
      return "transposed"
    if self.channels == 1 and (self.groups != 1 or self.features == 1):
      return "depthwise"
    return "dense" if self.groups == 1 else "grouped"

  @functools.cached_property
  def channels_last(self) -> bool:
    return _channels_follow_space(self.layout.lhs_spec)

  @functools.cached_property
  def features_last(self) -> bool:
    return _channels_follow_space(self.layout.out_spec)

  @functools.cached_property
  def is_kernel_gradient(self) -> bool:
    """Whether its channels are really images, as in the convolution that gives a kernel's gradient.

    JAX lays that convolution out with the channels before the batch. A forward layer in CHWN does
    too, but it has a small window, and its input's layout matches its result's, not its kernel's.
    """
    lhs, rhs, out = self.layout
    has_small_window = self.taps != 0 and not surely_above(4 * self.taps, self.positions)
    return lhs[1] < lhs[0] and not (lhs == out != rhs and has_small_window)

  @functools.cached_property
  def rows(self) -> Size:
    """The number of windows in the batch."""
    return self.batch * self.positions

  @functools.cached_property
  def terms(self) -> Size:
    """The number of products that one output adds up."""
    return self.taps * self.channels

  @functools.cached_property
  def operand_shapes(self) -> tuple[tuple[Size, ...], tuple[Size, ...]]:
    by_batch, by_channel = (self.groups, 1) if self.groups_split_batch else (1, self.groups)
    x = (by_batch * self.batch, by_channel * self.channels, *self.input_shape)
    w = (self.groups * self.features, self.channels, *self.window_shape)
    return in_layout(x, self.layout.lhs_spec), in_layout(w, self.layout.rhs_spec)

  @functools.cached_property
  def result_shape(self) -> tuple[Size, ...]:
    sizes = (self.batch, self.groups * self.features, *self.output_shape)
    return in_layout(sizes, self.layout.out_spec)

  @functools.cached_property
  def flops(self) -> Size:
    """Two for each multiply-add, not counting those on a transposed convolution's holes."""
    products = self.rows * self.terms * self.groups * self.features
    return 2 * (products // math.prod(axis.input_dilation for axis in self.axes))

  def typical(self) -> Self:
    """This geometry with likely numbers in place of its symbolic sizes."""
    names = ("batch", "channels", "features", "groups")
    counts: dict[str, Any] = {name: known_or(getattr(self, name), _TYPICAL_COUNT) for name in names}
    return dataclasses.replace(self, axes=tuple(axis.typical() for axis in self.axes), **counts)

  def exchanged(self) -> Self:
    """The convolution whose kernel gradient this one is: both read the same columns."""
    return dataclasses.replace(
      self,
      axes=tuple(axis.exchanged() for axis in self.axes),
      batch=self.channels,
      channels=self.batch,
    )


def _channels_follow_space(spec: Any) -> bool:
  _, channel_axis, *spatial_axes = spec
  return all(channel_axis > axis for axis in spatial_axes)


def in_layout(values: Any, spec: Any) -> tuple[Any, ...]:
  """Puts `values[i]` at position `spec[i]`."""
  return tuple(values[spec.index(axis)] for axis in range(len(spec)))


def channels_last(rank: int) -> lax.ConvDimensionNumbers:
  """NHWC images and HWIO kernels, with `rank` spatial axes."""
  image = (0, rank + 1, *range(1, rank + 1))
  return lax.ConvDimensionNumbers(image, (rank + 1, rank, *range(rank)), image)
