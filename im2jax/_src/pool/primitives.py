"""The pooling primitives. They take `windows`, `reducer`, `ignores_padding`, `options`, `context`.

The derivative of a maximum or minimum gathers the tangent under each window's winner. The
transpose of that spreads a cotangent back to the winners. Both find the winners again from `x`.
"""

from collections.abc import Mapping, Sequence
import dataclasses
import functools
from typing import Any

import jax
from jax import lax
from jax.extend import core
import jax.numpy as jnp

from im2jax._src.family import BaseRecord, Context, Family, Seconds, context_of, shared_fields
from im2jax._src.jax_compat import derivatives, experiments, jaxprs, lax_pooling, primitives
from im2jax._src.jax_compat.lax_pooling import Operation, Reducer, identity_of
from im2jax._src.options import Options, Strategy
from im2jax._src.passes.sites import Site
from im2jax._src.planning import planner
from im2jax._src.planning.plan import Plan
from im2jax._src.pool import schedules
from im2jax._src.pool.problem import Problem
from im2jax._src.pool.schedules import CATALOG, Xla
from im2jax._src.sharding import halos
from im2jax._src.sharding.halos import Cut, Shards
from im2jax._src.sharding.labels import Labels
from im2jax._src.target import Target
from im2jax._src.windows import gathers
from im2jax._src.windows.dtypes import accumulator_of, wide_enough_for
from im2jax._src.windows.gathers import check_steps
from im2jax._src.windows.geometry import Axis, Windows
from im2jax._src.windows.sizes import is_static


def _problem_of(
  operation: Operation, operands: Sequence[Any], target: Target, context: Context, **params: Any
) -> Problem:
  dtypes = tuple(v.dtype for v in operands)
  params |= dict(in_network=context.in_network, sees_neighbours=context.sees_neighbours)
  return Problem(
    operation, dtypes=dtypes, target=target, follows_layer=bool(context.fusion), **params
  )


def _define(name: str, operation: Operation) -> core.Primitive:
  def result_type(*operands: Any, windows: Windows, **_: Any) -> Any:
    x = operands[-1]
    result = x if operation == "scatter" else lax_pooling.result_type(x, windows)
    return result.update(dtype=operands[0].dtype, weak_type=operands[0].weak_type)

  def expand(target: Target, *operands: jax.Array, options: Options, **params: Any) -> jax.Array:
    problem = _problem_of(operation, operands, target, **params)
    return _pool(problem, options.strategy, *operands)

  def label(target: Target, *operands: Any, options: Options, **params: Any) -> Labels | None:
    problem = _problem_of(operation, operands, dataclasses.replace(target, devices=1), **params)
    if target.platform != "cpu" and options.strategy == "auto" and Xla().supports(problem):
      return None  # XLA partitions its own pool.
    return _labels_of(problem, options.strategy)

  def batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, windows: Windows, **params: Any
  ) -> jax.Array:
    with_axis_first = jax.vmap(lambda *operands: operands, tuple(axes))
    operands = with_axis_first(*operands)
    windows = Windows((Axis(operands[0].shape[0], 1), *windows.axes))
    return primitive.bind(*operands, windows=windows, **params)

  primitive = primitives.define(name, result_type, expand, batch, label)
  return primitive


def _transpose_sum(cotangent: jax.Array, _: Any, *, windows: Windows, **params: Any) -> jax.Array:
  if 0 in (*windows.input_shape, *windows.output_shape):
    return jnp.zeros_like(cotangent, shape=windows.input_shape)
  back = Windows(tuple(axis.transposed() for axis in windows.axes))
  return sum_p.bind(cotangent, windows=back, **params)


def _pool(problem: Problem, strategy: Strategy, *operands: jax.Array) -> jax.Array:
  """Plans and runs a pool on the arrays as given, with no halo exchange."""
  return schedules.run(problem, planner.choose(CATALOG, problem, strategy).schedule, *operands)


def _labels_of(problem: Problem, strategy: Strategy) -> Labels:
  run = functools.partial(_run_on_shards, problem, strategy)
  return Labels.one_to_one(problem.windows.input_shape, len(problem.dtypes) + 1, run)


sum_p = _define("im2jax_window_sum", "reduce")
max_p = _define("im2jax_window_max", "reduce")
min_p = _define("im2jax_window_min", "reduce")
gather_p = _define("im2jax_window_gather", "gather")
spread_p = _define("im2jax_window_spread", "scatter")

derivatives.define_linear(sum_p, _transpose_sum)
experiments.treat_as_linear(sum_p)
derivatives.define_selection(max_p, gather_p.bind)
derivatives.define_selection(min_p, gather_p.bind)
derivatives.define_linear_in_first(gather_p, adjoint=spread_p)
derivatives.define_linear_in_first(spread_p, adjoint=gather_p)

_OPERATIONS: Mapping[core.Primitive, Operation] = {
  **dict.fromkeys((sum_p, max_p, min_p), "reduce"),
  gather_p: "gather",
  spread_p: "scatter",
}
BY_NAME = {"sum": sum_p, "max": max_p, "min": min_p, "gather": gather_p, "scatter": spread_p}


