"""The pooling primitives. They take `windows`, `reducer`, `ignores_padding`, `options`, `context`.

The derivative of a maximum or minimum gathers the tangent under each window's winner. The
transpose of that spreads a cotangent back to the winners. Both find the winners again from `x`.
"""

from collections.abc import Mapping, Sequence
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from im2jax._src.jax_compat import derivatives, experiments, lax_pooling, primitives
from im2jax._src.jax_compat.jaxprs import Primitive
from im2jax._src.jax_compat.lax_pooling import Operation
from im2jax._src.ops.family import Context
from im2jax._src.ops.pooling import sharding
from im2jax._src.ops.pooling.problem import Problem
from im2jax._src.ops.pooling.schedules import Xla
from im2jax._src.options import Options
from im2jax._src.target import Target
from im2jax._src.windows.geometry import Axis, Windows
from im2jax._src.windows.labels import Labels


def problem_of(
  operation: Operation, operands: Sequence[Any], target: Target, context: Context, **params: Any
) -> Problem:
  dtypes = tuple(v.dtype for v in operands)
  params |= dict(in_network=context.in_network, sees_neighbours=context.sees_neighbours)
  return Problem(operation, dtypes=dtypes, target=target, **params)


def _define(name: str, operation: Operation) -> Primitive:
  def result_type(*operands: Any, windows: Windows, **_: Any) -> Any:
    x = operands[-1]
    result = x if operation == "scatter" else lax_pooling.result_type(x, windows)
    return result.update(dtype=operands[0].dtype, weak_type=operands[0].weak_type)

  def expand(target: Target, *operands: jax.Array, options: Options, **params: Any) -> jax.Array:
    problem = problem_of(operation, operands, target, **params)
    return sharding.pool(problem, options.strategy, *operands)

  def label(target: Target, *operands: Any, options: Options, **params: Any) -> Labels | None:
    problem = problem_of(operation, operands, dataclasses.replace(target, devices=1), **params)
    if target.platform != "cpu" and options.strategy == "auto" and Xla().supports(problem):
      return None  # XLA partitions its own pool.
    return sharding.labels_of(problem, options.strategy)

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

OPERATIONS: Mapping[Primitive, Operation] = {
  **dict.fromkeys((sum_p, max_p, min_p), "reduce"),
  gather_p: "gather",
  spread_p: "scatter",
}
BY_NAME = {"sum": sum_p, "max": max_p, "min": min_p, "gather": gather_p, "scatter": spread_p}
