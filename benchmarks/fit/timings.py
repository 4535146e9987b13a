"""Times the candidates of random problems, and keeps the timings.

There is one file for each processor and JAX, `<processor>-<jax>.jsonl.gz`. Each line is a `Timing`,
with the fields of `_LINE`.
"""

from collections.abc import Iterator, Sequence
import concurrent.futures
import dataclasses
import functools
import gzip
import json
import pathlib
import random
import re
import statistics
import subprocess
import time
from typing import Any

import jax
from jax import lax
import numpy as np

from im2jax._src import target
from im2jax._src.conv import planning
from im2jax._src.conv.problem import STORED_FLAGS, STORED_SIZES, Numerics
from im2jax._src.conv.problem import Problem as Convolution
from im2jax._src.planning import cost, formats, planner
from im2jax._src.planning.plan import Catalog
from im2jax._src.pool import problem, schedules
from im2jax._src.pool.problem import Problem as Pool
from im2jax._src.target import Target
from im2jax._src.windows.geometry import Geometry, Windows

FOLDER = pathlib.Path(__file__).with_name("timings")
JAX = ".".join(map(str, jax.__version_info__[:3]))

_CATALOGS = {Convolution: planning.CATALOG, Pool: schedules.CATALOG}
_LINE = dict.fromkeys(("index", "problem", "schedule", "seconds", "cores"), formats.REQUIRED)
_LINE |= dict(commit="", instructions=())
# A candidate is timed unless the model says that it takes this long.
_MAX_SECONDS = 0.4
# (seconds, multiple of the fastest time). A candidate gets another turn for each pair whose limits
# it is under.
_MORE_TURNS = ((0.06, 100), (0.02, 30), (0.004, 3))


@dataclasses.dataclass(frozen=True)
class Timing:
  """One measurement. `index` numbers the problem in its draw, and `commit` is the timed code's."""

  index: int
  problem: Any
  schedule: Any
  seconds: float
  cores: int
  commit: str = ""
  instructions: tuple[str, ...] = ()
  processor: str = ""
  jax: str = JAX

  @property
  def catalog(self) -> Catalog:
    return _CATALOGS[type(self.problem)]

  @property
  def platform(self) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """Its class of instructions and its JAX version. Each such pair has its own coefficients."""
    return self.instructions, tuple(map(int, self.jax.split(".")))

  def written(self) -> dict[str, Any]:
    timed = self.problem.written(), formats.written_schedule(self.catalog.kinds, self.schedule)
    figures = self.seconds, self.cores, self.commit, self.instructions
    return formats.written(_LINE, self.index, *timed, *figures)

  @functools.cached_property
  def as_timed(self) -> Any:
    """The problem, on the machine that it was timed on."""
    timed_on = target.Machine(self.cores, True, True, *self.platform)
    return cost.assuming(self.problem, timed_on)


def path_in(folder: pathlib.Path) -> pathlib.Path:
  """The file of this processor and JAX."""
  return (
    folder / f"{re.sub(r'[^a-z0-9]+', '_', target.processor().lower()).strip('_')}-{JAX}.jsonl.gz"
  )


def load(path: pathlib.Path) -> list[Timing]:
  """The last timing of each candidate that is still legal."""
  found, (processor, version) = {}, path.name.removesuffix(".jsonl.gz").rsplit("-", 1)
  for entry in map(json.loads, _lines(path)):
    index, problem, schedule, seconds, cores, commit, instructions = formats.read(_LINE, entry)
    problem = _problem(json.dumps(problem))
    try:
      schedule = formats.read_schedule(_CATALOGS[type(problem)].kinds, schedule)
    except KeyError:  # The schedule has been deleted.
      continue
    found[problem, schedule, cores] = Timing(
      index, problem, schedule, seconds, cores, commit, tuple(instructions), processor, version
    )
  return [timing for timing in found.values() if timing.schedule.supports(timing.as_timed)]


def load_all(folder: pathlib.Path) -> list[Timing]:
  return [timing for path in sorted(folder.glob("*.jsonl.gz")) for timing in load(path)]


def append(path: pathlib.Path, timings: Sequence[Timing]) -> None:
  """Adds timings to a file atomically, so that a run may be stopped at any time."""
  lines = [*_lines(path), *(json.dumps(timing.written()) for timing in timings)]
  path.parent.mkdir(parents=True, exist_ok=True)
  draft = path.with_suffix(".draft")
  draft.write_bytes(gzip.compress("".join(f"{line}\n" for line in lines).encode(), mtime=0))
  draft.replace(path)


def _lines(path: pathlib.Path) -> list[str]:
  return gzip.decompress(path.read_bytes()).decode().splitlines() if path.exists() else []


@functools.cache
def _commit() -> str:
  command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
  return subprocess.run(command, cwd=FOLDER.parent, capture_output=True, text=True).stdout.strip()


def uses(schedule: Any, name: str) -> bool:
  return schedule.name.startswith(name) or any(
    uses(part, name) for part in getattr(schedule, "parts", ())
  )


def worth_timing(problem: Any, index: int, only: str = "") -> list[Any]:
  """The schedules to time: the model's best, the best of other kinds, one at random, and XLA's.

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
    turns = [[_turn(executable, operands)] for executable in executables]
    # Later turns meet other noise, and a heap that has stopped growing.
    for limit, of_the_best in _MORE_TURNS:
      for executable, seconds in zip(executables, turns, strict=True):
        if min(seconds) < min(limit, of_the_best * min(map(min, turns))):
          seconds.append(_turn(executable, operands))
  for schedule, seconds in zip(schedules, turns, strict=True):
    least, here = float(f"{min(seconds):.3g}"), target.this_machine()
    yield Timing(index, problem, schedule, least, here.cores, _commit(), here.instructions)


def _turn(executable: Any, operands: Sequence[jax.Array]) -> float:
  calls: list[float] = []
  # Two calls unless one is very long, since a garbage collection may fall into the first.
  while len(calls) < 12 and sum(calls) < (0.04 if len(calls) < 2 else 0.004):
    start = time.perf_counter()
    executable(*operands).block_until_ready()
    calls.append(time.perf_counter() - start)
  return statistics.median(calls[1:] or calls)  # The first pays for cold caches.


@functools.cache
def _problem(text: str) -> Any:
  data, cpu = json.loads(text), Target("cpu")
  if "reducer" in data:
    windows, dtypes = Windows(formats.read_axes(data["windows"]["axes"])), data["dtypes"]
    flags = formats.read(problem.STORED_FLAGS, data)
    return Pool(data["operation"], data["reducer"], windows, (*map(np.dtype, dtypes),), cpu, *flags)
  sizes, types = data["geometry"], data["numerics"]
  layout = lax.ConvDimensionNumbers(*map(tuple, sizes["layout"]))
  hints, in_network, is_constant, fast_math, onednn = formats.read(STORED_FLAGS, data)
  return Convolution(
    Geometry(formats.read_axes(sizes["axes"]), *formats.read(STORED_SIZES, sizes), layout),
    Numerics.of(types["operand"], types["result"], None, "cpu"),
    cpu,
    data["max_column_bytes"],
    allows_hints=hints,
    in_network=in_network,
    has_constant_kernel=is_constant,
    fast_math=fast_math,
    onednn=tuple(onednn),
  )
