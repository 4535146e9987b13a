"""Keeps what a frozen function reads from changing, and tells which values cannot change."""

from collections.abc import Callable, Iterator
import contextlib
import copy
import dataclasses
import enum
import functools
import hashlib
import inspect
import numbers
import pathlib
import sys
import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from im2jax._src import nested
from im2jax._src.jax_compat import sources

_TRACER = (
  "freeze: a constant is a tracer, so its value is not known yet. Call freeze outside jit, grad "
  "and vmap, or use im2jax.rewrite."
)
_JITTED = type(jax.jit(abs))

_COMPARED_BY_VALUE = (
  *(str, bytes, range, enum.Enum, pathlib.PurePath, types.NoneType, types.EllipsisType, np.dtype),
  *(jax.Device, jax.sharding.Sharding, jax.sharding.Mesh, jax.sharding.PartitionSpec),
)
# As everywhere in JAX, code is taken to be pure.
_CODE = (
  *(types.FunctionType, types.ModuleType, type, np.ufunc, jnp.ufunc),
  *(type(jax.jit(abs)), type(np.sum), jax.custom_jvp, jax.custom_vjp),
)


class Snapshots:
  """Private copies of arrays, which nobody can overwrite or donate."""

  def __init__(self) -> None:
    # With each copy is its original, so that no other object gets the same `id`.
    self._copies: dict[Any, tuple[Any, jax.Array]] = {}
    self._first_seen: dict[tuple[Any, ...], Any] = {}

  def copy_of(self, array: Any) -> jax.Array:
    """A copy as a JAX array. One JAX array, or NumPy arrays that are equal, always get the same."""
    if isinstance(array, jax.core.Tracer):
      raise TypeError(_TRACER)
    is_numpy = not isinstance(array, jax.Array)
    key = (jax.typeof(array), _digest(array)) if is_numpy else id(array)
    if key not in self._copies:
      self._copies[key] = None if is_numpy else array, self._new_copy(array)
    return self._copies[key][1]

  def fixed(self, tree: Any) -> Any:
    """A copy of a pytree that shares nothing mutable with it, except for any `jax.Ref`."""
    memo: dict[int, Any] = {}

    def fix(leaf: Any) -> Any:
      if isinstance(leaf, jax.Array):
        return self.copy_of(leaf)
      if isinstance(leaf, np.ndarray):
        return (
          memo[id(leaf)] if id(leaf) in memo else memo.setdefault(id(leaf), self._new_copy(leaf))
        )
      if not (callable(leaf) or isinstance(leaf, jax.Ref) or _is_immutable(leaf)):
        with contextlib.suppress(Exception):  # If it has no copy, `restored` keeps its arrays.
          return copy.deepcopy(leaf, memo)
      return leaf

    return nested.map_leaves(fix, tree)

  def guard(self, fn: Any) -> None:
    """Copies the JAX arrays that `fn` closes over, which may be donated before its first use."""

    def visit(_: Any, array: Any) -> Any:
      if isinstance(array, jax.Array) and not array.is_deleted():
        self.copy_of(array)
      return array

    _map_reachable(visit, fn)

  def restored(self, fn: Any) -> Any:
    """`fn`, or a copy of it if an array that it closes over has changed since the first call."""

    def visit(path: tuple[Any, ...], array: Any) -> Any:
      is_numpy = isinstance(array, np.ndarray)
      if path not in self._first_seen:
        self._first_seen[path] = _read_only(array) if is_numpy else self.copy_of(array)
      first = self._first_seen[path]
      if is_numpy:
        is_same = isinstance(first, np.ndarray) and _digest(first) == _digest(array)
      else:
        is_same = id(array) in self._copies and self.copy_of(array) is first
      return array if is_same and (is_numpy or not array.is_deleted()) else first

    return _map_reachable(visit, fn)

  def _new_copy(self, array: Any) -> jax.Array:
    with jax.ensure_compile_time_eval():
      # Unlike `copy`, this compiles no program for each shape.
      own = jax.device_put(
        array if isinstance(array, jax.Array) else np.array(array), may_alias=False
      )
    self._copies[id(own)] = own, own
    return own


def _digest(array: Any) -> Any:
  array = np.asarray(array)
  return array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()


def _read_only(array: np.ndarray) -> np.ndarray:
  array = array.copy()
  array.flags.writeable = False
  return array


