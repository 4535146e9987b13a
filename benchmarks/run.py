"""Times im2jax beside lax, PyTorch and ONNX Runtime, on whichever backend JAX has."""

from collections.abc import Callable, Iterator, Sequence
import dataclasses
import functools
import importlib
import pathlib
import re
import tempfile
import types

from absl import app, flags, logging
import jax
import tqdm

from benchmarks import (
  baseline,
  cases,
  chart,
  dense,
  equinox_network,
  filters,
  layers,
  machine,
  networks,
  pools,
  programs,
  quantized,
  random_networks,
  report,
  resampling,
  results,
  sampling,
  serving,
  sharded,
  strips,
  sweep,
  timing,
)
import im2jax

_ALL_SUITES = (
  "layers",
  "hard",
  "networks",
  "serving",
  "dense",
  "int8",
  "pools",
  "patches",
  "depth",
  "3x3",
  "filters",
  "rates",
  "resize",
  "sampling",
  "strips",
  "programs",
  "random",
  "sweep",
  "sharded",
)
_STRATEGIES: dict[str, dict] = {
  **{name: dict(strategy=name) for name in ("full", "im2col", "auto", "tuned")},
  "fast": dict(strategy="auto", fast_math=True),
  "tuned_fast": dict(strategy="tuned", fast_math=True),
  "onednn": dict(strategy="auto", onednn=True),
  "all_options": dict(strategy="auto", fast_math=True, onednn=True),
}
_LIBRARIES = {"torch": "benchmarks.pytorch", "onnxruntime": "benchmarks.onnx_runtime"}
_ALL_CONTENDERS = (*_STRATEGIES, "convolutions", "enabled", "frozen", "frozen_fast", *_LIBRARIES)
# A case in which a default seems to lose by more than this is timed again, for longer.
_DOUBTFUL, _MORE_ROUNDS = 0.95, 15

_SUITES = flags.DEFINE_list(
  "suites",
  [suite for suite in _ALL_SUITES if suite not in ("depth", "random", "sweep", "sharded")],
  f"Any of {', '.join(_ALL_SUITES)}.",
)
_FILTER = flags.DEFINE_string("filter", "", "A regular expression for a case's name or kind.")
_CONTENDERS = flags.DEFINE_list("contenders", [*_ALL_CONTENDERS], "What runs beside lax.")
_KEEP_MEMORY = flags.DEFINE_bool("keep_memory", False, "Call keep_memory() first, for all alike.")
_PRETRAINED = flags.DEFINE_bool("pretrained", True, "Download the served ResNets' weights.")
_BASELINE = flags.DEFINE_string("baseline", None, "A commit whose default rewrite also runs.")
_ROUNDS = flags.DEFINE_integer("rounds", 7, "Turns for each contender.", lower_bound=1)
_SWEEP_SIZE = flags.DEFINE_integer(
  "sweep_size", 60, "Random convolutions or networks.", lower_bound=1
)
_SEED = flags.DEFINE_integer("seed", 0, "Their seed.")
_OUTPUT = flags.DEFINE_string("output", "build/bench", "The folder for the table, JSON and chart.")
_RECORD = flags.DEFINE_string(
  "record", None, "A name under which to keep these suites in benchmarks/results.json."
)


@dataclasses.dataclass(frozen=True)
class _Job:
  """A case to measure. Its arrays are made only when its turn comes."""

  suite: str
  label: str
  measure: Callable[[], results.Result]


@functools.cache
def _baseline() -> types.ModuleType:
  with tempfile.TemporaryDirectory() as folder:
    return baseline.load(_BASELINE.value, pathlib.Path(folder))


def _strategies() -> dict[str, dict]:
  return {name: options for name, options in _STRATEGIES.items() if name in _CONTENDERS.value}


def _jax_contenders(case: cases.Case) -> dict[str, timing.Contender]:
  functions = {"lax": case.fn, **case.others}
  if _BASELINE.value:
    functions["baseline"] = _baseline().rewrite(case.fn)
  contenders = {name: timing.compiled(fn, *case.args) for name, fn in functions.items()}
  for name, options in _strategies().items():
    try:
      if "tuned" in name:  # Measures first, so that the compile time is that of a full store.
        im2jax.explain(case.fn, **options)(*case.args)
      contenders[name] = timing.compiled(im2jax.rewrite(case.fn, **options), *case.args)
    except ValueError as error:
      if "max_column_bytes" not in str(error):  # "full" refuses the largest layers.
        raise
  if (
    "convolutions" in _CONTENDERS.value
    and case.kind == "network"
    and im2jax.explain(case.fn)(*case.args).pools
  ):
    contenders["convolutions"] = timing.compiled(im2jax.rewrite(case.fn, pooling=False), *case.args)
  if "enabled" in _CONTENDERS.value and case.kind == "network":
    with im2jax.enabled():
      contenders["enabled"] = timing.compiled(case.fn, *case.args)
  return contenders


