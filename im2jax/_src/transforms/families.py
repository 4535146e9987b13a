"""The families of operations that the transforms act on. Only this file names them."""

from collections.abc import Callable
from typing import TypeAlias

import jax

from im2jax._src.jax_compat import primitives
from im2jax._src.jax_compat.jaxprs import Equation, Primitive
from im2jax._src.ops.convolution.family import CONVOLUTIONS
from im2jax._src.ops.convolution.record import FFT_HINT as FFT_HINT
from im2jax._src.ops.convolution.record import Record as Record
from im2jax._src.ops.family import Family
from im2jax._src.ops.filters.family import FILTERS
from im2jax._src.ops.filters.family import FilterRecord as FilterRecord
from im2jax._src.ops.pooling.family import POOLS
from im2jax._src.ops.pooling.record import PoolRecord as PoolRecord
from im2jax._src.ops.sampling.family import DEFORMABLE

Where: TypeAlias = Callable[[Record], bool]

FAMILIES = [CONVOLUTIONS, DEFORMABLE, POOLS, FILTERS]
# Users pick among these two with `where` and `pooling`. Others are replaced unless `where` is set.
PICKED_BY_WHERE, PICKED_BY_POOLING = CONVOLUTIONS, POOLS


def family_of(eqn: Equation) -> Family | None:
  for family in FAMILIES:
    if eqn.primitive in family.originals or eqn.primitive in family.replacements:
      return family if family.has(eqn) else None
  return None


def channel_axis(eqn: Equation) -> int | None:
  """The result axis that one of our equations moves last while it computes on a CPU, or None."""
  family = family_of(eqn) if primitives.is_ours(eqn.primitive) else None
  return family.channel_axis(eqn) if family and jax.default_backend() == "cpu" else None


def switched() -> list[Primitive]:
  """The primitives that `enable` replaces.

  The general `reduce_window` is left out, since its initial value cannot be read at lowering.
  """
  return [p for family in FAMILIES for p in family.originals if not p.multiple_results]
