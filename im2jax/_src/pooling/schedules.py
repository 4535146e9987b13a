"""The ways to compute a pool. Each is a frozen dataclass, whose fields are its settings."""

import dataclasses
from typing import ClassVar

import jax
from jax import lax
import jax.numpy as jnp

from im2jax._src.jax_compat import lax_pooling
from im2jax._src.pooling import stages
from im2jax._src.pooling.problem import Problem, is_pooled
from im2jax._src.pooling.stage import Stage
from im2jax._src.windows import gathers
from im2jax._src.windows.dtypes import accumulator_of
from im2jax._src.windows.geometry import Axis, Windows
from im2jax._src.windows.sizes import surely_within

# A pass writes out this many taps at most.
_MAX_UNROLLED = 80


@dataclasses.dataclass(frozen=True)
class Taps:
  """One pass over all the taps of the window."""

  name: ClassVar[str] = "taps"

  def supports(self, problem: Problem) -> bool:
    return problem.windows.taps <= _MAX_UNROLLED

  def run(self, problem: Problem, *operands: jax.Array) -> jax.Array:
    if problem.reducer == "sum":
      return _sum(problem, problem.windows, _widened(*operands))
    return _select(problem, [problem.windows], *operands)


@dataclasses.dataclass(frozen=True)
class Separable:
  """A pass for each axis, or a few for a long one. Neither work nor code follows the window."""

  name: ClassVar[str] = "separable"

  def supports(self, problem: Problem) -> bool:
    return True

  def run(self, problem: Problem, *operands: jax.Array) -> jax.Array:
    if problem.reducer != "sum":
      return _select(problem, stages.overlapping(problem.windows) or [problem.windows], *operands)
    x = _widened(*operands)
    # Outer axes first, whose views are contiguous, unless holes make the array grow.
    steps = [*stages.by_axis(problem.windows)]
    for i, axis in steps if problem.windows.is_transposed else reversed(steps):
      x = _sum_along(problem, i, axis, x)
    return x


@dataclasses.dataclass(frozen=True)
class Xla:
  """XLA's own operation. Padding that is negative or symbolic is applied first."""

  name: ClassVar[str] = "xla"

  def supports(self, problem: Problem) -> bool:
    if problem.operation == "scatter":  # It has no dilations, and lets padding win and NaNs lose.
      is_plain = all(a.dilation == 1 and _is_safe(a) for a in problem.windows.axes)
      return is_plain and not problem.ignores_padding
    if problem.windows.is_transposed and problem.target.platform == "cpu":
      return False  # It gets holes wrong, even those that a pad has made.
    return problem.operation == "reduce"  # lax's forward mode breaks ties unlike its reverse mode.

  def run(self, problem: Problem, *operands: jax.Array) -> jax.Array:
    if problem.operation == "scatter":
      return lax_pooling.scatter(problem.reducer, problem.windows, *operands)
    (x,), axes = operands, problem.windows.axes
    if problem.reducer == "sum" and problem.target.platform == "cpu":
      x = _widened(x)
    sides = [Axis(a.size, 1) if _is_safe(a) else a for a in axes]
    x = gathers.pad(x, sides, 0, lax_pooling.identity_of(problem.reducer, x.dtype))
    axes = tuple(a if _is_safe(a) else Axis(a.padded, a.window, a.stride, a.dilation) for a in axes)
    return lax_pooling.reduce(problem.reducer, Windows(axes), x)


Schedule = Taps | Separable | Xla


def candidates(problem: Problem) -> list[Schedule]:
  return [schedule for schedule in (Taps(), Separable(), Xla()) if schedule.supports(problem)]


def run(problem: Problem, schedule: Schedule, *operands: jax.Array) -> jax.Array:
  if 0 in (*problem.windows.input_shape, *problem.windows.output_shape):
    is_pool = problem.operation == "reduce"
    value = lax_pooling.identity_of(problem.reducer, problem.dtypes[0]) if is_pool else 0
    return lax.full_like(operands[0], value, shape=problem.result_shape)
  return schedule.run(problem, *operands).astype(problem.dtypes[0])


def _is_safe(axis: Axis) -> bool:
  return axis.input_dilation == 1 and surely_within(0, axis.low) and surely_within(0, axis.high)


def _widened(x: jax.Array) -> jax.Array:
  return x.astype(accumulator_of(x.dtype)) if jnp.issubdtype(x.dtype, jnp.floating) else x


def _sum(problem: Problem, windows: Windows, x: jax.Array) -> jax.Array:
  if not windows.is_transposed:
    return Stage(windows, "sum", problem.target).reduce(x)
  forward = Windows(tuple(axis.transposed() for axis in windows.axes))  # This skips the holes.
  return Stage(forward, "sum", problem.target).spread(x, None)


def _sum_along(problem: Problem, i: int, axis: Axis, x: jax.Array) -> jax.Array:
  # Between holes, few taps of a long window meet a pixel.
  if axis.window <= stages.MAX_TAPS * (axis.input_dilation if axis.dilation == 1 else 1):
    return _sum(problem, stages.along(x.shape, i, axis), x)
  if extra := axis.window % stages.RADIX:
    head = dataclasses.replace(axis, window=axis.window - extra)
    tail = dataclasses.replace(axis, window=extra, low=axis.low - axis.read(0, head.window))
    parts = [_sum_along(problem, i, part.with_output(axis.output), x) for part in (head, tail)]
    return parts[0] + parts[1]
  inner, outer = stages.factors(axis)
  return _sum_along(problem, i, outer, _sum_along(problem, i, inner, x))


def _select(problem: Problem, all_windows: list[Windows], *operands: jax.Array) -> jax.Array:
  """A maximum or minimum, or a derivative of one, stage by stage."""
  *sources, x = operands
  is_pixel = None
  if problem.ignores_padding:
    is_pixel = jnp.ones([a.size if is_pooled(a) else 1 for a in problem.windows.axes], bool)
  choices = []
  for windows in all_windows:
    stage = Stage(windows, problem.reducer, problem.target)
    if sources:
      choices.append((stage, stage.winners(x, is_pixel)))
      if is_pixel is not None:
        is_pixel = dataclasses.replace(stage, reducer="max").reduce(is_pixel)
    x = stage.reduce(x)
  if not sources:
    return x
  if problem.operation == "gather":
    (y,) = sources
    for stage, winners in choices:
      y = stage.gather(y, winners)
    return y
  y = _widened(*sources)
  for stage, winners in reversed(choices):
    y = stage.spread(y, winners)
  return y