def _libraries() -> dict[str, object]:
  """The other libraries run on the CPU, so they are no yardstick for another backend."""
  wanted = _CONTENDERS.value if jax.default_backend() == "cpu" else []
  return {name: importlib.import_module(_LIBRARIES[name]) for name in wanted if name in _LIBRARIES}


def _is_doubtful(seconds: dict[str, float]) -> bool:
  pairs = (pair for pair in report.GUARDED if {*pair} <= seconds.keys())
  return any(seconds[b] < _DOUBTFUL * seconds[a] for a, b in pairs)


def _measure(case: cases.Case, others: dict[str, timing.Contender | None]) -> results.Result:
  contenders = _jax_contenders(case) | {name: c for name, c in others.items() if c}
  exact = functools.cache(case.in_double_precision)
  result = _race(case.name, case.kind, contenders, case.tolerance, exact)
  if case.kind == "network":
    return result
  listed = im2jax.explain(case.fn)(*case.args)
  names = dict.fromkeys(record.schedule for record in (*listed, *listed.pools))
  return dataclasses.replace(result, schedules=", ".join(names))


def _race(
  name: str,
  kind: str,
  contenders: dict[str, timing.Contender],
  tolerance: float,
  exact: Callable[[], object] | None = None,
) -> results.Result:
  timing.check(contenders, tolerance, exact)
  seconds = timing.median_seconds(contenders, _ROUNDS.value)
  if _is_doubtful(seconds):
    seconds = timing.median_seconds(contenders, max(_MORE_ROUNDS, _ROUNDS.value))
  if "torch_channels_last" in seconds:  # PyTorch gets the faster of its two layouts.
    seconds["torch"] = min(seconds["torch"], seconds.pop("torch_channels_last"))
  return results.timed(name, kind, contenders, seconds)


def _measure_layer(layer: layers.Layer, host: machine.Machine) -> results.Result:
  with jax.enable_x64(layer.dtype == "float64"):
    case = cases.layer_case(layer)
    others = {
      name: module.layer_contender(layer, *case.args) for name, module in _libraries().items()
    }
    result = _measure(case, others)
    result.seconds["limit"] = host.limit_seconds(case, layer)
  return result


def _measure_network(network: networks.Network, gradient: bool) -> results.Result:
  case, libraries = cases.network_case(network, gradient), _libraries().items()
  return _measure(
    case, {n: m.network_contender(network, gradient, *case.args) for n, m in libraries}
  )


def _measure_workload(workload: dense.Workload) -> results.Result:
  case = dense.case_of(workload)
  contenders = _jax_contenders(case)
  if torch := _libraries().get("torch"):
    contenders["torch"] = torch.workload_contender(workload, *case.args)
  if workload.trains:
    contenders = {name: c.compared_by(dense.summary_of_step) for name, c in contenders.items()}
  return _race(case.name, "network", contenders, case.tolerance)


def _measure_program(program: programs.Program) -> results.Result:
  fn, args = functools.partial(program.run, programs.Operations()), program.arguments()
  contenders = {
    "lax": timing.compiled(fn, *args),
    "auto": timing.compiled(im2jax.rewrite(fn), *args),
  }
  if torch := _libraries().get("torch"):
    contenders["torch"] = torch.program_contender(program, *args)
  return _race(program.name, "program", contenders, 2e-2)


def _measure_random(network: random_networks.RandomNetwork) -> results.Result:
  case, is_frozen = network.case(), "frozen" in _CONTENDERS.value
  return _measure(case, {"frozen": is_frozen and serving.frozen(case.fn, *case.args)})


def _measure_int8(width: int | None) -> results.Result:
  if width:
    return _race(f"int8_3x3_{width}", "int8 layer", quantized.layer_contenders(width), 1e-5)
  contenders = quantized.network_contenders()
  if runtime := _libraries().get("onnxruntime"):
    arguments = quantized.network_arguments()
    contenders["onnxruntime"] = runtime.int8_contender(networks.resnet18, *arguments)
  return _race("int8_resnet18", "network", contenders, quantized.TOLERANCE)


def _measure_pool(pool: pools.Pool) -> results.Result:
  case, torch = pools.pool_case(pool), _libraries().get("torch")
  return _measure(case, {"torch": torch and torch.pool_contender(pool, *case.args)})


def _prepared_job(
  suite: str, name: str, kind: str, contenders: Callable[[], dict], tolerance: float = 1e-4
) -> _Job:
  return _Job(suite, f"{name} {kind}", lambda: _race(name, kind, contenders(), tolerance))


