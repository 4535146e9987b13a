"""Solves for the coefficients of each platform, and writes them unless they choose worse."""

import collections
from collections.abc import Sequence
import itertools
import json
import pathlib
from typing import Any

import numpy as np

from benchmarks.fit import regression
from benchmarks.fit.timings import Timing
from im2jax._src.planning import cost
from im2jax._src.target import Machine

# On fewer problems than this, a model can look good by luck.
MIN_PROBLEMS = 200


def solved(timed: Sequence[Timing], table: regression.Table) -> list[dict[str, Any]]:
  """What `coefficients.json` holds for these timings."""
  coefficients, estimates, sets = regression.fit(table), regression.cross_validated(table), []
  for platform in sorted({timing.platform for timing in timed}):
    rows = np.array([timing.platform == platform for timing in timed])
    own, margin = (
      [*itertools.compress(timed, rows)],
      regression.margin_of(table.only(rows), estimates[rows]),
    )
    found = dict(
      instructions=[*platform[0]],
      jax=[*platform[1]],
      timings={**collections.Counter(timing.processor for timing in own)},
      cores=max(timing.cores for timing in own),
      margin=margin,
      held_out=_score(table.only(rows), estimates[rows], margin),
      seconds={name: value for (its, name), value in coefficients.items() if its == platform},
    )
    sets.append(found)
  return sets


def update(output: pathlib.Path, timed: Sequence[Timing]) -> str:
  """Writes new coefficients to `output` unless they choose worse, and returns a report."""
  problems = collections.Counter(
    platform for platform, _ in {(t.platform, t.problem) for t in timed}
  )
  if min(problems.values()) < MIN_PROBLEMS:
    return f"Refused to write a model: judging one takes {MIN_PROBLEMS} problems on each platform."
  present_sets = json.loads((output if output.exists() else cost.COEFFICIENTS).read_bytes())
  table, lines, is_worse = regression.Table.of(timed), [], False
  sets = solved(timed, table)
  for platform, found in zip(sorted(problems), sets, strict=True):
    present = cost.set_for(present_sets, Machine(instructions=platform[0], jax_version=platform[1]))
    part = table.only(np.array([timing.platform == platform for timing in timed]))
    estimates = part.estimates({(platform, name): v for name, v in present["seconds"].items()})
    score, bar = found["held_out"], _score(part, estimates, present["margin"])
    # The present model has seen most of these timings, so it is judged by its held-out score too.
    bar = {name: min(bar[name], present["held_out"][name]) for name in ("mean", "worst")}
    is_worse |= any(score[name] < bar[name] for name in bar)
    lines.append(f"{platform}: the new model scores {score}, and the present one {bar}.")
  if is_worse:
    return "\n".join([*lines, "Refused to write it: it chooses worse than the present one."])
  output.write_text(json.dumps(sets, indent=1) + "\n")
  return "\n".join([*lines, f"Wrote {output}"])


def _score(table: regression.Table, estimates: np.ndarray, margin: float) -> dict[str, float]:
  """The choices' mean and worst speed relative to the fastest, and the share under 0.8 of XLA's."""
  over_best, over_xla = regression.speeds(table, estimates, margin)
  figures = dict(mean=over_best.mean(), worst=over_best.min(), losses=np.mean(over_xla < 0.8))
  return {name: round(float(figure), 3) for name, figure in figures.items()}
