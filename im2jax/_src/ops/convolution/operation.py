"""One use of a convolution primitive, lax's or ours."""

from collections.abc import Mapping, Sequence
import dataclasses
from typing import Any

import jax
import numpy as np

from im2jax._src.jax_compat.lax_convolution import geometry_of
from im2jax._src.ops.convolution import onednn_check, zero_points
from im2jax._src.ops.convolution.numerics import Numerics
from im2jax._src.ops.convolution.problem import Problem
from im2jax._src.ops.family import Context
from im2jax._src.options import Options
from im2jax._src.target import Target
from im2jax._src.windows.dtypes import has_zero, is_integer, is_narrow_integer
from im2jax._src.windows.geometry import Geometry, Variant


@dataclasses.dataclass(frozen=True)
class Convolution:
  """What a convolution computes, wherever it runs."""

  geometry: Geometry
  operand: np.dtype  # The type that both operands have when they are multiplied.
  result: np.dtype
  precision: Any
  variant: Variant

  @classmethod
  def of(cls, operands: Sequence[Any], params: Mapping[str, Any]) -> "Convolution":
    x, w, *zeros = operands
    geometry = geometry_of(x.shape, w.shape, params)
    preferred = params["preferred_element_type"]
    result = jax.dtypes.canonicalize_dtype(x.dtype if preferred is None else preferred)
    operand = zero_points.contraction_type(geometry, x.dtype, w.dtype, result) if zeros else x.dtype
    widens = is_narrow_integer(x.dtype) and is_integer(result) and not is_narrow_integer(result)
    variant = "quantized" if zeros or widens else geometry.variant
    return cls(geometry, operand, result, params["precision"], variant)

  def problem(self, options: Options, context: Context, target: Target) -> Problem:
    # Schedules pad with zeros, so a type that has none is widened for them.
    operand, result = (t if has_zero(t) else np.float32 for t in (self.operand, self.result))
    numerics = Numerics.of(operand, result, self.precision, target.platform)
    return Problem(
      self.geometry,
      numerics,
      target,
      options.max_column_bytes,
      in_network=context.in_network,
      is_mapped=context.is_mapped,
      has_constant_kernel=context.has_constant_kernel,
      has_costly_input=context.has_costly_input,
      fast_math=options.fast_math and not context.whole_numbers,
      onednn=onednn_check.operand_types(numerics, target, options),
    )
