"""Carries the updates of Flax NNX modules through a trace, without importing Flax.

NNX refuses to update or transform a module that was made outside the current trace, and a failed
`nnx.jit` leaves it emptied. So the trace gets copies, and their updates are written back.
"""

from collections.abc import Callable, Iterator
import contextlib
import sys
from typing import Any

import jax
import numpy as np

from im2jax._src import nested

_PLAIN_VALUES = (jax.Array, np.ndarray, np.generic, int, float)


def call_with_updates(
  run: Callable[[Callable[[], Any]], Any], call: tuple[Any, ...], writes_back: bool
) -> Any:
  """Runs `call`, which is `(fn, args, kwargs)`, through `run`, and returns its result.

  `run` takes a function without arguments. With `writes_back`, updates reach the NNX variables.
  """
  if not (nodes := _nodes_in(call)):
    return run(lambda: _apply(*call))
  nnx: Any = sys.modules["flax.nnx"]
  result, updates = run(lambda: call_on_copies(call))
  originals = variables_of(call)
  if not writes_back:
    return result
  for path in updates:
    if isinstance(variable := originals[path], nnx.Variable):
      variable.set_raw_value(variable.get_raw_value())  # `nnx.update` skips this trace check.
  nnx.update(nodes, nnx.from_flat_state(updates))
  return result


def call_on_copies(call: tuple[Any, ...]) -> tuple[Any, dict[Any, Any]]:
  """The result of `call` on copies of its NNX modules, and the variables that it sets, by path."""
  if not (nodes := _nodes_in(call)):
    return _apply(*call), {}
  nnx: Any = sys.modules["flax.nnx"]
  # As one graph, so that shared variables stay shared.
  copies, originals = nnx.merge(*nnx.split(nodes), copy=True), variables_of(call)
  before = nnx.graphdef(copies)
  result = _apply(*nested.refill(call, (nnx.Pytree, nnx.Variable), copies))
  after, new_state = nnx.split(copies)
  if after != before:
    raise ValueError(
      "im2jax: the function adds, removes or sets attributes of a Flax NNX module, and only "
      "the values of its variables come back from a trace. Make such changes (model.train(), "
      "say) outside, or return the values that it sows."
    )
  return result, {
    path: value
    for path, value in nnx.to_flat_state(new_state)
    if _identities(value) != _identities(originals[path])
  }


def variables_of(call: tuple[Any, ...]) -> dict[Any, Any]:
  """The variables of the NNX modules in `call`, by path."""
  nnx: Any = sys.modules["flax.nnx"]
  return dict(nnx.to_flat_state(nnx.split(_nodes_in(call))[1]))


def is_module(value: Any) -> bool:
  return isinstance(value, getattr(sys.modules.get("flax.nnx"), "Module", ()))


def _nodes_in(call: tuple[Any, ...]) -> list[Any]:
  """The NNX modules and variables in `call`, or none if one holds a value that has no copy."""
  nnx: Any = sys.modules.get("flax.nnx")
  nodes = nested.find(call, (nnx.Pytree, nnx.Variable)) if hasattr(nnx, "Pytree") else []
  leaves = jax.tree.leaves(nnx.split(nodes)[1]) if nodes else []
  # Such as a `jax.Ref`, whose updates are effects.
  return nodes if all(isinstance(leaf, _PLAIN_VALUES) for leaf in leaves) else []


@contextlib.contextmanager
def explained_errors(caller: str) -> Iterator[None]:
  """Says what to do when NNX refuses to update a module from inside our trace."""
  try:
    yield
  except Exception as error:
    if type(error).__name__ != "TraceContextError" and "different trace level" not in str(error):
      raise
    raise ValueError(
      f"{caller}: the function updates (BatchNorm statistics or dropout keys, say) or transforms "
      "a Flax NNX module that it closes over, which cannot work through a trace. Pass the module "
      "as an argument, also to any nnx.jit around it. For inference call model.eval(). Or take "
      "`graphdef, state = nnx.split(model)` outside, call `nnx.merge(graphdef, state, copy=True)` "
      "inside, return the new `nnx.state(...)`, and apply that with `nnx.update(model, state)`."
    ) from error


def _apply(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
  return fn(*args, **kwargs)


def _identities(tree: Any) -> list[int]:
  return [id(leaf) for leaf in jax.tree.leaves(tree)]
