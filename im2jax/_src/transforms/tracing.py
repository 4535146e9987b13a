"""Calls users' functions under a trace."""

from collections.abc import Callable, Iterator, Mapping, Sequence
import contextlib
from typing import Any

import jax
from jax.extend import core
import numpy as np

from im2jax._src import nested
from im2jax._src.arguments.caller import Caller
from im2jax._src.jax_compat import jaxprs
from im2jax._src.transforms.frameworks import keras_state, nnx_state

Call = tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any]]
"""`(fn, args, kwargs)`."""


def check_callable(caller: str, name: str, value: Any) -> None:
  if not callable(value):
    raise TypeError(f"{caller}: {name} must be a function, got {type(value).__name__}.")


def along_axes(
  caller: Caller, name: str, axes: Any, tree: Any
) -> tuple[list[Any], list[Any], Callable[[Any, Sequence[Any]], Any]]:
  """The arrays in `tree` for which `axes` names an axis, as in `vmap`.

  Returns them, their axes, and `refill(a tree like this one, other arrays)`.
  """
  outer: Any
  listed, outer = jax.tree.flatten(axes, is_leaf=lambda axis: axis is None)
  try:
    parts = outer.flatten_up_to(tree)
  except ValueError as error:
    raise caller.value_error(f"{name}={axes!r} does not match the arguments: {error}") from None
  arrays, found = [], []
  for axis, part in zip(listed, parts, strict=True):
    for leaf in jax.tree.leaves(part) if axis is not None else ():
      is_type = isinstance(leaf, jax.ShapeDtypeStruct)
      arrays.append(
        x := leaf if is_type else caller.array(f"an argument that {name} walks along", leaf)
      )
      if not -x.ndim <= (at := caller.integer(name, axis, None)) < x.ndim:
        raise caller.value_error(
          f"{name} names axis {axis} of an array of shape {x.shape}. "
          "Give None for what has no such axis."
        )
      found.append(at % x.ndim)
  if not arrays:
    raise caller.value_error(f"{name}={axes!r} leaves no array to walk along.")

  def refill(tree: Any, others: Sequence[Any]) -> Any:
    unused, pairs = iter(others), zip(listed, outer.flatten_up_to(tree), strict=True)
    return outer.unflatten(
      part if axis is None else jax.tree.map(lambda _: next(unused), part) for axis, part in pairs
    )

  return arrays, found, refill


@contextlib.contextmanager
def protecting_models(caller: str) -> Iterator[None]:
  """Raises an error with advice if a Keras or NNX model is updated in a way a trace would lose."""
  with keras_state.guarded(caller), nnx_state.explained_errors(caller):
    yield


def trace_as_rewrite_does(caller: str, call: Call) -> core.ClosedJaxpr:
  """The jaxpr of a call. Only `ShapeDtypeStruct`s become inputs; other arguments stay constants."""
  try:
    return _trace(caller, call, jax.ShapeDtypeStruct)
  except Exception:
    if not nested.find(call[1:], np.ndarray):
      raise
  # The function may rely on an outer `jit` to turn NumPy arrays into JAX arrays, so trace them too.
  return _trace(caller, call, (jax.ShapeDtypeStruct, np.ndarray))


def trace_with_arguments(caller: str, call: Call) -> core.ClosedJaxpr:
  """The jaxpr whose inputs and outputs are the arrays among the arguments and results."""
  fn, *arguments = call
  leaves, tree = jax.tree.flatten(arguments)
  arrays, refill = jaxprs.split_leaves(leaves, (jax.Array, np.ndarray, jax.ShapeDtypeStruct))

  def results(*arrays: jax.Array) -> list[jax.Array]:
    args, kwargs = jax.tree.unflatten(tree, refill(arrays))
    return jaxprs.split_leaves(jax.tree.leaves(_discarding_updates(fn, args, kwargs)), jax.Array)[0]

  with protecting_models(caller):
    return jax.make_jaxpr(results)(*arrays)


def _trace(caller: str, call: Call, input_types: Any) -> core.ClosedJaxpr:
  def run(*inputs: jax.Array) -> None:
    _discarding_updates(*nested.refill(call, input_types, inputs))

  with protecting_models(caller):
    return jax.make_jaxpr(run)(*nested.find(call, input_types))


def _discarding_updates(*call: Any) -> Any:
  return nnx_state.call_with_updates(lambda run: run(), call, writes_back=False)
