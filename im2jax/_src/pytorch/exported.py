"""Exports a module with `torch.export`, and evaluates its graph with JAX."""

import collections
from collections.abc import Callable, Mapping, Sequence
import functools
import itertools
import operator
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from im2jax._src.jax_compat import jaxprs, torch_export
from im2jax._src.pytorch import operations, recurrent
from im2jax._src.pytorch.values import array_of, as_pytree, dtype_of, stand_in
from im2jax._src.windows.sizes import is_static

_ARRAYS = (jax.Array, np.ndarray, np.generic)
# An export swaps the module's tensors, and changes settings of PyTorch.
_lock = threading.RLock()


class Converted:
  """A module, and its function for each kind of arguments."""

  def __init__(self, module: torch.nn.Module):
    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
      raise TypeError(f"from_torch: expected a torch.nn.Module, got {type(module).__name__}.")
    self._module, self._functions = _evaluating(module), dict[Any, Any]()
    self._shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors().items()}

  def weights(self) -> dict[str, jax.Array]:
    return {name: jnp.asarray(array_of(tensor)) for name, tensor in self._tensors().items()}

  def apply(self, weights: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    """The module's result for these arguments, with `weights` in place of its own."""
    self._check(weights)
    leaves, tree = jax.tree.flatten((dict(weights), as_pytree((args, kwargs), keeps_order=True)))
    leaves = [array_of(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    kinds = tuple(map(_kind_of, leaves))
    with _lock:
      if (key := (tree, kinds, jax.enable_x64.value)) not in self._functions:
        self._functions[key] = _function_of(_evaluating(self._module), tree, kinds)
    run, rebuild = self._functions[key]
    return rebuild(run(*(leaf for leaf in leaves if isinstance(leaf, _ARRAYS))))

  def _tensors(self) -> dict[str, torch.Tensor]:
    return dict(itertools.chain(self._module.named_parameters(), self._module.named_buffers()))

  def _check(self, weights: Any) -> None:
    if not isinstance(weights, Mapping):
      raise TypeError(f"from_torch: apply takes the weights first, got {type(weights).__name__}.")
    shapes = {name: np.shape(array) for name, array in weights.items()}
    if wrong := [n for n in self._shapes | shapes if shapes.get(n) != self._shapes.get(n)]:
      found, wanted = (each.get(wrong[0], "nothing") for each in (shapes, self._shapes))
      raise ValueError(
        f"from_torch: for {wrong[0]!r} weights has {found}, but the module {wanted}."
      )


def _evaluating(module: torch.nn.Module) -> torch.nn.Module:
  for name, part in module.named_modules():
    if part.training:
      raise ValueError(
        f"from_torch: {name or 'the module'} is in training mode. Call module.eval()."
      )
  return module


def _kind_of(leaf: Any) -> Any:
  """An array's type. Any other argument is part of the program, as `(type, repr, value)`."""
  if not isinstance(leaf, _ARRAYS):
    if not isinstance(leaf, int | float | complex | str | torch.dtype | slice):
      raise TypeError(f"from_torch: an argument holds a {type(leaf).__name__}, which is no array.")
    return type(leaf), repr(leaf), leaf
  if not is_static(*leaf.shape):
    raise ValueError(f"from_torch: sizes must be known, got {leaf.shape}. For a batch, use vmap.")
  return jax.ShapeDtypeStruct(leaf.shape, jax.typeof(leaf).dtype)


class _Flat(torch.nn.Module):
  """The module, from a flat list of tensors to another. The weights are among the former."""

  def __init__(self, module: torch.nn.Module, call: Callable[..., Any]):
    super().__init__()
    self.module, self.forward = module, lambda *tensors: call(*tensors)


def _function_of(module: torch.nn.Module, tree: Any, kinds: Sequence[Any]) -> Any:
  """The function from arrays to arrays, and one that makes the module's result of those."""
  rebuilders, changed, custom = list[Any](), list[str](), list[str]()

  def call(*tensors: torch.Tensor) -> list[torch.Tensor]:
    unused = iter(tensors)
    leaves = [kind[-1] if isinstance(kind, tuple) else next(unused) for kind in kinds]
    weights, (args, kwargs) = jax.tree.unflatten(tree, leaves)
    used = dict(weights)  # The call puts any tensor that the module assigns in here.
    with recurrent.AsOneOperation(), torch_export.noting_custom_backwards(custom):
      returned = torch.func.functional_call(module, used, args, dict(kwargs))
    leaves, result = jax.tree.flatten(as_pytree(returned))
    changed.extend(name for name in weights if used[name] is not weights[name])
    for leaf in leaves:
      if not isinstance(leaf, torch.Tensor | int | float | complex | str):
        raise TypeError(
          f"from_torch: the result holds a {type(leaf).__name__}, which is no tensor."
        )
    returned_tensors, refill = jaxprs.split_leaves(leaves, torch.Tensor)
    rebuilders.append(lambda arrays: jax.tree.unflatten(result, refill(arrays)))
    return returned_tensors

  with torch_export.without_data():
    examples = tuple(stand_in(kind) for kind in kinds if not isinstance(kind, tuple))
  program = torch_export.decomposed(_Flat(module, call), examples, operations.has_rule)
  signature, names = program.graph_signature, sorted(jax.tree.unflatten(tree, kinds)[0])
  inputs = dict(zip(signature.user_inputs, names, strict=False))
  changed += [inputs.get(name, "an argument") for name in signature.user_inputs_to_mutate.values()]
  if changed := [*changed, *signature.buffers_to_mutate.values()]:
    raise ValueError(f"from_torch: the module changes {', '.join(changed)}, so it is not pure.")
  held = program.constants | program.state_dict
  specs = zip(program.graph.nodes, signature.input_specs, strict=False)
  constants = {node: array_of(held[s.target]) for node, s in specs if s.target and node.users}
  run = functools.partial(_evaluate, program.graph, constants, signature.user_inputs)
  guarded = _without_derivative(run, custom[0]) if custom else run
  return jax.jit(guarded, inline=True), rebuilders[-1]


def _without_derivative(run: Callable[..., Any], name: str) -> Callable[..., Any]:
  """The derivative of the forward pass is often not what a custom `backward` gives."""
  unchanged = jax.custom_jvp(lambda array: array)

  @unchanged.defjvp
  def _(*_: Any) -> Any:
    raise NotImplementedError(
      f"from_torch: the module has no derivative, because the backward of {name}, an "
      "autograd.Function, cannot be converted. Write that function with plain operations, such as "
      "x + (x.round() - x).detach()."
    )

  return lambda *arrays: run(*map(unchanged, arrays))


def _evaluate(graph: Any, constants: Any, inputs: Sequence[str], *arrays: jax.Array) -> Any:
  given, values = dict(zip(inputs, arrays, strict=True)), dict[Any, Any]()
  faults = collections.defaultdict[str, dict[str, None]](dict)
  for node in graph.nodes:
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.op != "call_function":
      value = jnp.asarray(constants[node]) if node in constants else given.get(node.name)
    elif node.target is operator.getitem:
      value = args[0] and args[0][args[1]]
    else:
      try:
        with jax.named_scope(_submodule_of(node)):
          value = operations.run(node, args, kwargs)
      except NotImplementedError as error:
        faults[f"{node.target}{error}"][_submodule_of(node) or "the module itself"] = None
        value = jax.tree.map(_zeros_like, node.meta.get("val"))
    values[node] = value
  if faults:
    lines = [f"  {fault}, in {', '.join([*places][:3])}" for fault, places in faults.items()]
    raise NotImplementedError("\n".join(["from_torch has no rule for:", *lines]))
  return [*args[0]]


def _submodule_of(node: Any) -> str:
  paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
  return "".join(paths[-1:]).removeprefix("module").lstrip(".")


def _zeros_like(example: Any) -> Any:
  """Stands for the result of an operation without a rule, so that the later ones are checked."""
  if not isinstance(example, torch.Tensor):
    return 0
  return jnp.zeros([n if isinstance(n, int) else 1 for n in example.shape], dtype_of(example.dtype))
