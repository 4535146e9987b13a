"""Makes primitives that run a `Program`. Their derivatives and `vmap` are the same primitive.

A program takes the device's block of each operand, fetches the halos, and gives its block of the
result. If the result is a sum over pixels, such as a weight gradient, it gives a partial sum.

The parameters are `program`, `labels` (the axis labels of each operand, then of the result), the
result's `shape` and `dtype`, `options` and `context`. An axis with an empty label is never sharded.
"""

from collections.abc import Callable, Mapping, Sequence
import dataclasses
import functools
import itertools
from typing import Any, Protocol

import jax
from jax import lax
from jax.extend import core
import jax.numpy as jnp
import numpy as np

from im2jax._src.family import Context
from im2jax._src.jax_compat import derivatives, experiments, primitives
from im2jax._src.options import Options
from im2jax._src.sharding.halos import Shards
from im2jax._src.sharding.labels import Labels
from im2jax._src.target import Target


class Program(Protocol):
  """A frozen dataclass. JAX's persistent cache tells programs apart by their `repr`.

  It may have a faster `pullback(device, place, cotangent, *operands)` than JAX derives from `run`.
  """

  def run(self, device: "Device", /, *operands: Any) -> jax.Array: ...


@dataclasses.dataclass(frozen=True)
class Device:
  """Where a program runs. `shards` has an entry for each label that is sharded."""

  target: Target
  shards: Mapping[str, Shards]
  options: Options


@dataclasses.dataclass(frozen=True)
class Tangent:
  """The JVP of `of`. It takes the `count` primals, then a tangent for each one in `perturbed`."""

  of: Program
  count: int
  perturbed: tuple[int, ...]

  def run(self, device: Device, /, *operands: jax.Array) -> jax.Array:
    primals, tangents = operands[: self.count], operands[self.count :]
    run = _in_some(self.of, device, dict(enumerate(primals)), self.perturbed)
    return jax.jvp(run, tuple(primals[i] for i in self.perturbed), tangents)[1]


@dataclasses.dataclass(frozen=True)
class Transposed:
  """The transpose of `of`: from the result's cotangent and the known operands, to a cotangent.

  Attributes:
    linear: for each operand in which `of` is linear, its position, labels, shape and type.
    wanted: the position of the operand whose cotangent is returned.
  """

  of: Program
  linear: tuple[tuple[int, tuple[str, ...], tuple[int, ...], np.dtype], ...]
  wanted: int

  def run(self, device: Device, /, *operands: jax.Array) -> jax.Array:
    cotangent, *known = operands
    tangent = self.of if isinstance(self.of, Tangent) and len(known) == self.of.count else None
    if tangent and self.linear[0][0] == tangent.count and (pullback := _pullback_of(tangent.of)):
      return pullback(device, tangent.perturbed[self.wanted - len(known)], cotangent, *known)

    def block(label: str, size: int) -> int:
      return device.shards[label].block(size) if label in device.shards else size

    types = {
      i: jax.ShapeDtypeStruct([*map(block, labels, shape)], dtype)
      for i, labels, shape, dtype in self.linear
    }
    places = (i for i in range(len(types) + len(known)) if i not in types)
    run = _in_some(self.of, device, dict(zip(places, known, strict=True)), tuple(types))
    return jax.linear_transpose(run, *types.values())(cotangent)[[*types].index(self.wanted)]


@dataclasses.dataclass(frozen=True)
class Mapped:
  of: Program
  axes: tuple[int | None, ...]

  def run(self, device: Device, /, *operands: jax.Array) -> jax.Array:
    return jax.vmap(functools.partial(self.of.run, device), self.axes)(*operands)


def nested_in(program: Any) -> list[Any]:
  """The program and the programs that it wraps, from the outermost to the innermost."""
  return [program, *nested_in(program.of)] if hasattr(program, "of") else [program]


def _pullback_of(program: Program) -> Callable[..., jax.Array] | None:
  if not isinstance(program, Mapped):
    return getattr(program, "pullback", None)

  def mapped(device: Device, wanted: int, *arrays: jax.Array) -> jax.Array:
    each = jax.vmap(functools.partial(inner, device, wanted), (0, *program.axes))(*arrays)
    return each.sum(0) if program.axes[wanted] is None else each

  inner: Any = _pullback_of(program.of)
  return inner and mapped


def _in_some(
  program: Program, device: Device, fixed: Mapping[int, jax.Array], places: tuple[int, ...]
) -> Callable[..., jax.Array]:
  """`program` as a function of only the operands at `places`, for JAX to differentiate."""
  target = dataclasses.replace(device.target, is_compiling=False)

  def run(*varied: jax.Array) -> jax.Array:
    operands = {**fixed, **dict(zip(places, varied, strict=True))}
    return program.run(
      dataclasses.replace(device, target=target), *(operands[i] for i in sorted(operands))
    )

  return run


def suffix_of(program: Program) -> str:
  """What `explain` adds to the name of a derivative."""
  kinds = {*map(type, nested_in(program))}
  return " grad" if Transposed in kinds else " jvp" if Tangent in kinds else ""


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
  primitive: core.Primitive,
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
  primitive: core.Primitive,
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
  primitive: core.Primitive,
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
