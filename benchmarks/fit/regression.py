"""Fits a coefficient to each term for each platform, and judges the result by its choices."""

from collections.abc import Iterable, Mapping, Sequence
import dataclasses
import itertools
from typing import Any

import numpy as np
from scipy import sparse

from benchmarks.fit.timings import Timing
from im2jax._src.planning import cost, work

# A problem's candidates meet the same noise, and only their order matters. So this fraction of the
# error that they share is ignored.
_FORGIVEN = 0.8
# Errors beyond this factor count less and less: they are cliffs that no term describes.
_OUTLIER = np.log(1.4)
# Two priors decide a term about which the timings say little: it is about `_USUAL_SHARE` of the
# timings that have the most of it, and it costs the same on each platform. The two weights say how
# many timings each prior counts as.
_USUAL_SHARE, _SHARE_WEIGHT, _PLATFORM_WEIGHT = 0.1, 0.1, 0.2
_STEPS = 30
# Of the close contests with XLA, this share is misjudged by less than the margin.
_WITHIN_MARGIN = 0.6


@dataclasses.dataclass(frozen=True)
class Table:
  """A row for each timing, and a column for each `Timing.platform` and term.

  Attributes:
    contests: an id for each row, shared by the rows of one problem on one machine and JAX.
    problems: an id for each row, shared by all the rows of one problem.
  """

  columns: list[tuple[Any, str]]
  amounts: sparse.csr_array
  seconds: np.ndarray
  is_xla: np.ndarray
  contests: np.ndarray
  problems: np.ndarray

  @classmethod
  def of(cls, timings: Sequence[Timing]) -> "Table":
    terms = (cost.terms(timing.schedule, timing.as_timed).items() for timing in timings)
    rows = [{name: v for name, v in row if v and name != work.UNROLLED} for row in terms]
    names = sorted({name for row in rows for name in row})
    columns = [*itertools.product(sorted({timing.platform for timing in timings}), names)]
    places = {column: i for i, column in enumerate(columns)}
    cells = [
      (v, i, places[t.platform, n]) for i, t in enumerate(timings) for n, v in rows[i].items()
    ]
    values, *where = zip(*cells, strict=True)
    return cls(
      columns,
      sparse.csr_array((values, where), (len(rows), len(columns))),
      np.array([t.seconds for t in timings]),
      np.array([t.schedule == t.catalog.xla for t in timings]),
      _numbered((t.problem, t.cores, t.processor, t.jax) for t in timings),
      _numbered(t.problem for t in timings),
    )

  def only(self, keep: np.ndarray) -> "Table":
    arrays = (self.amounts, self.seconds, self.is_xla, self.contests, self.problems)
    return Table(self.columns, *(array[keep] for array in arrays))

  def estimates(self, coefficients: Mapping[tuple[Any, str], float]) -> np.ndarray:
    return self.amounts @ np.array([coefficients.get(column, 0) for column in self.columns])


def _numbered(keys: Iterable[object]) -> np.ndarray:
  numbers: dict[object, int] = {}
  return np.array([numbers.setdefault(key, len(numbers)) for key in keys])


def _averager(groups: np.ndarray) -> tuple[sparse.csr_array, np.ndarray]:
  """The matrix that gives the mean of each group, and each member's row in that."""
  _, rows, sizes = np.unique(groups, return_inverse=True, return_counts=True)
  return sparse.csr_array((1 / sizes[rows], (rows, np.arange(len(rows))))), rows


def fit(table: Table) -> dict[tuple[Any, str], float]:
  """Each column's seconds, fitted by Gauss-Newton steps in log space to the errors of log time."""
  shares, count = sparse.diags_array(1 / table.seconds) @ table.amounts, len(table.columns)
  over_contest, contests = _averager(table.contests)
  over_platforms, names = _averager(_numbered(name for _, name in table.columns))
  best = np.full(contests.max() + 1, np.inf)
  np.minimum.at(best, contests, table.seconds)
  # A mean of the large amounts of each term, whichever platform has them.
  moments = [(over_platforms @ shares.power(n).sum(0))[names] + 1e-99 for n in (0.5, 1)]
  usual = np.log(_USUAL_SHARE * (moments[0] / moments[1]) ** 2)
  prior = _SHARE_WEIGHT * np.eye(count)
  prior += _PLATFORM_WEIGHT * (np.eye(count) - over_platforms[names].toarray())

  logs = usual
  for step in range(_STEPS):
    ratios = shares @ np.exp(logs)
    errors = np.log(ratios) - _FORGIVEN * (over_contest @ np.log(ratios))[contests]
    slopes = sparse.diags_array(1 / ratios) @ shares @ sparse.diags_array(np.exp(logs))
    slopes -= _FORGIVEN * (over_contest @ slopes)[contests]
    # A candidate that is far behind, both measured and estimated, needs no accurate estimate.
    weights = np.clip(2 * best[contests] / (table.seconds * np.minimum(ratios, 1)), 0.2, 1)
    weighted = slopes.T @ sparse.diags_array(weights * _OUTLIER / np.hypot(errors, _OUTLIER))
    change = np.linalg.solve(weighted @ slopes + prior, weighted @ errors + prior @ (logs - usual))
    logs = logs - np.tanh(change) * (1 if step < _STEPS / 3 else 0.5)
  return {c: float(f"{v:.3g}") for c, v in zip(table.columns, np.exp(logs), strict=True)}


def cross_validated(table: Table, folds: int = 5) -> np.ndarray:
  """An estimate for each row, by a fit that has not seen its problem on any machine."""
  estimates, fold = np.zeros(len(table.seconds)), table.problems % folds
  for i in range(folds):
    estimates[fold == i] = table.only(fold == i).estimates(fit(table.only(fold != i)))
  return estimates


def choices(table: Table, estimates: np.ndarray, margin: float) -> np.ndarray:
  """For each contest, in their order, the row that the planner would choose."""
  order = np.lexsort((estimates / np.where(table.is_xla, margin, 1), table.contests))
  return order[np.unique(table.contests[order], return_index=True)[1]]


def speeds(table: Table, estimates: np.ndarray, margin: float) -> tuple[np.ndarray, np.ndarray]:
  """The speed of each contest's choice relative to the fastest, and to XLA's if that was timed."""
  chosen, fastest = choices(table, estimates, margin), choices(table, table.seconds, 1)
  of_xla = choices(table, 1.0 - table.is_xla, 1)
  over_best, over_xla = (table.seconds[rows] / table.seconds[chosen] for rows in (fastest, of_xla))
  return over_best, over_xla[table.is_xla[of_xla]]


def margin_of(table: Table, estimates: np.ndarray) -> float:
  """The factor by which to beat XLA's estimate: most errors of that ratio are smaller."""
  of_xla = choices(table, 1.0 - table.is_xla, 1)[np.unique(table.contests, return_inverse=True)[1]]
  estimated, measured = (np.log(times / times[of_xla]) for times in (estimates, table.seconds))
  is_close = table.is_xla[of_xla] & ~table.is_xla & (abs(estimated) < np.log(2))
  errors = abs(estimated - measured)[is_close]
  return round(float(np.exp(np.quantile(errors, _WITHIN_MARGIN))), 2)
