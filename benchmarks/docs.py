"""Fills the tables of the README and docs/performance.md, and draws the chart, from results.json.

With `--tables` it prints every recorded measurement instead.
"""

import argparse
from collections.abc import Mapping, Sequence
import pathlib
import re
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks import chart, report, results

README = pathlib.Path(__file__).parents[1] / "README.md"
PAGE = README.parent / "docs/performance.md"
_FILLED = re.compile(r"(?<=<!-- )(\w+) -->\n.*?(?=<!-- end -->)", re.DOTALL)
_RUNS = ("oldest", "newest")
_YARDSTICKS = {
  "again": "running its whole field again",
  "by_hand": "a step written by hand",
  "auto": "`rewrite`",
  "tuned": '`"tuned"`',
  "onnxruntime": "ONNX Runtime",
  "scipy": "SciPy",
  "torch": "PyTorch",
}

Runs = Mapping[str, results.Run]


class Row(NamedTuple):
  """A suite's cases whose name and kind match `pattern`, as `yardstick`'s `measure` over ours."""

  label: str
  suite: str
  pattern: str = ""
  yardstick: str = "lax"
  ours: str = "auto"
  keeps_memory: bool = False
  measure: str = "seconds"

  def ratios(self, runs: Runs, names: Sequence[str] = _RUNS) -> list[float]:
    suites = (runs[name + " kept" * self.keeps_memory].suites[self.suite] for name in names)
    members = (
      r for suite in suites for r in suite if re.search(self.pattern, f"{r.name} {r.kind}")
    )
    amounts = (getattr(member, self.measure) for member in members)
    return [
      a[self.yardstick] / a[self.ours] for a in amounts if self.yardstick in a and self.ours in a
    ]


def _trained(label: str, suite: str, pattern: str) -> Row:
  return Row(label, suite, pattern, keeps_memory=True)


_LOOPS = _trained(
  "training under `scan`: PPO, residual blocks, an automaton", "programs", "scan|ppo|automaton"
)
_VOLUME = _trained("training a 3-D U-Net", "programs", "volume")
_DCGAN = _trained("training a DCGAN, with transposed layers", "programs", "dcgan")
_MOBILE = Row("serving MobileNetV2, with depthwise layers", "serving", "mobilenet")
_STREAM = Row("a causal network, as a `stream`", "strips", "causal_128", "again", "stream")
_CONVERTED = Row(
  "ten PyTorch models, with `freeze`", "serving", "^(?!vocoder).*_b1 ", "torch", "frozen"
)
_GAUSSIANS = Row("Gaussians, a stencil and a mean of 101x101", "filters", "weights", "scipy")
_TILED = Row("1080p images through four networks, `tiled`", "strips", "1080p", "auto", "tiled")

HEADLINES = (
  (_LOOPS, "`rewrite(step)`", "{} times lax's speed"),
  (_VOLUME, "`rewrite(step)`", "{} times lax's speed"),
  (_DCGAN, "`rewrite(step)`", "{} times lax's speed"),
  (_MOBILE, "`rewrite(model)`", "{} times lax's speed"),
  (
    _TILED._replace(
      label="a 1080p image through a denoiser or a U-Net",
      pattern="(denoiser|unet)_1080p",
      measure="temporary_bytes",
    ),
    "[`tiled(model, in_axes=1)`](docs/large.md)",
    "{} times less memory",
  ),
  (
    _STREAM._replace(label="sound, as it arrives"),
    "[`stream(model, chunk=x, axis=1)`](docs/large.md)",
    "{} times the speed of recomputing",
  ),
  (
    _CONVERTED._replace(label="serving a PyTorch model"),
    "[`freeze(*from_torch(model))`](docs/pytorch.md)",
    "{} times PyTorch's speed",
  ),
  (
    _GAUSSIANS._replace(label="SciPy's filters, such as a Gaussian", pattern="gaussian"),
    "[`from im2jax import ndimage`](docs/reference/ndimage.md)",
    "{} times SciPy's speed",
  ),
)
"""Each with what to write, and the words for its figure."""

