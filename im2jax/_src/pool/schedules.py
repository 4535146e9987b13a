"""The ways to compute a pool, and the choices among them that the cost model cannot make."""

from collections.abc import Iterator, Sequence
import dataclasses
import functools
import math
from typing import ClassVar

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat import fusion, lax_pooling
from im2jax._src.planning import work
from im2jax._src.planning.formats import Kinds
from im2jax._src.planning.plan import UNKNOWN_SHARDING, Catalog, Plan
from im2jax._src.planning.work import Work
from im2jax._src.pool import stages
from im2jax._src.pool.problem import Problem, is_pooled
from im2jax._src.pool.stages import Stage
from im2jax._src.windows import blocks, gathers, symbolic
from im2jax._src.windows.dtypes import widened
from im2jax._src.windows.geometry import Axis, Windows
from im2jax._src.windows.sizes import NARROW_LAYER, surely_above, surely_within


@dataclasses.dataclass(frozen=True)
class Taps:
  """One pass over all the taps of the window."""

  name: ClassVar[str] = "taps"
  reason: ClassVar[str] = "a small window is one fused pass"

  def supports(self, problem: Problem) -> bool:
    return problem.windows.taps <= blocks.MAX_UNROLLED

  def work(self, problem: Problem) -> Work:
    return _work_of(problem, [problem.windows])

  def run(self, problem: Problem, *operands: jax.Array) -> jax.Array:
    if problem.reducer == "sum":
      return _sum(problem, problem.windows, widened(*operands))
    return _select(problem, [problem.windows], *operands)


@dataclasses.dataclass(frozen=True)
class Separable:
  """One pass per axis, or a few for a long one. Work and code grow with the window's logarithm."""

  name: ClassVar[str] = "separable"
  reason: ClassVar[str] = "a large window is one small pool after another"

  def supports(self, problem: Problem) -> bool:
    return True

  def work(self, problem: Problem) -> Work:
    """Costs a sum like a maximum: its stages differ, but are as many and as large."""
    return _work_of(problem, stages.overlapping(problem.windows) or [problem.windows])

  def run(self, problem: Problem, *operands: jax.Array) -> jax.Array:
    if problem.reducer != "sum":
      return _select(problem, stages.overlapping(problem.windows) or [problem.windows], *operands)
    x = widened(*operands)
    # Outer axes first, whose views are contiguous, unless holes make the array grow.
    steps = [*stages.by_axis(problem.windows)]
    for i, axis in steps if problem.windows.is_transposed else reversed(steps):
      x = _sum_along(problem, i, axis, x)
    return x


@dataclasses.dataclass(frozen=True)
class Xla:
  """XLA's own operation. Padding that is negative or symbolic is applied first."""

  name: ClassVar[str] = "xla"
  reason: ClassVar[str] = "no schedule of ours is estimated to be faster"

  def supports(self, problem: Problem) -> bool:
    if problem.operation == "scatter":  # XLA's has no dilation; padding can win, and NaNs lose.
      is_plain = all(a.dilation == 1 and _is_safe(a) for a in problem.windows.axes)
      return is_plain and not problem.ignores_padding
    if problem.windows.is_transposed and problem.target.platform == "cpu":
      return False  # XLA:CPU gets input dilation wrong, even if a pad has applied it.
    return problem.operation == "reduce"  # lax's forward mode breaks ties unlike its reverse mode.

  def work(self, problem: Problem) -> Work:
    windows, reads = problem.windows, problem.reads
    inputs, is_padded = math.prod(windows.input_shape), windows.padded_shape != windows.input_shape
    yield "XLA's pool: calls", 1
    if problem.operation == "scatter":
      amounts = {"scattered reads": reads, "scatters": windows.positions, "cleared inputs": inputs}
    elif all(axis.window == axis.size == axis.padded for axis in problem.pooled):
      amounts = {"reads of whole axes": reads}
    else:
      amounts = {"reads": reads, "inputs": inputs, "padded reads": reads * is_padded}
    # YNNPACK takes windows that tile the input. XLA's own loop rounds after each comparison.
    is_extreme = problem.operation == "reduce" and problem.reducer != "sum"
    if is_extreme and problem.dtypes[-1].itemsize == 2 and not problem.is_tiling:
      amounts["rounded reads"] = reads
    yield from (work.arithmetic(f"XLA's pool: {name}", n) for name, n in amounts.items())

  def run(self, problem: Problem, *operands: jax.Array) -> jax.Array:
    adds = problem.reducer == "sum" or problem.operation == "scatter"
    if adds and problem.target.platform == "cpu":
      operands = tuple(map(widened, operands))
    if problem.operation == "scatter":
      return lax_pooling.scatter(problem.reducer, problem.windows, *operands)
    (x,), axes = operands, problem.windows.axes
    sides = [Axis(a.size, 1) if _is_safe(a) else a for a in axes]
    x = gathers.pad(x, sides, 0, lax_pooling.identity_of(problem.reducer, x.dtype))
    axes = tuple(a if _is_safe(a) else a.after_padding() for a in axes)
    return lax_pooling.reduce(problem.reducer, Windows(axes), fusion.apart_from_crops(x))


Schedule = Taps | Separable | Xla


