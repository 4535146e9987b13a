"""The loop over a jaxpr's equations, and the table of elementwise primitives, for every pass."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import core

ELEMENTWISE = {
  *("add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp"),
  *("eq", "ne", "lt", "le", "gt", "ge", "select_n", "is_finite", "round", "floor", "ceil"),
  *("and", "or", "xor", "not", "shift_left", "shift_right_arithmetic", "shift_right_logical"),
  *("pow", "integer_pow", "square", "sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log"),
  *("log1p", "logistic", "lgamma", "erf", "erfc", "erf_inv", "sin", "cos", "tan", "sinh", "cosh"),
  *("tanh", "asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh"),
  *("convert_element_type", "reduce_precision", "stop_gradient", "copy", "im2jax_mean"),
}
"""Each result depends only on the operands' elements at its place. Operands may be broadcast."""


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
