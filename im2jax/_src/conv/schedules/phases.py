"""Splits a transposed convolution into plain ones, so that no inserted zero is multiplied.

A phase is a set of outputs that lie a period apart, and so meet real input under the same taps.
Neighbouring phases that read the same input form a run, which is one convolution with more
features. Without kernel dilation an axis has at most three runs, whatever its stride.
"""

from collections.abc import Callable, Mapping, Sequence
import dataclasses
import functools
import itertools
import math
from typing import ClassVar

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.conv.layouts import arrange_kernel, moves, restore_result
from im2jax._src.conv.problem import Problem
from im2jax._src.conv.schedules.fft import Fft
from im2jax._src.conv.schedules.schedule import Split
from im2jax._src.conv.schedules.taps import Taps
from im2jax._src.planning import work
from im2jax._src.planning.work import Work
from im2jax._src.windows.geometry import Axis, Geometry, channels_last
from im2jax._src.windows.sizes import Size, ceil_div, is_static

# Each combination of runs is a convolution to compile. Without kernel dilation, three axes have 27.
_MAX_PARTS = 27


@dataclasses.dataclass(frozen=True)
class Phases(Split):
  name: ClassVar[str] = "phases"
  reason: ClassVar[str] = "plain convolutions skip the inserted zeros"

  @staticmethod
  def subproblems(problem: Problem) -> list[Problem] | None:
    geometry = problem.geometry
    if not geometry.is_transposed or not all(is_static(a.window, a.low) for a in geometry.axes):
      return None
    if math.prod(len(runs(axis)) for axis in geometry.axes) > _MAX_PARTS:
      return None
    return [problem.with_geometry(part) for part in _parts(geometry).values()]

  def workspace(self, problem: Problem) -> Size:
    """Includes the padded inputs of all the parts, which XLA makes before it runs the first."""
    parts = zip(self.parts, self.subproblems(problem) or (), strict=True)
    copies = sum(inner.padded_bytes for part, inner in parts if isinstance(part, Taps | Fft))
    return super().workspace(problem) + problem.oversized(copies)

  def work(self, problem: Problem) -> Work:
    yield from super().work(problem)
    geometry, size = problem.geometry, problem.result_bytes
    outputs = geometry.rows * geometry.groups * geometry.features
    yield from moves(problem, "", "*cgf", "n*gf")
    yield from work.copy(size, 2)
    yield work.UNROLLED, 4 * len(self.parts)
    yield work.movement("interleaved runs", outputs / geometry.features)
    yield work.movement("interleaved bytes past the cache", size * work.uncached(size))
    weights = math.prod(geometry.operand_shapes[1])
    yield from work.copy(weights * problem.numerics.operand.itemsize, len(geometry.axes) + 1)
    yield work.BUFFERS, weights * problem.numerics.operand.itemsize * len(geometry.axes)
    yield work.movement("picked weights", weights)

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    plain = {
      combination: functools.partial(schedule.run, problem.with_geometry(part))
      for schedule, (combination, part) in zip(
        self.parts, _parts(problem.geometry).items(), strict=True
      )
    }
    return _convolve(problem, plain, x, w)


@dataclasses.dataclass(frozen=True)
class Run:
  """Neighbouring phases of one axis that share a plain convolution."""

  axis: Axis  # Of that convolution. Its window is 0 if the phases meet only holes.
  phases: int
  first_tap: int  # Of the first phase. Each later phase starts one tap earlier.
  tap_step: int


