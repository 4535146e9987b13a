"""What one device computes of an operation, and of its derivatives and its `vmap`.

A program takes the device's block of each operand, fetches the halos, and gives its block of the
result. If the result is a sum over pixels, such as a weight gradient, it gives a partial sum.
"""

from collections.abc import Callable, Mapping
import dataclasses
import functools
from typing import Any, Protocol

import jax
import numpy as np

from im2jax._src.options import Options
from im2jax._src.target import Target
from im2jax._src.windows.halos import Shards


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
