"""Times random problems on this machine, and then solves for the cost model's coefficients."""

import collections
from collections.abc import Iterator, Sequence
import ctypes
import itertools
import pathlib
import platform
from typing import Any

from absl import app, flags
import jax
import tqdm

from benchmarks.fit import draws, solve, timings
from im2jax._src import target
from im2jax._src.planning import cost

_PROBLEMS = flags.DEFINE_integer("problems", 1500, "How many problems to draw.", lower_bound=0)
_DOUBTFUL = flags.DEFINE_integer("doubtful", 0, "No longer needed, and ignored.", lower_bound=0)
_SEED = flags.DEFINE_integer("seed", 0, "The seed of the draw.")
_ONLY = flags.DEFINE_string("only", "", "Time only the schedules whose name starts so.")
_BLEND = flags.DEFINE_integer("blend", 0, "No longer needed, and ignored.", lower_bound=0)
_FOLDER = flags.DEFINE_string("timings", str(timings.FOLDER), "Where timings are kept.")
_OUTPUT = flags.DEFINE_string(
  "output", str(cost.COEFFICIENTS), "The file of coefficients to update."
)

# Timings are saved after each batch of this many problems.
_BATCH = 10


def _random_jobs(timed: Sequence[timings.Timing]) -> Iterator[tuple[Any, int, list[Any]]]:
  """The problem, its index and the schedules, for each that is not timed yet."""
  done = {timing.problem for timing in timed if timings.uses(timing.schedule, _ONLY.value)}
  for index in range(_PROBLEMS.value):
    if (problem := draws.problem(_SEED.value, index, _ONLY.value)) not in done:
      yield problem, index, timings.worth_timing(problem, index, _ONLY.value)


def _untimed_choices(timed: Sequence[timings.Timing]) -> Iterator[tuple[Any, int, list[Any]]]:
  """Jobs for the present model's choices that have no timing yet, each with its fastest rival."""
  rivals = collections.defaultdict(list)
  for timing in sorted(timed, key=lambda timing: timing.seconds) if _PROBLEMS.value else ():
    rivals[timing.problem].append(timing)
  for problem, (fastest, *others) in rivals.items():
    choice = timings.worth_timing(problem, fastest.index)[:1]
    if {*choice} - {timing.schedule for timing in (fastest, *others)}:
      yield problem, fastest.index, [*choice, fastest.schedule]


def _steady_malloc() -> None:
  """Fixes glibc's malloc thresholds, or calls would pay for fresh pages at random."""
  if platform.libc_ver()[0] == "glibc":
    top_pad, mmap_threshold = -2, -3
    ctypes.CDLL(None).mallopt(top_pad, 2**28)
    ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def _measure(path: pathlib.Path) -> None:
  _steady_malloc()
  for jobs in (_random_jobs, _untimed_choices):
    timed = [timing for timing in timings.load(path) if timing.cores == target.this_machine().cores]
    waiting = iter(tqdm.tqdm(jobs(timed), disable=None))
    while batch := [*itertools.islice(waiting, _BATCH)]:
      timings.append(path, [timing for job in batch for timing in timings.measure(*job)])
      jax.clear_caches()


def main(argv: Sequence[str]) -> None:
  if argv[1:]:
    raise app.UsageError(f"Unknown arguments: {' '.join(argv[1:])}")
  if _BLEND.value:
    print("--blend is no longer needed: the timings of every processor in the folder are fitted.")
  if _DOUBTFUL.value:
    print("--doubtful is no longer needed: a term that few timings have keeps a typical cost.")
  folder, only = pathlib.Path(_FOLDER.value), _ONLY.value
  _measure(timings.path_in(folder))
  timed = timings.load_all(folder)
  if not any(timings.uses(timing.schedule, only) for timing in timed):
    raise app.UsageError(f"No problem has a schedule called {only!r}." if only else "No timings.")
  print(solve.update(pathlib.Path(_OUTPUT.value), timed))


if __name__ == "__main__":
  app.run(main)
