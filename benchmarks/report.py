"""The benchmark's results as Markdown tables and as a chart."""

from collections.abc import Iterable, Sequence
import dataclasses
import pathlib
import statistics

from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True)
class Result:
  """One case's measurements, each by contender."""

  name: str
  kind: str
  seconds: dict[str, float]
  compile_seconds: dict[str, float]
  temporary_bytes: dict[str, int]

  def speedup(self, contender: str, baseline: str) -> float | None:
    if {contender, baseline} <= self.seconds.keys():
      return self.seconds[baseline] / self.seconds[contender]
    return None


_CONTENDERS = ("lax", "full", "im2col", "auto", "torch", "onnxruntime", "limit")
_RATIOS = (("im2col", "lax"), ("auto", "lax"), ("im2col", "torch"))


def table(results: Sequence[Result]) -> str:
  """Milliseconds, speed ratios, and compile seconds and temporary MiB as lax / im2col."""
  contenders = [name for name in _CONTENDERS if any(name in r.seconds for r in results)]
  ratios = [pair for pair in _RATIOS if set(pair) <= set(contenders)]

  def pair(values: dict[str, float], unit: float) -> str:
    return " / ".join(f"{values[name] / unit:.1f}" for name in ("lax", "im2col") if name in values)

  return _markdown(
    ["", *contenders, *(f"{a} over {b}" for a, b in ratios), "compile, s", "temporaries, MiB"],
    (
      [
        r.name,
        *(_number(r.seconds[name] * 1e3 if name in r.seconds else None) for name in contenders),
        *(_number(r.speedup(*names)) for names in ratios),
        pair(r.compile_seconds, 1),
        pair(r.temporary_bytes, 2**20),
      ]
      for r in results
    ),
  )


def summary(results: Sequence[Result]) -> str:
  """Geometric means of the speed ratios for each kind of layer, with the worst in brackets."""
  kinds = {kind: [r for r in results if r.kind == kind] for kind in (r.kind for r in results)}

  def mean(members: Sequence[Result], names: tuple[str, str]) -> str:
    ratios = [ratio for r in members if (ratio := r.speedup(*names))]
    return (
      f"{_number(statistics.geometric_mean(ratios))} ({_number(min(ratios))})" if ratios else ""
    )

  return _markdown(
    ["layers", *(f"{a} over {b}" for a, b in _RATIOS)],
    (
      [f"{kind} ({len(members)})", *(mean(members, names) for names in _RATIOS)]
      for kind, members in (kinds | {"all": results}).items()
    ),
  )


def chart(results: Sequence[Result], subtitle: str, path: pathlib.Path) -> None:
  figure = Figure(figsize=(8, 1.3 + 0.22 * len(results)), layout="constrained")
  axes = figure.subplots()
  rows = range(len(results))
  ours = [r.speedup("im2col", "lax") or 1 for r in results]
  axes.barh(rows, [ratio - 1 for ratio in ours], left=1, color="#3b78c2", label='im2jax, "im2col"')
  for name, label, marker, color in (
    ("auto", 'im2jax, "auto"', "|", "black"),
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
  axes.xaxis.set_major_formatter("{x:g}x")
  axes.tick_params(labelsize=8)
  axes.grid(axis="x", alpha=0.3)
  axes.legend(fontsize=8)
  axes.set_title(subtitle, fontsize=8)
  figure.suptitle("Speed over XLA's convolution (further right is faster)")
  figure.savefig(path, dpi=110)


def _number(value: float | None) -> str:
  return "" if value is None else f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def _markdown(header: Sequence[str], body: Iterable[Sequence[str]]) -> str:
  rows = [header, *body]
  first, *widths = (max(3, *map(len, column)) for column in zip(*rows, strict=True))
  rows.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
  return "\n".join(
    f"| {' | '.join([row[0].ljust(first), *map(str.rjust, row[1:], widths)])} |" for row in rows
  )
