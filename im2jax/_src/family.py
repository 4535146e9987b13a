"""What the transforms know of a kind of operation."""

from collections.abc import Callable, Collection
import dataclasses
from typing import Any

from im2jax._src.jax_compat.jaxprs import ClosedJaxpr, Equation, Primitive, Site
from im2jax._src.options import Options


@dataclasses.dataclass(frozen=True)
class Family:
  """Some of lax's primitives, and ours that stand in for them.

  Attributes:
    originals: lax's primitives.
    replacements: ours, which have an `options` parameter.
    replace: gives our equation with the given options, or a jaxpr to put inline, for one of
      either kind.
    describe: gives the record of one of either kind, as it would run with the given options. With
      None, it is one that stays lax's.
    has: whether an equation with one of these primitives is of the family.
  """

  originals: Collection[Primitive]
  replacements: Collection[Primitive]
  replace: Callable[[Equation, Site, Options], Equation | ClosedJaxpr]
  describe: Callable[[Equation, Site, Options | None], Any]
  has: Callable[[Equation], bool] = lambda eqn: True
