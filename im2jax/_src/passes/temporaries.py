"""Estimates the temporaries of a jaxpr, without compiling it."""

from typing import Any

from jax.extend import core

from im2jax._src.jax_compat.inner import inner_jaxprs, within
from im2jax._src.windows.sizes import known_or

MAX_REUSED_BYTES = 2**25
"""glibc maps a larger block of temporaries afresh in each call."""

# XLA fuses most other operations into their readers.
_STORING = ("conv_general", "dot_general", "im2jax", "reduce_window", "scan", "select_and")


def temporary_bytes(jaxpr: Any) -> int:
  """The most bytes in use at once, of what products, windows and loops read and write."""
  storing = {
    id(eqn) for eqn in jaxpr.eqns if any(e.primitive.name.startswith(_STORING) for e in within(eqn))
  }
  last_use = {
    v: eqn for eqn in jaxpr.eqns for v in (*eqn.outvars, *eqn.invars) if isinstance(v, core.Var)
  }
  read = {
    v for eqn in jaxpr.eqns if id(eqn) in storing for v in eqn.invars if isinstance(v, core.Var)
  }
  live, size, peak = dict[Any, int](), 0, 0
  for eqn in jaxpr.eqns:
    for v in (v for v in eqn.outvars if v in read or id(eqn) in storing):
      live[v] = known_or(v.aval.size, 0) * v.aval.dtype.itemsize if hasattr(v.aval, "dtype") else 0
      size += live[v]
    peak = max(peak, size + max(map(temporary_bytes, inner_jaxprs(eqn)), default=0))
    ended = (
      v for v in (*eqn.invars, *eqn.outvars) if isinstance(v, core.Var) and last_use[v] is eqn
    )
    size -= sum(live.pop(v, 0) for v in ended)
  return peak
