"""Carries the updates of Flax NNX modules through a trace, without importing Flax.

NNX refuses to update or transform a module that was made outside the current trace, and a failed
`nnx.jit` leaves it emptied. So the trace gets copies, and their updates are written back.
"""

from collections.abc import Callable
import sys
from typing import Any

import jax
import numpy as np

_PLAIN_VALUES = (jax.Array, np.ndarray, np.generic, int, float)


def call_with_updates(run: Callable[[Callable[[], Any]], Any], call: tuple[Any, ...]) -> Any:
  """Has `run` trace and evaluate `call`, which is `(fn, args, kwargs)`."""
  nnx: Any = sys.modules.get("flax.nnx")
  module_type = getattr(nnx, "Pytree", ())
  modules: list[Any] = []

  def collect(module: Any) -> Any:
    modules.append(module)
    return module

  _map(collect, call, module_type)
  if not modules:
    return run(lambda: _apply(*call))
  graphdef, state = nnx.split(modules)
  if not all(isinstance(leaf, _PLAIN_VALUES) for leaf in jax.tree.leaves(state)):
    return run(lambda: _apply(*call))  # Such as a `jax.Ref`, whose updates are effects.
  originals = dict(nnx.to_flat_state(state))

  def call_on_copies() -> tuple[Any, dict[Any, Any]]:
    copies = nnx.merge(graphdef, state, copy=True)
    before = nnx.graphdef(copies)
    unused = iter(copies)
    result = _apply(*_map(lambda _: next(unused), call, module_type))
    after, new_state = nnx.split(copies)
    if after != before:
      raise ValueError(
        "rewrite: the function adds, removes or sets attributes of a Flax NNX module, and only "
        "the values of its variables come back from a trace. Make such changes (model.train(), "
        "say) outside, or return the values that it sows."
      )
    return result, {
      path: value
      for path, value in nnx.to_flat_state(new_state)
      if _identities(value) != _identities(originals[path])
    }

  result, updates = run(call_on_copies)
  for path in updates:
    if isinstance(variable := originals[path], nnx.Variable):
      variable.set_raw_value(variable.get_raw_value())  # Checks its trace; `nnx.update` does not.
  nnx.update(modules, nnx.from_flat_state(updates))
  return result


def _apply(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
  return fn(*args, **kwargs)


def _identities(tree: Any) -> list[int]:
  return [id(leaf) for leaf in jax.tree.leaves(tree)]


def _map(replace: Callable[[Any], Any], value: Any, module_type: Any) -> Any:
  """Replaces the modules in nested tuples, lists and dicts. Other values keep their identity."""
  if isinstance(value, module_type):
    return replace(value)
  if type(value) not in (tuple, list, dict):
    return value
  old = list(value.values() if type(value) is dict else value)
  new = [_map(replace, item, module_type) for item in old]
  if all(a is b for a, b in zip(old, new, strict=True)):
    return value
  return dict(zip(value, new, strict=True)) if type(value) is dict else type(value)(new)
