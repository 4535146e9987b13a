"""What every schedule is given beside its arrays."""

from collections.abc import Callable
import dataclasses
import itertools
import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from im2jax._src.convolution.numerics import Numerics
from im2jax._src.jax_compat import fusion
from im2jax._src.target import Target
from im2jax._src.windows import loops
from im2jax._src.windows.dtypes import carrier_of
from im2jax._src.windows.geometry import Geometry
from im2jax._src.windows.sizes import Size, is_static, surely_above


@dataclasses.dataclass(frozen=True)
class Problem:
  """One convolution to compute."""

  geometry: Geometry
  numerics: Numerics
  target: Target
  max_column_bytes: int
  allows_hints: bool = True
  in_network: bool = False
  fast_math: bool = False

  @property
  def is_empty(self) -> bool:
    return 0 in (*self.geometry.result_shape, *self.geometry.input_shape, self.geometry.terms)

  @property
  def sizes(self) -> list[Size]:
    """All that may be symbolic."""
    sides = (side for axis in self.geometry.axes for side in (axis.low, axis.high))
    return [*itertools.chain(*self.geometry.operand_shapes, sides)]

  @property
  def is_static(self) -> bool:
    return is_static(*self.sizes)

  @property
  def allows_transforms(self) -> bool:
    """Whether FFT and Winograd may run. They round, and XLA would gather a sharded batch."""
    is_inexact = jnp.issubdtype(self.numerics.operand, jnp.inexact)
    return self.fast_math and is_inexact and self.is_static and self.target.devices == 1

  @property
  def data_bytes(self) -> Size:
    """The size of the operands and the result."""
    operands = sum(map(math.prod, self.geometry.operand_shapes)) * self.numerics.operand.itemsize
    return operands + math.prod(self.geometry.result_shape) * self.numerics.result.itemsize

  @property
  def shards(self) -> int:
    """How many parts of the batch may lie on different devices."""
    batch = self.geometry.batch
    return math.gcd(batch, self.target.devices) if is_static(batch) else 1

  @property
  def padded_bytes(self) -> Size:
    """The size of a copy of the input with its padding and its holes, in the columns' type."""
    geometry = self.geometry
    planes = geometry.batch * geometry.groups * geometry.channels
    return planes * math.prod(geometry.padded_shape) * self.numerics.column.itemsize

  def oversized(self, size: Size) -> Size:
    """Copies of whole arrays count as workspace only once they are far larger than the data."""
    return size if surely_above(size, 2 * self.data_bytes) else 0

  def with_geometry(self, geometry: Geometry) -> Self:
    return dataclasses.replace(self, geometry=geometry)

  def exchanged(self) -> Self:
    """The convolution whose kernel gradient this one is."""
    return self.with_geometry(self.geometry.exchanged())

  def without_hints(self) -> Self:
    return dataclasses.replace(self, allows_hints=False)

  def carrier_of(self, dtype: np.dtype) -> np.dtype:
    """The type to move `dtype` as. XLA:CPU widens and rounds narrow floats around each move."""
    moves_bits = self.target.platform == "cpu" and self.target.is_compiling
    return carrier_of(dtype) if moves_bits else dtype

  def join_results(
    self, body: loops.Body, size: Size, tile: Size, axis: int, like: jax.Array
  ) -> jax.Array:
    """`loops.concatenate_tiles`, for finished tiles, which it rounds to the result's type."""
    result = self.numerics.result
    carrier = self.carrier_of(result)  # Or writing one tile would convert the whole result.
    joined = loops.concatenate_tiles(
      lambda span: body(span).astype(result).view(carrier), size, tile, axis, like
    )
    return joined.view(result)

  def unfused(self, compute: Callable[[], jax.Array], keeps_ones: bool = False) -> jax.Array:
    """`compute()`, which XLA:CPU may not fuse with what comes before or after it.

    Around a whole schedule, this seals it from the rest of the program. Otherwise XLA:CPU
    recomputes the input in each gather, and stores the broadcast operands of elementwise
    neighbours that it fuses with a matrix product.
    """
    return fusion.unfused(compute, self.target, keeps_ones) if self.allows_hints else compute()
