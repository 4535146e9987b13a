"""Predicts the speed over lax on more cores than this machine has. It needs Linux and two cores.

Each of a program's operations is timed on one core, and divided by the threads that it would get.
A fusion's come from its partitions, in a compilation with `PJRT_NPROC`. A library call gets all the
cores, unless the cost model knows better. Memory is taken to keep up, so this is an upper bound.
"""

import collections
from collections.abc import Callable, Sequence
import concurrent.futures
import dataclasses
import math
import multiprocessing
import os
import pathlib
import re
import statistics
import tempfile
from typing import Any
from unittest import mock

from absl import app, flags
import jax

from benchmarks import cases, layers, machine, report, timing
from benchmarks.fit import draws
import im2jax
from im2jax._src import target
from im2jax._src.conv import planning, xla_cost
from im2jax._src.options import Options
from im2jax._src.planning import cost, planner

_FILTER = flags.DEFINE_string(
  "layers",
  "^(resnet_3x3_56|resnet_1x1|unet_3d|mobilenet_3x3|convnext_7x7|resnext_3x3|dcgan_4x4)$",
  "A regular expression for the names of forward layers.",
)
_CORES = (2, 8, 16, 64)
# A thread is not worth starting for less than this.
_GRAIN_SECONDS = 25e-6
_CALLS = 5
_LIBRARY = re.compile(r"ynn|dot|conv_general|convolution|fft")


def _layers(pattern: str) -> list[layers.Layer]:
  listed = (*layers.LAYERS, *layers.HARD_LAYERS)
  return [layer for layer in listed if layer.mode == "forward" and re.search(pattern, layer.name)]


def _compiled(layer: layers.Layer, planned_cores: int | None) -> tuple[Any, Any]:
  """With None, lax's. Otherwise im2jax's, with the schedule that it has on so many cores."""
  case = cases.layer_case(layer)
  fn = im2jax.rewrite(case.fn) if planned_cores else case.fn
  assumed = dataclasses.replace(target.this_machine(), cores=planned_cores or 1)
  planner.ranked.cache_clear()
  jax.clear_caches()
  with mock.patch.object(target, "this_machine", lambda: assumed):
    return jax.jit(fn).lower(*case.args).compile(), jax.device_put(case.args)


def operation_seconds(layer: layers.Layer, planned_cores: int | None) -> dict[str, list[float]]:
  """For each operation that is no loop or call, the times of its runs in one call."""
  executable, args = _compiled(layer, planned_cores)
  jax.block_until_ready([executable(*args) for _ in range(2)])
  with tempfile.TemporaryDirectory() as folder:
    with jax.profiler.trace(folder):
      for _ in range(_CALLS):
        executable(*args).block_until_ready()
    profile = jax.profiler.ProfileData.from_file(str(next(pathlib.Path(folder).rglob("*.pb"))))
  leaves = re.findall(r"%(\S+) = \S+ (?!call\(|while\()[\w-]+\(", executable.as_text())
  runs = collections.defaultdict(list)
  for event in (e for plane in profile.planes for line in plane.lines for e in line.events):
    if event.name in leaves:
      runs[event.name].append(event.duration_ns / 1e9)
  return {name: [sorted(t)[len(t) // 4]] * (len(t) // _CALLS) for name, t in runs.items()}


def partitions(layer: layers.Layer, planned_cores: int | None) -> dict[str, int]:
  """Of each fusion that has several."""
  text = _compiled(layer, planned_cores)[0].as_text()
  found = re.findall(r'%(\S+) = .*outer_dimension_partitions":\[(.*?)\]', text)
  return {name: math.prod(map(int, re.findall(r"\d+", counts))) for name, counts in found}


def predicted(
  runs: dict[str, list[float]], parts: dict[str, int], cores: int, library_threads: int
) -> float:
  """`parts` are from two real cores. JAX 0.10 takes its cap from those, so that shows as 2."""

  def threads(name: str) -> int:
    if _LIBRARY.search(name):
      return min(cores, library_threads)
    return math.ceil(math.sqrt(cores)) if parts.get(name) == 2 else parts.get(name, 1)

  return sum(max(t / threads(name), min(t, _GRAIN_SECONDS)) for name in runs for t in runs[name])


def _measured_speed(layer: layers.Layer, _: None) -> float:
  case = cases.layer_case(layer)
  functions = dict(lax=case.fn, auto=im2jax.rewrite(case.fn))
  seconds = timing.median_seconds(
    {k: timing.compiled(f, *case.args) for k, f in functions.items()}, 7
  )
  return seconds["lax"] / seconds["auto"]


def _start(real_cores: int, pool: int) -> None:
  os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:real_cores])
  os.environ["PJRT_NPROC"] = str(pool)


def _in_child(fn: Callable[..., Any], jobs: Sequence[Any], real_cores: int, pool: int) -> Any:
  context = multiprocessing.get_context("spawn")
  with concurrent.futures.ProcessPoolExecutor(1, context, _start, (real_cores, pool)) as child:
    return dict(zip(jobs, child.map(fn, *zip(*jobs, strict=True)), strict=True))


def _library_threads(layer: layers.Layer, planned_cores: int | None, cores: int) -> int:
  assumed = dataclasses.replace(target.this_machine(), cores=cores)
  problem = cost.assuming(draws.convolution(layer, "forward", Options("auto")), assumed)
  is_ours = planned_cores and planning.choose(problem, "auto").schedule.name != "xla"
  return cores if is_ours else xla_cost.threads_of(problem)


def main(argv: Sequence[str]) -> None:
  if argv[1:] or not (chosen := _layers(_FILTER.value)):
    raise app.UsageError("Give only --layers, with the name of a forward layer.")
  jobs = [(layer, n) for layer in chosen for n in (None, *_CORES)]
  runs, seconds = _in_child(operation_seconds, jobs, 1, 1), {}
  for cores in _CORES:
    jobs = [(layer, n) for layer in chosen for n in (None, cores)]
    for job, parts in _in_child(partitions, jobs, 2, cores).items():
      seconds[job, cores] = predicted(runs[job], parts, cores, _library_threads(*job, cores))
  measured = _in_child(_measured_speed, [(layer, None) for layer in chosen], 2, 2)
  rows, errors, predictions = [], [], []
  for layer in chosen:
    speeds = [seconds[(layer, None), n] / seconds[(layer, n), n] for n in _CORES]
    errors.append(math.exp(abs(math.log(speeds[0] / measured[layer, None]))))
    predictions.append(speeds)
    shown = (measured[layer, None], *speeds)
    rows.append([layer.name, *(f"{speed:.{int(speed < 10)}f}" for speed in shown)])
  rows.append(["the least", "", *(f"{min(s):.1f}" for s in zip(*predictions, strict=True))])
  header = ["speed over lax", "2, measured", *(f"{n}, predicted" for n in _CORES)]
  print(f"{machine.processor()}, jax {jax.__version__}.\n\n{report.markdown(header, rows)}")
  middle = statistics.median(errors)
  print(f"\nOn two cores it is off by a factor of {middle:.2f}, and {max(errors):.2f} at worst.")


if __name__ == "__main__":
  app.run(main)
