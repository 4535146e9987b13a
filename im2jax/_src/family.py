"""What the transforms know of a kind of operation: how to replace it, and how to describe it."""

from collections.abc import Callable, Collection
import dataclasses
from typing import Any, NamedTuple, Self

from jax.extend import core
import numpy as np

from im2jax._src.jax_compat import jaxprs
from im2jax._src.options import Options
from im2jax._src.passes.sites import Fusion, Site
from im2jax._src.planning import cost
from im2jax._src.planning.plan import Plan
from im2jax._src.windows.geometry import Windows


@dataclasses.dataclass(frozen=True, kw_only=True)
class BaseRecord:
  """The fields of every record, which `Record` describes."""

  schedule: str
  reason: str
  input_shape: tuple[int, ...]
  output_shape: tuple[int, ...]
  dtype: np.dtype
  window: tuple[int, ...]
  strides: tuple[int, ...]
  dilation: tuple[int, ...]
  input_dilation: tuple[int, ...]
  source: str
  name: str = ""
  milliseconds: float | None = None
  xla_milliseconds: float | None = None


class Seconds(NamedTuple):
  """The time of one run of an operation where it stands: estimated, or measured by `"tuned"`."""

  lax: float
  ours: float

  @classmethod
  def of(cls, plan: Plan, problem: Any, xla: Any, as_written: Any) -> Self:
    """`as_written` prices lax's operation. It is `xla`, but where a loop makes it slower."""
    typical = problem.typical()
    theirs, slowed, ours = (cost.seconds(s, typical) for s in (xla, as_written, plan.schedule))
    if plan.milliseconds and plan.xla_milliseconds and as_written == xla:
      return cls(plan.xla_milliseconds / 1e3, plan.milliseconds / 1e3)
    return cls(max(theirs, slowed), plan.milliseconds / 1e3 if plan.milliseconds else ours)


@dataclasses.dataclass(frozen=True)
class Family:
  """Some of lax's primitives, and ours that stand in for them.

  Attributes:
    originals: lax's primitives.
    replacements: ours, which have the parameters `options` and `context`.
    replace: takes an equation of lax's or ours, and returns our equation with the given options,
      or a jaxpr to put inline.
    describe: returns the record of an equation of lax's or ours, as it would run with the given
      options. Options of None mean that lax's equation is not replaced.
    has: whether an equation with one of these primitives is of the family.
    seconds: as `describe`, the equation's time with lax and with the given options, or None.
    channel_axis: for one of our equations in a channels-first network, the result axis that it
      stores last internally, or None.
  """

  originals: Collection[core.Primitive]
  replacements: Collection[core.Primitive]
  replace: Callable[[core.JaxprEqn, Site, Options], core.JaxprEqn | core.ClosedJaxpr]
  describe: Callable[[core.JaxprEqn, Site, Options | None], BaseRecord]
  has: Callable[[core.JaxprEqn], bool] = lambda eqn: True
  channel_axis: Callable[[core.JaxprEqn], int | None] = lambda eqn: None
  seconds: Callable[[core.JaxprEqn, Site, Options | None], Seconds | None] = lambda *_: None


@dataclasses.dataclass(frozen=True)
class Context:
  """What im2jax has found out about an operation's place in its program.

  Attributes:
    in_network: whether its images come from, or go to, a dense layer. Those run channels-last, and
      XLA fuses its own operations with them.
    sees_neighbours: whether `in_network` was observed. `enable` sees only one operation at a time,
      and assumes that it is in a network.
    is_mapped: whether it runs under `vmap`.
    has_costly_input: whether it is in a network, after an activation such as swish.
    fusion: what XLA would fuse its own operation with.
    has_constant_kernel: whether `freeze` does the work on its kernel beforehand.
    whole_numbers: whether its float operands were integers, which `fast_math` must not round.
    follows_fast_math: whether it is part of a filter, and so takes `fast_math` from `rewrite` or
      `enable`.
    zero_points: the input's and the kernel's zero point, each None unless it is a known scalar.
    pad_modes: on a mesh, what the padding of each spatial axis holds, if that is not zeros. A
      padded copy would not line up with the shards.
  """

  in_network: bool = False
  sees_neighbours: bool = False
  is_mapped: bool = False
  has_costly_input: bool = False
  fusion: Fusion = None
  has_constant_kernel: bool = False
  whole_numbers: bool = False
  follows_fast_math: bool = False
  zero_points: tuple[int | None, int | None] = (None, None)
  pad_modes: tuple[str, ...] = ()


def context_of(eqn: core.JaxprEqn, site: Site) -> Context:
  if context := eqn.params.get("context"):
    return context
  in_network = site.in_network(eqn)
  is_costly = in_network and site.follows_costly_function(eqn)
  return Context(
    in_network, site.sees_neighbours, site.is_mapped(eqn), is_costly, site.fusion_of(eqn)
  )


def shared_fields(eqn: core.JaxprEqn, site: Site, windows: Windows, plan: Plan) -> dict[str, Any]:
  x = jaxprs.operand_types(eqn)[0]
  return dict(
    schedule=plan.schedule.name,
    reason=plan.reason,
    input_shape=x.shape,
    output_shape=jaxprs.result_type(eqn).shape,
    dtype=x.dtype,
    window=windows.window_shape,
    strides=tuple(axis.stride for axis in windows.axes),
    dilation=tuple(axis.dilation for axis in windows.axes),
    input_dilation=tuple(axis.input_dilation for axis in windows.axes),
    source=site.source_of(eqn),
    name=site.name_of(eqn),
    milliseconds=plan.milliseconds,
    xla_milliseconds=plan.xla_milliseconds,
  )
