"""The families of operations that the transforms act on, and what becomes of an equation."""

from collections.abc import Callable
from typing import TypeAlias

from im2jax._src.convolution.family import CONVOLUTIONS
from im2jax._src.convolution.record import Record
from im2jax._src.family import Family
from im2jax._src.jax_compat.jaxprs import ClosedJaxpr, Equation, Site
from im2jax._src.options import Options

Where: TypeAlias = Callable[[Record], bool]

_FAMILIES = {
  primitive: family
  for family in (CONVOLUTIONS,)
  for primitive in (*family.originals, *family.replacements)
}


def family_of(eqn: Equation) -> Family | None:
  return _FAMILIES.get(eqn.primitive)


def is_chosen(eqn: Equation, site: Site, options: Options, where: Where | None) -> bool:
  """Whether an equation is one of lax's that `rewrite` replaces."""
  family = family_of(eqn)
  if family is None or eqn.primitive not in family.originals:
    return False
  return where is None or bool(where(family.describe(eqn, site, options)))


def rewritten(
  eqn: Equation, site: Site, options: Options, where: Where | None
) -> Equation | ClosedJaxpr:
  chosen = is_chosen(eqn, site, options, where)
  return _FAMILIES[eqn.primitive].replace(eqn, site, options) if chosen else eqn
