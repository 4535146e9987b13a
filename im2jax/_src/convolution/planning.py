"""Chooses a convolution's schedule, as its strategy says."""

import jax

from im2jax._src.convolution import tuned
from im2jax._src.convolution.heuristics import accelerators, cpu
from im2jax._src.convolution.problem import Problem
from im2jax._src.convolution.schedules.axis_gathers import AxisGathers
from im2jax._src.convolution.schedules.full import Full
from im2jax._src.convolution.schedules.zeros import Zeros
from im2jax._src.options import Strategy
from im2jax._src.tuning.plan import Plan
from im2jax._src.windows import symbolic


def choose(problem: Problem, strategy: Strategy) -> Plan:
  if problem.is_empty:
    return Plan(Zeros(), "there is nothing to add up")
  if strategy == "full":
    return Plan(Full(), "the strategy asks for it")
  heuristic = cpu if problem.target.platform == "cpu" else accelerators
  plan = symbolic.first_provable(
    problem.sizes,
    lambda: _traced(heuristic.choose(problem, allows_xla=strategy != "im2col"), problem),
    lambda: Plan(AxisGathers(), "JAX cannot bound the symbolic sizes that a faster schedule needs"),
  )
  return tuned.choose(problem, plan) if strategy == "tuned" else plan


def _traced(plan: Plan, problem: Problem) -> Plan:
  """Whether JAX can decide all that a schedule asks of symbolic sizes shows only by asking."""
  if not problem.is_static:
    dtype, geometry = problem.numerics.operand, problem.geometry
    operands = (jax.ShapeDtypeStruct(shape, dtype) for shape in geometry.operand_shapes)
    jax.eval_shape(
      lambda x, w: plan.schedule.run(problem, x, w).reshape(geometry.result_shape), *operands
    )
  return plan
