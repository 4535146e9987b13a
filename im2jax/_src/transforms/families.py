"""The families of operations that the transforms act on."""

from collections.abc import Callable
from typing import TypeAlias

from im2jax._src.convolution.family import CONVOLUTIONS
from im2jax._src.convolution.record import Record
from im2jax._src.family import Family
from im2jax._src.jax_compat.jaxprs import Equation
from im2jax._src.pooling.family import POOLS

Where: TypeAlias = Callable[[Record], bool]

_FAMILIES = {
  primitive: family
  for family in (CONVOLUTIONS, POOLS)
  for primitive in (*family.originals, *family.replacements)
}
# The general `reduce_window` is left out: once lowered, its start value cannot be read.
SWITCHED = [
  primitive
  for primitive, family in _FAMILIES.items()
  if primitive in family.originals and not primitive.multiple_results
]


def family_of(eqn: Equation) -> Family | None:
  family = _FAMILIES.get(eqn.primitive)
  return family if family and family.has(eqn) else None
