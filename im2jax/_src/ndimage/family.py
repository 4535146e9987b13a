"""Filters, resizes and sampling, as the transforms see them. They replace nothing of lax's."""

import dataclasses
from typing import Any

from jax.extend import core

from im2jax._src.family import BaseRecord, Family
from im2jax._src.jax_compat import jaxprs, primitives
from im2jax._src.ndimage import selection, sums
from im2jax._src.ndimage.filtering import FILTER
from im2jax._src.options import Options
from im2jax._src.passes.sites import Site
from im2jax._src.sampling.resize import TABLE, resize_p
from im2jax._src.sampling.sample import SAMPLE
from im2jax._src.sharding.blockwise import nested_in, suffix_of

_FFT = "fft", "fast_math allows it, and the window is large"
_GATHERS = "gathers", "a few pixels around each computed position, this many on each axis"
_TABLE = "table", "each output is a sum of a few gathered pixels"
_COMPUTED = "computed", "a table of the weights would be too large"

_Description = tuple[str, tuple[str, str], tuple[int, ...]]
"""The operation, its schedule and the reason for that, and the window."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class FilterRecord(BaseRecord):
  """One pass of a filter or of `resize`. Its `window` has one number for each axis.

  Attributes:
    operation: such as `"rank"` or `"resize"`. For a derivative it ends in `" jvp"` or `" grad"`.
  """

  operation: str


def _describe(eqn: core.JaxprEqn, site: Site, _: Any) -> FilterRecord:
  x = jaxprs.operand_types(eqn)[0]
  operation, (schedule, reason), window = _DESCRIPTIONS[eqn.primitive](x, eqn)
  return FilterRecord(
    operation=operation,
    schedule=schedule,
    reason=reason,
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


def _of_filter(x: Any, eqn: core.JaxprEqn) -> _Description:
  base, suffix = nested_in(eqn.params["program"])[-1], suffix_of(eqn.params["program"])
  may_round = eqn.params["options"].fast_math and eqn.params["context"].follows_fast_math
  is_fft = may_round and sums.suits_fft(
    primitives.default_target(), base.footprint, base.sizes, x.dtype
  )
  method = _FFT if is_fft else (base.core.schedule, base.core.reason)
  if base.core.operation == "rank":
    method = selection.method_on(primitives.default_target(), base.core.schedule, base.footprint)
  return base.core.operation + suffix, method, base.footprint.window


def _of_resize(x: Any, eqn: core.JaxprEqn) -> _Description:
  resizing, at = eqn.params["resizing"], eqn.params["at"]
  window = tuple(resizing.taps if i == at else 1 for i in range(x.ndim))
  method = _TABLE if resizing.fits_table else _COMPUTED
  return "resize" + " grad" * resizing.is_transposed, method, window


def _of_table(x: Any, eqn: core.JaxprEqn) -> _Description:
  program = eqn.params["program"]
  return "resample" + suffix_of(program), _TABLE, nested_in(program)[-1].window


def _of_sampling(x: Any, eqn: core.JaxprEqn) -> _Description:
  program = eqn.params["program"]
  return "sample" + suffix_of(program), _GATHERS, (nested_in(program)[-1].how.taps,)


_DESCRIPTIONS = {
  FILTER.primitive: _of_filter,
  resize_p: _of_resize,
  TABLE.primitive: _of_table,
  SAMPLE.primitive: _of_sampling,
}


def _replace(eqn: core.JaxprEqn, _: Site, options: Options) -> core.JaxprEqn:
  """Of the options, only `fast_math` applies here, and only to sums that may be rounded."""
  if not getattr(eqn.params.get("context"), "follows_fast_math", False):
    return eqn
  return eqn.replace(params={**eqn.params, "options": Options(fast_math=options.fast_math)})


FILTERS = Family((), _DESCRIPTIONS, _replace, _describe)
