"""The rules for what carries on from strip to strip: scans, cumulative sums and statistics."""

from collections.abc import Sequence
import math
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat import jaxprs
from im2jax._src.jax_compat.derivatives import zeros_of
from im2jax._src.jax_compat.inner import within
from im2jax._src.strips import values
from im2jax._src.strips.values import Fold, Origin, Unsupported, Value, Walked, Whole
from im2jax._src.windows.dtypes import accumulator_of, extreme_of, widened

_COMBINE: dict[str, Any] = {
  **{"sum": lax.add, "prod": lax.mul, "max": lax.max, "min": lax.min},
  **{"and": lax.bitwise_and, "or": lax.bitwise_or, "logsumexp": jnp.logaddexp},
}


def scan(follower: Any, origin: Origin, operands: Sequence[Any]) -> list[Value]:
  """A scan along the axis. Its last carry is a statistic."""
  eqn, (constants, carries) = origin.eqn, jaxprs.counts_of_scan(origin.eqn)
  x = values.walked_among(operands[constants + carries :])[:1]
  if eqn.params["reverse"] or eqn.effects or not x or (x[0].axis, x[0].outer) != (0, 1):
    raise Unsupported
  fixed = [follower.whole(value, origin) for value in operands[: constants + carries]]
  inputs = [follower.along(value, x[0], origin) for value in operands[constants + carries :]]
  delay, body = max(value.lag for value in inputs), eqn.params["jaxpr"]
  # On garbage a derivative may be NaN, and a loop may not end. Otherwise a branch only costs time.
  shuns_garbage = follower.is_derivative or any(e.primitive.name == "while" for e in within(eqn))

  def run(step: Any) -> Any:
    size, arrays = step.sweep.size(inputs[0]), [step.arrays[value] for value in fixed]

    def inside(carry: Any, row: Any) -> Any:
      with jaxprs.in_context_of(origin.located):
        new = jax.core.eval_jaxpr(body.jaxpr, body.consts, *arrays[:constants], *carry, *row)
      return new[:carries], new[carries:]

    def outside(carry: Any, _: Any) -> Any:
      return carry, [*map(zeros_of, body.out_avals[carries:])]

    def advance(carry: Any, row: Any) -> Any:
      if shuns_garbage:
        return lax.cond(row[0], inside, outside, carry, row[1])
      new, results = inside(carry, row[1])
      return [lax.select(row[0], *pair) for pair in zip(new, carry, strict=True)], results

    rows = step.is_inside(inputs[0], -delay, size), [step.read(v, -delay, size) for v in inputs]
    return step.carried(inputs[0], -delay, arrays[constants:], lambda c: lax.scan(advance, c, rows))

  def result(i: int, aval: Any) -> Value:
    def get(step: Any, *_: Any) -> jax.Array:
      return jax.tree.leaves(step.once(run, lambda: run(step)))[i]

    if i < carries:
      return Whole(aval, [*fixed, *inputs], origin, fold=Fold(None, aval.dtype, get))
    return _recurrent(aval, [*fixed, *inputs], origin, get)

  return [result(i, v.aval) for i, v in enumerate(eqn.outvars)]


def cumulative(_: Any, origin: Origin, operands: Sequence[Any]) -> Walked:
  (x,), name = operands, origin.eqn.primitive.name.removeprefix("cum")
  if origin.eqn.params["reverse"] or x.outer != 1:
    raise Unsupported

  def compute(step: Any, start: int, size: int) -> jax.Array:
    strip = widened(step.read(x, start, size))
    identity = _identity(name, strip.dtype)

    def advance(carry: jax.Array) -> Any:
      y = _COMBINE[name](carry, origin.bind([step.masked(x, start, strip, identity)])[0])
      return lax.slice_in_dim(y, size - 1, size, axis=x.axis), y.astype(x.aval.dtype)

    first = jnp.full_like(lax.slice_in_dim(strip, 0, 1, axis=x.axis), identity)
    return step.carried(x, start, first, advance)[1]

  return _recurrent(x.aval, operands, origin, compute)


def reduction(_: Any, origin: Origin, operands: Sequence[Any]) -> Whole:
  return _statistic(origin, operands, origin.eqn.primitive.name.removeprefix("reduce_"))


def contraction(follower: Any, origin: Origin, operands: Sequence[Any]) -> Whole:
  """A product that sums over the axis."""
  x, contracted = values.walked_among(operands)[0], origin.eqn.params["dimension_numbers"][0]
  at = contracted[operands.index(x)].index(x.axis)
  pairs = zip(operands, contracted, strict=True)
  return _statistic(origin, [follower.along(v, x, origin, axes[at]) for v, axes in pairs], "sum")


def _statistic(origin: Origin, operands: Sequence[Walked], name: str) -> Whole:
  aval, start = jaxprs.result_type(origin.eqn), -max(value.lag for value in operands)
  dtype = accumulator_of(aval.dtype) if jnp.issubdtype(aval.dtype, jnp.floating) else aval.dtype

  def add(step: Any, total: jax.Array) -> jax.Array:
    strips = [
      step.masked(v, start, step.read(v, start, step.sweep.size(v)), _identity(name, v.aval.dtype))
      for v in operands
    ]
    if len(strips) == 2:
      return total + origin.bind(strips, preferred_element_type=dtype)[0]
    return _COMBINE[name](total, origin.bind([widened(*strips)])[0])

  return Whole(aval, operands, origin, fold=Fold(_identity(name, dtype), dtype, add))


def _recurrent(aval: Any, operands: Sequence[Value], origin: Origin, compute: Any) -> Walked:
  walked = values.walked_among(operands)
  return Walked(
    aval,
    operands,
    origin,
    compute=compute,
    axis=walked[0].axis,
    rate=walked[0].rate,
    delay=max(value.lag for value in walked),
    is_stored=True,
    reach=(-math.inf, values.reach_of(walked)[1]),
  )


def _identity(name: str, dtype: np.dtype) -> Any:
  if name in ("max", "min", "logsumexp"):
    return extreme_of(dtype, greatest=name == "min")
  return ~np.zeros((), dtype) if name == "and" else np.array(name == "prod", dtype)
