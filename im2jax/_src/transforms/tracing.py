"""Calls users' functions under a trace."""

from collections.abc import Callable, Iterator, Mapping, Sequence
import contextlib
from typing import Any

import jax
import numpy as np

from im2jax._src.jax_compat import jaxprs


def check_callable(caller: str, name: str, value: Any) -> None:
  if not callable(value):
    raise TypeError(f"{caller}: {name} must be a function, got {type(value).__name__}.")


@contextlib.contextmanager
def explained_mutation_errors(caller: str) -> Iterator[None]:
  """Says what to do when Flax NNX refuses to update a module from inside our trace."""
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


def trace_with_arguments(
  caller: str, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> jaxprs.ClosedJaxpr:
  """The jaxpr whose inputs are the arrays and `ShapeDtypeStruct`s among the arguments."""
  leaves, tree = jax.tree.flatten((args, kwargs))
  array_types = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
  arrays, rebuild = jaxprs.split_leaves(leaves, array_types)

  def call(*arrays: jax.Array) -> list[jax.Array]:
    args, kwargs = jax.tree.unflatten(tree, rebuild(arrays))
    return jaxprs.split_leaves(jax.tree.leaves(fn(*args, **kwargs)), jax.Array)[0]

  with explained_mutation_errors(caller):
    return jax.make_jaxpr(call)(*arrays)
