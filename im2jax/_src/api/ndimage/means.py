"""The mean over a box, with integer or float arithmetic depending on the types."""

import functools
import math
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.api.ndimage.dtypes import clipped, convert, float_type, number_type
from im2jax._src.ops.filters import boxes, headroom, integers, primitives
from im2jax._src.ops.filters.footprint import Footprint


def mean(x: jax.Array, box: Footprint, cval: Any, dtype: np.dtype) -> jax.Array:
  if x.size == 0:
    return convert(x, dtype)
  real = float_type(x.dtype, dtype)
  if not integers.is_whole(dtype):
    return _float_mean(x, jnp.asarray(cval, real), box, dtype)
  # The pixels and `cval` are each split into a value of one integer type and a float remainder.
  is_whole = integers.is_whole(x.dtype)
  with jax.ensure_compile_time_eval():
    fill = clipped(cval, number_type(x.dtype) if is_whole else integers.wide_type(dtype))
  if isinstance(cval, jax.core.Tracer):
    return _whole_mean(x, fill, cval.astype(real) - fill.astype(real), box, dtype)
  excess = None if is_whole and cval == int(fill) else real.type(cval - int(fill))
  return _whole_mean(x, fill, excess, box, dtype)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _float_mean(x: jax.Array, fill: jax.Array, box: Footprint, dtype: np.dtype) -> jax.Array:
  factor = 1.0 if integers.is_whole(x.dtype) else headroom.factor_for(math.prod(box.window))
  return convert(primitives.apply(boxes.mean(factor), box, x.astype(fill.dtype), fill), dtype)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _whole_mean(
  x: jax.Array, fill: jax.Array, excess: Any, box: Footprint, dtype: np.dtype
) -> jax.Array:
  """The mean for an integer result, by long division on as many bits at a time as cannot overflow.

  `excess` is `cval - fill`, or None if the input is integers and `fill` equals `cval`.
  """
  size, bits, least = math.prod(box.window), 8 * fill.dtype.itemsize, int(np.iinfo(fill.dtype).min)
  whole, wide = x.astype(fill.dtype), integers.wide_type(x.dtype, dtype)
  unsigned, offset = np.dtype(f"u{wide.name}"), integers.wrapped(least, wide)
  # Subtracting the type's least value makes every value nonnegative.
  values = [(v.astype(wide) - offset).astype(unsigned) for v in (whole, fill)]
  step = 8 * wide.itemsize - 1 - size.bit_length()
  quotient = remainder = jnp.zeros((), unsigned)
  for shift in reversed(range(0, bits, step)):
    part, part_of_fill = ((v >> shift) & unsigned.type(2**step - 1) for v in values)
    total = (remainder << step) + primitives.apply(boxes.TOTAL, box, part, part_of_fill)
    digits = lax.div(total, unsigned.type(size))
    quotient, remainder = (quotient << step) + digits, total - digits * size
  if least or bits < 8 * wide.itemsize:
    quotient = quotient.astype(wide) + offset
  if excess is None:
    return convert(quotient + ((quotient < 0) & (remainder != 0)).astype(quotient.dtype), dtype)
  real = excess.dtype
  rests = primitives.apply(boxes.TOTAL, box, x.astype(real) - whole.astype(real), excess)
  rest = headroom.rescaled(remainder.astype(real) + rests, divisor=size)
  rough = quotient.astype(real) + rest if quotient.dtype.kind == "i" else None
  return convert(integers.truncated(quotient, rest, rough), dtype)
