"""The cost model: seconds on a CPU, as the sum of a schedule's terms times fitted coefficients."""

import collections
from collections.abc import Mapping
import dataclasses
import functools
import importlib.resources
import json
import math
from typing import Any

import jax

from im2jax._src.planning import work
from im2jax._src.planning.plan import Problem, Schedule
from im2jax._src.planning.terms import TERMS
from im2jax._src.target import Machine

COEFFICIENTS = importlib.resources.files(__package__) / "coefficients.json"

# An unrolled term takes about 5 ms to compile, and a program is taken to run 10,000 times.
_UNROLLED_SECONDS = 5e-3 / 10_000
# On a family of processors with no timings, estimates are taken to be off by up to this factor.
_UNTIMED_MARGIN = 2.0


def seconds(schedule: Schedule, problem: Problem) -> float:
  """The estimated time of a schedule on a CPU.

  On more cores than were timed, it is the geometric mean of the estimates for the timed and the
  actual number. Threads seldom scale perfectly, so a schedule that relies on many is a risk.
  """
  machine, timed_cores = problem.target.machine, fitted()["cores"]
  if machine.cores <= timed_cores:
    return _estimate(schedule, problem)
  fewer = assuming(problem, dataclasses.replace(machine, cores=timed_cores))
  return math.sqrt(_estimate(schedule, problem) * _estimate(schedule, fewer))


def assuming(problem: Any, machine: Machine) -> Any:
  return dataclasses.replace(problem, target=dataclasses.replace(problem.target, assumed=machine))


def _estimate(schedule: Schedule, problem: Problem) -> float:
  known = fitted()["seconds"]  # A new term has no coefficient until it has been timed.
  return sum(amount * known.get(name, 0) for name, amount in terms(schedule, problem).items())


def terms(schedule: Schedule, problem: Problem) -> Mapping[str, float]:
  """The amount of each term, divided by the number of threads that share it."""
  amounts, machine = collections.defaultdict[str, float](float), problem.target.machine

  def add(terms: work.Work) -> None:
    for name, amount, threads in (work.Term(*term) for term in terms):
      if name not in TERMS and name != work.UNROLLED:
        raise KeyError(f"{schedule} has the term {name!r}, which planning/terms.py does not list.")
      amounts[name] += amount / threads(machine.cores)

  add(schedule.work(problem))
  add(work.call(problem, amounts[work.BUFFERS]))
  for instruction in machine.instructions:
    for name in amounts.keys() & work.INSTRUCTION_SHARES[instruction]:
      amounts[name] *= work.INSTRUCTION_SHARES[instruction][name]
  return amounts


def margin(machine: Machine) -> float:
  """The factor by which a schedule's estimate must beat XLA's."""
  return fitted()["margin"] if machine.is_timed else _UNTIMED_MARGIN


@functools.cache
def fitted() -> Mapping[str, Any]:
  """The coefficients for this JAX: each term's `seconds`, and the `margin` to beat XLA by."""
  found = set_for(json.loads(COEFFICIENTS.read_bytes()), jax.__version_info__)
  return {**found, "seconds": {**found["seconds"], work.UNROLLED: _UNROLLED_SECONDS}}


def set_for(sets: Mapping[str, Any], version: tuple[int, ...]) -> Any:
  """The coefficients of the newest JAX in `sets` up to `version`, or else those of the oldest."""
  names = sorted(sets, key=parsed)
  return sets[[names[0], *(name for name in names if parsed(name) <= version)][-1]]


def parsed(version: str) -> tuple[int, ...]:
  return tuple(map(int, version.split(".")))
