"""The benchmark's results as Markdown tables."""

from collections.abc import Iterable, Sequence
import statistics

from benchmarks.results import Result, Run

_CONTENDERS = (
  *(
    "lax",
    "scipy",
    "slices",
    "jax.image",
    "jax.scipy",
    "opencv",
    "lax.map",
    "baseline",
    "full",
    "im2col",
    "convolutions",
    "auto",
    "channels_last",
    "frozen",
    "frozen_fast",
    "enabled",
    "tuned",
  ),
  *(
    "fast",
    "tuned_fast",
    "onednn",
    "all_options",
    *("tiled", "tiled_64_mib", "tiled_fast", "again", "by_hand", "stream"),
    "int8",
    "int8_constants",
    "torch",
    "onnxruntime",
    "limit",
  ),
)
_RATIOS = (
  *(("im2col", "lax"), ("auto", "lax"), ("tuned", "lax"), ("tuned", "auto")),
  *(("auto", "baseline"), ("tuned", "baseline"), ("auto", "torch"), ("auto", "onnxruntime")),
  *(("auto", "scipy"), ("auto", "opencv"), ("auto", "slices"), ("auto", "jax.image")),
  *(("auto", "channels_last"), ("frozen", "torch"), ("frozen_fast", "onnxruntime")),
  ("auto", "jax.scipy"),
  *(("tiled", "auto"), ("tiled", "torch"), ("tiled_fast", "onnxruntime")),
  *(("stream", "again"), ("stream", "by_hand")),
  *(("int8", "auto"), ("int8_constants", "auto"), ("int8", "onnxruntime")),
)
_FAST_RATIOS = (
  *(("fast", "auto"), ("tuned_fast", "auto")),
  *(("auto", "torch"), ("fast", "torch"), ("tuned_fast", "torch"), ("all_options", "torch")),
  *(("auto", "onnxruntime"), ("tuned_fast", "onnxruntime")),
)
GUARDED = (("auto", "lax"), ("tuned", "lax"), ("tuned", "auto"), ("frozen", "lax"))
"""In each pair, the first should never be slower."""
_LOSS = 0.9


def sections(run: Run) -> str:
  """For each suite its table, and for a long one summaries and losses."""
  parts = []
  for suite, members in run.suites.items():
    parts += [f"### {suite.capitalize()}", table(members)]
    if len(members) > 3:
      has_fast = {"fast", "tuned_fast"} & members[0].seconds.keys()
      parts += [summary(members), *[summary(members, _FAST_RATIOS)] * bool(has_fast)]
      parts += [losses(members)] * ("lax" in members[0].seconds)
  return "\n\n".join(parts)


def table(results: Sequence[Result]) -> str:
  """Milliseconds, speed over lax, and compile seconds and temporary MiB as lax / auto / tiled."""
  contenders = [name for name in _CONTENDERS if any(name in r.seconds for r in results)]
  ours = [name for name in ("auto", "tuned") if name in contenders] or ["enabled"]
  ours = ours if "lax" in contenders else []

  def pair(values: dict[str, float], unit: float, digits: int) -> str:
    return " / ".join(
      f"{values[n] / unit:.{digits}f}"
      for n in ("lax", "jax.scipy", "auto", "tiled", "tiled_64_mib")
      if n in values
    )

  return markdown(
    ["", *contenders, *(f"{name} over lax" for name in ours), "compile, s", "temporaries, MiB"],
    (
      [
        r.name,
        *(_number(r.seconds[name] * 1e3 if name in r.seconds else None) for name in contenders),
        *(_number(r.speedup(name, "lax")) for name in ours),
        pair(r.compile_seconds, 1, 2),
        pair(r.temporary_bytes, 2**20, 0),
      ]
      for r in results
    ),
  )


def summary(results: Sequence[Result], ratios: Sequence[tuple[str, str]] = _RATIOS) -> str:
  """Speed ratios for each kind of layer: the geometric mean, the median and the worst."""
  kinds = {kind: [r for r in results if r.kind == kind] for kind in (r.kind for r in results)}
  pairs = [pair for pair in ratios if any(r.speedup(*pair) for r in results)]

  def figures(members: Sequence[Result], pair: tuple[str, str]) -> str:
    ratios = [ratio for r in members if (ratio := r.speedup(*pair))]
    averages = (statistics.geometric_mean, statistics.median, min) if ratios else ()
    return " / ".join(_number(average(ratios)) for average in averages)

  return markdown(
    ["mean / median / worst", *(f"{a} over {b}" for a, b in pairs)],
    (
      [f"{kind} ({len(members)})", *(figures(members, pair) for pair in pairs)]
      for kind, members in (kinds | {"all": results}).items()
    ),
  )


def losses(results: Sequence[Result]) -> str:
  """The cases in which a default is clearly behind lax, or `"tuned"` behind `"auto"`."""
  found = [r for r in results if any((r.speedup(*pair) or 1) < _LOSS for pair in GUARDED)]
  pairs = [pair for pair in GUARDED if any(r.speedup(*pair) for r in found)]
  rows = (
    [r.name, r.schedules, _number(r.seconds["lax"] * 1e3), *(_number(r.speedup(*p)) for p in pairs)]
    for r in found
  )
  header = ["", "auto's schedules", "lax", *(f"{a} over {b}" for a, b in pairs)]
  return markdown(header, rows) if found else f"No case is under {_LOSS} of lax's speed."


def _number(value: float | None) -> str:
  return "" if value is None else f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def markdown(header: Sequence[str], body: Iterable[Sequence[str]]) -> str:
  rows = [header, *body]
  first, *widths = (max(3, *map(len, column)) for column in zip(*rows, strict=True))
  rows.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
  return "\n".join(
    f"| {' | '.join([row[0].ljust(first), *map(str.rjust, row[1:], widths)])} |" for row in rows
  )
