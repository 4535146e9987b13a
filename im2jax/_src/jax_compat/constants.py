"""Finds the value of an operand that a jaxpr builds from nothing, as `jnp.eye` does."""

from collections.abc import Callable, Mapping
from typing import Any

from jax.extend import core
import numpy as np


def _spread(x: np.ndarray, shape: tuple[int, ...], axes: tuple[int, ...]) -> np.ndarray:
  new_axes = tuple(axis for axis in range(len(shape)) if axis not in axes)
  return np.broadcast_to(np.expand_dims(x, new_axes), shape)


# In NumPy, so that nothing is compiled. Each takes the parameters, then the operands.
_RULES: Mapping[str, Callable[..., Any]] = {
  "iota": lambda p: _spread(np.arange(p["shape"][p["dimension"]]), p["shape"], (p["dimension"],)),
  "add": lambda p, x, y: x + y,
  "eq": lambda p, x, y: x == y,
  "convert_element_type": lambda p, x: x,
  "pvary": lambda p, x: x,
  "broadcast_in_dim": lambda p, x: _spread(x, p["shape"], p["broadcast_dimensions"]),
  "reshape": lambda p, x: (x.transpose(p["dimensions"]) if p["dimensions"] else x).reshape(
    p["new_sizes"]
  ),
  "transpose": lambda p, x: x.transpose(p["permutation"]),
}


def constant_operand(eqn: core.JaxprEqn, index: int, jaxpr: Any) -> np.ndarray | None:
  """An operand's value, if a few simple operations in `jaxpr` make it from literals."""
  producers = {e.outvars[0]: e for e in jaxpr.eqns if e.primitive.name in _RULES}

  def value_of(atom: Any) -> np.ndarray:
    if isinstance(atom, core.Literal):
      return np.asarray(atom.val)
    producer = producers[atom]
    if not all(isinstance(size, int) for size in atom.aval.shape):
      raise KeyError(atom)
    value = _RULES[producer.primitive.name](producer.params, *map(value_of, producer.invars))
    return np.asarray(value).astype(atom.aval.dtype, copy=False)

  try:
    return value_of(eqn.invars[index])
  except KeyError:
    return None
