"""The cost model: seconds on a CPU, as the sum of a schedule's terms times fitted coefficients."""

import collections
from collections.abc import Mapping, Sequence
import dataclasses
import functools
import importlib.resources
import json
import math
from typing import Any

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
  machine, timed_cores = problem.target.machine, fitted(problem.target.machine)["cores"]
  if machine.cores <= timed_cores:
    return _estimate(schedule, problem)
  fewer = assuming(problem, dataclasses.replace(machine, cores=timed_cores))
  return math.sqrt(_estimate(schedule, problem) * _estimate(schedule, fewer))


def assuming(problem: Any, machine: Machine) -> Any:
  return dataclasses.replace(problem, target=dataclasses.replace(problem.target, assumed=machine))


def _estimate(schedule: Schedule, problem: Problem) -> float:
  # A new term has no coefficient until it has been timed.
  known = fitted(problem.target.machine)["seconds"]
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
    shares = work.INSTRUCTION_SHARES.get(instruction, {})
    for name in amounts.keys() & shares:
      amounts[name] *= shares[name]
  return amounts


def margin(machine: Machine) -> float:
  """The factor by which a schedule's estimate must beat XLA's."""
  found = fitted(machine)
  return found["margin"] if machine.is_timed or found["instructions"] else _UNTIMED_MARGIN


@functools.cache
def fitted(machine: Machine) -> Mapping[str, Any]:
  """The coefficients for a machine: each term's `seconds`, and the `margin` to beat XLA by."""
  found = set_for(json.loads(COEFFICIENTS.read_bytes()), machine)
  return {**found, "seconds": {**found["seconds"], work.UNROLLED: _UNROLLED_SECONDS}}


def set_for(sets: Sequence[Any], machine: Machine) -> Any:
  """The set for a machine's class of instructions, or else for AVX2 alone.

  Among those it is the one for the newest JAX up to the machine's, or else for the oldest.
  """
  own = [found for found in sets if tuple(found["instructions"]) == machine.instructions]
  plain = [found for found in sets if not found["instructions"]]
  for options in (own, plain):
    if earlier := [found for found in options if tuple(found["jax"]) <= machine.jax_version]:
      return max(earlier, key=lambda found: found["jax"])
  return min(plain, key=lambda found: found["jax"])
