"""The drop-in for `lax.conv_general_dilated`."""

from collections.abc import Sequence
from typing import Any, Unpack

import jax
from jax import lax
from jax.typing import DTypeLike

from im2jax._src.api.arguments import Caller, is_sequence
from im2jax._src.jax_compat.lax_convolution import lax_convolve
from im2jax._src.ops.convolution import primitives
from im2jax._src.ops.family import Context
from im2jax._src.options import OptionKeywords, Options


def conv_general_dilated(
  lhs: jax.Array,
  rhs: jax.Array,
  window_strides: Sequence[int],
  padding: str | Sequence[tuple[int, int]],
  lhs_dilation: Sequence[int] | None = None,
  rhs_dilation: Sequence[int] | None = None,
  dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
  feature_group_count: int = 1,
  batch_group_count: int = 1,
  precision: lax.PrecisionLike = None,
  preferred_element_type: DTypeLike | None = None,
  out_sharding: Any = None,
  **options: Unpack[OptionKeywords],
) -> jax.Array:
  """`lax.conv_general_dilated` through im2col. It accepts, rejects and returns what lax does.

  >>> x, w = jnp.ones((8, 3, 32, 32)), jnp.ones((16, 3, 3, 3))
  >>> im2jax.conv_general_dilated(x, w, (1, 1), "SAME").shape
  (8, 16, 32, 32)

  You can pass it as the `conv_general_dilated=` argument of Flax's `Conv`. `**options` are
  `strategy` (by default `"im2col"`), `max_column_bytes`, `fast_math` and `onednn`.
  """
  caller = Caller("conv_general_dilated", {"x": "lhs"})
  checked = Options().updated(caller.function, options)
  # lax leaves these checks to XLA, whose errors come late and do not name lax's arguments.
  steps = dict(window_strides=window_strides, lhs_dilation=lhs_dilation, rhs_dilation=rhs_dilation)
  for name, value in steps.items():
    if is_sequence(value) and getattr(lhs, "ndim", 0) >= 2:
      caller.per_axis(name, value, lhs.ndim - 2)

  def call_lax() -> jax.Array:
    return lax_convolve(
      lhs,
      rhs,
      window_strides,
      padding,
      lhs_dilation,
      rhs_dilation,
      dimension_numbers,
      feature_group_count,
      batch_group_count,
      precision,
      preferred_element_type,
      out_sharding,
    )

  return primitives.substitution(checked, Context()).call(call_lax)
