"""Tells which Python values cannot change, so that a program may be compiled for them."""

import dataclasses
import enum
import functools
import inspect
import numbers
import pathlib
import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_COMPARED_BY_VALUE = (
  *(str, bytes, range, enum.Enum, pathlib.PurePath, types.NoneType, types.EllipsisType, np.dtype),
  *(jax.Device, jax.sharding.Sharding, jax.sharding.Mesh, jax.sharding.PartitionSpec),
)
# As everywhere in JAX, code is taken to be pure.
_CODE = (
  *(types.FunctionType, types.ModuleType, type, np.ufunc, jnp.ufunc),
  *(type(jax.jit(abs)), type(np.sum), jax.custom_jvp, jax.custom_vjp),
)


class Mutable(Exception):
  """Its argument is a value that may change."""


def key_of(value: Any) -> Any:
  """A key that equal values share. Raises `Mutable` if the value, or a part of it, may change."""
  if isinstance(value, (*_COMPARED_BY_VALUE, *_CODE)) or type(value) is object:
    return type(value), value
  if isinstance(value, numbers.Number | np.generic):
    return type(value), repr(value)  # `==` would equate 0.0 with -0.0, and no NaN with itself.
  if isinstance(value, frozenset):
    return frozenset(map(key_of, value))
  if isinstance(value, tuple):
    parts: Any = value
  elif isinstance(value, slice):
    parts = value.start, value.stop, value.step
  elif isinstance(value, functools.partial):
    parts = value.func, value.args, tuple(value.keywords.items())
  elif inspect.isroutine(value):
    parts = getattr(value, "__func__", value.__qualname__), getattr(value, "__self__", None)
  elif dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen:  # type: ignore[union-attr]
    parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
  else:
    raise Mutable(value)
  return type(value), *map(key_of, parts)


def is_immutable(value: Any) -> bool:
  try:
    key_of(value)
  except Mutable:
    return False
  return True
