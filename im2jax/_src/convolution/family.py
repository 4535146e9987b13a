"""Convolutions, as the transforms see them."""

from collections.abc import Iterator
import functools
from typing import Any

import jax

from im2jax._src.convolution import patch_copies, planning
from im2jax._src.convolution.columns import Columns
from im2jax._src.convolution.heuristics import fast_math
from im2jax._src.convolution.operation import Convolution
from im2jax._src.convolution.primitives import PRIMITIVES, lax_conv_p, replace
from im2jax._src.convolution.problem import Problem
from im2jax._src.convolution.record import FFT_HINT, Record
from im2jax._src.family import Family, options_at
from im2jax._src.jax_compat import jaxprs, primitives
from im2jax._src.jax_compat.jaxprs import ClosedJaxpr, Equation, Site
from im2jax._src.options import Options
from im2jax._src.windows.dtypes import wide_enough_for


def _replace(eqn: Equation, site: Site, options: Options) -> Equation | ClosedJaxpr:
  if not _becomes_copy(eqn, site, options):
    return replace(eqn, options_at(eqn, site, options))
  convolution = Convolution.of(jaxprs.operand_types(eqn), eqn.params)
  return jaxprs.trace_in_place_of(
    eqn, lambda x, _: patch_copies.copy(convolution.geometry, x).astype(convolution.result)
  )


def _becomes_copy(eqn: Equation, site: Site, options: Options) -> bool:
  return (
    eqn.primitive is lax_conv_p and options.strategy != "full" and patch_copies.is_copy(eqn, site)
  )


def _describe(eqn: Equation, site: Site, options: Options | None) -> Record:
  x, w, *_ = avals = jaxprs.operand_types(eqn)
  convolution = Convolution.of(avals, eqn.params)
  geometry, columns = convolution.geometry, Columns(convolution.geometry)
  with wide_enough_for(*avals, jaxprs.result_type(eqn)):
    planned = _planned(eqn, site, options)
  return Record(
    **planned,
    variant=convolution.variant,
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
    flops=geometry.flops,
    index_map=columns.index_map,
    source=site.source_of(eqn),
    name=site.name_of(eqn),
  )


def _planned(eqn: Equation, site: Site, options: Options | None) -> dict[str, Any]:
  """The fields of a record that say what will run."""
  if options is None:
    return dict(schedule="xla", reason="left out by where", column_bytes=0)
  if _becomes_copy(eqn, site, options):
    return dict(schedule="copy", reason="the kernel only picks out each tap", column_bytes=0)
  plans = [
    (problem, planning.choose(problem, options.strategy))
    for problem in _problems(eqn, options_at(eqn, site, options))
  ]
  sizes = (plan.schedule.workspace(problem) for problem, plan in plans)
  problem, plan = plans[-1]  # Zero points expand into several convolutions, the main one last.
  is_settled = options.fast_math or options.whole_numbers
  misses_fft = not is_settled and fast_math.fft_is_far_ahead(problem)
  return dict(
    schedule=plan.schedule.name,
    reason=plan.reason + FFT_HINT * misses_fft,
    column_bytes=functools.reduce(jax.core.max_dim, sizes),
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


CONVOLUTIONS = Family({lax_conv_p}, set(PRIMITIVES.values()), _replace, _describe)
