"""Pools, as the transforms see them."""

from im2jax._src.jax_compat import jaxprs, lax_pooling, primitives
from im2jax._src.jax_compat.jaxprs import Equation, Site
from im2jax._src.ops.family import Family, context_of
from im2jax._src.ops.pooling.planning import CATALOG
from im2jax._src.ops.pooling.primitives import BY_NAME, OPERATIONS, problem_of
from im2jax._src.ops.pooling.record import PoolRecord
from im2jax._src.ops.pooling.schedules import Xla
from im2jax._src.ops.record import shared_fields
from im2jax._src.options import Options
from im2jax._src.planning import planner
from im2jax._src.planning.plan import Plan
from im2jax._src.windows.dtypes import wide_enough_for
from im2jax._src.windows.indices import check_steps


def _has(eqn: Equation) -> bool:
  return eqn.primitive in OPERATIONS or lax_pooling.meaning_of(eqn) is not None


def _replace(eqn: Equation, site: Site, options: Options) -> Equation:
  if eqn.primitive in OPERATIONS or (meaning := lax_pooling.meaning_of(eqn)) is None:
    return eqn.replace(params={**eqn.params, "options": options})
  operation, reducer = meaning
  windows = lax_pooling.windows_of(
    jaxprs.operand_types(eqn)[0 if operation == "reduce" else 1].shape, eqn.params
  )
  check_steps(windows)
  params = dict(windows=windows, reducer=reducer, ignores_padding=False)
  return jaxprs.with_first_operands(eqn, 1 if operation == "reduce" else 2).replace(
    primitive=BY_NAME[reducer if operation == "reduce" else operation],
    params=dict(params, options=options, context=context_of(eqn, site)),
  )


def _describe(eqn: Equation, site: Site, options: Options | None) -> PoolRecord:
  ours = _replace(eqn, site, options or Options())
  operands, params = jaxprs.operand_types(ours), {**ours.params}
  strategy = params.pop("options").strategy
  target = primitives.default_target(jaxprs.result_type(eqn))
  problem = problem_of(OPERATIONS[ours.primitive], operands, target, **params)
  with wide_enough_for(*operands):
    plan = planner.choose(CATALOG, problem, strategy) if options else Plan(Xla(), "pooling is off")
  fields = shared_fields(eqn, site, problem.windows, plan) | {"dtype": operands[-1].dtype}
  return PoolRecord(**fields, reducer=problem.reducer, operation=problem.operation)


def _channel_axis(eqn: Equation) -> int | None:
  params = {name: value for name, value in eqn.params.items() if name != "options"}
  operands, target = jaxprs.operand_types(eqn), primitives.default_target()
  return problem_of(OPERATIONS[eqn.primitive], operands, target, **params).channel_axis


POOLS = Family(lax_pooling.PRIMITIVES, OPERATIONS, _replace, _describe, _has, _channel_axis)
