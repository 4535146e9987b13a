"""Leaves out the taps, and the outputs, that meet nothing but padding."""

import dataclasses
import math
from typing import ClassVar

import jax
from jax import lax
import jax.numpy as jnp

from im2jax._src.ops.convolution.problem import Problem
from im2jax._src.ops.convolution.schedules.schedule import Split
from im2jax._src.planning import work
from im2jax._src.planning.work import Work
from im2jax._src.windows.geometry import Axis
from im2jax._src.windows.sizes import (
  ceil_div,
  is_static,
)


@dataclasses.dataclass(frozen=True)
class Trimmed(Split):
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