def runs(axis: Axis) -> list[Run]:
  """The runs of an axis whose window and low padding are static."""
  holes = axis.input_dilation
  stride_gcd, dilation_gcd = math.gcd(holes, axis.stride), math.gcd(holes, axis.dilation)
  period, tap_step = holes // stride_gcd, holes // dilation_gcd
  inverse = pow(axis.dilation // dilation_gcd, -1, tap_step)
  if is_static(axis.output):
    period = max(1, min(period, axis.output))
  nothing, found = Axis(axis.size, 0), list[Run]()
  done = 0
  for phase in _phases_with_taps(axis, period):
    start = phase * axis.stride - axis.low
    first_tap = -(start // dilation_gcd) * inverse % tap_step
    window = 0 if start % dilation_gcd else max(0, ceil_div(axis.window - first_tap, tap_step))
    if window == 0:
      continue
    low = -((start + first_tap * axis.dilation) // holes)
    plain = Axis(axis.size, window, axis.stride // stride_gcd, axis.dilation // dilation_gcd, low)
    plain = plain.with_output(ceil_div(axis.output, period))
    if phase > done:
      found.append(Run(nothing, phase - done, 0, tap_step))
    if found and (found[-1].axis, found[-1].first_tap - found[-1].phases) == (plain, first_tap):
      found[-1] = dataclasses.replace(found[-1], phases=found[-1].phases + 1)
    else:
      found.append(Run(plain, 1, first_tap, tap_step))
    done = phase + 1
  return found + [Run(nothing, period - done, 0, tap_step)] * (done < period)


def _phases_with_taps(axis: Axis, period: int) -> Sequence[int]:
  """A superset of the phases in which some tap meets a pixel.

  Each tap does so in at most one phase, so most phases of a long period can be skipped.
  """
  if axis.window >= period:
    return range(period)
  divisor = math.gcd(axis.input_dilation, axis.stride)
  modulus = axis.input_dilation // divisor
  inverse = pow(axis.stride // divisor, -1, modulus)
  phases = {
    (axis.low - k * axis.dilation) // divisor * inverse % modulus for k in range(axis.window)
  }
  return sorted(phase for phase in phases if phase < period)


def _parts(geometry: Geometry) -> dict[tuple[Run, ...], Geometry]:
  """The plain convolution of each combination of runs that meets real input."""
  layout = channels_last(len(geometry.axes))._replace(lhs_spec=geometry.layout.lhs_spec)
  return {
    combination: dataclasses.replace(
      geometry,
      axes=tuple(run.axis for run in combination),
      features=geometry.features * math.prod(run.phases for run in combination),
      layout=layout,
    )
    for combination in itertools.product(*map(runs, geometry.axes))
    if all(run.axis.window for run in combination)
  }


def _convolve(
  problem: Problem,
  plain: Mapping[tuple[Run, ...], Callable[[jax.Array, jax.Array], jax.Array]],
  x: jax.Array,
  w: jax.Array,
) -> jax.Array:
  """Runs the `plain` convolution of each of `_parts(geometry)`, and interleaves the results."""
  geometry, dtype, rank = problem.geometry, problem.numerics.result, len(problem.geometry.axes)
  w = arrange_kernel(w, problem, "*cgf")
  all_runs = [runs(axis) for axis in geometry.axes]
  periods = [sum(run.phases for run in axis_runs) for axis_runs in all_runs]
  steps = [
    ceil_div(size, period) for size, period in zip(geometry.output_shape, periods, strict=True)
  ]

  def block(chosen: tuple[Run, ...]) -> jax.Array:
    """`[n, step 0, phase 0, step 1, phase 1, ..., g, f]`, for the runs that start with `chosen`."""
    if len(chosen) < rank:
      blocks = [block((*chosen, run)) for run in all_runs[len(chosen)]]
      return jnp.concatenate(blocks, axis=2 * len(chosen) + 2)
    phases = [run.phases for run in chosen]
    shape = (geometry.batch, *steps, geometry.groups, *phases, geometry.features)
    y = plain[chosen](x, _kernel(w, chosen)) if chosen in plain else jnp.zeros(shape, dtype)
    pairs = _interleave(range(1, rank + 1), range(rank + 2, 2 * rank + 2))
    return y.astype(dtype).reshape(shape).transpose(0, *pairs, rank + 1, 2 * rank + 2)

  sizes = [step * period for step, period in zip(steps, periods, strict=True)]
  y = problem.unfused(lambda: block(())).reshape(
    geometry.batch, *sizes, geometry.groups * geometry.features
  )
  for axis, size in enumerate(geometry.output_shape, 1):
    y = lax.slice_in_dim(y, 0, size, axis=axis)
  return restore_result(y, problem, "n*gf")


def _kernel(w: jax.Array, chosen: Sequence[Run]) -> jax.Array:
  """The taps of each phase, from `[*window, c, g, f]` to `[*taps, c, g * phases * f]`."""
  rank = len(chosen)
  for axis, run in reversed(list(enumerate(chosen))):
    shape = (run.axis.window, run.phases)
    tap, phase = (lax.broadcasted_iota(np.uint32, shape, i) for i in (0, 1))
    w = jnp.take(w, run.first_tap + tap * run.tap_step - phase, axis=axis, mode="clip")
  taps, phases = range(0, 2 * rank, 2), range(1, 2 * rank, 2)
  w = w.transpose(*taps, 2 * rank, 2 * rank + 1, *phases, 2 * rank + 2)
  return w.reshape(*w.shape[: rank + 1], math.prod(w.shape[rank + 1 :]))


def _interleave(these: Sequence[Size], those: Sequence[Size]) -> list[Size]:
  return [item for pair in zip(these, those, strict=True) for item in pair]
