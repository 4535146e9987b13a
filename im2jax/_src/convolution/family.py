"""Convolutions, as the transforms see them."""

from collections.abc import Iterator
import functools

import jax

from im2jax._src.convolution import planning
from im2jax._src.convolution.columns import Columns
from im2jax._src.convolution.operation import Convolution
from im2jax._src.convolution.plan import Plan
from im2jax._src.convolution.primitives import PRIMITIVES, lax_conv_p, replace
from im2jax._src.convolution.problem import Problem
from im2jax._src.convolution.record import Record
from im2jax._src.convolution.schedules.xla import Xla
from im2jax._src.family import Family
from im2jax._src.jax_compat import jaxprs, primitives, sources
from im2jax._src.jax_compat.jaxprs import Callers, Equation
from im2jax._src.options import Options


def _describe(eqn: Equation, options: Options | None, callers: Callers) -> Record:
  x, w, *_ = avals = jaxprs.operand_types(eqn)
  convolution = Convolution.of(avals, eqn.params)
  geometry, columns = convolution.geometry, Columns(convolution.geometry)
  plan, column_bytes = Plan(Xla(), "left out by where"), 0
  if options is not None:
    plans = [(p, planning.choose(p, options.strategy)) for p in _problems(eqn, options)]
    # Zero points expand into several convolutions. The last is the main one.
    plan = plans[-1][1]
    column_bytes = functools.reduce(jax.core.max_dim, (q.schedule.workspace(p) for p, q in plans))
  return Record(
    variant=convolution.variant,
    schedule=plan.schedule.name,
    reason=plan.reason,
    input_shape=x.shape,
    kernel_shape=w.shape,
    output_shape=geometry.result_shape,
    dtype=x.dtype,
    window=geometry.window_shape,
    strides=tuple(axis.stride for axis in geometry.axes),
    dilation=tuple(axis.dilation for axis in geometry.axes),
    input_dilation=tuple(axis.input_dilation for axis in geometry.axes),
    groups=geometry.groups,
    column_shape=columns.shape,
    column_bytes=column_bytes,
    flops=geometry.flops,
    index_map=columns.index_map,
    source=sources.source_of(eqn, callers),
    name=sources.name_of(eqn, callers),
    milliseconds=plan.milliseconds,
    xla_milliseconds=plan.xla_milliseconds,
  )


def _problems(eqn: Equation, options: Options) -> Iterator[Problem]:
  """The plain convolutions that an equation stands for."""
  avals, target = jaxprs.operand_types(eqn), primitives.default_target()
  if len(avals) == 2:
    yield Convolution.of(avals, eqn.params).problem(options, target)
    return
  for inner, _ in jaxprs.equations(primitives.expanded(eqn)):
    if inner.primitive in PRIMITIVES.values():
      yield from _problems(inner, options)


CONVOLUTIONS = Family({lax_conv_p}, set(PRIMITIVES.values()), replace, _describe)
