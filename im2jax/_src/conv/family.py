"""Convolutions as the transforms see them: how each is replaced, and its `Record`."""

from collections.abc import Iterator
import dataclasses
import enum
import functools
import itertools

import jax
from jax.extend import core

from im2jax._src.conv import onednn_check, patch_copies, planning
from im2jax._src.conv.columns import Columns
from im2jax._src.conv.primitives import PRIMITIVES, Convolution, lax_conv_p, replace
from im2jax._src.conv.problem import Problem
from im2jax._src.conv.schedules.onednn import OneDnn, misfit
from im2jax._src.conv.schedules.schedule import uses
from im2jax._src.conv.schedules.xla import Xla
from im2jax._src.conv.xla_cost import InLoop
from im2jax._src.family import BaseRecord, Context, Family, Seconds, context_of, shared_fields
from im2jax._src.jax_compat import jaxprs, primitives
from im2jax._src.options import Options
from im2jax._src.passes import sites
from im2jax._src.passes.sites import Site
from im2jax._src.planning.plan import Plan
from im2jax._src.windows.dtypes import wide_enough_for
from im2jax._src.windows.geometry import Variant
from im2jax._src.windows.sizes import MIN_CHANNELS, Size, surely_within

# `explain` points out an FFT that would be this many times as fast.
_SEVERALFOLD = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record(BaseRecord):
  """One convolution.

  Attributes:
    variant: `"dense"`, `"grouped"`, `"depthwise"`, `"transposed"`, `"quantized"` or `"deformable"`.
    schedule: what will run on the arguments' device; `"xla"` where XLA's convolution is kept.
    reason: why, in a few words.
    input_shape: the input's shape, in its own layout.
    kernel_shape: the kernel's shape, in its own layout.
    output_shape: the result's shape.
    dtype: the input's type.
    window: the kernel's spatial sizes.
    strides: the step between windows on each spatial axis.
    dilation: the step between a window's taps on each spatial axis.
    input_dilation: the step between input pixels: a transposed convolution's strides.
    groups: the number of feature or batch groups.
    column_shape: the shape of the whole column tensor.
    column_bytes: the largest column buffer that the schedule makes.
    flops: two for each multiply-add.
    index_map: column index to padded input index, in MLIR's affine syntax.
    is_kernel_gradient: whether it computes the gradient of another convolution's kernel.
    gain: its speed over lax's where it stands: estimated, or with `"tuned"` measured. None where
      there is no estimate.
    source: the calling file and line.
    name: the enclosing name scopes, such as Flax's `block_3/Conv_0`.
    milliseconds: with `strategy="tuned"`, the measured time of the schedule.
    xla_milliseconds: the same for XLA's convolution.
  """

  variant: Variant
  kernel_shape: tuple[int, ...]
  groups: int
  column_shape: tuple[int, ...]
  column_bytes: int
  flops: int
  index_map: str
  is_kernel_gradient: bool = False
  gain: float | None = None


class Advice(enum.Enum):
  """What would make a convolution faster. `explain` ends each sentence with its layers."""

  FFT = "With fast_math=True an FFT would be several times faster"
  FREEZE = "Each call copies a kernel into another layout, which freeze would do once,"
  LAYOUT = "Each call copies images into another layout, which channels-last ones would avoid,"


def advice_for(eqn: core.JaxprEqn, site: Site, options: Options | None) -> list[Advice]:
  if options is None or _becomes_copy(eqn, site, options):
    return []
  context = context_of(eqn, site)
  with wide_enough_for(*jaxprs.operand_types(eqn), jaxprs.result_type(eqn)):
    *_, problem = _problems(eqn, options, context)
    may_round = not (options.fast_math or context.whole_numbers)
    copies = planning.copies(problem, planning.choose(problem, options.strategy).schedule)
    return [
      *itertools.compress(
        Advice, (may_round and planning.gain_of_fft(problem) > _SEVERALFOLD, *copies)
      )
    ]


