"""Finds and replaces values in nested arguments. Containers without a match are not copied."""

from collections.abc import Callable, Iterable
from typing import Any

import jax


def find(value: Any, types: Any) -> list[Any]:
  if isinstance(value, types):
    return [value]
  return [found for child in opened(value)[0] for found in find(child, types)]


def refill(value: Any, types: Any, replacements: Iterable[Any]) -> Any:
  """`value` with `replacements` in place of what `find` lists."""
  unused = iter(replacements)

  def visit(value: Any) -> Any:
    if isinstance(value, types):
      return next(unused)
    old, rebuild = opened(value)
    new = [visit(child) for child in old]
    return value if all(a is b for a, b in zip(old, new, strict=True)) else rebuild(new)

  return visit(value)


def map_leaves(fn: Callable[[Any], Any], value: Any) -> Any:
  """As `jax.tree.map`, but a dict keeps its order."""
  if jax.tree_util.all_leaves([value]):
    return fn(value)
  children, rebuild = opened(value)
  return rebuild([map_leaves(fn, child) for child in children])


def opened(value: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
  """The children of a pytree node, and a function that rebuilds the node from new children."""
  if type(value) is dict:  # JAX would sort the keys, which need not be comparable.
    return list(value.values()), lambda children: dict(zip(value, children, strict=True))
  tree: Any
  children, tree = jax.tree.flatten(value, is_leaf=lambda node: node is not value)
  return [] if tree.num_nodes == 1 else children, tree.unflatten