def _run_on_shards(
  problem: Problem, strategy: Strategy, shards: Mapping[str, Shards], *operands: jax.Array
) -> jax.Array:
  (*sources, x), axes, scatters = operands, problem.windows.axes, problem.operation == "scatter"
  cuts = {int(i): Cut.of_outputs(axes[int(i)], cut) for i, cut in shards.items()}
  if sources and problem.ignores_padding:
    cuts = {i: cut.with_padding_apart() for i, cut in cuts.items()}
  x = halos.fetch(x, cuts, identity_of(problem.reducer, x.dtype))
  if scatters:
    sources = [sources[0].astype(accumulator_of(problem.dtypes[0]))]  # Halos are added to it.
    for i, cut in cuts.items():
      sources = [cut.shards.fill_beyond(sources[0], i, axes[i].output)]
  else:
    sources = [halos.fetch(source, cuts) for source in sources]

  def run(own: Mapping[int, Axis]) -> jax.Array:
    windows = Windows(tuple(own.get(i, axis) for i, axis in enumerate(axes)))
    dtypes = tuple(v.dtype for v in (*sources, x))
    part = dataclasses.replace(problem, windows=windows, dtypes=dtypes)
    blocks = zip((*sources, x), part.operand_shapes, strict=True)
    y = _pool(part, strategy, *(lax.slice(v, [0] * v.ndim, shape) for v, shape in blocks))
    sides = [Axis(n, 1, high=full - n) for n, full in zip(y.shape, x.shape, strict=True)]
    return gathers.pad(y, sides, 0) if scatters else y

  y = halos.with_own_axes(cuts, run)
  return halos.add_back(y, cuts).astype(problem.dtypes[0]) if scatters else y


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoolRecord(BaseRecord):
  """One pool. Fields shared with `Record` mean the same, with one number for each array axis.

  Attributes:
    reducer: `"max"`, `"min"` or `"sum"`.
    operation: `"reduce"` for the pool itself, `"gather"` for its derivative in forward mode, and
      `"scatter"` for that in reverse mode. The derivatives of a sum are sums.
  """

  reducer: Reducer
  operation: Operation


def _has(eqn: core.JaxprEqn) -> bool:
  return eqn.primitive in _OPERATIONS or lax_pooling.meaning_of(eqn) is not None


def _replace(eqn: core.JaxprEqn, site: Site, options: Options) -> core.JaxprEqn:
  if eqn.primitive in _OPERATIONS or (meaning := lax_pooling.meaning_of(eqn)) is None:
    return eqn.replace(params={**eqn.params, "options": options})
  operation, reducer = meaning
  windows = lax_pooling.windows_of(
    jaxprs.operand_types(eqn)[0 if operation == "reduce" else 1].shape, eqn.params
  )
  operands = eqn.invars[: 1 if operation == "reduce" else 2]
  if reducer == "sum" and (
    absorbed := _with_holes_absorbed(windows, site.producer_of(operands[0]))
  ):
    windows, operands = absorbed
  check_steps(windows)
  params = dict(windows=windows, reducer=reducer, ignores_padding=False)
  return eqn.replace(
    invars=operands,
    primitive=BY_NAME[reducer if operation == "reduce" else operation],
    params=dict(params, options=options, context=context_of(eqn, site)),
  )


def _with_holes_absorbed(windows: Windows, pad: Any) -> tuple[Windows, list[Any]] | None:
  """The same sum, of the array that `pad` put zeros between, or None if it is no such `pad`.

  That is how lax writes the gradient of a strided sum, which need not store or add the zeros.
  """
  if not (pad and pad.primitive is lax.pad_p and windows.padded_shape == windows.input_shape):
    return None
  (x, value), config = pad.invars, pad.params["padding_config"]
  is_zero = isinstance(value, core.Literal) and value.val == 0
  if not (is_zero and any(holes for *_, holes in config) and is_static(*windows.input_shape)):
    return None
  axes = (
    dataclasses.replace(axis, size=size, low=low, high=high, input_dilation=holes + 1)
    for axis, size, (low, high, holes) in zip(windows.axes, x.aval.shape, config, strict=True)
  )
  return Windows(tuple(axes)), [x]


def _planned(eqn: core.JaxprEqn, site: Site, options: Options | None) -> tuple[Problem, Plan]:
  ours = _replace(eqn, site, options or Options())
  operands, params = jaxprs.operand_types(ours), {**ours.params}
  strategy = params.pop("options").strategy
  target = primitives.default_target(jaxprs.result_type(eqn))
  problem = _problem_of(_OPERATIONS[ours.primitive], operands, target, **params)
  with wide_enough_for(*operands):
    plan = planner.choose(CATALOG, problem, strategy) if options else Plan(Xla(), "pooling is off")
  return problem, plan


def _describe(eqn: core.JaxprEqn, site: Site, options: Options | None) -> PoolRecord:
  problem, plan = _planned(eqn, site, options)
  fields = shared_fields(_replace(eqn, site, Options()), site, problem.windows, plan)
  fields["dtype"] = problem.dtypes[-1]
  return PoolRecord(**fields, reducer=problem.reducer, operation=problem.operation)


def _seconds(eqn: core.JaxprEqn, site: Site, options: Options | None) -> Seconds | None:
  problem, plan = _planned(eqn, site, options)
  is_priced = problem.target.platform == "cpu" and problem.is_static and problem.reads
  return Seconds.of(plan, problem, Xla(), Xla()) if is_priced else None


def _channel_axis(eqn: core.JaxprEqn) -> int | None:
  params = {name: value for name, value in eqn.params.items() if name != "options"}
  operands, target = jaxprs.operand_types(eqn), primitives.default_target()
  return _problem_of(_OPERATIONS[eqn.primitive], operands, target, **params).channel_axis


POOLS = Family(
  lax_pooling.PRIMITIVES, _OPERATIONS, _replace, _describe, _has, _channel_axis, _seconds
)
