"""Fills the table of docs/performance.md, and draws its chart, from benchmarks/results.json.

With `--tables` it prints every recorded measurement instead.
"""

import argparse
from collections.abc import Mapping
import pathlib
import re
import statistics
from typing import NamedTuple

from benchmarks import chart, report, results

PAGE = pathlib.Path(__file__).parents[1] / "docs/performance.md"
_SUMMARY = re.compile(r"(?<=<!-- summary -->\n).*(?=<!-- end -->)", re.DOTALL)
_YARDSTICKS = {
  "auto": "our float32",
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
  run: str = "oldest"


ROWS = (
  Row("MobileNetV2 and ConvNeXt, forward", "networks", r"^(mobile|convnext)(?!.*_grad)"),
  Row("their gradients", "networks", "^(mobile|convnext).*_grad"),
  Row("ResNet-18, batch 1", "dense", "_b1 ", run="kept"),
  Row("ResNet-18, batch 16", "dense", "_b16 ", run="kept"),
  Row("training steps of a small ResNet and a U-Net", "dense", r"step_b\d+ ", run="kept"),
  Row("dense networks in bfloat16", "dense", "bf16", run="kept"),
  Row("single dense layers", "layers", " dense$"),
  Row("single depthwise and grouped layers", "layers", " (depthwise|grouped)$"),
  Row("single transposed layers", "layers", " transposed$"),
  Row("single integer layers", "layers", " integer$"),
  Row("layers that are hard for im2col", "hard"),
  Row("depthwise or one channel, rows on 2 devices", "sharded", "depthwise|channel", run="sharded"),
  Row("dense, rows on 2 devices", "sharded", " dense$", run="sharded"),
  Row("ResNet-18 in int8", "int8", "resnet", "auto", "int8"),
  Row("its 3x3 layers in int8", "int8", "layer", "auto", "int8"),
  Row("medians and ranks up to 7x7", "filters", "small median", "scipy"),
  Row("medians of 31 samples and of 21x21", "filters", "large median", "scipy"),
  Row("erosion and dilation by a disk", "filters", "morphology", "scipy"),
  Row("Gaussians and a stencil", "filters", "weights", "scipy"),
  Row("`generic_filter`", "filters", "your own", "slices"),
  Row("resampling audio", "rates", yardstick="scipy"),
  Row("`resize` and its gradient", "resize", yardstick="jax.image"),
)


def summary(runs: Mapping[str, results.Run]) -> str:
  def cells(row: Row) -> list[str]:
    members = runs[row.run].suites[row.suite]
    members = [r for r in members if re.search(row.pattern, f"{r.name} {r.kind}")]

    def figures(contender: str, has_worst: bool = False) -> str:
      ratios = [ratio for r in members if (ratio := r.speedup(contender, row.yardstick))]
      if not ratios:
        return ""
      mean, worst = (
        f"{v:.{0 if v >= 10 else 1 if v >= 2 else 2}f}"
        for v in (statistics.geometric_mean(ratios), min(ratios))
      )
      return f"{mean} ({worst})" if has_worst and len(ratios) > 1 else mean

    others = map(figures, ("fast", "all_options", "torch"))
    return [
      row.label,
      _YARDSTICKS.get(row.yardstick, row.yardstick),
      figures(row.ours, True),
      *others,
    ]

  header = ["work", "speed over", "default (worst)", "`fast_math`", "and `onednn`", "PyTorch"]
  return f"{report.markdown(header, map(cells, ROWS))}\n\nMeasured on {runs['oldest'].machine}.\n"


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
  run = runs["oldest"]
  chart.draw(run.suites["networks"], run.machine, PAGE.with_name("speedup.png"))


if __name__ == "__main__":
  main()
