"""Traces functions into jaxprs, and reads and binds their equations."""

from collections.abc import Callable, Iterator, Sequence
import contextlib
import dataclasses
import functools
import gc
import types
from typing import Any
import weakref

import jax
from jax.extend import core, source_info_util
from jax.extend.core import primitives
from jax.interpreters import partial_eval
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat.inner import within
from im2jax._src.windows.dtypes import wide_enough_for

# The search stops at these: they refer to the whole program, not to a result's contents.
_DEAD_ENDS = (type, types.ModuleType, types.FrameType, jax.Array)

with jax.core.eval_context():
  _TOP_LEVEL = core.get_opaque_trace_state()


@dataclasses.dataclass(frozen=True)
class Traced:
  """A traced call: the jaxpr of the arrays in its result, and a function to rebuild the result."""

  jaxpr: core.ClosedJaxpr
  rebuild: Callable[[Sequence[jax.Array]], Any]


def split_leaves(
  leaves: Sequence[Any], types: Any
) -> tuple[list[Any], Callable[[Sequence[Any]], list[Any]]]:
  """The leaves of the given types, and a function that puts others in their places."""
  slots = [i for i, leaf in enumerate(leaves) if isinstance(leaf, types)]
  rest = [None if isinstance(leaf, types) else leaf for leaf in leaves]

  def refill(values: Sequence[Any]) -> list[Any]:
    filled = dict(zip(slots, values, strict=True))
    return [filled.get(i, leaf) for i, leaf in enumerate(rest)]

  return [leaves[i] for i in slots], refill


def trace(call: Callable[..., Any], *types: Any) -> Traced:
  """Traces `call` on `types`. Values that it closes over keep their identity, arrays or not."""
  rebuilders = []

  def arrays_of_result(*arguments: jax.Array) -> list[jax.Array]:
    leaves, tree = jax.tree.flatten(call(*arguments))
    _refuse_leaks(leaves)
    arrays, refill = split_leaves(leaves, jax.Array)
    rebuilders.append(lambda values: jax.tree.unflatten(tree, refill([*map(_as_array, values)])))
    return arrays

  jaxpr = jax.make_jaxpr(arrays_of_result)(*types)
  return Traced(jaxpr, *rebuilders)


def _as_array(value: Any) -> Any:
  """A jaxpr gives its constant results back as Python or NumPy values."""
  keep = isinstance(value, jax.Array) or jax.typeof(value).dtype == jax.dtypes.float0
  return value if keep else jnp.asarray(value)


def with_constants_as_arguments(closed: core.ClosedJaxpr) -> tuple[core.ClosedJaxpr, Sequence[Any]]:
  """A jaxpr that takes the constants of `closed` before its arguments, and those constants."""
  types = [v.aval for v in (*closed.jaxpr.constvars, *closed.jaxpr.invars)]
  count = len(closed.consts)
  with wide_enough_throughout(closed):
    return jax.make_jaxpr(lambda *v: jax.core.eval_jaxpr(closed.jaxpr, v[:count], *v[count:]))(
      *types
    ), closed.consts


def wide_enough_throughout(closed: core.ClosedJaxpr) -> contextlib.AbstractContextManager[Any]:
  results = (v.aval for eqn in closed.jaxpr.eqns for inner in within(eqn) for v in inner.outvars)
  return wide_enough_for(*(t for t in results if isinstance(t, jax.core.ShapedArray)))


def is_top_level() -> bool:
  """Whether operations run now, under no transformation."""
  return core.get_opaque_trace_state() == _TOP_LEVEL


@jax.tree_util.register_static
class _Settings:
  """Stands for one combination of JAX's settings."""


_settings = jax.jit(lambda: _Settings())


def current_settings() -> object:
  """An object that is the same whenever all the settings in `jit`'s cache key are.

  JAX does not publish that key, but `jit` traces again exactly when it changes.
  """
  with jax.core.eval_context():
    return _settings()


def jit_only_in(settings: object, fn: Callable[..., Any]) -> Any:
  """As `jax.jit(fn)`, but the result is None unless these are the `current_settings`.

  It compares them only when `jit` traces, so a call costs no more for it.
  """
  expected = None if settings is None else weakref.ref(settings)

  def run(*args: Any) -> Any:
    return fn(*args) if expected and current_settings() is expected() else None

  return jax.jit(run)


def always_gives(closed: core.ClosedJaxpr, expected: Sequence[Any]) -> bool:
  """Whether the results of `closed` read none of its arguments, and are the `expected` arrays."""
  jaxpr, used = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(expected))
  if any(used):
    return False
  pairs = zip(jax.core.eval_jaxpr(jaxpr, closed.consts), expected, strict=True)
  return all(np.shape(a) == np.shape(b) and jnp.all((a == b) | (a != a)) for a, b in pairs)


def as_type(x: jax.Array, aval: Any) -> jax.Array:
  """`x` with the element type of `aval`, weak or not."""
  if (x.dtype, jax.typeof(x).weak_type) == (aval.dtype, aval.weak_type):
    return x
  params = dict(new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None)
  return jax.lax.convert_element_type_p.bind(x, **params)


