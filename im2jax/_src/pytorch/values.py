"""Carries tensors, their types and the containers that hold them between PyTorch and JAX."""

import collections
from collections.abc import Mapping
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch


def dtype_of(dtype: torch.dtype) -> np.dtype:
  """The type in JAX, which has 32 bits unless x64 is on."""
  return jax.dtypes.canonicalize_dtype(jnp.dtype(str(dtype).removeprefix("torch.")))


def array_of(tensor: torch.Tensor) -> np.ndarray:
  """A copy. It goes by way of bytes, since PyTorch gives NumPy no bfloat16."""
  flat = tensor.detach().cpu().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
  stored = jnp.dtype(str(tensor.dtype).removeprefix("torch."))
  wide = np.frombuffer(flat.view(torch.uint8).numpy() if flat.numel() else b"", stored)
  array = wide.astype(dtype_of(tensor.dtype), copy=False).reshape(tensor.shape)
  if stored.kind in "iu" and not np.array_equal(array.ravel(), wide):
    raise ValueError(f"from_torch: a {stored} tensor does not fit 32 bits. Set jax_enable_x64.")
  return array


def stand_in(array_type: Any) -> torch.Tensor:
  """An empty tensor. Without x64, JAX's int32 stands for the int64 that PyTorch indexes with."""
  is_index = array_type.dtype == jax.dtypes.canonicalize_dtype(int)
  dtype = torch.int64 if is_index else getattr(torch, array_type.dtype.name)
  return torch.empty(array_type.shape, dtype=dtype)


def as_pytree(value: Any, keeps_order: bool = False) -> Any:
  """`value`, with any container that JAX does not know replaced by a subclass that it does."""
  kind: Any = type(value)
  inner = functools.partial(as_pytree, keeps_order=keeps_order)
  if isinstance(value, Mapping):
    items = {key: inner(item) for key, item in value.items()}
    if kind is dict and not keeps_order:
      return items
    is_plain = kind in (dict, collections.OrderedDict) or not isinstance(value, dict)
    return collections.OrderedDict(items) if is_plain else _filled(_known(kind), items)
  if not isinstance(value, tuple | list):
    return value
  if kind in (tuple, list) or hasattr(kind, "_make"):
    return getattr(kind, "_make", kind)(map(inner, value))
  return _filled(_known(kind), [*map(inner, value)])


@functools.cache
def _known(kind: type) -> type:
  """A subclass that is a pytree. Registering `kind` itself would change the whole process."""
  if hasattr(kind, "n_fields"):  # Such as the result of `torch.max`, which has no subclasses.
    return collections.namedtuple(kind.__name__, kind.__match_args__)  # type: ignore[attr-defined]
  if kind.__module__ == __name__:
    return kind
  subclass = type(kind.__name__, (kind,), {"__module__": __name__})

  def flatten(value: Any) -> Any:
    return ([*value.values()], tuple(value)) if isinstance(value, dict) else ([*value], None)

  def unflatten(keys: Any, items: Any) -> Any:
    return _filled(subclass, items if keys is None else dict(zip(keys, items, strict=True)))

  jax.tree_util.register_pytree_node(subclass, flatten, unflatten)
  return subclass


def _filled(kind: Any, items: Any) -> Any:
  """An instance, made without the constructor, which may insist on tensors."""
  if issubclass(kind, tuple):
    return tuple.__new__(kind, items)
  value = kind.__new__(kind)
  if isinstance(value, list):
    value += items
  for key in items if isinstance(value, dict) else ():
    value[key] = items[key]
  return value
