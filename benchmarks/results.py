"""Measurements, and the JSON files that hold them."""

from collections.abc import Mapping
import dataclasses
import json
import pathlib

from benchmarks.timing import Contender

RECORDED = pathlib.Path(__file__).with_name("results.json")
"""The runs that the docs show."""


@dataclasses.dataclass(frozen=True)
class Result:
  """One case's measurements, each by contender."""

  name: str
  kind: str
  seconds: dict[str, float]
  compile_seconds: dict[str, float]
  temporary_bytes: dict[str, int]
  schedules: str = ""  # Those that "auto" gives a layer or a pool.

  def speedup(self, contender: str, baseline: str) -> float | None:
    if {contender, baseline} <= self.seconds.keys():
      return self.seconds[baseline] / self.seconds[contender]
    return None


@dataclasses.dataclass(frozen=True)
class Run:
  machine: str
  suites: dict[str, list[Result]]


def load(path: pathlib.Path) -> dict[str, Run]:
  return {
    name: Run(run["machine"], {s: [Result(**r) for r in rs] for s, rs in run["suites"].items()})
    for name, run in json.loads(path.read_text()).items()
  }


def save(runs: Mapping[str, Run], path: pathlib.Path) -> None:
  """Writes four digits of each number, and a line for each case."""
  text = json.dumps(runs, default=dataclasses.asdict)
  text = json.dumps(json.loads(text, parse_float=lambda number: float(f"{float(number):.4g}")))
  path.write_text(text.replace('{"name"', '\n{"name"').replace(" \n", "\n") + "\n")


def record(name: str, run: Run) -> None:
  """Keeps a run for the docs. Suites that it lacks stay, if they are from the same machine."""
  runs = load(RECORDED)
  earlier = runs[name].suites if name in runs and runs[name].machine == run.machine else {}
  save(runs | {name: Run(run.machine, earlier | run.suites)}, RECORDED)


def timed(
  name: str, kind: str, contenders: Mapping[str, Contender], seconds: dict[str, float]
) -> Result:
  ours = {name: c for name, c in contenders.items() if c.compile_seconds is not None}
  compile_seconds = {name: c.compile_seconds for name, c in ours.items()}
  return Result(
    name, kind, seconds, compile_seconds, {n: c.temporary_bytes or 0 for n, c in ours.items()}
  )
