"""Finds traced arrays in a result that JAX cannot look into."""

from collections.abc import Iterator, Sequence
import gc
import types
from typing import Any

import jax
from jax.extend import core
import numpy as np

# The search stops at these: they refer to the whole program, not to a result's contents.
_DEAD_ENDS = (type, types.ModuleType, types.FrameType, jax.Array)


def check(leaves: Sequence[Any]) -> None:
  """Refuses the leaves of a result if one is an object that holds an array of the current trace."""
  with core.take_current_trace() as trace:
    for leaf in (leaf for leaf in leaves if not isinstance(leaf, jax.Array)):
      if any(isinstance(v, jax.core.Tracer) and v._trace is trace for v in _contents(leaf, trace)):
        raise TypeError(
          f"im2jax: the function returns a {type(leaf).__name__} that holds arrays, which cannot "
          "come back from a trace because it is not a pytree. Return a tuple, a dict or a "
          "NamedTuple, register the class (jax.tree_util.register_dataclass), or use "
          "im2jax.enable, which traces nothing."
        )


def _contents(root: Any, trace: Any) -> Iterator[Any]:
  seen, waiting = {id(trace)}, [root]
  while waiting:
    if id(value := waiting.pop()) in seen:
      continue
    seen.add(id(value))
    yield value
    if isinstance(value, types.FunctionType):  # Not its globals.
      waiting += [value.__closure__, value.__defaults__, value.__kwdefaults__]
    elif isinstance(value, np.ndarray):
      waiting += value.flat if value.dtype == object else ()
    elif not isinstance(value, _DEAD_ENDS):
      waiting += gc.get_referents(value)
