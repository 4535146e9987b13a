"""Chooses a convolution's schedule, as its strategy says."""

from im2jax._src.convolution import tuned
from im2jax._src.convolution.heuristics import accelerators, cpu
from im2jax._src.convolution.problem import Problem
from im2jax._src.convolution.schedules.full import Full
from im2jax._src.convolution.schedules.zeros import Zeros
from im2jax._src.options import Strategy
from im2jax._src.tuning.plan import Plan


def choose(problem: Problem, strategy: Strategy) -> Plan:
  if problem.is_empty:
    return Plan(Zeros(), "there is nothing to add up")
  if strategy == "full":
    return Plan(Full(), "the strategy asks for it")
  heuristic = cpu if problem.target.platform == "cpu" else accelerators
  plan = heuristic.choose(problem, allows_xla=strategy != "im2col")
  return tuned.choose(problem, plan) if strategy == "tuned" else plan
