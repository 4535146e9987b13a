"""Defines primitives that run, lower and decompose by expanding into JAX operations."""

from collections.abc import Callable, Mapping, Sequence
import contextlib
import dataclasses
import functools
import math
from typing import Any
import zlib

import jax
from jax.extend import backend, core
from jax.interpreters import batching, mlir, xla

from im2jax._src.jax_compat import jaxprs, partitioning, switch
from im2jax._src.sharding.labels import Labels, run_by_types
from im2jax._src.target import Target
from im2jax._src.windows.dtypes import wide_enough_for
from im2jax._src.windows.sizes import is_static
from im2jax._src.windows.symbolic import BOUNDS_ADVICE

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
_EXPANSIONS: dict[core.Primitive, Callable[..., jax.Array]] = {}


def define(
  name: str,
  abstract_eval: Callable[..., Any],
  expand: Callable[..., jax.Array],
  batch: Callable[..., jax.Array],
  label: Callable[..., Labels | None] = lambda *_, **__: None,
) -> core.Primitive:
  """Defines a primitive.

  Args:
    name: its name in a jaxpr.
    abstract_eval: `(*avals, **params)` to the result's type.
    expand: `(target, *operands, **params)` to the result, in JAX operations.
    batch: `(operands, axes, **params)` to the result, with the mapped axis first.
    label: `(target, *avals, **params)` to the `Labels` that say how to run on shards. If it
      returns None, XLA partitions the result of `expand`.
  """
  primitive = core.Primitive(name)
  primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
  primitive.def_abstract_eval(abstract_eval)
  _EXPANSIONS[primitive] = expand
  batching.fancy_primitive_batchers[primitive] = functools.partial(_batch, primitive, batch)
  for platform in (None, *_PLATFORMS):
    mlir.register_lowering(
      primitive, functools.partial(_lower, primitive, label, platform), platform
    )
  return primitive


def is_ours(primitive: core.Primitive) -> bool:
  return primitive in _EXPANSIONS


def default_platform() -> str:
  """The platform of `jax.default_device`, or else of the default backend."""
  device = jax.default_device.value
  platform = getattr(device, "platform", device) or jax.default_backend()
  if platform != "gpu":
    return platform
  client = getattr(device, "client", None) or backend.get_backend()
  return "rocm" if "rocm" in client.platform_version.lower() else "cuda"


def is_committed(value: Any) -> bool:
  return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer) and value.committed


def on_device_of(tree: Any) -> contextlib.AbstractContextManager[Any]:
  """Makes the device that these arrays are committed to the default, as `jit` would run there."""
  for leaf in jax.tree.leaves(tree):
    is_placed = isinstance(leaf, jax.ShapeDtypeStruct) or is_committed(leaf)
    if (
      is_placed
      and leaf.sharding
      and not isinstance(getattr(leaf.sharding, "mesh", None), jax.sharding.AbstractMesh)
    ):
      device = min(
        leaf.sharding.addressable_devices or leaf.sharding.device_set, key=lambda d: d.id
      )
      return jax.default_device(device)
  return contextlib.nullcontext()


def default_target(result: Any = None, sees_shards: bool = True) -> Target:
  """The `Target` of the default device. `result`, an operation's result type, gives the mesh.

  On an automatic mesh our primitives usually run per shard, and so plan for one device.
  """
  platform, mesh = default_platform(), result and result.sharding.mesh
  sees_shards &= partitioning.has_shardy()
  if mesh and mesh.auto_axes and (mesh.manual_axes or not sees_shards):
    return Target(
      platform, math.prod(mesh.shape[n] for n in (*mesh.auto_axes, *mesh.explicit_axes))
    )
  return Target(platform)


def expanded(eqn: core.JaxprEqn, is_compiling: bool = False) -> core.ClosedJaxpr:
  """What one of our equations expands into on the default device."""
  target = dataclasses.replace(default_target(), is_compiling=is_compiling)
  expand = _expansion(eqn.primitive, target, eqn.outvars[0].aval, eqn.params)
  body = jaxprs.trace_in_place_of(eqn, expand)
  # Only a call can hold constants, such as a table of weights, once the body is put inline.
  return jaxprs.trace_in_place_of(eqn, jax.jit(expand)) if body.consts else body


def _expansion(
  primitive: core.Primitive, target: Target, result: Any, params: Mapping[str, Any]
) -> Callable[..., jax.Array]:
  """The function of a primitive's operands that computes its result, whose type is `result`."""

  def expand(*operands: jax.Array) -> jax.Array:
    try:
      return _EXPANSIONS[primitive](target, *operands, **params)
    except AssertionError as error:  # JAX multiplies a lower bound of 0 by one of minus infinity.
      if is_static(*result.shape, *(size for operand in operands for size in operand.shape)):
        raise
      message = f"im2jax: JAX cannot bound the symbolic sizes {result.shape}. {BOUNDS_ADVICE}"
      raise ValueError(message) from error

  return in_auto_mode(expand, result)


def in_auto_mode(fn: Callable[..., jax.Array], result: Any) -> Callable[..., jax.Array]:
  """Wraps `fn` to run with the explicit mesh axes made automatic, and to shard like `result`.

  Gathers and reshapes have no explicit sharding rules, and the result's sharding is known anyway.
  """
  mesh = result.sharding.mesh

  def automatic(*operands: jax.Array) -> jax.Array:
    with jax.sharding.use_abstract_mesh(mesh):
      return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=result.sharding)(
        *operands
      )

  return automatic if mesh.explicit_axes else fn


def _batch(
  primitive: core.Primitive,
  batch: Callable[..., jax.Array],
  _axis_data: Any,
  operands: Sequence[jax.Array],
  axes: Sequence[int | None],
  /,
  **params: Any,
) -> tuple[jax.Array, int | None]:
  if all(axis is None for axis in axes):
    return primitive.bind(*operands, **params), None
  return batch(operands, tuple(axes), **params), 0


def _lower(
  primitive: core.Primitive,
  label: Callable[..., Labels | None],
  platform: str | None,
  ctx: mlir.LoweringRuleContext,
  *operands: Any,
  **params: Any,
) -> Any:
  params = {**switch.with_fast_math(params)}
  platform = platform or next(p for p in ctx.module_context.platforms if p not in _PLATFORMS)
  module, (result,) = ctx.module_context, ctx.avals_out
  devices = partitioning.automatic_devices(module.axis_context)
  target = Target(platform, devices, is_exported=module.lowering_parameters.for_export)
  expand, mesh = _expansion(primitive, target, result, params), result.sharding.mesh
  sizes = [size for aval in (*ctx.avals_in, result) for size in getattr(aval, "shape", ())]
  # Turn `enable` off, so that a schedule that emits XLA's own operation is not replaced again.
  with switch.off_while_lowering(ctx), wide_enough_for(*ctx.avals_in, result):
    is_spread = devices > 1 and is_static(*sizes) and 0 not in sizes
    if is_spread and (labels := label(target, *ctx.avals_in, **params)):
      if mesh.explicit_axes and not mesh.auto_axes:
        expand = functools.partial(run_by_types, labels, result)
      elif partitioning.can_call_back(module):
        fingerprint = zlib.crc32(repr((primitive, params)).encode())
        call = functools.partial(partitioning.by_callback, labels, result, fingerprint)
        expand = in_auto_mode(call, result)
    return mlir.lower_fun(expand, multiple_results=False)(ctx, *operands)