def _jobs(host: machine.Machine) -> Iterator[_Job]:
  suites = {
    "layers": layers.LAYERS,
    "hard": layers.HARD_LAYERS,
    "3x3": layers.three_by_threes(),
    "sweep": sweep.sweep(_SWEEP_SIZE.value, _SEED.value),
  }
  for suite, members in suites.items():
    for layer in members:
      yield _Job(
        suite, f"{layer.name} {layer.kind}", functools.partial(_measure_layer, layer, host)
      )
  for gradient in (False, True):
    for network in (*networks.NETWORKS, equinox_network.mobilenet_v2, networks.plain):
      label = f"{network.name}{'_grad' * gradient} network"
      yield _Job("networks", label, functools.partial(_measure_network, network, gradient))
  for name, batch in serving.MODELS:
    prepare = functools.partial(
      serving.contenders, name, batch, _libraries(), _CONTENDERS.value, _PRETRAINED.value
    )
    yield _prepared_job("serving", f"{name}_b{batch}", "served", prepare)
  for workload in dense.WORKLOADS:
    yield _Job("dense", workload.name, functools.partial(_measure_workload, workload))
  for width in (None, *quantized.WIDTHS):
    yield _Job("int8", f"int8 {width or 'resnet18'}", functools.partial(_measure_int8, width))
  for layer in sharded.layers():
    yield _Job("sharded", layer.name, lambda layer=layer: _measure(sharded.case_of(layer), {}))
  for pool in pools.pools():
    yield _Job("pools", pool.name, functools.partial(_measure_pool, pool))
  for case in filters.filters():
    yield _prepared_job(
      "filters", case.name, case.kind, functools.partial(filters.contenders, case)
    )
  for up, down in resampling.RATES:
    prepare = functools.partial(resampling.rate_contenders, up, down)
    yield _prepared_job("rates", f"rate_{up}/{down}", "rate", prepare)
  for case in resampling.resizes():
    prepare = functools.partial(resampling.resize_contenders, case, "torch" in _libraries())
    yield _prepared_job("resize", case.name, "gradient" if case.gradient else "forward", prepare)
  for name, kind, prepare in sampling.cases("torch" in _libraries()):
    yield _prepared_job("sampling", name, kind, prepare)
  for program in programs.PROGRAMS:
    yield _Job("programs", program.name, functools.partial(_measure_program, program))
  for network in random_networks.networks(
    _SWEEP_SIZE.value * ("random" in _SUITES.value), _SEED.value
  ):
    yield _Job("random", network.name, functools.partial(_measure_random, network))
  for job in strips.jobs(_libraries()):
    yield _prepared_job("strips", job.name, job.kind, job.contenders, job.tolerance)
  for case in (*cases.patch_cases(), *map(cases.depth_case, (25, 100, 500))):
    yield _Job(case.kind, f"{case.name} {case.kind}", functools.partial(_measure, case, {}))


def main(argv: Sequence[str]) -> None:
  unknown = {*argv[1:], *_SUITES.value, *_CONTENDERS.value} - {*_ALL_SUITES, *_ALL_CONTENDERS}
  if unknown:
    raise app.UsageError(f"Unknown suite, contender or argument: {', '.join(sorted(unknown))}")
  if "sharded" in _SUITES.value:
    jax.config.update("jax_num_cpu_devices", 2)
  if _KEEP_MEMORY.value and not im2jax.keep_memory():
    raise app.UsageError("keep_memory() has no effect here.")
  host = machine.measure()
  jobs = [j for j in _jobs(host) if j.suite in _SUITES.value and re.search(_FILTER.value, j.label)]
  if not jobs:
    raise app.UsageError(f"No case in {', '.join(_SUITES.value)} matches {_FILTER.value!r}.")

  run, wrong = results.Run(host.description, {}), []
  for job in (progress := tqdm.tqdm(jobs, disable=None)):
    progress.set_postfix_str(job.label)
    try:
      run.suites.setdefault(job.suite, []).append(job.measure())
    except AssertionError as error:  # The other cases are still worth their time.
      wrong.append(f"{job.label}: {error}")

  text = f"{host.summary} Times are in milliseconds.\n\n{report.sections(run)}"
  print(text)

  folder = pathlib.Path(_OUTPUT.value)
  folder.mkdir(parents=True, exist_ok=True)
  (folder / "results.md").write_text(text + "\n")
  results.save({"run": run}, folder / "results.json")
  chart.draw(
    [r for rs in run.suites.values() for r in rs], host.description, folder / "speedup.png"
  )
  print(f"\nWrote results.md, results.json and speedup.png to {folder}")
  if _RECORD.value:
    results.record(_RECORD.value, run)
  if wrong:
    raise AssertionError("\n".join(["Wrong results, left out of the tables:", *wrong]))


if __name__ == "__main__":
  logging.set_verbosity(logging.WARNING)
  app.run(main)
