"""Finds the jaxprs that an equation calls."""

from collections.abc import Iterator
from typing import Any

from jax.extend import core


def inner_jaxprs(eqn: core.JaxprEqn) -> Iterator[Any]:
  return core.jaxprs_in_params(eqn.params["_prim"].params if is_remat3(eqn) else eqn.params)


def is_remat3(eqn: core.JaxprEqn) -> bool:
  """With `jax_remat3` on, `jax.checkpoint` keeps its jaxpr in an object among the parameters."""
  return type(eqn.params.get("_prim")).__name__ == "RematTraced"
