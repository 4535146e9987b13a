"""The loop over a jaxpr's equations, which every pass shares."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import core


def interpret(
  jaxpr: Any,
  inputs: Sequence[Any],
  apply: Callable[[core.JaxprEqn, list[Any]], Sequence[Any]],
  literal: Callable[[core.Literal], Any] = lambda atom: atom.val,
) -> list[Any]:
  """The results of `jaxpr`, where `apply(eqn, operands)` gives those of each equation.

  `inputs` are its constants and then its arguments. A value is dropped after its last use, so that
  an eager run frees its arrays.
  """
  values = dict(zip((*jaxpr.constvars, *jaxpr.invars), inputs, strict=True))
  last_use = {v: eqn for eqn in jaxpr.eqns for v in _variables(*eqn.invars, *eqn.outvars)}
  results = _variables(*jaxpr.outvars)

  def read(atom: Any) -> Any:
    return literal(atom) if isinstance(atom, core.Literal) else values[atom]

  for eqn in jaxpr.eqns:
    values.update(zip(eqn.outvars, apply(eqn, [*map(read, eqn.invars)]), strict=True))
    for variable in _variables(*eqn.invars, *eqn.outvars) - results:
      if last_use[variable] is eqn:
        del values[variable]
  return [*map(read, jaxpr.outvars)]


def _variables(*atoms: Any) -> set[core.Var]:
  return {atom for atom in atoms if not isinstance(atom, core.Literal)}
