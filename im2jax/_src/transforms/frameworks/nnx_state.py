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
  nnx: Any = sys.modules.get("flax.nnx")
  node_types = (nnx.Pytree, nnx.Variable) if hasattr(nnx, "Pytree") else ()
  nodes = nested.find(call, node_types) if node_types else []
  if not nodes:
    return run(lambda: _apply(*call))
  graphdef, state = nnx.split(nodes)  # As one graph, so that shared variables stay shared.
  if not all(isinstance(leaf, _PLAIN_VALUES) for leaf in jax.tree.leaves(state)):
    return run(lambda: _apply(*call))  # Such as a `jax.Ref`, whose updates are effects.
  originals = dict(nnx.to_flat_state(state))

  def call_on_copies() -> tuple[Any, dict[Any, Any]]:
    copies = nnx.merge(graphdef, state, copy=True)
    before = nnx.graphdef(copies)
    result = _apply(*nested.refill(call, node_types, copies))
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

  result, updates = run(call_on_copies)
  if not writes_back:
    return result
  for path in updates:
    if isinstance(variable := originals[path], nnx.Variable):
      variable.set_raw_value(variable.get_raw_value())  # `nnx.update` skips this trace check.
  nnx.update(nodes, nnx.from_flat_state(updates))
  return result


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
