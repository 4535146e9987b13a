"""A switch that changes how lax's own primitives are lowered, in anyone's program."""

from collections.abc import Callable, Collection
import contextlib
import functools
import importlib
import threading
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from im2jax._src.windows.dtypes import wide_enough_for

Replace = Callable[..., Any]
"""`(primitive, *operands, **params)` to the result, in other primitives. It must be hashable."""

# Part of JAX's cache keys, so compiled functions follow it. Making one while other threads use JAX
# is not safe, which is why it is not left to the first use.
_position = jax.make_user_context(None)
_lock = threading.Lock()
_wired: set[core.Primitive] = set()


def set_for_process(replace: Replace | None) -> None:
  _position.set_global(replace)


def set_for_block(replace: Replace | None) -> contextlib.AbstractContextManager[None]:
  return _position(replace)


def wire(primitives: Collection[core.Primitive]) -> None:
  """Puts primitives under the switch, for good. While it is off, their own rules run."""
  importlib.import_module("jax.experimental.pallas")  # It does not export its primitive.
  with _lock:
    kernels = {primitive for primitive in [*mlir._lowerings] if primitive.name == "pallas_call"}
    for primitive in {*primitives, *kernels} - _wired:
      _wrap_rules(primitive, _lower_unswitched if primitive in kernels else _lower_switched)
      _wired.add(primitive)


def _wrap_rules(primitive: core.Primitive, lower: Callable[..., Any]) -> None:
  tables: dict[Any, Any] = {None: mlir._lowerings, **mlir._platform_specific_lowerings}
  for platform, table in tables.items():
    if entry := table.get(primitive):
      rule = functools.partial(lower, primitive, entry.rule)
      # JAX's cache of lowered equations would mix up those inside our schedules with the user's.
      mlir.register_lowering(primitive, rule, platform, entry.inline, cacheable=False)


def _lower_switched(
  primitive: core.Primitive, original: Callable[..., Any], ctx: Any, *operands: Any, **params: Any
) -> Any:
  if (replace := _position.value) is None:
    return original(ctx, *operands, **params)
  with set_for_block(None), wide_enough_for(*ctx.avals_in, *ctx.avals_out):
    replaced = functools.partial(replace, primitive, **params)
    return mlir.lower_fun(replaced, primitive.multiple_results)(ctx, *operands)


def _lower_unswitched(
  _: core.Primitive, original: Callable[..., Any], ctx: Any, *operands: Any, **params: Any
) -> Any:
  with set_for_block(None):
    return original(ctx, *operands, **params)
