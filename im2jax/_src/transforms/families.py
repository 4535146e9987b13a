"""The families of operations that the transforms act on, and what becomes of an equation."""

from collections.abc import Callable
from typing import TypeAlias

from im2jax._src.convolution.family import CONVOLUTIONS
from im2jax._src.convolution.record import Record
from im2jax._src.family import Family
from im2jax._src.jax_compat.jaxprs import Callers, Equation
from im2jax._src.options import Options

Where: TypeAlias = Callable[[Record], bool]

_FAMILIES = {
  primitive: family
  for family in (CONVOLUTIONS,)
  for primitive in (*family.originals, *family.replacements)
}


def family_of(eqn: Equation) -> Family | None:
  return _FAMILIES.get(eqn.primitive)


def rewritten(
  eqn: Equation, options: Options, where: Where | None, callers: Callers = ()
) -> Equation:
  """Our equation in place of one of lax's that `where` accepts. Any other stays as it is."""
  family = family_of(eqn)
  if family is None or eqn.primitive not in family.originals:
    return eqn
  if where is not None and not where(family.describe(eqn, options, callers)):
    return eqn
  return family.replace(eqn, options)
