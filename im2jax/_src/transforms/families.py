"""The families of operations that the transforms act on."""

from collections.abc import Callable
from typing import TypeAlias

from im2jax._src.convolution.family import CONVOLUTIONS
from im2jax._src.convolution.record import Record
from im2jax._src.family import Family
from im2jax._src.jax_compat.jaxprs import Equation

Where: TypeAlias = Callable[[Record], bool]

_FAMILIES = {
  primitive: family
  for family in (CONVOLUTIONS,)
  for primitive in (*family.originals, *family.replacements)
}
ORIGINALS = [primitive for primitive, family in _FAMILIES.items() if primitive in family.originals]


def family_of(eqn: Equation) -> Family | None:
  return _FAMILIES.get(eqn.primitive)
