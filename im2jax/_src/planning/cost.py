"""The cost model: seconds on a CPU, as the sum of a schedule's terms times fitted coefficients."""

import collections
from collections.abc import Mapping
import functools
import importlib.resources
import json
from typing import Any

import jax

from im2jax._src.planning import work
from im2jax._src.planning.plan import Problem, Schedule

COEFFICIENTS = importlib.resources.files(__package__) / "coefficients.json"

# An unrolled term takes about 5 ms to compile, and a program is taken to run 10,000 times.
_UNROLLED_SECONDS = 5e-3 / 10_000


def seconds(schedule: Schedule, problem: Problem) -> float:
  coefficients = fitted()["seconds"]
  return sum(
    amount * coefficients.get(name, 0) for name, amount in terms(schedule, problem).items()
  )


def terms(schedule: Schedule, problem: Problem) -> Mapping[str, float]:
  amounts = collections.defaultdict[str, float](float)
  for name, amount in (
    *work.call(problem.data_bytes, problem.result_bytes),
    *schedule.work(problem),
  ):
    amounts[name] += amount
  return amounts


@functools.cache
def fitted() -> Mapping[str, Any]:
  """The set for this JAX: `seconds` for each term, and the `margin` by which XLA must be beaten."""
  sets = json.loads(COEFFICIENTS.read_bytes())
  found = sets[version_in(sets)]
  return {**found, "seconds": {**found["seconds"], work.UNROLLED: _UNROLLED_SECONDS}}


def version_in(sets: Mapping[str, Any]) -> str:
  """Each set holds from the JAX version that names it up to the next set's."""

  def parsed(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))

  versions = sorted(sets, key=parsed)
  return [versions[0], *(v for v in versions if parsed(v) <= jax.__version_info__)][-1]
