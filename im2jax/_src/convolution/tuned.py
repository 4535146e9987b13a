"""`strategy="tuned"`: lets a measurement choose between the heuristic's plan and its rivals."""

import math

from im2jax._src.convolution import samples
from im2jax._src.convolution.heuristics import fast_math, shortlist
from im2jax._src.convolution.problem import Problem
from im2jax._src.convolution.schedules.schedule import Schedule
from im2jax._src.convolution.schedules.taps import Taps
from im2jax._src.convolution.schedules.xla import Xla
from im2jax._src.plain_data import to_data
from im2jax._src.tuning import tuner
from im2jax._src.tuning.plan import Plan
from im2jax._src.tuning.task import HUGE, SYMBOLIC, TINY, Task

# With fewer operations a call's overhead hides the differences.
_TINY_FLOPS = 2**18
# The most work and bytes of a sample: about a tenth of a second on two cores. An accelerator needs
# more to be kept busy.
_CPU_SAMPLE, _ACCELERATOR_SAMPLE = (2.0**33, 2**27), (2.0**39, 2**30)
# A problem that cannot shrink is still measured up to this many times those.
_STRETCH = 4
_PROBE_SHARE = 1 / 32


def choose(problem: Problem, default: Plan) -> Plan:
  return tuner.improve(default, problem.target.platform, lambda: _task(problem, default.schedule))


def _task(problem: Problem, default: Schedule) -> Task | str:
  geometry = problem.geometry
  if not problem.is_static:
    return SYMBOLIC
  if geometry.flops < _TINY_FLOPS:
    return TINY
  if default == Taps("gn*f"):  # Any other order would cost a copy that a trial does not make.
    return "vmap may want the result of each group whole, which timing it alone would not show"
  max_work, max_bytes = _CPU_SAMPLE if problem.target.platform == "cpu" else _ACCELERATOR_SAMPLE
  # Only transforms race then, whose time does not follow the window. XLA's could take minutes.
  only_transforms = problem.fast_math and fast_math.fft_is_far_ahead(problem)
  max_work = math.inf if only_transforms else max_work
  small = samples.shrunk(problem, max_work, max_bytes)
  if samples.work(small) > _STRETCH * max_work or small.data_bytes > _STRETCH * max_bytes:
    return HUGE
  probe = samples.shrunk(small, samples.work(small) * _PROBE_SHARE, max_bytes)
  rivals = [rival for rival in shortlist.rivals(small, problem) if rival != default]
  return Task(
    label=" by ".join("x".join(map(str, shape)) for shape in geometry.operand_shapes),
    key={"convolution": to_data(problem)},
    candidates=[default, *rivals],
    baseline=None if only_transforms else Xla(),
    sample=samples.sample_of(small, problem),
    probe=samples.sample_of(probe, problem),
    risky={Xla(), *filter(shortlist.uses_xla, rivals)},
    max_temporary_bytes=min(problem.max_column_bytes, _STRETCH * max_bytes) + 3 * small.data_bytes,
  )