QUESTIONS = {
  "Will it speed up my training?": (
    _LOOPS,
    _VOLUME,
    _DCGAN,
    _trained("Mamba blocks", "programs", "mamba"),
    _trained("MobileNetV2's gradient", "networks", "mobile"),
    _trained("steps of a small ResNet and a 2-D U-Net", "dense", r"step_b\d+ "),
    _trained("a diffusion U-Net", "programs", "diffusion"),
  ),
  "Will it speed up the model that I serve?": (
    _MOBILE,
    Row("ConvNeXt-Atto, batch 4, in both layouts", "networks", "convnext"),
    Row("ResNet-18 and ResNet-50, batch 1", "serving", "resnet.*_b1 "),
    Row("ResNet-18, batch 16, channels-last", "dense", "b16 ", keeps_memory=True),
    Row("a vocoder, with `freeze`", "serving", "vocoder", ours="frozen"),
    _CONVERTED,
    _CONVERTED._replace(label="the same", yardstick="onnxruntime"),
    Row("ResNet-18 in int8, over its float32", "int8", "resnet", "auto", "int8"),
  ),
  "What about large inputs and streams?": (
    _TILED,
    Row("the same with `fast_math`", "strips", "1080p", "onnxruntime", "tiled_fast"),
    _STREAM,
    _STREAM._replace(label="the same", yardstick="by_hand"),
  ),
  "Are the filters faster than SciPy's?": (
    _GAUSSIANS,
    Row("medians and ranks up to 7x7", "filters", "small median", "scipy"),
    Row("medians of 31 samples, 9x9 and 21x21", "filters", "large median", "scipy"),
    Row("medians of 1,001 and 4,001 samples", "filters", "long median", "scipy"),
    Row("erosion, dilation and opening by a disk", "filters", "disk", "scipy"),
    Row("distances in blobs", "filters", "blobs", "scipy"),
    Row("filling holes; distances to a single zero", "filters", "fill_|one_zero", "scipy"),
    Row("cubic `rotate`, `zoom` and `map_coordinates`", "filters", "splines", "scipy"),
    Row("resampling audio", "rates", yardstick="scipy"),
    Row("`resize` and its gradient", "resize", yardstick="jax.image"),
    Row(
      "`grid_sample`, `deform_conv` and their gradients", "sampling", "deformable|grid", "jax.scipy"
    ),
  ),
  "And a layer or a network that is not listed?": (
    Row("single dense layers", "layers", " dense$"),
    Row(
      "single depthwise, grouped, transposed and integer layers",
      "layers",
      " (depthwise|grouped|transposed|integer)$",
    ),
    Row("100 random networks", "random"),
    Row("the same with `freeze`", "random", ours="frozen"),
    Row("30 random convolutions, and their gradients", "sweep"),
    Row("the same", "sweep", yardstick="tuned"),
  ),
}


def _figure(ratio: float) -> str:
  return f"{ratio:.{0 if ratio >= 9.95 else 1 if ratio >= 2 else 2}f}"


def _gain(row: Row, words: str, runs: Runs) -> tuple[float, str]:
  """The mean over both versions of JAX, and that in words."""
  mean = geometric_mean(row.ratios(runs))
  return mean, words.format(f"{mean:.{int(mean < 2)}f}")


def headlines(runs: Runs) -> str:
  rows = (f"| {r.label} | {code} | {_gain(r, words, runs)[1]} |\n" for r, code, words in HEADLINES)
  return "| your work | what to write | what you gain |\n|---|---|---|\n" + "".join(rows)


def answers(runs: Runs) -> str:
  def cells(row: Row) -> list[str]:
    means = (_figure(geometric_mean(row.ratios(runs, [name]))) for name in _RUNS)
    over_torch = row._replace(yardstick="torch").ratios(runs)
    shows_torch = over_torch and row.yardstick not in ("torch", "onnxruntime")
    return [
      *(row.label, _YARDSTICKS.get(row.yardstick, row.yardstick), *means),
      _figure(min(row.ratios(runs))),
      _figure(geometric_mean(over_torch)) if shows_torch else "",
    ]

  versions = (f"JAX {runs[name].machine.split('jax ')[1].split(',')[0]}" for name in _RUNS)
  header = ["", "speed over", *versions, "worst", "over PyTorch"]
  return "".join(
    f"## {question}\n\n{report.markdown(header, map(cells, rows))}\n\n"
    for question, rows in QUESTIONS.items()
  ).removesuffix("\n")


def filled(page: str, runs: Runs) -> str:
  parts = dict(headlines=headlines, answers=answers)
  return _FILLED.sub(lambda found: f"{found[1]} -->\n{parts[found[1]](runs)}", page)


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--tables", action="store_true")
  runs = results.load(results.RECORDED)
  if parser.parse_args().tables:
    for name, run in runs.items():
      print(f"## {name}\n\n{run.machine}. Times are in milliseconds.\n\n{report.sections(run)}\n")
    return
  for page in (README, PAGE):
    page.write_text(filled(page.read_text("utf-8"), runs), "utf-8")
  gains = {row.label.replace("`", ""): _gain(row, words, runs) for row, _, words in HEADLINES}
  chart.draw_gains(gains, PAGE.with_name("speedup.png"))


if __name__ == "__main__":
  main()
