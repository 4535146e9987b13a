"""Fills the table of docs/performance.md, and draws its chart, from benchmarks/results.json.

With `--tables` it prints every recorded measurement instead.
"""

import argparse
from collections.abc import Callable, Mapping
import pathlib
import re
import statistics
from typing import NamedTuple

from benchmarks import chart, report, results

PAGE = pathlib.Path(__file__).parents[1] / "docs/performance.md"
_SUMMARY = re.compile(r"(?<=<!-- summary -->\n).*(?=<!-- end -->)", re.DOTALL)
_KEPT = ("oldest kept", "newest kept")
_ZEN3 = ("oldest zen3", "newest zen3")
_ZEN3_KEPT = ("oldest zen3 kept", "newest zen3 kept")
_CONVERTED = ("oldest zen3 converted", "newest zen3 converted")
_YARDSTICKS = {
  "again": "its field again",
  "by_hand": "a step by hand",
  "whole": "`rewrite`",
  "auto": "our float32",
  "onnxruntime": "ONNX Runtime",
  "opencv": "OpenCV",
  "scipy": "SciPy",
  "slices": "slices by hand",
  "torch": "PyTorch",
}


class Row(NamedTuple):
  """The cases of a suite whose name and kind match `pattern`, as their speed over `yardstick`."""

  label: str
  suite: str
  pattern: str = ""
  yardstick: str = "lax"
  ours: str = "auto"
  runs: tuple[str, ...] = ("oldest", "newest")


_SERVED = "^(resnet|mobile).*_b1 "
ROWS = (
  Row("MobileNetV2, batch 1 and 8", "serving", "mobile"),
  Row("ConvNeXt-Atto, batch 4, in both layouts", "networks", "convnext"),
  Row("ResNet-18 and ResNet-50, batch 1", "serving", "resnet.*_b1 "),
  Row("the same on a Zen 3, without AVX-512", "serving", "resnet.*_b1 ", runs=_ZEN3),
  Row("ResNet-18 and ResNet-50, batch 8", "serving", "resnet.*_b8 "),
  Row("ResNet-18, batch 16, channels-last", "dense", "b16", runs=_KEPT),
  Row("the ResNets and MobileNetV2, batch 1, `freeze`", "serving", _SERVED, ours="frozen"),
  Row("the same with `fast_math`", "serving", _SERVED, "onnxruntime", "frozen_fast"),
  Row(
    "seven models through `from_torch` and `freeze`, on a Zen 3",
    "serving",
    "",
    "torch",
    "frozen",
    _CONVERTED,
  ),
  Row("the same", "serving", "", "onnxruntime", "frozen", _CONVERTED),
  Row("a vocoder, `freeze`", "serving", "vocoder", ours="frozen"),
  Row("MobileNetV2's gradient", "networks", "mobile", runs=_KEPT),
  Row("training steps of a small ResNet and a U-Net", "dense", "step", runs=_KEPT),
  Row("the same with `fast_math` and `onednn`", "dense", "step", ours="all_options", runs=_KEPT),
  Row("training in loops, on a Zen 3", "programs", "scan|ppo|automaton", runs=_ZEN3_KEPT),
  Row(
    "a 3-D U-Net, a DCGAN and Mamba, the same", "programs", "volume|dcgan|mamba", runs=_ZEN3_KEPT
  ),
  Row("a diffusion U-Net, the same", "programs", "diffusion", runs=_ZEN3_KEPT),
  Row("1080p images, `tiled`, on a Zen 3", "strips", "1080p", "whole", "tiled", _ZEN3),
  Row("the same with `fast_math`", "strips", "1080p", "onnxruntime", "tiled_fast", _ZEN3),
  Row("a causal network, `stream`, on a Zen 3", "strips", "causal_128", "again", "stream", _ZEN3),
  Row("the same", "strips", "causal_128", "by_hand", "stream", _ZEN3),
  Row("ResNet-18 in int8", "int8", "resnet", "auto", "int8"),
  Row("single dense layers", "layers", " dense$"),
  Row("single depthwise and grouped layers", "layers", " (depthwise|grouped)$"),
  Row("single transposed layers", "layers", " transposed$"),
  Row("single integer layers", "layers", " integer$"),
  Row("single layers of unusual shapes", "hard"),
  Row("depthwise or one channel, rows on 2 devices", "sharded", "depthwise|channel"),
  Row("medians and ranks up to 7x7", "filters", "small median", "scipy"),
  Row("medians of 31 samples, 9x9 and 21x21", "filters", "large median", "scipy"),
  Row("medians of 1,001 and 4,001 samples", "filters", "long median", "scipy"),
  Row("an 8-bit median of 51x51", "filters", "8-bit", "opencv"),
  Row("erosion, dilation and binary opening by a disk", "filters", "disk", "scipy"),
  Row("filling holes, on a Zen 3", "filters", "fill_", "scipy", runs=_ZEN3),
  Row("distances in blobs", "filters", "blobs", "scipy"),
  Row("distances to a single zero", "filters", "one_zero", "scipy"),
  Row("Gaussians, a stencil and a mean of 101x101", "filters", "weights", "scipy"),
  Row("`generic_filter`", "filters", "your own", "slices"),
  Row("`generic_filter` with `nanmedian`", "filters", "nanmedian", "scipy"),
  Row("cubic `rotate`, `zoom` and `map_coordinates`", "filters", "splines", "scipy"),
  Row("`deform_conv` and its gradient", "sampling", "deformable", "jax.scipy"),
  Row("`grid_sample` and its gradient, 64 channels", "sampling", "x64.* grid", "jax.scipy"),
  Row("the same, 3 channels", "sampling", "x3 .*grid", "jax.scipy"),
  Row("adaptive pools", "sampling", "adaptive", "torch"),
  Row("resampling audio", "rates", yardstick="scipy"),
  Row("`resize` and its gradient", "resize", yardstick="jax.image"),
)


