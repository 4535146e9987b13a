"""Pools, as the transforms see them."""

from im2jax._src.family import Family, options_at
from im2jax._src.jax_compat import jaxprs, lax_pooling, primitives
from im2jax._src.jax_compat.jaxprs import Equation, Site
from im2jax._src.options import Options
from im2jax._src.pooling import planning
from im2jax._src.pooling.primitives import BY_NAME, OPERATIONS, problem_of
from im2jax._src.pooling.record import PoolRecord
from im2jax._src.pooling.schedules import Xla
from im2jax._src.tuning.plan import Plan
from im2jax._src.windows.dtypes import wide_enough_for
from im2jax._src.windows.indices import check_steps


def _has(eqn: Equation) -> bool:
  return eqn.primitive in OPERATIONS or lax_pooling.meaning_of(eqn) is not None


def _replace(eqn: Equation, site: Site, options: Options) -> Equation:
  options = options_at(eqn, site, options)
  if eqn.primitive in OPERATIONS or (meaning := lax_pooling.meaning_of(eqn)) is None:
    return eqn.replace(params={**eqn.params, "options": options})
  operation, reducer = meaning
  operands = eqn.invars[: 1 if operation == "reduce" else 2]
  windows = lax_pooling.windows_of(
    jaxprs.operand_types(eqn)[0 if operation == "reduce" else 1].shape, eqn.params
  )
  check_steps(windows)
  return eqn.replace(
    primitive=BY_NAME[reducer if operation == "reduce" else operation],
    invars=operands,
    params=dict(windows=windows, reducer=reducer, ignores_padding=False, options=options),
  )


def _describe(eqn: Equation, site: Site, options: Options | None) -> PoolRecord:
  ours = _replace(eqn, site, options or Options())
  operands, params = jaxprs.operand_types(ours), ours.params
  strategy = params["options"].strategy
  problem = problem_of(OPERATIONS[ours.primitive], operands, primitives.default_target(), **params)
  with wide_enough_for(*operands):
    plan = planning.choose(problem, strategy) if options else Plan(Xla(), "pooling is off")
  axes = problem.windows.axes
  return PoolRecord(
    reducer=problem.reducer,
    operation=problem.operation,
    schedule=plan.schedule.name,
    reason=plan.reason,
    input_shape=operands[0].shape,
    output_shape=problem.result_shape,
    dtype=operands[-1].dtype,
    window=problem.windows.window_shape,
    strides=tuple(axis.stride for axis in axes),
    dilation=tuple(axis.dilation for axis in axes),
    input_dilation=tuple(axis.input_dilation for axis in axes),
    source=site.source_of(eqn),
    name=site.name_of(eqn),
    milliseconds=plan.milliseconds,
    xla_milliseconds=plan.xla_milliseconds,
  )


POOLS = Family(lax_pooling.PRIMITIVES, OPERATIONS, _replace, _describe, _has)
