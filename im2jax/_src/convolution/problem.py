"""What every schedule is given beside its arrays."""

from collections.abc import Callable
import dataclasses
import itertools
import math
from typing import Self

import jax
import jax.numpy as jnp

from im2jax._src.convolution.numerics import Numerics
from im2jax._src.jax_compat import fusion
from im2jax._src.target import Target
from im2jax._src.windows.geometry import Geometry
from im2jax._src.windows.sizes import Size, is_static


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

  def with_geometry(self, geometry: Geometry) -> Self:
    return dataclasses.replace(self, geometry=geometry)

  def exchanged(self) -> Self:
    """The convolution whose kernel gradient this one is."""
    return self.with_geometry(self.geometry.exchanged())

  def without_hints(self) -> Self:
    return dataclasses.replace(self, allows_hints=False)

  def unfused(self, compute: Callable[[], jax.Array], keeps_ones: bool = False) -> jax.Array:
    """`compute()`, which XLA:CPU may not fuse with what comes before or after it.

    Around a whole schedule, this seals it from the rest of the program. Otherwise XLA:CPU
    recomputes the input in each gather, and stores the broadcast operands of elementwise
    neighbours that it fuses with a matrix product.
    """
    return fusion.unfused(compute, self.target, keeps_ones) if self.allows_hints else compute()
