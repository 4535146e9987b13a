"""Times im2jax beside lax, PyTorch and ONNX Runtime, on whichever backend JAX has."""

from collections.abc import Callable, Iterator, Sequence
import dataclasses
import functools
import importlib
import json
import pathlib
import re

from absl import app, flags, logging
import jax
import tqdm

from benchmarks import cases, layers, machine, networks, report, timing
import im2jax

_ALL_SUITES = ("layers", "networks", "patches", "sweep", "ladders")
_STRATEGIES = ("full", "im2col", "auto")
_LIBRARIES = {"torch": "benchmarks.pytorch", "onnxruntime": "benchmarks.onnx_runtime"}

_SUITES = flags.DEFINE_list(
  "suites", "layers,networks,patches", f"Any of {', '.join(_ALL_SUITES)}."
)
_FILTER = flags.DEFINE_string("filter", "", "A regular expression for a case's name or kind.")
_CONTENDERS = flags.DEFINE_list("contenders", [*_STRATEGIES, *_LIBRARIES], "What runs beside lax.")
_ROUNDS = flags.DEFINE_integer("rounds", 7, "Turns for each contender.", lower_bound=1)
_SWEEP_SIZE = flags.DEFINE_integer("sweep_size", 60, "Layers in the sweep.", lower_bound=1)
_SEED = flags.DEFINE_integer("seed", 0, "The sweep's seed.")
_OUTPUT = flags.DEFINE_string("output", "build/bench", "The folder for the table, JSON and chart.")


@dataclasses.dataclass(frozen=True)
class _Job:
  """A case to measure. Its arrays are made only when its turn comes."""

  suite: str
  label: str
  measure: Callable[[], report.Result]


def _jax_contenders(case: cases.Case) -> dict[str, timing.Contender]:
  contenders = {"lax": timing.compiled(case.fn, *case.args)}
  if case.direct:
    return contenders | {"im2col": timing.compiled(case.direct, *case.args)}
  for strategy in (name for name in _STRATEGIES if name in _CONTENDERS.value):
    try:
      contenders[strategy] = timing.compiled(im2jax.rewrite(case.fn, strategy=strategy), *case.args)
    except ValueError as error:
      if "max_column_bytes" not in str(error):  # "full" refuses the largest layers.
        raise
  return contenders


def _libraries() -> dict[str, object]:
  """The other libraries run on the CPU, so they are no yardstick for another backend."""
  wanted = _CONTENDERS.value if jax.default_backend() == "cpu" else []
  return {name: importlib.import_module(_LIBRARIES[name]) for name in wanted if name in _LIBRARIES}


def _measure(case: cases.Case, others: dict[str, timing.Contender | None]) -> report.Result:
  contenders = _jax_contenders(case) | {name: c for name, c in others.items() if c}
  timing.check(contenders, case.tolerance)
  ours = {name: c for name, c in contenders.items() if c.compile_seconds is not None}
  return report.Result(
    case.name,
    case.kind,
    timing.median_seconds(contenders, _ROUNDS.value),
    {name: c.compile_seconds for name, c in ours.items()},
    {name: c.temporary_bytes or 0 for name, c in ours.items()},
  )


def _measure_layer(layer: layers.Layer, host: machine.Machine) -> report.Result:
  with jax.enable_x64(layer.dtype == "float64"):
    case = cases.layer_case(layer)
    others = {
      name: module.layer_contender(layer, *case.args) for name, module in _libraries().items()
    }
    result = _measure(case, others)
    result.seconds["limit"] = host.limit_seconds(case, layer)
  return result


def _measure_network(network: networks.Network, gradient: bool) -> report.Result:
  case, torch = cases.network_case(network, gradient), _libraries().get("torch")
  return _measure(case, {"torch": torch and torch.network_contender(network, gradient, *case.args)})


def _jobs(host: machine.Machine) -> Iterator[_Job]:
  suites = {
    "layers": layers.LAYERS,
    "sweep": layers.sweep(_SWEEP_SIZE.value, _SEED.value),
    "ladders": layers.ladders(),
  }
  for suite, members in suites.items():
    for layer in members:
      yield _Job(
        suite, f"{layer.name} {layer.kind}", functools.partial(_measure_layer, layer, host)
      )
  for network in networks.NETWORKS:
    for gradient in (False, True):
      label = f"{network.name}{'_grad' * gradient} network"
      yield _Job("networks", label, functools.partial(_measure_network, network, gradient))
  for case in cases.patch_cases():
    yield _Job("patches", f"{case.name} {case.kind}", functools.partial(_measure, case, {}))


def main(argv: Sequence[str]) -> None:
  unknown = {*argv[1:], *_SUITES.value, *_CONTENDERS.value} - {
    *_ALL_SUITES,
    *_STRATEGIES,
    *_LIBRARIES,
  }
  if unknown:
    raise app.UsageError(f"Unknown suite, contender or argument: {', '.join(sorted(unknown))}")
  host = machine.measure()
  jobs = [j for j in _jobs(host) if j.suite in _SUITES.value and re.search(_FILTER.value, j.label)]
  if not jobs:
    raise app.UsageError(f"No case in {', '.join(_SUITES.value)} matches {_FILTER.value!r}.")

  results: dict[str, list[report.Result]] = {}
  for job in (progress := tqdm.tqdm(jobs, disable=None)):
    progress.set_postfix_str(job.label)
    results.setdefault(job.suite, []).append(job.measure())

  sections = [
    f"{host.description}. Matrix multiply: {host.flops_per_second / 1e9:.0f} GFLOP/s. "
    f"Copy: {host.bytes_per_second / 1e9:.0f} GB/s. Times are in milliseconds."
  ]
  for suite, members in results.items():
    sections += [f"### {suite.capitalize()}", report.table(members)]
    sections += [report.summary(members)] if suite in ("layers", "sweep") else []
  text = "\n\n".join(sections)
  print(text)

  folder = pathlib.Path(_OUTPUT.value)
  folder.mkdir(parents=True, exist_ok=True)
  (folder / "results.md").write_text(text + "\n")
  data = json.dumps({"machine": host, **results}, default=dataclasses.asdict, indent=1)
  (folder / "results.json").write_text(data + "\n")
  drawn = [r for suite, members in results.items() for r in members]
  report.chart(drawn, host.description, folder / "speedup.png")
  print(f"\nWrote results.md, results.json and speedup.png to {folder}")


if __name__ == "__main__":
  logging.set_verbosity(logging.WARNING)
  app.run(main)
