"""What every pooling schedule is given beside its arrays."""

import dataclasses
import math

import numpy as np

from im2jax._src.jax_compat.lax_pooling import Operation, Reducer
from im2jax._src.target import Target
from im2jax._src.windows.geometry import Axis, Windows
from im2jax._src.windows.sizes import Size


@dataclasses.dataclass(frozen=True)
class Problem:
  """One pool to compute.

  Attributes:
    windows: an axis for each of the array's. One that is not pooled has a window of 1.
    dtypes: those of the operands.
    ignores_padding: whether padding loses a tie with a pixel. In lax the first of them wins.
  """

  operation: Operation
  reducer: Reducer
  windows: Windows
  dtypes: tuple[np.dtype, ...]
  target: Target
  ignores_padding: bool = False
  in_network: bool = False

  @property
  def operand_shapes(self) -> tuple[tuple[Size, ...], ...]:
    x, y = self.windows.input_shape, self.windows.output_shape
    return {"reduce": (x,), "gather": (x, x), "scatter": (y, x)}[self.operation]

  @property
  def result_shape(self) -> tuple[Size, ...]:
    return self.windows.input_shape if self.operation == "scatter" else self.windows.output_shape

  @property
  def elements(self) -> Size:
    return math.prod(self.windows.input_shape) + self.windows.positions

  @property
  def pooled(self) -> list[Axis]:
    return [axis for axis in self.windows.axes if is_pooled(axis)]


def is_pooled(axis: Axis) -> bool:
  return axis != Axis(axis.size, 1, dilation=axis.dilation)
