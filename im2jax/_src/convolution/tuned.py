"""`strategy="tuned"`: lets a measurement choose between the heuristic's plan and its rivals."""

import dataclasses

from im2jax._src.convolution import samples
from im2jax._src.convolution.heuristics import shortlist
from im2jax._src.convolution.plan import Plan
from im2jax._src.convolution.problem import Problem
from im2jax._src.convolution.schedules.schedule import Schedule
from im2jax._src.convolution.schedules.xla import Xla
from im2jax._src.plain_data import to_data
from im2jax._src.tuning import devices, tuner
from im2jax._src.tuning.task import Task

# With fewer operations a call's overhead hides the differences.
_TINY_FLOPS = 2**18
# The most work and bytes of a sample: about a tenth of a second on two cores. An accelerator needs
# more to be kept busy.
_CPU_SAMPLE, _ACCELERATOR_SAMPLE = (2**33, 2**27), (2**39, 2**30)
# A problem that cannot shrink is still measured up to this many times those.
_STRETCH = 4
_PROBE_SHARE = 1 / 32


def choose(problem: Problem, default: Plan) -> Plan:
  def unmeasured(why: str) -> Plan:
    return dataclasses.replace(default, reason=f'as "auto", because {why}: {default.reason}')

  if not problem.is_static:
    return unmeasured("symbolic sizes cannot be measured")
  if obstacle := devices.obstacle(problem.target.platform):
    return unmeasured(obstacle)
  if problem.geometry.flops < _TINY_FLOPS:
    return unmeasured("it is too small to measure")
  if (task := _task(problem, default.schedule)) is None:
    return unmeasured("it is too large to measure")
  outcome = tuner.tune(task, problem.target.platform)
  if outcome.milliseconds is None:
    return unmeasured("it did not run when it was to be measured")
  kept = outcome.winner == default.schedule
  reason = "no rival was measured to be faster" if kept else "it was measured to be the fastest"
  if task.sample.share < 1:
    reason += ", on a sample from which the times are scaled"
  return Plan(outcome.winner, reason, outcome.milliseconds, outcome.baseline_milliseconds)


def _task(problem: Problem, default: Schedule) -> Task | None:
  geometry = problem.geometry
  max_work, max_bytes = _CPU_SAMPLE if problem.target.platform == "cpu" else _ACCELERATOR_SAMPLE
  small = samples.shrunk(problem, max_work, max_bytes)
  if samples.work(small) > _STRETCH * max_work or small.data_bytes > _STRETCH * max_bytes:
    return None
  probe = samples.shrunk(small, samples.work(small) * _PROBE_SHARE, max_bytes)
  rivals = [rival for rival in shortlist.rivals(small, problem) if rival != default]
  return Task(
    label=" by ".join("x".join(map(str, shape)) for shape in geometry.operand_shapes),
    key={"convolution": to_data(problem)},
    candidates=[default, *rivals],
    baseline=Xla(),
    sample=samples.sample_of(small, problem),
    probe=samples.sample_of(probe, problem),
    risky={Xla(), *filter(shortlist.uses_xla, rivals)},
    max_temporary_bytes=min(problem.max_column_bytes, _STRETCH * max_bytes) + 3 * small.data_bytes,
  )