def _map_reachable(visit: Callable[[tuple[Any, ...], Any], Any], root: Any) -> Any:
  """`root` with `visit(path, array)` for each array it can read. Only what changes is copied."""
  done: dict[int, tuple[Any, Any]] = {}

  def walk(value: Any, path: tuple[Any, ...], names: set[str]) -> Any:
    if isinstance(value, np.memmap | jax.core.Tracer | jax.Ref | str | int | float):
      return value
    if isinstance(value, jax.Array | np.ndarray):
      return value if value.dtype == object else visit(path, value)
    if id(value) not in done:
      done[id(value)] = value, value
      names = names | {*_names_used_by(value, names)}
      old, rebuild = _opened(value, names)
      new = {key: walk(child, (*path, key), names) for key, child in old.items()}
      if changed := {key: child for key, child in new.items() if child is not old[key]}:
        done[id(value)] = value, rebuild(new, changed)
    return done[id(value)][1]

  return walk(root, (), {"__call__"})


def _names_used_by(value: Any, known: set[str]) -> Iterator[str]:
  """The globals and attributes that a function mentions, or an object's `known` methods do."""
  if not isinstance(value, types.FunctionType | types.MethodType) and not _is_users(type(value)):
    return
  owner, seen = type(getattr(value, "__self__", value)), set()
  waiting = [value, *(getattr(owner, name, None) for name in known)]
  while waiting:
    code = getattr(item := waiting.pop(), "__code__", item)
    if isinstance(code, types.CodeType) and code not in seen:
      seen.add(code)
      yield from code.co_names
      waiting += [*code.co_consts, *(getattr(owner, name, None) for name in code.co_names)]


def _is_users(definition: Any) -> bool:
  name = definition.__module__ or ""
  file = getattr(sys.modules.get(name), "__file__", None) or ""
  return name.partition(".")[0] not in sys.stdlib_module_names and not sources.is_library(file)


def _opened(value: Any, names: set[str]) -> tuple[dict[Any, Any], Callable[..., Any]]:
  """What `value` refers to, and `rebuild(all of that, what changed)`."""
  if isinstance(value, types.FunctionType):
    return _opened_function(value, names)
  if isinstance(value, types.MethodType):
    return {0: value.__func__, 1: value.__self__}, lambda new, _: types.MethodType(*new.values())
  if type(value) is functools.partial:
    parts = {0: value.func, 1: value.args, 2: value.keywords}
    return parts, lambda new, _: functools.partial(new[0], *new[1], **new[2])
  if isinstance(value, _JITTED):  # Under our trace, `jit` changes no result.
    return {0: value.__wrapped__}, lambda new, _: new[0]  # type: ignore[attr-defined]
  if type(value) is dict:
    return value, lambda new, _: new
  children, rebuild = nested.opened(value)
  if children or not (_is_users(type(value)) or type(value) is types.SimpleNamespace):
    return dict(enumerate(children)), lambda new, _: rebuild([*new.values()])

  def with_attributes(_: Any, changed: dict[str, Any]) -> Any:
    vars(twin := copy.copy(value)).update(changed)
    return twin

  return {k: v for k, v in getattr(value, "__dict__", {}).items() if k in names}, with_attributes


def _opened_function(fn: Any, names: set[str]) -> tuple[dict[Any, Any], Callable[..., Any]]:
  cells = fn.__closure__ or ()
  parts: dict[Any, Any] = {"defaults": (fn.__defaults__, fn.__kwdefaults__)}
  for i, cell in enumerate(cells):
    with contextlib.suppress(ValueError):  # The variable has no value yet.
      parts[i] = cell.cell_contents
  used = sorted(names & fn.__globals__.keys()) if _is_users(fn) else ()
  parts |= {("global", name): fn.__globals__[name] for name in used}

  def rebuild(new: dict[Any, Any], changed: dict[Any, Any]) -> Any:
    scope = fn.__globals__ | {name: new["global", name] for name in used}
    closure = tuple(types.CellType(new[i]) if i in changed else c for i, c in enumerate(cells))
    twin = types.FunctionType(fn.__code__, scope, fn.__name__, new["defaults"][0], closure)
    twin.__kwdefaults__ = new["defaults"][1]
    return twin

  return parts, rebuild


class Mutable(Exception):
  """Its argument is a value that may change."""


def static_key_of(value: Any) -> Any:
  """A key that equal values share. Raises `Mutable` if the value, or a part of it, may change."""
  if isinstance(value, (*_COMPARED_BY_VALUE, *_CODE)) or type(value) is object:
    return type(value), value
  if isinstance(value, numbers.Number | np.generic):
    return type(value), repr(value)  # `==` would equate 0.0 with -0.0, and no NaN with itself.
  if isinstance(value, frozenset):
    return frozenset(map(static_key_of, value))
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
  return type(value), *map(static_key_of, parts)


def _is_immutable(value: Any) -> bool:
  try:
    static_key_of(value)
  except Mutable:
    return False
  return True