def plain_type(x: Any) -> jax.ShapeDtypeStruct:
  """The type of an array, without its sharding."""
  aval = jax.typeof(x)
  return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def params_in(call: Callable[[], Any], primitive: core.Primitive) -> dict[str, Any]:
  """The parameters with which `call` binds `primitive`. It must bind it exactly once."""
  (params,) = (eqn.params for eqn in jax.make_jaxpr(call)().eqns if eqn.primitive is primitive)
  return params


def operand_types(eqn: core.JaxprEqn) -> list[Any]:
  return [atom.aval for atom in eqn.invars]


def constant_operands(eqn: core.JaxprEqn, closed: core.ClosedJaxpr) -> list[Any]:
  """For each operand, its array if `closed` holds that, and otherwise None."""
  arrays = dict(zip(map(id, closed.jaxpr.constvars), closed.consts, strict=True))
  return [arrays.get(id(atom)) for atom in eqn.invars]


def result_type(eqn: core.JaxprEqn) -> Any:
  return eqn.outvars[0].aval


def counts_of_scan(eqn: core.JaxprEqn) -> tuple[int, int]:
  """How many constants and carries a `scan` has. Versions of JAX differ in how they say so."""
  body = eqn.params["jaxpr"]
  xs, ys = (
    sum(
      getattr(v.aval, "ndim", 0) != getattr(t, "ndim", 0) for v, t in zip(outer, inner, strict=True)
    )
    for outer, inner in ((eqn.invars, body.in_avals), (eqn.outvars, body.out_avals))
  )
  carries = len(eqn.outvars) - ys
  return len(eqn.invars) - xs - carries, carries


def body_of(eqn: core.JaxprEqn) -> core.ClosedJaxpr | None:
  """The jaxpr that an equation merely calls, leaving aside its derivative. None for any other."""
  name = eqn.primitive.name
  if name == "call_hi_primitive":
    return trace_on_operands_of(eqn, functools.partial(eqn.primitive.to_lojax, **eqn.params))
  if name in ("custom_jvp_call", "custom_vjp_call", "closed_call"):
    return eqn.params["call_jaxpr"]
  if name in ("remat2", "checkpoint") or is_plain_call(eqn):
    body = eqn.params["jaxpr"]
    return body if isinstance(body, core.ClosedJaxpr) else core.ClosedJaxpr(body, ())
  return None


def may_be_image_resize(eqn: core.JaxprEqn) -> bool:
  """Whether an inner `jit` has the name and the arity of the one in `jax.image.resize`."""
  return eqn.params["name"] == "_resize" and len(eqn.invars) == len(eqn.outvars) == 1


def is_plain_call(eqn: core.JaxprEqn) -> bool:
  """Whether it is a `jit` that asks for no sharding and no layout."""
  if eqn.primitive is not primitives.jit_p:
    return False
  shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
  layouts = (*eqn.params["in_layouts"], *eqn.params["out_layouts"])
  return not (any(layouts) or any(isinstance(s, jax.sharding.Sharding) for s in shardings))


@contextlib.contextmanager
def in_context_of(eqn: core.JaxprEqn) -> Iterator[None]:
  """Gives equations traced in this block the source location, name stack and settings of `eqn`."""
  names = source_info_util.current_name_stack() + eqn.source_info.name_stack
  with source_info_util.user_context(eqn.source_info.traceback, name_stack=names), eqn.ctx.manager:
    yield


def bind(eqn: core.JaxprEqn, operands: Sequence[Any], **changed: Any) -> list[Any]:
  """The results of `eqn` on other operands, and with some of its parameters changed."""
  result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params({**eqn.params, **changed}))
  return [*result] if eqn.primitive.multiple_results else [result]


def trace_in_place_of(eqn: core.JaxprEqn, fn: Callable[..., jax.Array]) -> core.ClosedJaxpr:
  """Traces `fn` on the operands of `eqn`, for a `Substitution` to put inline."""

  def computed(*operands: jax.Array) -> jax.Array:
    result = fn(*operands)
    return result.copy() if any(result is operand for operand in operands) else result

  return trace_on_operands_of(eqn, computed)


def trace_on_operands_of(eqn: core.JaxprEqn, fn: Callable[..., Any]) -> core.ClosedJaxpr:
  """Traces `fn` with the settings, and on the mesh, that `eqn` was traced with."""
  avals, bodies = operand_types(eqn), []

  def trace_body() -> None:
    bodies.append(jax.make_jaxpr(fn)(*avals))

  arrays = [v.aval for v in (*eqn.invars, *eqn.outvars) if isinstance(v.aval, jax.core.ShapedArray)]
  with eqn.ctx.manager, wide_enough_for(*arrays):
    mesh = arrays[0].sharding.mesh if arrays else jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes:
      trace_body()
    else:  # Only in a real shard_map do operations cast their operands to the same varying axes.
      outer = mesh.update_axis_types(dict.fromkeys(mesh.manual_axes, jax.sharding.AxisType.Auto))
      with jax.sharding.use_abstract_mesh(outer):
        names = set(mesh.manual_axes)
        jax.eval_shape(jax.shard_map(trace_body, in_specs=(), out_specs=None, axis_names=names))
  return bodies[0]


def _refuse_leaks(leaves: Sequence[Any]) -> None:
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
