"""What a schedule is, and those that do no arithmetic of their own."""

import dataclasses
import functools
import math
from typing import ClassVar, Protocol

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.conv.problem import Problem
from im2jax._src.planning import work
from im2jax._src.planning.work import Work
from im2jax._src.windows.geometry import Axis
from im2jax._src.windows.sizes import Size, ceil_div, is_static, surely_above


class Schedule(Protocol):
  """One way to compute a convolution: a frozen dataclass, whose fields are its settings.

  Settings hold for any size, so a choice that was measured on a sample carries over. A kind
  that the planner compares also has `candidates(problem)`, which lists the settings that give
  different programs. A `Split` has none: the planner chooses a schedule for each of its parts.
  """

  name: ClassVar[str]
  reason: ClassVar[str]  # What `explain` says when it is the cheapest.

  def supports(self, problem: Problem) -> bool:
    """Whether it gives the right numbers within the limits, however slowly."""

  def workspace(self, problem: Problem) -> Size:
    """The bytes of its largest column buffer. This plus `3 * data_bytes` bounds its temporaries."""

  def work(self, problem: Problem) -> Work:
    """The terms of its cost on a CPU, for sizes that are known."""

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    """The convolution of `x` and `w`, in the result's type or the accumulator's."""


@dataclasses.dataclass(frozen=True)
class Split:
  """A schedule that hands simpler problems to others.

  Attributes:
    parts: the schedule of each of `subproblems(problem)`.
  """

  parts: tuple[Schedule, ...]

  @staticmethod
  def subproblems(problem: Problem) -> list[Problem] | None:
    """The simpler problems, or None if this way to split does not apply."""
    raise NotImplementedError

  def supports(self, problem: Problem) -> bool:
    problems = self.subproblems(problem)
    return (
      problems is not None
      and len(problems) == len(self.parts)
      and all(part.supports(p) for part, p in zip(self.parts, problems, strict=True))
      and not surely_above(self.workspace(problem), problem.max_column_bytes)
    )

  def workspace(self, problem: Problem) -> Size:
    problems = self.subproblems(problem) or ()
    sizes = (part.workspace(p) for part, p in zip(self.parts, problems, strict=True))
    return functools.reduce(jax.core.max_dim, sizes, 0)

  def work(self, problem: Problem) -> Work:
    for part, inner in zip(self.parts, self.subproblems(problem) or (), strict=True):
      yield from part.work(inner)


@dataclasses.dataclass(frozen=True)
class Trimmed(Split):
  """Leaves out the taps, and the outputs, that meet nothing but padding."""

  name: ClassVar[str] = "trimmed"
  reason: ClassVar[str] = "many taps or outputs meet nothing but padding"

  @staticmethod
  def subproblems(problem: Problem) -> list[Problem] | None:
    geometry = problem.geometry
    if not all(is_static(a.size, a.window, a.low, a.high) for a in geometry.axes):
      return None
    inner = dataclasses.replace(geometry, axes=tuple(map(_trimmed, geometry.axes)))
    saves = 0 < inner.taps * inner.positions < geometry.taps * geometry.positions
    return [problem.with_geometry(inner)] if saves else None

  def work(self, problem: Problem) -> Work:
    yield from super().work(problem)
    (inner,) = self.subproblems(problem) or [problem]
    if inner.geometry.taps < problem.geometry.taps:
      yield work.movement("picked weights", math.prod(inner.geometry.operand_shapes[1]))
    if inner.geometry.positions < problem.geometry.positions:
      yield from work.copy(problem.result_bytes)

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    geometry = problem.geometry
    (inner,) = self.subproblems(problem) or [problem]
    _, rhs, out = geometry.layout
    config = [(0, 0, 0)] * x.ndim
    for i, axis in enumerate(geometry.axes, 2):
      taps, outputs = _live(axis)
      w = lax.slice_in_dim(w, taps.start, taps.stop, axis=rhs[i])
      config[out[i]] = (outputs.start, axis.output - outputs.stop, 0)
    y = self.parts[0].run(inner, x, w)
    return lax.pad(y, jnp.zeros((), y.dtype), config)


def _live(axis: Axis) -> tuple[range, range]:
  """The range of taps, and the range of outputs, outside which only padding is read."""
  first, last = axis.low, axis.padded - axis.high - 1

  def reaching(count: int, step: int, spread: int) -> range:
    return range(max(0, ceil_div(first - spread, step)), min(count, last // step + 1))

  return (
    reaching(axis.window, axis.dilation, axis.read(axis.output - 1, 0)),
    reaching(axis.output, axis.stride, axis.read(0, axis.window - 1)),
  )


def _trimmed(axis: Axis) -> Axis:
  taps, outputs = _live(axis)
  if (len(taps), len(outputs)) == (axis.window, axis.output):
    return axis
  low = axis.low - axis.read(outputs.start, taps.start)
  return dataclasses.replace(axis, window=len(taps), low=low).with_output(len(outputs))


@dataclasses.dataclass(frozen=True)
class Narrow(Split):
  """Multiplies bfloat16 without widening it first. The sums are float32, and are rounded once."""

  name: ClassVar[str] = "bfloat16"
  reason: ClassVar[str] = "this processor multiplies bfloat16 faster than float32"

  @staticmethod
  def subproblems(problem: Problem) -> list[Problem] | None:
    numerics = problem.numerics
    types = (numerics.operand, numerics.column)
    if types != (jnp.bfloat16, np.float32) or not problem.target.machine.multiplies_bfloat16:
      return None
    return [_narrowed(problem)]

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    return self.parts[0].run(_narrowed(problem), x, w)


def _narrowed(problem: Problem) -> Problem:
  numerics = dataclasses.replace(problem.numerics, column=problem.numerics.operand)
  return dataclasses.replace(problem, numerics=numerics)


@dataclasses.dataclass(frozen=True)
class Zeros:
  """The result of a convolution that has nothing to add up."""

  name: ClassVar[str] = "zeros"

  def supports(self, problem: Problem) -> bool:
    return problem.is_empty

  def workspace(self, problem: Problem) -> Size:
    return 0

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    return lax.full_like(x, 0, problem.numerics.result, problem.geometry.result_shape)


def uses(schedule: Schedule, kind: type) -> bool:
  """Whether a schedule, or any of its parts, is of this kind."""
  parts = schedule.parts if isinstance(schedule, Split) else ()
  return isinstance(schedule, kind) or any(uses(part, kind) for part in parts)
