"""The benchmark's results as a chart."""

from collections.abc import Sequence
import pathlib

from benchmarks.results import Result


def draw(results: Sequence[Result], subtitle: str, path: pathlib.Path) -> None:
  # Its first import on a machine starts a thread, after which `keep_memory` would come too late.
  from matplotlib import ticker
  from matplotlib.figure import Figure

  figure = Figure(figsize=(8, 1.3 + 0.22 * len(results)), layout="constrained")
  axes = figure.subplots()
  rows = range(len(results))
  ours = [r.speedup("auto", "lax") or 1 for r in results]
  axes.barh(rows, [ratio - 1 for ratio in ours], left=1, color="#3b78c2", label='im2jax, "auto"')
  for name, label, marker, color in (
    ("tuned", 'im2jax, "tuned"', "|", "black"),
    ("torch", "PyTorch", "o", "#e8702a"),
  ):
    points = [(ratio, i) for i, r in enumerate(results) if (ratio := r.speedup(name, "lax"))]
    if points:
      axes.scatter(
        *zip(*points, strict=True), marker=marker, color=color, label=label, zorder=3, s=28
      )
  axes.axvline(1, color="black", linewidth=0.8)
  axes.set(
    xscale="log", yticks=rows, yticklabels=[r.name for r in results], ylim=(len(results), -1)
  )
  axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
  axes.xaxis.set_major_formatter("{x:g}x")
  axes.xaxis.set_minor_formatter("")
  axes.tick_params(labelsize=8)
  axes.grid(axis="x", alpha=0.3)
  axes.legend(fontsize=8)
  axes.set_title(subtitle, fontsize=8)
  figure.suptitle("Speed over XLA's convolution (further right is faster)")
  figure.savefig(path, dpi=110)
