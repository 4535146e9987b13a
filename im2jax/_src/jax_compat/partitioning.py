"""Runs an operation on each device's shards, once their sharding is known.

On an automatic mesh only XLA's partitioner knows it, and `custom_partitioning` calls back from
there. An export cannot hold such a call, but an explicit mesh has its sharding in the types.
"""

from collections.abc import Callable, Sequence
import dataclasses
import functools
import itertools
import math
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import mlir
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
import numpy as np

from im2jax._src.jax_compat import switch
from im2jax._src.sharding.labels import Labels, Spec, mesh_axes_in, partition_spec
from im2jax._src.windows.dtypes import wide_enough_for


def automatic_devices(context: Any) -> int:
  """How many devices XLA may spread an operation over. `shard_map` has split the rest."""
  if isinstance(context, mlir.SPMDAxisContext):
    return context.mesh.size // math.prod(context.mesh.shape[n] for n in context.manual_axes)
  return getattr(context, "num_devices", 1)


def has_shardy() -> bool:
  """Whether XLA partitions with Shardy, the only partitioner for which the callbacks have rules."""
  return getattr(jax.config, "jax_use_shardy_partitioner", True)


def can_call_back(module: Any) -> bool:
  context = module.axis_context
  return (
    has_shardy()
    and not (module.lowering_parameters.for_export or isinstance(context, mlir.SPMDAxisContext))
    and module.backend is not None
    and module.backend.device_count() >= context.num_devices
  )


def by_callback(labels: Labels, result: Any, fingerprint: int, *operands: jax.Array) -> jax.Array:
  """Runs `labels.run` on the shards that XLA's partitioner chooses, via `custom_partitioning`.

  `fingerprint` lets JAX's persistent cache distinguish one callback from another.
  """
  return _callback_p.bind(*operands, np.uint32(fingerprint), labels=_Opaque(labels), result=result)


@dataclasses.dataclass(frozen=True, eq=False)
class _Opaque:
  """A primitive's parameter that is compared by identity."""

  value: Any


