"""All the figures for a GPU or TPU from one command: `python -m benchmarks.accelerator`.

Layers run beside the device's own convolution, and int8 beside float32. Sampling runs beside
PyTorch if that can use the device, and filters beside SciPy on the host. Each value is checked
before it is timed. On a CPU it runs one case of each kind, to show that it works.
"""

from collections.abc import Callable, Iterator, Sequence
import dataclasses
import functools
import importlib
import importlib.util
import itertools
import operator
import re

from absl import app, logging
import jax
import tqdm

from benchmarks import cases, filters, layers, machine, quantized, report, results, sampling, timing
import im2jax

_LAYERS = "stem|3x3_56$|1x1|unet_3d|28_train|mobilenet_3x3$|convnext|resnext_3x3$|dcgan"
_FILTERS = "median_(3x3|9x9)$|erosion_disk|gaussian|fill_noise|blobs|rotate_2d"
_ROUNDS = 5
Job = tuple[str, str, Callable[[], dict[str, timing.Contender]]]


def _beside_lax(case: cases.Case, *strategies: str) -> dict[str, timing.Contender]:
  functions = {"lax": case.fn} | {s: im2jax.rewrite(case.fn, strategy=s) for s in strategies}
  return {name: timing.compiled(fn, *case.args) for name, fn in functions.items()}


def _layer(layer: layers.Layer) -> dict[str, timing.Contender]:
  batch = layer.shape[0] * (1 if jax.default_backend() == "cpu" else 4)
  larger = dataclasses.replace(layer, shape=(batch, *layer.shape[1:]))
  return _beside_lax(cases.layer_case(larger), "im2col", "auto")


def _fold(unfold: cases.Case) -> dict[str, timing.Contender]:
  def fold(columns: jax.Array) -> jax.Array:
    return jax.linear_transpose(unfold.fn, image)(columns)[0]

  def ours(columns: jax.Array) -> jax.Array:
    return jax.linear_transpose(im2jax.rewrite(unfold.fn), image)(columns)[0]

  (image,), columns = unfold.args, unfold.fn(*unfold.args)
  return {"lax": timing.compiled(fold, columns), "auto": timing.compiled(ours, columns)}


def _jobs() -> Iterator[Job]:
  for layer in (layer for layer in layers.LAYERS if re.search(_LAYERS, layer.name)):
    yield "layers", layer.name, functools.partial(_layer, layer)
  for width in quantized.WIDTHS[::2]:
    yield "int8", f"3x3x{width}", functools.partial(quantized.layer_contenders, width)
  for case in cases.patch_cases()[:3]:
    yield "unfold", case.name, functools.partial(_beside_lax, case, "auto")
  for case in cases.patch_cases()[:3]:
    yield "fold", case.name, functools.partial(_fold, case)
  torch = importlib.util.find_spec("torch") and importlib.import_module("torch")
  device = {"cpu": "cpu", "gpu": torch and torch.cuda.is_available() and "cuda"}.get(
    jax.default_backend()
  )
  for name, kind, prepare in sampling.cases(bool(torch and device), device or "cpu"):
    if kind != "adaptive":
      yield "sampling", f"{kind} {name}", prepare
  for chosen in (case for case in filters.filters() if re.search(_FILTERS, case.name)):
    yield (
      "filters",
      chosen.name,
      functools.partial(filters.contenders, dataclasses.replace(chosen, opencv=None)),
    )


def main(argv: Sequence[str]) -> None:
  if argv[1:]:
    raise app.UsageError("It takes no arguments.")
  jax.config.update("jax_default_matmul_precision", "highest")  # So that values can be compared.
  jobs, run, failed = [*_jobs()], results.Run(machine.describe(), {}), []
  if jax.default_backend() == "cpu":
    jobs = [next(kind) for _, kind in itertools.groupby(jobs, operator.itemgetter(0))]
  for kind, name, prepare in tqdm.tqdm(jobs, disable=None):
    try:
      timing.check(contenders := prepare(), 1e-4)
    except (AssertionError, jax.errors.JaxRuntimeError) as error:  # The others are still of use.
      failed.append(f"{kind} {name}: {error}")
      continue
    run.suites.setdefault(kind, []).append(
      results.timed(name, kind, contenders, timing.median_seconds(contenders, _ROUNDS))
    )
  print(f"{run.machine}. Times are in milliseconds.\n\n{report.sections(run)}")
  if failed:
    raise AssertionError("\n".join(["Left out of the tables:", *failed]))


if __name__ == "__main__":
  logging.set_verbosity(logging.WARNING)
  app.run(main)
