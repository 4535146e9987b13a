"""Chooses a pool's schedule, as its strategy says."""

from collections.abc import Iterator
import dataclasses
import functools
import math

import jax

from im2jax._src.options import Strategy
from im2jax._src.plain_data import to_data
from im2jax._src.pooling import schedules
from im2jax._src.pooling.problem import Problem, is_pooled
from im2jax._src.pooling.schedules import Schedule, Separable, Taps, Xla
from im2jax._src.tuning import tuner
from im2jax._src.tuning.plan import Plan
from im2jax._src.tuning.task import HUGE, SYMBOLIC, TINY, Sample, Task
from im2jax._src.windows.geometry import Windows
from im2jax._src.windows.sizes import is_static, surely_within

# With fewer elements, a pool takes microseconds either way, and XLA's compiles faster.
TINY_ELEMENTS = 2**13
# One more pass over memory costs about as much as this many taps of each output.
PASS_COST = 6
# XLA adds a long window on one axis up as a tree, but shares nothing between windows.
LONG_SUM = 32
_MAX_SAMPLE_ELEMENTS, _MAX_SAMPLE_READS = 2**25, 2**31


def choose(problem: Problem, strategy: Strategy) -> Plan:
  allows_xla = strategy in ("auto", "tuned")
  if allows_xla and _fuses_with_neighbours(problem):  # Timing it alone would not show that.
    return Plan(Xla(), "XLA fuses it with the convolution before it")
  plans = _preferences(problem, allows_xla)
  plan = next(plan for plan in plans if plan.schedule.supports(problem))
  if strategy != "tuned":
    return plan
  return tuner.improve(plan, problem.target.platform, lambda: _task(problem, plan.schedule))


def _preferences(problem: Problem, allows_xla: bool) -> Iterator[Plan]:
  pooled = problem.pooled
  if allows_xla and problem.target.platform != "cpu":
    yield Plan(Xla(), "accelerators have tuned kernels")
  if allows_xla and _xla_wins_on_cpu(problem):
    yield Plan(Xla(), "no schedule of ours is known to be faster")
  # The passes before the last also compute the outputs that strides then skip.
  passes = sum(
    (axis.window + PASS_COST) * math.prod(outer.stride for outer in pooled[:i])
    for i, axis in enumerate(pooled)
  )
  if problem.windows.taps + PASS_COST <= passes:
    yield Plan(Taps(), "a small window is one fused pass")
  yield Plan(Separable(), "a large window is one small pool after another")


def _fuses_with_neighbours(problem: Problem) -> bool:
  """XLA:CPU then never stores the input, which saves more than ours would on strided windows."""
  is_forward = problem.operation == "reduce" and problem.target.platform == "cpu"
  hardly_overlaps = all(axis.window < 2 * axis.stride for axis in problem.pooled)
  channels_last = not any(map(is_pooled, problem.windows.axes[-1:]))
  return (
    problem.in_network
    and is_forward
    and hardly_overlaps
    and channels_last
    and Xla().supports(problem)
  )


def _xla_wins_on_cpu(problem: Problem) -> bool:
  pooled = problem.pooled
  if surely_within(problem.elements, TINY_ELEMENTS):
    return True
  if problem.operation != "reduce":
    return False
  windows, is_sum = problem.windows, problem.reducer == "sum"
  if is_sum and len(pooled) == 1 and LONG_SUM < pooled[0].window <= 2 * pooled[0].stride:
    return True
  # Ours first makes a padded copy, which so few reads of each pixel do not repay.
  step = math.prod(axis.stride for axis in pooled)
  if windows.taps <= 2 * step and windows.padded_shape != windows.input_shape:
    return True
  # lax's gradient of a small average is such a sum, over a padded copy that XLA never makes.
  if is_sum and step == 1 and windows.taps <= 4 and not any(map(is_pooled, windows.axes[-1:])):
    return True
  return all(axis.output == 1 for axis in pooled)


def _task(problem: Problem, default: Schedule) -> Task | str:
  windows = problem.windows
  if not is_static(*windows.input_shape, *windows.padded_shape):
    return SYMBOLIC
  if problem.elements <= TINY_ELEMENTS or not windows.positions:
    return TINY
  small = _shrunk(problem, _MAX_SAMPLE_ELEMENTS)
  if small.elements > 4 * _MAX_SAMPLE_ELEMENTS:
    return HUGE
  rivals = [rival for rival in schedules.candidates(problem) if rival != default]
  # XLA reads every tap of every window, and no probe is small enough for the largest of those.
  if small.windows.positions * windows.taps > _MAX_SAMPLE_READS and default != Xla():
    return HUGE
  return Task(
    label=f"{problem.reducer} of {'x'.join(map(str, windows.input_shape))}",
    key={"pool": to_data(problem)},
    candidates=[default, *rivals],
    baseline=Xla() if Xla().supports(problem) else None,
    sample=_sample(small, problem),
    probe=_sample(_shrunk(small, small.elements // 32), problem),
    risky={Xla()},
    max_temporary_bytes=64 * small.elements,
  )


def _shrunk(problem: Problem, elements: int) -> Problem:
  """Halves the axes that are not pooled, and then the others, until the problem fits."""
  axes = list(problem.windows.axes)
  for i in sorted(range(len(axes)), key=lambda i: is_pooled(axes[i])):
    while problem.elements > elements and axes[i].output > 1:
      axes[i] = axes[i].halved()
      problem = dataclasses.replace(problem, windows=Windows(tuple(axes)))
  return problem


def _sample(small: Problem, whole: Problem) -> Sample:
  operands = [*map(jax.ShapeDtypeStruct, small.operand_shapes, small.dtypes)]
  share = small.windows.positions / whole.windows.positions
  return Sample(operands, functools.partial(schedules.run, small), share)
