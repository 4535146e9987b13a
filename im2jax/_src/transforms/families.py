"""The families of operations that the transforms act on."""

from collections.abc import Callable
from typing import TypeAlias

from jax.extend import core

from im2jax._src.conv.family import CONVOLUTIONS, Record
from im2jax._src.family import Family
from im2jax._src.jax_compat import primitives
from im2jax._src.jax_compat.primitives import default_platform
from im2jax._src.ndimage.family import FILTERS
from im2jax._src.pool.primitives import POOLS
from im2jax._src.sampling.deform_conv import DEFORMABLE

Where: TypeAlias = Callable[[Record], bool]

FAMILIES = [CONVOLUTIONS, DEFORMABLE, POOLS, FILTERS]


def family_of(eqn: core.JaxprEqn) -> Family | None:
  for family in FAMILIES:
    if eqn.primitive in family.originals or eqn.primitive in family.replacements:
      return family if family.has(eqn) else None
  return None


def channel_axis(eqn: core.JaxprEqn) -> int | None:
  """The result axis that one of our equations moves last while it computes on a CPU, or None."""
  family = family_of(eqn) if primitives.is_ours(eqn.primitive) else None
  return family.channel_axis(eqn) if family and default_platform() == "cpu" else None


def switched() -> list[core.Primitive]:
  """The primitives that `enable` replaces.

  The general `reduce_window` is left out, since its initial value cannot be read at lowering.
  """
  return [p for family in FAMILIES for p in family.originals if not p.multiple_results]