def _replace(eqn: core.JaxprEqn, site: Site, options: Options) -> core.JaxprEqn | core.ClosedJaxpr:
  if not _becomes_copy(eqn, site, options):
    return replace(eqn, options, context_of(eqn, site))
  convolution = Convolution.of(jaxprs.operand_types(eqn), eqn.params)
  return jaxprs.trace_in_place_of(
    eqn, lambda x, _: patch_copies.copy(convolution.geometry, x).astype(convolution.result)
  )


def _becomes_copy(eqn: core.JaxprEqn, site: Site, options: Options) -> bool:
  return (
    eqn.primitive is lax_conv_p and options.strategy != "full" and patch_copies.is_copy(eqn, site)
  )


def _describe(eqn: core.JaxprEqn, site: Site, options: Options | None) -> Record:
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
    is_kernel_gradient=geometry.is_kernel_gradient,
    gain=seconds.lax / seconds.ours if (seconds := _seconds(eqn, site, options)) else None,
  )


def _seconds(eqn: core.JaxprEqn, site: Site, options: Options | None) -> Seconds | None:
  """Timings are from CPUs, and from what lax can compute in one convolution."""
  avals = jaxprs.operand_types(eqn)
  if len(avals) > 2 or (options and _becomes_copy(eqn, site, options)):
    return None
  as_written = InLoop() if site.callers.in_loop else Xla()
  with wide_enough_for(*avals, jaxprs.result_type(eqn)):
    (problem,) = _problems(eqn, options or Options(), context_of(eqn, site))
    plan = planning.choose(problem, options.strategy) if options else Plan(as_written, "")
    is_priced = (
      problem.target.platform == "cpu" and problem.is_static and hasattr(plan.schedule, "work")
    )
    return (
      Seconds.of(plan, problem, Xla(), as_written) if is_priced and not problem.is_empty else None
    )


def _planned(eqn: core.JaxprEqn, site: Site, options: Options | None) -> tuple[Plan, Size]:
  """What will run, and its largest column buffer."""
  if options is None:
    return Plan(Xla(), "left out by where"), 0
  if _becomes_copy(eqn, site, options):
    return Plan(patch_copies.Copy, "the kernel only picks out each tap"), 0
  context = context_of(eqn, site)
  plans = [(p, planning.choose(p, options.strategy)) for p in _problems(eqn, options, context)]
  sizes = (plan.schedule.workspace(problem) for problem, plan in plans)
  problem, plan = plans[-1]  # Zero points expand into several convolutions, the main one last.
  if options.onednn and not uses(plan.schedule, OneDnn):
    why = onednn_check.obstacle(problem.numerics, problem.target, options) or misfit(problem)
    plan = dataclasses.replace(plan, reason=plan.reason + f"; not oneDNN, as {why}" * bool(why))
  return plan, functools.reduce(jax.core.max_dim, sizes)


def _problems(eqn: core.JaxprEqn, options: Options, context: Context) -> Iterator[Problem]:
  """The plain convolutions that an equation stands for."""
  avals, target = jaxprs.operand_types(eqn), primitives.default_target(jaxprs.result_type(eqn))
  if len(avals) == 2:
    yield Convolution.of(avals, eqn.params).problem(options, context, target)
    return
  for inner, _ in sites.equations(primitives.expanded(eqn)):
    if inner.primitive in PRIMITIVES.values():
      yield from _problems(inner, options, context)


def _channel_axis(eqn: core.JaxprEqn) -> int | None:
  if not eqn.params["context"].in_network or eqn.params["options"].strategy == "full":
    return None
  geometry = Convolution.of(jaxprs.operand_types(eqn), eqn.params).geometry
  is_wide = surely_within(MIN_CHANNELS, geometry.groups * geometry.features)
  is_moved = is_wide and not (geometry.features_last or geometry.is_kernel_gradient)
  return geometry.layout.out_spec[1] if is_moved else None


CONVOLUTIONS = Family(
  {lax_conv_p},
  set(PRIMITIVES.values()),
  _replace,
  _describe,
  channel_axis=_channel_axis,
  seconds=_seconds,
)
