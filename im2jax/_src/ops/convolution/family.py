"""Convolutions, as the transforms see them."""

from collections.abc import Iterator
import dataclasses
import functools

import jax

from im2jax._src.jax_compat import jaxprs, primitives
from im2jax._src.jax_compat.jaxprs import ClosedJaxpr, Equation, Site
from im2jax._src.ops.convolution import onednn_check, patch_copies, planning
from im2jax._src.ops.convolution.columns import Columns
from im2jax._src.ops.convolution.operation import Convolution
from im2jax._src.ops.convolution.primitives import PRIMITIVES, lax_conv_p, replace
from im2jax._src.ops.convolution.problem import Problem
from im2jax._src.ops.convolution.record import FFT_HINT, IMAGES_HINT, KERNEL_HINT, Record
from im2jax._src.ops.convolution.schedules.onednn import misfit
from im2jax._src.ops.convolution.schedules.xla import Xla
from im2jax._src.ops.family import Context, Family, context_of
from im2jax._src.ops.record import shared_fields
from im2jax._src.options import Options
from im2jax._src.planning.plan import Plan
from im2jax._src.windows.dtypes import wide_enough_for
from im2jax._src.windows.sizes import MIN_CHANNELS, Size, surely_within

# `explain` points out an FFT that would be this many times as fast.
_SEVERALFOLD = 3


def _replace(eqn: Equation, site: Site, options: Options) -> Equation | ClosedJaxpr:
  if not _becomes_copy(eqn, site, options):
    return replace(eqn, options, context_of(eqn, site))
  convolution = Convolution.of(jaxprs.operand_types(eqn), eqn.params)
  return jaxprs.trace_in_place_of(
    eqn, lambda x, _: patch_copies.copy(convolution.geometry, x).astype(convolution.result)
  )


def _becomes_copy(eqn: Equation, site: Site, options: Options) -> bool:
  return (
    eqn.primitive is lax_conv_p and options.strategy != "full" and patch_copies.is_copy(eqn, site)
  )


def _describe(eqn: Equation, site: Site, options: Options | None) -> Record:
  avals = jaxprs.operand_types(eqn)
  convolution = Convolution.of(avals, eqn.params)
  geometry, columns = convolution.geometry, Columns(convolution.geometry)
  with wide_enough_for(*avals, jaxprs.result_type(eqn)):
    plan, column_bytes = _planned(eqn, site, options)
  return Record(
    **shared_fields(eqn, site, geometry, plan),
    variant=convolution.variant,
    kernel_shape=avals[1].shape,
    groups=geometry.groups,
    column_shape=columns.shape,
    column_bytes=column_bytes,
    flops=geometry.flops,
    index_map=columns.index_map,
  )


def _planned(eqn: Equation, site: Site, options: Options | None) -> tuple[Plan, Size]:
  """What will run, and its largest column buffer."""
  if options is None:
    return Plan(Xla(), "left out by where"), 0
  if _becomes_copy(eqn, site, options):
    return Plan(patch_copies.Copy, "the kernel only picks out each tap"), 0
  context = context_of(eqn, site)
  plans = [(p, planning.choose(p, options.strategy)) for p in _problems(eqn, options, context)]
  sizes = (plan.schedule.workspace(problem) for problem, plan in plans)
  problem, plan = plans[-1]  # Zero points expand into several convolutions, the main one last.
  if options.onednn and "OneDnn" not in repr(plan.schedule):
    why = onednn_check.obstacle(problem.numerics, problem.target, options) or misfit(problem)
    plan = dataclasses.replace(plan, reason=plan.reason + f"; not oneDNN, as {why}" * bool(why))
  may_round = not (options.fast_math or context.whole_numbers)
  copies_kernel, copies_images = planning.copies(problem, plan.schedule)
  hints = FFT_HINT * (may_round and planning.gain_of_fft(problem) > _SEVERALFOLD)
  hints += KERNEL_HINT * copies_kernel + IMAGES_HINT * copies_images
  plan = dataclasses.replace(plan, reason=plan.reason + hints)
  return plan, functools.reduce(jax.core.max_dim, sizes)


def _problems(eqn: Equation, options: Options, context: Context) -> Iterator[Problem]:
  """The plain convolutions that an equation stands for."""
  avals, target = jaxprs.operand_types(eqn), primitives.default_target(jaxprs.result_type(eqn))
  if len(avals) == 2:
    yield Convolution.of(avals, eqn.params).problem(options, context, target)
    return
  for inner, _ in jaxprs.equations(primitives.expanded(eqn)):
    if inner.primitive in PRIMITIVES.values():
      yield from _problems(inner, options, context)


def _channel_axis(eqn: Equation) -> int | None:
  if not eqn.params["context"].in_network or eqn.params["options"].strategy == "full":
    return None
  geometry = Convolution.of(jaxprs.operand_types(eqn), eqn.params).geometry
  is_wide = surely_within(MIN_CHANNELS, geometry.groups * geometry.features)
  is_moved = is_wide and not (geometry.features_last or geometry.is_kernel_gradient)
  return geometry.layout.out_spec[1] if is_moved else None


CONVOLUTIONS = Family(
  {lax_conv_p}, set(PRIMITIVES.values()), _replace, _describe, channel_axis=_channel_axis
)
