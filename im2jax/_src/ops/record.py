"""What the records of all families share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from im2jax._src.jax_compat import jaxprs
from im2jax._src.jax_compat.jaxprs import Equation, Site
from im2jax._src.planning.plan import Plan
from im2jax._src.windows.geometry import Windows
from im2jax._src.windows.sizes import Size


class Summary(NamedTuple):
  """What a row of `explain`'s table shows beside the shared fields.

  Attributes:
    kind: what the operation is, in a word or two.
    reason: why it has its schedule.
    details: more for the tooltip.
    column_bytes: its largest column buffer.
    flops: its arithmetic.
    advice: beginnings of sentences. The table completes each with the rows that it applies to.
  """

  kind: str
  reason: str
  details: str = ""
  column_bytes: Size = 0
  flops: Size = 0
  advice: Sequence[str] = ()


class BaseRecord:
  """The fields of every record. Each subclass is a frozen dataclass with its own field order."""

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
  name: str
  milliseconds: float | None
  xla_milliseconds: float | None

  def _summary(self) -> Summary:
    return Summary(type(self).__name__, self.reason)


def shared_fields(eqn: Equation, site: Site, windows: Windows, plan: Plan) -> dict[str, Any]:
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