def run(problem: Problem, schedule: Schedule, *operands: jax.Array) -> jax.Array:
  if 0 in (*problem.windows.input_shape, *problem.windows.output_shape):
    is_pool = problem.operation == "reduce"
    value = lax_pooling.identity_of(problem.reducer, problem.dtypes[0]) if is_pool else 0
    return lax.full_like(operands[0], value, shape=problem.result_shape)
  if (axis := problem.channel_axis) is None:
    return schedule.run(problem, *operands).astype(problem.dtypes[0])
  last = operands[0].ndim - 1
  moved = (symbolic.move_axis(x, axis, last) for x in operands)
  return symbolic.move_axis(run(problem.with_channels_last(), schedule, *moved), last, axis)


def _work_of(problem: Problem, all_windows: Sequence[Windows]) -> Work:
  itemsize = problem.dtypes[-1].itemsize
  steps = ["reduce"] if problem.operation == "reduce" else ["winners", "spread"]
  for windows in all_windows:
    if problem.reducer == "sum" and windows.is_transposed:
      forward = Windows(tuple(axis.transposed() for axis in windows.axes))
      yield from Stage(forward, "sum", problem.target).work("spread", itemsize)
    else:
      for step in steps:
        yield from Stage(windows, problem.reducer, problem.target).work(step, itemsize)


def _is_safe(axis: Axis) -> bool:
  return axis.input_dilation == 1 and surely_within(0, axis.low) and surely_within(0, axis.high)


def _sum(problem: Problem, windows: Windows, x: jax.Array) -> jax.Array:
  if not windows.is_transposed:
    return Stage(windows, "sum", problem.target).reduce(x)
  forward = Windows(tuple(axis.transposed() for axis in windows.axes))  # This skips the holes.
  return Stage(forward, "sum", problem.target).spread(x, None)


def _sum_along(problem: Problem, i: int, axis: Axis, x: jax.Array) -> jax.Array:
  # With input dilation, only a few taps of a long window read a pixel.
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
  passes = [Stage(windows, problem.reducer, problem.target) for windows in all_windows]
  if not sources:
    return functools.reduce(lambda x, stage: stage.reduce(x), passes, x)
  choices = [*zip(passes, _winners(problem, passes, x), strict=True)]
  if problem.operation == "gather":
    (y,) = sources
    for stage, winners in choices:
      y = stage.gather(y, winners)
    return y
  y = widened(*sources)
  for stage, winners in reversed(choices):
    y = stage.spread(y, winners)
  return y


def _winners(problem: Problem, passes: Sequence[Stage], x: jax.Array) -> Iterator[jax.Array]:
  """Yields each stage's winning taps, by `max_pool`'s rule or by lax's.

  The rules differ only at NaNs and at ties with padding.
  """
  if problem.ignores_padding or not jnp.issubdtype(x.dtype, jnp.floating):
    shape = [axis.size if is_pooled(axis) else 1 for axis in problem.windows.axes]
    is_pixel = jnp.ones(shape, bool) if problem.ignores_padding else None
    for stage in passes:
      yield stage.winners(x, is_pixel)
      x, is_pixel = stage.reduce(x), None if is_pixel is None else _any(stage, is_pixel)
    return
  hides_nan = None
  for stage in passes:
    winners, values = stage.winners_as_in_lax(x, hides_nan)
    yield winners
    x, hides_nan = values, _any(stage, jnp.isnan(x) if hides_nan is None else hides_nan)


def _any(stage: Stage, marks: jax.Array) -> jax.Array:
  return dataclasses.replace(stage, reducer="max").reduce(marks)


def _candidates(problem: Problem, allows_xla: bool) -> list[Schedule]:
  return [Taps(), Separable(), Xla()] if allows_xla else [Taps(), Separable()]


def _rules(problem: Problem, allows_xla: bool, _ranking: Sequence[Plan]) -> Iterator[Plan]:
  if allows_xla and problem.target.platform != "cpu":
    yield Plan(Xla(), "accelerators have tuned kernels")
  elif allows_xla and problem.target.devices > 1:
    yield Plan(Xla(), UNKNOWN_SHARDING, is_final=True)
  elif allows_xla and _fuses_with_neighbours(problem):
    yield Plan(Xla(), "XLA fuses it with the convolution before it", is_final=True)


def _fuses_with_neighbours(problem: Problem) -> bool:
  """Whether XLA:CPU would fuse this pool with the layer before it.

  It then never stores the pool's input, which saves more than our schedules do on strided windows.
  """
  *_, channels = problem.with_channels_last().windows.axes
  is_wide = not is_pooled(channels) and surely_above(channels.size, NARROW_LAYER)
  has_type = problem.dtypes[0] == np.float32 or (
    problem.dtypes[0] == jnp.bfloat16 and problem.is_tiling
  )
  hardly_overlaps = all(axis.window < 2 * axis.stride for axis in problem.pooled)
  is_fusible = problem.operation == "reduce" and len(problem.pooled) == 2 and hardly_overlaps
  return problem.follows_layer and is_fusible and is_wide and has_type


_KINDS: Kinds = {"taps": (Taps, {}), "separable": (Separable, {}), "xla": (Xla, {})}
CATALOG = Catalog("pool", _KINDS, Xla(), _candidates, _rules, run, Separable())
