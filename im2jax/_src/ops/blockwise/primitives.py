"""Makes primitives that run a `Program`. Their derivatives and `vmap` are the same primitive.

The parameters are `program`, `labels` (the axis labels of each operand, then of the result), the
result's `shape` and `dtype`, `options` and `context`. An axis with an empty label is never sharded.
"""

from collections.abc import Mapping, Sequence
import dataclasses
import functools
import itertools
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp

from im2jax._src.jax_compat import derivatives, experiments, primitives
from im2jax._src.jax_compat.jaxprs import Primitive
from im2jax._src.ops.blockwise.programs import (
  Device,
  Mapped,
  Program,
  Tangent,
  Transposed,
  nested_in,
)
from im2jax._src.ops.family import Context
from im2jax._src.options import Options
from im2jax._src.target import Target
from im2jax._src.windows.halos import Shards
from im2jax._src.windows.labels import Labels


class Blockwise:
  """A new primitive, with all its rules."""

  def __init__(self, name: str):
    def batch(*args: Any, **params: Any) -> jax.Array:
      return _batch(self.primitive, *args, **params)

    self.primitive = primitive = primitives.define(name, _result_type, _expand, batch, _label)
    rules = (functools.partial(rule, primitive) for rule in (_tangent, _transpose))
    derivatives.define_general(primitive, *rules)
    experiments.treat_as_copy(primitive)
    # The target is not "cpu", because `jet` has no rules for the fusion hints to XLA:CPU.
    experiments.treat_as_expansion(primitive, functools.partial(_expand, Target("any")))

  def __call__(
    self,
    program: Program,
    operands: Sequence[jax.Array],
    labels: tuple[tuple[str, ...], ...],
    result: jax.ShapeDtypeStruct,
    options: Options | None = None,
    context: Context | None = None,
    has_effects: bool = False,
  ) -> jax.Array:
    """Binds the primitive, or runs `program` inline if it has effects or is in a `shard_map`."""
    params: dict[str, Any] = dict(labels=labels, shape=result.shape, dtype=result.dtype)
    params |= dict(program=program, options=options or Options(), context=context or Context())
    typed = _result_type(*map(jax.typeof, operands), **params)
    if not (has_effects or typed.sharding.mesh.manual_axes):
      return self.primitive.bind(*operands, **params)
    target = dataclasses.replace(primitives.default_target(typed, False), is_compiling=False)
    return primitives.in_auto_mode(functools.partial(_expand, target, **params), typed)(*operands)


def _result_type(*operands: Any, labels: Any, shape: Any, dtype: Any, **_: Any) -> Any:
  first = next((x for x in operands if not x.sharding.mesh.empty), operands[0])
  specs = {
    label: names
    for x, axes in reversed([*zip(operands, labels, strict=False)])
    for label, names in zip(axes, x.sharding.spec, strict=True)
    if label
  }
  sharding = first.sharding.update(spec=jax.P(*map(specs.get, labels[-1])))
  return first.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)


def _expand(target: Target, *operands: jax.Array, program: Any, options: Options, **_: Any) -> Any:
  return program.run(Device(target, {}, options), *operands)


def _label(
  target: Target, *operands: Any, program: Any, labels: Any, shape: Any, options: Options, **_: Any
) -> Labels:
  def run(shards: Mapping[str, Shards], *blocks: jax.Array) -> jax.Array:
    device = Device(dataclasses.replace(target, devices=1), shards, options)
    summed = [name for label in shards if label not in labels[-1] for name in shards[label].names]
    return lax.psum(program.run(device, *blocks), tuple(summed))

  arrays = [
    [label or f"whole {i}.{j}" for j, label in enumerate(axes)] for i, axes in enumerate(labels)
  ]
  shapes = itertools.chain(*(x.shape for x in operands), shape)
  sizes = dict(zip(itertools.chain(*arrays), shapes, strict=True))
  whole = [label for label in sizes if label.startswith("whole")]
  # A derivative past the end of an uneven shard may be NaN, and a transpose would add that up.
  is_even = any(isinstance(part, Transposed) for part in nested_in(program))
  return Labels([[(label,) for label in axes] for axes in arrays], sizes, whole, run, is_even)


def _batch(
  primitive: Primitive,
  operands: Sequence[jax.Array],
  axes: Sequence[int | None],
  *,
  labels: Any,
  **params: Any,
) -> jax.Array:
  names = (f"batch {i}" for i in itertools.count())
  batch = next(name for name in names if name not in itertools.chain(*labels))
  pairs = [*zip(operands, axes, strict=True)]
  size = next(x.shape[axis] for x, axis in pairs if axis is not None)
  fronts = tuple(None if axis is None else 0 for axis in axes)
  labels = tuple(
    old if at is None else (batch, *old) for old, at in zip(labels, (*fronts, 0), strict=True)
  )
  params |= dict(program=Mapped(params["program"], fronts), shape=(size, *params["shape"]))
  moved = (x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs)
  return primitive.bind(*moved, labels=labels, **params)


def _tangent(
  primitive: Primitive,
  tangents: Mapping[int, jax.Array],
  *operands: jax.Array,
  program: Any,
  labels: Any,
  **params: Any,
) -> jax.Array:
  labels = (*labels[:-1], *(labels[i] for i in tangents), labels[-1])
  program = Tangent(program, len(operands), tuple(tangents))
  return primitive.bind(*operands, *tangents.values(), program=program, labels=labels, **params)


def _transpose(
  primitive: Primitive,
  wanted: int,
  cotangent: jax.Array,
  linear: Mapping[int, Any],
  known: Mapping[int, jax.Array],
  *,
  program: Any,
  labels: Any,
  **params: Any,
) -> jax.Array:
  types = tuple((i, labels[i], t.shape, t.dtype) for i, t in linear.items())
  labels = (labels[-1], *(labels[i] for i in known), labels[wanted])
  params |= dict(shape=linear[wanted].shape, dtype=linear[wanted].dtype, labels=labels)
  return primitive.bind(
    cotangent, *known.values(), program=Transposed(program, types, wanted), **params
  )
