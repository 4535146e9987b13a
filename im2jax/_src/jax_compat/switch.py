"""A switch that changes how lax's own primitives are lowered, in anyone's program."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
import contextlib
import dataclasses
import functools
import importlib
import sys
import threading
import traceback
from typing import Any, Protocol

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

from im2jax._src.windows.dtypes import wide_enough_for


class Replace(Hashable, Protocol):
  """What the switch does while it is on."""

  def __call__(self, primitive: core.Primitive, *operands: Any, **params: Any) -> Any:
    """The result of one of lax's primitives, in other primitives."""

  def with_fast_math(self, params: Mapping[str, Any]) -> Mapping[str, Any]:
    """The parameters with which to lower an im2jax primitive while the switch is on."""


# JAX lowers these through a window reduction that XLA then turns into a scan.
_CUMULATIVE = {lax.cumsum_p, lax.cumprod_p, lax.cummax_p, lax.cummin_p, lax.cumlogsumexp_p}
# Under these, what a function does is recorded now and compiled later.
_RECORDING_TRACES = {"DynamicJaxprTrace", "JaxprTrace", "LinearizeTrace"}
_MODULE_CACHES = ("lowering_cache", "cached_primitive_lowerings")


@dataclasses.dataclass(frozen=True)
class _Position:
  """The state of the switch, which is part of JAX's cache keys.

  A call computes its key long before it is lowered. If the switch changes in between, the wrong
  program is cached under that key. A new `era` makes sure that the key is never used again.
  `set_for_block` needs no era, because its state cannot change during its own thread's call.
  """

  replace: Replace | None = None
  era: int | None = None


# Created at import, because making a user context is not safe while other threads use JAX.
_position = jax.make_user_context(_Position(era=0))
_lock = threading.Lock()
_wired: set[core.Primitive] = set()
_era = 0


def set_for_process(replace: Replace | None) -> None:
  global _era
  with _lock:
    _era += _is_jax_running()
    _position.set_global(_Position(replace, _era))
    if _is_jax_running():  # A call may have begun between the check and the update.
      _era += 1
      _position.set_global(_Position(replace, _era))


def set_for_block(replace: Replace | None) -> contextlib.AbstractContextManager[None]:
  return _position(_Position(replace))


@contextlib.contextmanager
def off_while_lowering(ctx: Any) -> Iterator[None]:
  """Lets a lowering rule emit lax's own operations.

  A module remembers what it has lowered, without regard to the switch. So the rule gets caches of
  its own, or the user's convolution and an equal one inside a schedule would be mixed up.
  """
  module = ctx.module_context
  is_on = _position.value.replace is not None
  caches = {name: getattr(module, name) for name in _MODULE_CACHES if is_on}
  try:
    for name, cache in caches.items():
      setattr(module, name, cache.setdefault(__name__, {}))
    with set_for_block(None):
      yield
  finally:
    for name, cache in caches.items():
      setattr(module, name, cache)


def with_fast_math(params: Mapping[str, Any]) -> Mapping[str, Any]:
  replace = _position.value.replace
  return params if replace is None else replace.with_fast_math(params)


def comes_too_late(replace: Replace) -> bool:
  """Whether a `set_for_block` entered now would exit before its operations are compiled."""
  with core.take_current_trace() as trace:
    while trace is not None and type(trace).__name__ not in _RECORDING_TRACES:
      trace = getattr(trace, "parent_trace", None)
  return trace is not None and _position.value.replace != replace


def wire(primitives: Collection[core.Primitive]) -> None:
  """Permanently wraps the primitives' lowering rules. With the switch off, the originals run."""
  importlib.import_module("jax.experimental.pallas")  # Registers `pallas_call`, which is private.
  with _lock:
    exempt = _CUMULATIVE | {p for p in [*mlir._lowerings] if p.name == "pallas_call"}
    for primitive in {*primitives, *exempt} - _wired:
      _wrap_rules(primitive, _lower_unswitched if primitive in exempt else _lower_switched)
      _wired.add(primitive)


def _is_jax_running() -> bool:
  """Whether any thread, this one included, is inside a call of JAX."""
  stacks = (traceback.walk_stack(top) for top in sys._current_frames().values())
  modules = (frame.f_globals.get("__name__", "") for stack in stacks for frame, _ in stack)
  return any(module.startswith("jax.") for module in modules)


def _wrap_rules(primitive: core.Primitive, lower: Callable[..., Any]) -> None:
  tables: dict[Any, Any] = {None: mlir._lowerings, **mlir._platform_specific_lowerings}
  for platform, table in tables.items():
    if entry := table.get(primitive):
      rule = functools.partial(lower, primitive, entry.rule)
      mlir.register_lowering(primitive, rule, platform, entry.inline)


def _lower_switched(
  primitive: core.Primitive, original: Callable[..., Any], ctx: Any, *operands: Any, **params: Any
) -> Any:
  if (replace := _position.value.replace) is None:
    return original(ctx, *operands, **params)
  with off_while_lowering(ctx), wide_enough_for(*ctx.avals_in, *ctx.avals_out):
    replaced = functools.partial(replace, primitive, **params)
    return mlir.lower_fun(replaced, primitive.multiple_results)(ctx, *operands)


def _lower_unswitched(
  _: core.Primitive, original: Callable[..., Any], ctx: Any, *operands: Any, **params: Any
) -> Any:
  with off_while_lowering(ctx):
    return original(ctx, *operands, **params)
