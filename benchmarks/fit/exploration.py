"""Picks the timings that would teach the fit the most.

Random problems seldom reach the corners in which one term outweighs the rest, and there the model
makes its worst choices. An estimate is doubtful where its mix of terms is unlike any that was
timed: where it has a high leverage, in the words of regression.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from benchmarks.fit.regression import Table
from benchmarks.fit.timings import Timing

# A candidate matters if it is estimated to take at most this many times as long as the best.
_CLOSE = 3
# Bounds the leverage of a term that no timing has.
_RIDGE = 1e-3


def most_doubtful(timed: Sequence[Timing], estimates: Sequence[Timing]) -> Iterator[list[Timing]]:
  """For one problem after another, the `estimates` to measure, given all those before."""
  table = Table.of([*timed, *estimates])
  seconds, problems = table.seconds, table.problems[len(timed) :]
  shares = table.amounts.toarray() / seconds[:, None]
  shares /= np.linalg.norm(shares, axis=0)
  known, unknown, seconds = shares[: len(timed)], shares[len(timed) :], seconds[len(timed) :]
  inverse = np.linalg.inv(known.T @ known + _RIDGE * np.eye(len(table.columns)))
  best = np.full(problems.max() + 1, np.inf)
  np.minimum.at(best, problems, seconds)
  is_open = seconds <= _CLOSE * best[problems]
  leverage = np.sum(unknown @ inverse * unknown, axis=1)
  while is_open.any():
    rows = np.flatnonzero(problems == problems[np.argmax(np.where(is_open, leverage, -1))])
    doubtful = sorted(rows[is_open[rows]], key=lambda row: -leverage[row])[:2]
    # Only ratios within a problem count, so its cheapest candidates come along.
    chosen = dict.fromkeys([*doubtful, *sorted(rows, key=seconds.__getitem__)[:2]])
    for row in chosen:  # The Sherman-Morrison formula.
      change = inverse @ unknown[row] / np.sqrt(1 + leverage[row])
      inverse -= np.outer(change, change)
      leverage -= (unknown @ change) ** 2
    is_open[rows] = False
    yield [estimates[row] for row in chosen]