def _lower_callback(ctx: Any, *operands: Any, labels: _Opaque, result: Any) -> Any:
  module, types = ctx.module_context, [*ctx.avals_in[:-1], result]
  # Only the number of devices matters: collectives name them by their place in the program.
  devices = tuple(module.backend.devices()[: module.axis_context.num_devices])

  def partition(_: Any, given: Sequence[Any], given_result: Any) -> tuple[Any, ...]:
    mesh, specs = _decode(devices, [*given[:-1], given_result])
    shards = labels.value.assign([t.shape for t in types], specs, mesh.shape, evenly=False)
    *wanted, out = (NamedSharding(mesh, partition_spec(s)) for s in labels.value.specs(shards))
    shape = [
      -(-n // math.prod(mesh.shape[a] for a in mesh_axes_in(names)))
      for n, names in zip(result.shape, out.spec, strict=True)
    ]
    params = dict(
      run=functools.partial(labels.value.run, shards), shape=(*shape,), dtype=result.dtype
    )
    replicated = NamedSharding(mesh, PartitionSpec())
    return mesh, lambda *blocks: _local_p.bind(*blocks[:-1], **params), out, (*wanted, replicated)

  call = custom_partitioning(lambda *_: jnp.zeros(result.shape, result.dtype))
  call.def_partition(partition, decode_shardings=False)
  context = dataclasses.replace(module.axis_context, device_assignment=devices, abstract_mesh=None)
  inner = ctx.replace(module_context=module.replace(axis_context=context))
  (value,) = mlir.lower_fun(call, multiple_results=False)(inner, *operands)
  assert value.owner.attributes["call_target_name"].value == "CustomSPMDPartitioning"
  # JAX's notation cannot link axes of unequal sizes, as Shardy's does for its own convolution.
  value.owner.attributes["sdy.sharding_rule"] = ir.Attribute.parse(_shardy_rule(labels.value))
  return [value]


def _lower_local(ctx: Any, *blocks: Any, run: Callable[..., jax.Array], **_: Any) -> Any:
  """Lowers one device's program. XLA calls back long after lowering, so this restores settings."""
  no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
  with no_mesh, switch.off_while_lowering(ctx), wide_enough_for(*ctx.avals_in, *ctx.avals_out):
    return mlir.lower_fun(run, multiple_results=False)(ctx, *blocks)


_callback_p, _local_p = (
  core.Primitive("im2jax_partitioned"),
  core.Primitive("im2jax_on_each_device"),
)
_callback_p.def_abstract_eval(
  lambda x, *_, labels, result: x.update(
    shape=result.shape, dtype=result.dtype, sharding=x.sharding.update(spec=PartitionSpec())
  )
)
_local_p.def_abstract_eval(lambda *_, run, shape, dtype: jax.core.ShapedArray(shape, dtype))
mlir.register_lowering(_callback_p, _lower_callback)
mlir.register_lowering(_local_p, _lower_local)


def _shardy_rule(labels: Labels) -> str:
  def kept(axis: Sequence[str]) -> Sequence[str]:
    """Shardy refuses a part of size 1 in a merged axis."""
    return [label for label in axis if labels.sizes[label] != 1] or axis[:1]

  arrays = [[*map(kept, array)] for array in labels.arrays]
  names = itertools.chain("ijklmnopqrstuvwxyz", (f"z_{i}" for i in itertools.count(1)))
  used = dict.fromkeys(label for array in arrays for axis in array for label in axis)
  symbols = dict(zip(used, names, strict=False))
  *operands, result = (
    f"[{', '.join(''.join(map(symbols.__getitem__, axis)) for axis in array)}]" for array in arrays
  )
  sizes = ", ".join(f"{symbol}={labels.sizes[label]}" for label, symbol in symbols.items())
  return f"#sdy.op_sharding_rule<({', '.join(operands)}, [])->({result}) {{{sizes}}}, custom>"


def _decode(devices: Sequence[Any], arrays: Sequence[Any]) -> tuple[Mesh, list[Spec]]:
  """Returns a mesh with prime axis sizes, and each array's spec on it, for XLA's shardings.

  XLA gives only the list of devices that hold each block.
  """
  count = len(devices)

  def blocks_of(array: Any) -> list[np.ndarray]:
    """For each axis, the number of each device's block."""
    slices = array.sharding.devices_indices_map((count,) * array.ndim)
    starts = np.array([[part.start or 0 for part in slices[device]] for device in devices])
    return [np.unique(column, return_inverse=True)[1] for column in starts.T]

  def names_of(blocks: np.ndarray, shape: Sequence[int]) -> tuple[str, ...] | None:
    places = np.indices(shape).reshape(len(shape), count)
    steps = [blocks[math.prod(shape[i + 1 :])] for i in range(len(shape))]
    axes = sorted((i for i, step in enumerate(steps) if step), key=lambda i: -steps[i])
    counted = functools.reduce(lambda n, i: n * shape[i] + places[i], axes, 0 * blocks)
    return tuple(f"axis{i}" for i in axes) if np.array_equal(counted, blocks) else None

  all_blocks = [*map(blocks_of, arrays)]
  shape = min(
    _factorizations(count),
    key=lambda shape: [names_of(b, shape) for b in itertools.chain(*all_blocks)].count(None),
  )
  mesh = Mesh(np.reshape(devices, shape), [f"axis{i}" for i in range(len(shape))])
  return mesh, [[names_of(blocks, shape) or () for blocks in array] for array in all_blocks]


def _factorizations(count: int) -> list[tuple[int, ...]]:
  """Every ordering of the prime factors of `count`."""
  divisors = [n for n in range(2, count + 1) if count % n == 0]
  primes = [n for n in divisors if all(n % smaller for smaller in divisors if smaller < n)]
  return [(p, *rest) for p in primes for rest in _factorizations(count // p)] or [()]
