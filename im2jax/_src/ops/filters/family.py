"""Filters, resizes and sampling, as the transforms see them. They replace nothing of lax's."""

import dataclasses
from typing import Any

import numpy as np

from im2jax._src.jax_compat import jaxprs, primitives
from im2jax._src.jax_compat.jaxprs import Equation, Site
from im2jax._src.ops.blockwise.programs import nested_in, suffix_of
from im2jax._src.ops.family import Family
from im2jax._src.ops.filters import weighted
from im2jax._src.ops.filters.primitives import FILTER
from im2jax._src.ops.record import BaseRecord, Summary
from im2jax._src.ops.resizing.primitives import TABLE, resize_p
from im2jax._src.ops.sampling.sampling import SAMPLE
from im2jax._src.options import Options

_REASONS = {
  "taps": "one fused pass over shifted views, or a loop of such passes",
  "tiles": "the function cannot be unrolled, and is mapped over tiles of windows",
  "lines": "the lines of the footprint share their passes",
  "pool": "a box is a pool",
  "network": "a sorting network is one fused pass",
  "bisection": "one pass counts the smaller values, for each bit of the result",
  "histogram": "running counts of 8-bit values cost the same for any box",
  "wavelet": "a wavelet matrix costs the same for any length",
  "fft": "fast_math allows it, and the window is large",
  "gathers": "a few pixels around each computed position, this many on each axis",
  "table": "each output is a sum of a few gathered pixels",
  "computed": "a table of the weights would be too large",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class FilterRecord(BaseRecord):
  """One pass of a filter or of `resize`. Its `window` has one number for each axis.

  Attributes:
    operation: such as `"rank"` or `"resize"`. For a derivative it ends in `" jvp"` or `" grad"`.
  """

  operation: str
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
  milliseconds: float | None = None
  xla_milliseconds: float | None = None

  def _summary(self) -> Summary:
    return Summary(self.operation, self.reason)


def _describe(eqn: Equation, site: Site, _: Any) -> FilterRecord:
  x = jaxprs.operand_types(eqn)[0]
  operation, schedule, window = _DESCRIPTIONS[eqn.primitive](x, eqn)
  return FilterRecord(
    operation=operation,
    schedule=schedule,
    reason=_REASONS[schedule],
    input_shape=x.shape,
    output_shape=jaxprs.result_type(eqn).shape,
    dtype=x.dtype,
    window=(1,) * (x.ndim - len(window)) + window,
    strides=(1,) * x.ndim,
    dilation=(1,) * x.ndim,
    input_dilation=(1,) * x.ndim,
    source=site.source_of(eqn),
    name=site.name_of(eqn),
  )


def _of_filter(x: Any, eqn: Equation) -> tuple[str, str, tuple[int, ...]]:
  base, suffix = nested_in(eqn.params["program"])[-1], suffix_of(eqn.params["program"])
  may_round = eqn.params["options"].fast_math and eqn.params["context"].follows_fast_math
  is_fft = may_round and weighted.suits_fft(
    primitives.default_target(), base.footprint, base.sizes, x.dtype
  )
  return (
    base.core.operation + suffix,
    "fft" if is_fft else base.core.schedule,
    base.footprint.window,
  )


def _of_resize(x: Any, eqn: Equation) -> tuple[str, str, tuple[int, ...]]:
  resizing, at = eqn.params["resizing"], eqn.params["at"]
  window = tuple(resizing.taps if i == at else 1 for i in range(x.ndim))
  schedule = "table" if resizing.fits_table else "computed"
  return "resize" + " grad" * resizing.is_transposed, schedule, window


def _of_table(x: Any, eqn: Equation) -> tuple[str, str, tuple[int, ...]]:
  program = eqn.params["program"]
  return "resample" + suffix_of(program), "table", nested_in(program)[-1].window


def _of_sampling(x: Any, eqn: Equation) -> tuple[str, str, tuple[int, ...]]:
  program = eqn.params["program"]
  return "sample" + suffix_of(program), "gathers", (nested_in(program)[-1].how.taps,)


_DESCRIPTIONS = {
  FILTER.primitive: _of_filter,
  resize_p: _of_resize,
  TABLE.primitive: _of_table,
  SAMPLE.primitive: _of_sampling,
}


def _replace(eqn: Equation, _: Site, options: Options) -> Equation:
  """Of the options, only `fast_math` applies here, and only to sums that may be rounded."""
  if not getattr(eqn.params.get("context"), "follows_fast_math", False):
    return eqn
  return eqn.replace(params={**eqn.params, "options": Options(fast_math=options.fast_math)})


FILTERS = Family((), _DESCRIPTIONS, _replace, _describe)
