"""Times random problems, fits the cost model, reports its error, and writes its coefficients."""

from collections.abc import Iterator, Sequence
import itertools
import json
import pathlib
import re
from typing import Any

from absl import app, flags
import jax
import numpy as np
import tqdm

from benchmarks import machine
from benchmarks.fit import draws, exploration, regression, timings
from im2jax._src.planning import cost, work

_PROBLEMS = flags.DEFINE_integer("problems", 1500, "How many problems to draw.", lower_bound=0)
_DOUBTFUL = flags.DEFINE_integer(
  "doubtful",
  500,
  "How many more problems to time, picked from a larger draw where the model is least sure.",
  lower_bound=0,
)
_SEED = flags.DEFINE_integer("seed", 0, "The seed of the draw.")
_ONLY = flags.DEFINE_string("only", None, "Fit only the schedules whose name starts so.")
_BLEND = flags.DEFINE_integer(
  "blend",
  0,
  "How many more problems get the present estimates in place of timings. With them the fit also "
  "suits the processors that it was made on before.",
  lower_bound=0,
)
_FOLDER = flags.DEFINE_string("timings", "build/fit", "Where timings are kept, to resume from.")
_OUTPUT = flags.DEFINE_string(
  "output", str(cost.COEFFICIENTS), "The file of coefficients to update."
)


# The doubtful problems have indices from here on, and each is the pick of this many.
_FIRST_DOUBTFUL, _DRAWS_PER_PICK = 10**6, 10


def _random_jobs(timed: Sequence[timings.Timing]) -> Iterator[tuple[Any, int, list[Any]]]:
  """The problem, its index and the schedules, for each that is not timed yet."""
  for index in sorted({*range(_PROBLEMS.value)} - {timing.index for timing in timed}):
    problem = draws.problem(_SEED.value, index, _ONLY.value)
    yield problem, index, timings.worth_timing(problem, index, _ONLY.value)


def _doubtful_jobs(timed: Sequence[timings.Timing]) -> Iterator[tuple[Any, int, list[Any]]]:
  done = {timing.index for timing in timed if timing.index >= _FIRST_DOUBTFUL}
  if _ONLY.value or (count := _DOUBTFUL.value - len(done)) <= 0:
    return
  first = max(done, default=_FIRST_DOUBTFUL) + 1
  indices = range(first, first + _DRAWS_PER_PICK * count)
  estimates = [e for i in indices for e in timings.estimate(draws.problem(_SEED.value, i), i)]
  for picked in itertools.islice(exploration.most_doubtful(timed, estimates), count):
    yield picked[0].problem, picked[0].index, [estimate.schedule for estimate in picked]


def _timed(path: pathlib.Path) -> list[timings.Timing]:
  for jobs in (_random_jobs, _doubtful_jobs):
    for done, job in enumerate(tqdm.tqdm(jobs(timings.load(path)), disable=None)):
      timings.append(path, [*timings.measure(*job)])
      if done % 20 == 0:
        jax.clear_caches()
  return timings.load(path)


def _report(table: regression.Table, estimates: np.ndarray, margin: float) -> str:
  choices = regression.Choices.of(table, estimates, margin)
  errors = abs(np.log(estimates / table.seconds))
  names = np.array([f"{t.catalog.name}, {t.schedule.name}" for t in table.timings])
  rows = (
    f"{name:32}{np.sum(names == name):8}"
    + "".join(f"{np.exp(q):10.2f}" for q in np.quantile(errors[names == name], [0.5, 0.9]))
    for name in np.unique(names)
  )
  return "\n".join(
    [
      f"On {len(choices.over_best)} problems, each held out from the fit that judged it:",
      f"{'estimates are off by a factor of':32}{'timings':>8}{'median':>10}{'90%':>10}",
      *rows,
      f"The choice has {choices.over_best.mean():.3f} of the best timed speed, on average.",
      f"It is under 0.8 of XLA in {np.sum(choices.over_xla < 0.8)} of {len(choices.over_xla)}.",
      f"XLA's margin is {margin}.",
    ]
  )


def main(argv: Sequence[str]) -> None:
  if argv[1:]:
    raise app.UsageError(f"Unknown arguments: {' '.join(argv[1:])}")
  version, only = re.sub(r"[^\d.].*", "", jax.__version__).strip("."), _ONLY.value
  name = "-".join(filter(None, [f"jax{version}", f"seed{_SEED.value}", only]))
  if not (timed := _timed(pathlib.Path(_FOLDER.value, f"{name}.jsonl"))):
    raise app.UsageError(f"No problem has a schedule called {only!r}." if only else "No timings.")
  table, known, fixed = regression.Table.of(timed), cost.fitted(), {}
  source = f"{len(timed)} timings on {machine.processor()}"
  if only:
    table, fixed = regression.beside_known(table, only, known["seconds"])
  elif _BLEND.value:
    scaled = regression.at_speed_of(known["seconds"], table, table).timings
    # Each fifth index is from the general draw, which is what the present estimates know best.
    others = (timings.estimate(draws.problem(2**31, 5 * i), -1 - i) for i in range(_BLEND.value))
    table = regression.Table.of([*scaled, *itertools.chain(*others)])
    source = "; ".join(
      [source, *(s for s in known["source"].split("; ") if machine.processor() not in s)]
    )
  estimates, measured = regression.cross_validated(table, fixed), table.only(table.is_measured)
  margin = known["margin"] if only else regression.margin_of(measured, estimates)
  print(_report(measured, estimates, margin))

  output = pathlib.Path(_OUTPUT.value)
  sets = json.loads((output if output.exists() else cost.COEFFICIENTS).read_bytes())
  # A term that no timing has, such as those of oneDNN, keeps its coefficient.
  seconds = dict(sorted({**known["seconds"], **regression.fit(table, fixed)}.items()))
  seconds.pop(work.UNROLLED, None)
  if only:
    sets[cost.version_in(sets)]["seconds"] = seconds
  else:
    sets[version] = {"source": source, "margin": margin, "seconds": seconds}
  output.write_text(json.dumps(sets, indent=1) + "\n")
  print(f"Wrote {output}")


if __name__ == "__main__":
  app.run(main)
