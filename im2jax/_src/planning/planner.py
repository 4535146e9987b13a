"""Chooses the schedule of any operation, as the strategy says."""

from collections.abc import Sequence
import dataclasses
import functools

import jax

from im2jax._src.options import Strategy
from im2jax._src.planning import cost
from im2jax._src.planning.plan import Catalog, Plan, Problem
from im2jax._src.planning.tuning import tuner
from im2jax._src.windows import symbolic


def choose(catalog: Catalog, problem: Problem, strategy: Strategy) -> Plan:
  if strategy in ("tuned", "stored"):  # These ask for this machine's choice, in an export too.
    target = dataclasses.replace(problem.target, is_exported=False)
    problem = dataclasses.replace(problem, target=target)  # type: ignore[type-var]
  plans = ranked(catalog, problem, strategy not in ("im2col", "full"))
  if not problem.is_static:  # Only tracing shows whether JAX can decide a schedule's size checks.
    last = Plan(catalog.last_resort, catalog.last_resort.reason)
    plans = [next((plan for plan in plans if _traces(catalog, problem, plan)), last)]
  if strategy in ("tuned", "stored") and not plans[0].is_final:
    return tuner.improve(catalog, problem, plans, may_measure=strategy == "tuned")
  return plans[0]


@functools.lru_cache(maxsize=4096)
def ranked(catalog: Catalog, problem: Problem, allows_xla: bool) -> Sequence[Plan]:
  """The legal plans: first those that the rules choose, then all candidates, cheapest first."""
  typical, margin = problem.typical(), cost.margin(problem.target.machine)
  estimates = [
    Plan(schedule, schedule.reason, cost.seconds(schedule, typical))
    for schedule in dict.fromkeys(catalog.candidates(problem, allows_xla))
    if schedule.supports(problem) and (typical == problem or schedule.supports(typical))
  ]
  estimates.sort(key=lambda p: (p.seconds or 0) / (margin if p.schedule == catalog.xla else 1))
  ruled = catalog.rules(problem, allows_xla, estimates)
  return (*(plan for plan in ruled if plan.schedule.supports(problem)), *estimates)


def _traces(catalog: Catalog, problem: Problem, plan: Plan) -> bool:
  run = functools.partial(catalog.run, problem, plan.schedule)
  return symbolic.is_provable(lambda: jax.eval_shape(run, *problem.operand_types))
