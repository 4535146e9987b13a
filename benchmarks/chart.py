"""The benchmark's results as a chart."""

from collections.abc import Mapping, Sequence
import pathlib
from typing import Any

from benchmarks.results import Result


def draw(results: Sequence[Result], subtitle: str, path: pathlib.Path) -> None:
  axes = _bars([r.name for r in results], [r.speedup("auto", "lax") or 1 for r in results], 0.22)
  for name, label, marker, color in (
    ("tuned", 'im2jax, "tuned"', "|", "black"),
    ("torch", "PyTorch", "o", "#e8702a"),
  ):
    points = [(ratio, i) for i, r in enumerate(results) if (ratio := r.speedup(name, "lax"))]
    if points:
      axes.scatter(
        *zip(*points, strict=True), marker=marker, color=color, label=label, zorder=3, s=28
      )
  axes.legend(fontsize=8)
  axes.set_title(subtitle, fontsize=8)
  axes.figure.suptitle("Speed over XLA's convolution (further right is faster)")
  axes.figure.savefig(path, dpi=110)


def draw_gains(gains: Mapping[str, tuple[float, str]], path: pathlib.Path) -> None:
  """A bar for each kind of work, with its gain as a number and in words."""
  ratios, words = zip(*gains.values(), strict=True)
  axes = _bars([*gains], ratios, 0.17)
  axes.bar_label(axes.containers[0], words, padding=4, fontsize=8)
  axes.set(xlim=(1, 12 * max(ratios)), xticks=[], frame_on=False)
  axes.figure.savefig(path, dpi=110)


def _bars(labels: Sequence[str], ratios: Sequence[float], inches_each: float) -> Any:
  # Its first import on a machine starts a thread, after which `keep_memory` would come too late.
  from matplotlib import ticker
  from matplotlib.figure import Figure

  axes = Figure(figsize=(8, 1.3 + inches_each * len(labels)), layout="constrained").subplots()
  rows = range(len(labels))
  axes.barh(rows, [ratio - 1 for ratio in ratios], left=1, color="#3b78c2", label='im2jax, "auto"')
  axes.axvline(1, color="black", linewidth=0.8)
  axes.set(xscale="log", yticks=rows, yticklabels=labels, ylim=(len(labels) - 0.3, -0.7))
  axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
  axes.xaxis.set_major_formatter("{x:g}x")
  axes.xaxis.set_minor_locator(ticker.NullLocator())
  axes.tick_params(labelsize=8)
  axes.grid(axis="x", alpha=0.3)
  return axes
