"""What every pooling schedule is given beside its arrays."""

from collections.abc import Sequence
import dataclasses
import math
from typing import Any, Self

import jax
import numpy as np

from im2jax._src.jax_compat.lax_pooling import Operation, Reducer
from im2jax._src.planning import formats
from im2jax._src.target import Target
from im2jax._src.windows.geometry import Axis, Windows
from im2jax._src.windows.sizes import MIN_CHANNELS, Size, is_static, moved_last, surely_within

STORED_FLAGS = dict(ignores_padding=False, in_network=False)


@dataclasses.dataclass(frozen=True)
class Problem:
  """One pool to compute.

  Attributes:
    windows: one `Axis` per array axis. An axis that is not pooled has a window of 1.
    dtypes: the operands' types.
    ignores_padding: whether a pixel always wins a tie with padding. In lax the first tap wins.
    follows_layer: whether XLA could fuse it with a dense layer before it.
  """

  operation: Operation
  reducer: Reducer
  windows: Windows
  dtypes: tuple[np.dtype, ...]
  target: Target
  ignores_padding: bool = False
  in_network: bool = False
  sees_neighbours: bool = False
  follows_layer: bool = False

  @property
  def operand_shapes(self) -> tuple[tuple[Size, ...], ...]:
    x, y = self.windows.input_shape, self.windows.output_shape
    return {"reduce": (x,), "gather": (x, x), "scatter": (y, x)}[self.operation]

  @property
  def result_shape(self) -> tuple[Size, ...]:
    return self.windows.input_shape if self.operation == "scatter" else self.windows.output_shape

  @property
  def operand_types(self) -> list[jax.ShapeDtypeStruct]:
    return [*map(jax.ShapeDtypeStruct, self.operand_shapes, self.dtypes)]

  @property
  def is_static(self) -> bool:
    return is_static(*(n for axis in self.windows.axes for n in (axis.size, axis.low, axis.high)))

  @property
  def data_bytes(self) -> Size:
    shapes = (*self.operand_shapes, self.result_shape)
    return sum(map(math.prod, shapes)) * self.dtypes[-1].itemsize

  @property
  def result_bytes(self) -> Size:
    return math.prod(self.result_shape) * self.dtypes[0].itemsize

  @property
  def reads(self) -> Size:
    return self.windows.positions * self.windows.taps

  @property
  def pooled(self) -> list[Axis]:
    return [axis for axis in self.windows.axes if is_pooled(axis)]

  @property
  def is_tiling(self) -> bool:
    return all(axis.window == axis.stride and axis.padded == axis.size for axis in self.pooled)

  @property
  def channel_axis(self) -> int | None:
    """In a channels-first network, the axis that the layers around it have moved to the end."""
    axes = self.windows.axes
    if not (self.in_network and self.sees_neighbours and self.target.takes_fusion_hints):
      return None
    axis = next((i - 1 for i, axis in enumerate(axes) if is_pooled(axis)), -1)
    is_moved = axis >= 0 and is_pooled(axes[-1]) and surely_within(MIN_CHANNELS, axes[axis].size)
    return axis if is_moved else None

  def with_channels_last(self) -> Self:
    axis = self.channel_axis
    return self if axis is None else self._with_axes(moved_last(self.windows.axes, axis))

  def written(self) -> dict[str, Any]:
    return dict(
      operation=self.operation,
      reducer=self.reducer,
      windows=dict(axes=formats.written_axes(self.windows.axes)),
      dtypes=formats.plain(self.dtypes),
      target=formats.written_target(self.target),
      **formats.written(STORED_FLAGS, self.ignores_padding, self.in_network),
    )

  def typical(self) -> Self:
    return self._with_axes([axis.typical() for axis in self.with_channels_last().windows.axes])

  def halved(self) -> Self | None:
    """This problem with one axis halved, or None if no axis has more than one output.

    It halves the outermost unpooled axis that it can, or else the axis with the most outputs.
    """
    axes = [*self.windows.axes]
    long = [i for i, axis in enumerate(axes) if axis.output > 1]
    if not long:
      return None
    at = next((i for i in long if not is_pooled(axes[i])), max(long, key=lambda i: axes[i].output))
    axes[at] = axes[at].halved()
    return self._with_axes(axes)

  def _with_axes(self, axes: Sequence[Axis]) -> Self:
    return dataclasses.replace(self, windows=Windows(tuple(axes)))


def is_pooled(axis: Axis) -> bool:
  return axis != Axis(axis.size, 1, dilation=axis.dilation)