def summary(runs: Mapping[str, results.Run]) -> str:
  def figures(row: Row, yardstick: str, combine: Callable[[list[float]], float]) -> str:
    """One for each run."""
    found = []
    for name in row.runs:
      members = runs[name].suites[row.suite]
      members = [r for r in members if re.search(row.pattern, f"{r.name} {r.kind}")]
      other = "auto" if yardstick == "whole" else yardstick
      if ratios := [ratio for r in members if (ratio := r.speedup(row.ours, other))]:
        found.append(combine(ratios))
    return " / ".join(f"{v:.{0 if v >= 10 else 1 if v >= 2 else 2}f}" for v in found)

  def cells(row: Row) -> list[str]:
    mean, worst = (figures(row, row.yardstick, f) for f in (statistics.geometric_mean, min))
    over_torch = (
      "" if row.yardstick == "torch" else figures(row, "torch", statistics.geometric_mean)
    )
    yardstick = _YARDSTICKS.get(row.yardstick, row.yardstick)
    return [row.label, yardstick, mean, "" if worst == mean else worst, over_torch]

  table = report.markdown(["work", "speed over", "mean", "worst", "over PyTorch"], map(cells, ROWS))
  return f"{table}\n\nLeft: {runs['oldest'].machine}. Right: {runs['newest'].machine}.\n"


def filled(page: str, runs: Mapping[str, results.Run]) -> str:
  return _SUMMARY.sub(lambda _: summary(runs), page)


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--tables", action="store_true")
  runs = results.load(results.RECORDED)
  if parser.parse_args().tables:
    for name, run in runs.items():
      print(f"## {name}\n\n{run.machine}. Times are in milliseconds.\n\n{report.sections(run)}\n")
    return
  PAGE.write_text(filled(PAGE.read_text("utf-8"), runs), "utf-8")
  run = runs["newest"]
  chart.draw(run.suites["serving"], run.machine, PAGE.with_name("speedup.png"))


if __name__ == "__main__":
  main()
