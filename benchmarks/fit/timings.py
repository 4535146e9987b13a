"""Times the candidates of random problems. Each is one line of a file, so a run can be resumed."""

from collections.abc import Iterator, Sequence
import concurrent.futures
import dataclasses
import functools
import json
import pathlib
import random
import statistics
import time
from typing import Any

import jax
from jax import lax
import numpy as np

from im2jax._src.ops.convolution import planning as convolutions
from im2jax._src.ops.convolution.numerics import Numerics
from im2jax._src.ops.convolution.problem import Problem as Convolution
from im2jax._src.ops.pooling import planning as pools
from im2jax._src.ops.pooling.problem import Problem as Pool
from im2jax._src.plain_data import from_data, to_data
from im2jax._src.planning import cost, planner, work
from im2jax._src.planning.plan import Catalog
from im2jax._src.target import Target
from im2jax._src.windows.geometry import Axis, Geometry, Windows

_CATALOGS = {Convolution: convolutions.CATALOG, Pool: pools.CATALOG}
# A candidate is timed unless the model says that it takes this long.
_MAX_SECONDS = 0.4


@dataclasses.dataclass(frozen=True)
class Timing:
  index: int  # Negative for an estimate that stands in for a timing.
  problem: Any
  schedule: Any
  seconds: float

  @property
  def catalog(self) -> Catalog:
    return _CATALOGS[type(self.problem)]


def load(path: pathlib.Path) -> list[Timing]:
  """The last timing of each candidate that is still legal. A line that was cut off is skipped."""
  found = {}
  for line in path.read_text().splitlines() if path.exists() else ():
    try:
      entry = json.loads(line)
    except json.JSONDecodeError:
      continue
    problem = _problem(entry["problem"])
    schedule = from_data(entry["schedule"], _CATALOGS[type(problem)].kinds)
    if schedule.supports(problem):
      found[problem, schedule] = Timing(entry["index"], problem, schedule, entry["seconds"])
  return [*found.values()]


def append(path: pathlib.Path, timings: Sequence[Timing]) -> None:
  path.parent.mkdir(parents=True, exist_ok=True)
  with path.open("a") as file:
    file.write("".join(f"\n{json.dumps(to_data(timing))}" for timing in timings))


def uses(schedule: Any, name: str) -> bool:
  return schedule.name.startswith(name) or any(
    uses(part, name) for part in getattr(schedule, "parts", ())
  )


def worth_timing(problem: Any, index: int, only: str | None) -> list[Any]:
  """The model's best, the best of other kinds, one at random, and XLA's.

  With `only`, the best two of that kind, and as a yardstick the best two of the others.
  """
  catalog = _CATALOGS[type(problem)]
  plans = [p for p in planner.ranked(catalog, problem, True) if p.seconds is not None]
  bearable = [plan.schedule for plan in plans if plan.seconds < _MAX_SECONDS]
  if only:
    wanted = [schedule for schedule in bearable if uses(schedule, only)][:2]
    return wanted and wanted + [schedule for schedule in bearable if not uses(schedule, only)][:2]
  close = [plan.schedule for plan in plans if plan.seconds <= 4 * plans[0].seconds]
  kinds = {(s.name, getattr(s, "order", "")): s for s in reversed(close)}
  others = sorted(kinds.values(), key=close.index)[:4]
  lucky = random.Random(index).sample(bearable, min(1, len(bearable)))
  chosen = [*close[:3], *others, *lucky, catalog.xla]
  return [schedule for schedule in dict.fromkeys(chosen) if schedule in bearable]


def measure(problem: Any, index: int, schedules: Sequence[Any]) -> Iterator[Timing]:
  catalog, x64 = _CATALOGS[type(problem)], problem.operand_types[0].dtype == np.float64
  values = np.random.default_rng(0).integers(-3, 4, 2**16 + 3)

  def compiled(schedule: Any) -> Any:
    with jax.enable_x64(x64):
      return jax.jit(functools.partial(catalog.run, problem, schedule)).lower(*operands).compile()

  with jax.enable_x64(x64), concurrent.futures.ThreadPoolExecutor() as threads:
    types = problem.operand_types
    operands = [jax.device_put(np.resize(values.astype(t.dtype), t.shape)) for t in types]
    executables = [*threads.map(compiled, schedules)]
    first = [_turn(executable, operands) for executable in executables]
    for schedule, executable, seconds in zip(schedules, executables, first, strict=True):
      if seconds < max(0.03, min(0.15, 3 * min(first))):  # A second turn, in case of noise.
        seconds = min(seconds, _turn(executable, operands))
      yield Timing(index, problem, schedule, seconds)


def estimate(problem: Any, index: int) -> Iterator[Timing]:
  """What the present coefficients say that `measure` would give."""
  known = {**cost.fitted()["seconds"], work.UNROLLED: 0}
  for schedule in worth_timing(problem, index, None):
    terms = cost.terms(schedule, problem).items()
    yield Timing(index, problem, schedule, sum(n * known.get(name, 0) for name, n in terms))


def _turn(executable: Any, operands: Sequence[jax.Array]) -> float:
  calls: list[float] = []
  # Two calls unless one is very long, since a garbage collection may fall into the first.
  while len(calls) < 12 and sum(calls) < (_MAX_SECONDS if len(calls) < 2 else 0.006):
    start = time.perf_counter()
    executable(*operands).block_until_ready()
    calls.append(time.perf_counter() - start)
  return statistics.median(calls[1:] or calls)  # The first pays for cold caches.


def _problem(data: dict[str, Any]) -> Any:
  def axes(windows: dict[str, Any]) -> tuple[Axis, ...]:
    return tuple(Axis(**axis) for axis in windows["axes"])

  if "reducer" in data:
    parts = dict(windows=Windows(axes(data["windows"])), dtypes=(*map(np.dtype, data["dtypes"]),))
    return Pool(**data | parts | {"target": Target("cpu")})
  geometry, types = data["geometry"], data["numerics"]
  layout = lax.ConvDimensionNumbers(*map(tuple, geometry["layout"]))
  parts = dict(
    geometry=Geometry(**geometry | {"axes": axes(geometry), "layout": layout}),
    numerics=Numerics.of(types["operand"], types["result"], None, "cpu"),
    onednn=tuple(data.get("onednn", ())),
  )
  return Convolution(**data | parts | {"target": Target("cpu")})
