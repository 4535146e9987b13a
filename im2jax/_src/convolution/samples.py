"""Shrinks a problem to one like it that is quick to measure."""

import dataclasses
import functools

import jax

from im2jax._src.convolution.heuristics.common import suits_exchange
from im2jax._src.convolution.problem import Problem
from im2jax._src.convolution.schedules.schedule import Schedule
from im2jax._src.tuning.task import Sample
from im2jax._src.windows.geometry import Geometry

# Shorter axes than this would be mostly border, and too short for vectors.
_SHORT_AXIS = 16


def work(problem: Problem) -> int:
  """Multiply-adds, where a group with few features counts as 16: it takes about as long."""
  geometry = problem.geometry
  return geometry.flops // 2 // geometry.features * max(geometry.features, 16)


def shrunk(problem: Problem, max_work: float, max_bytes: float) -> Problem:
  """The problem with fewer images, pixels and groups, until it fits or no more can go."""
  exchanges = suits_exchange(problem)
  while work(problem) > max_work or problem.data_bytes > max_bytes:
    smaller = _halved(problem.exchanged() if exchanges else problem)
    if smaller is None:
      break
    problem = problem.with_geometry(smaller.exchanged() if exchanges else smaller)
  return problem


def sample_of(small: Problem, whole: Problem) -> Sample:
  dtype = small.numerics.operand
  operands = [jax.ShapeDtypeStruct(shape, dtype) for shape in small.geometry.operand_shapes]
  return Sample(operands, functools.partial(_run, small), work(small) / work(whole))


def _run(problem: Problem, schedule: Schedule, x: jax.Array, w: jax.Array) -> jax.Array:
  return schedule.run(problem, x, w).astype(problem.numerics.result)


def _halved(problem: Problem) -> Geometry | None:
  geometry, axes = problem.geometry, list(problem.geometry.axes)
  if geometry.batch > problem.shards:
    return dataclasses.replace(
      geometry, batch=geometry.batch // problem.shards // 2 * problem.shards
    )
  if max(geometry.output_shape, default=0) > _SHORT_AXIS:
    longest = geometry.output_shape.index(max(geometry.output_shape))
    axes[longest] = axes[longest].halved()
    return dataclasses.replace(geometry, axes=tuple(axes))
  if geometry.groups > _SHORT_AXIS:
    return dataclasses.replace(geometry, groups=geometry.groups // 2)
  return None
