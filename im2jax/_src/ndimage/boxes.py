"""Means and extremes over a box, as im2jax's pools."""

from collections.abc import Callable, Sequence
import functools
import math
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

from im2jax._src.family import Context
from im2jax._src.ndimage import correlation, dtypes, filtering
from im2jax._src.ndimage.arguments import (
  FilterCall,
  Integers,
  Mode,
  Modes,
  Output,
  Values,
  Window,
  documented,
)
from im2jax._src.ndimage.dtypes import clipped, convert, float_type, keeps_digits, number_type
from im2jax._src.ndimage.filtering import Core, Footprint, Views
from im2jax._src.options import Options
from im2jax._src.pool.primitives import BY_NAME
from im2jax._src.windows.geometry import Axis, Windows
from im2jax._src.windows.sorting import from_keys, to_keys


@keeps_digits
@documented()
def uniform_filter1d(
  input: Values,
  size: int,
  axis: int = -1,
  output: Output = None,
  mode: Mode = "reflect",
  cval: ArrayLike = 0.0,
  origin: int = 0,
) -> jax.Array:
  """The mean of `size` neighbours along one axis."""
  call = FilterCall("uniform_filter1d")
  x = call.values("input", input)
  size, axes = call.integer("size", size, 1), call.axes(axis, x, "axis")
  return _checked_mean(
    call, x, output, Window(size, mode=mode, cval=cval, origin=origin, axes=axes)
  )


@keeps_digits
@documented()
def uniform_filter(
  input: Values,
  size: Integers = 3,
  output: Output = None,
  mode: Modes = "reflect",
  cval: ArrayLike = 0.0,
  origin: Integers = 0,
  *,
  axes: Integers | None = None,
) -> jax.Array:
  """The mean of the box of `size` pixels around each pixel."""
  call = FilterCall("uniform_filter")
  x = call.values("input", input)
  dtype = call.result_type(output, x, jnp.iscomplexobj(x))
  for line in Window(size, mode=mode, cval=cval, origin=origin, axes=axes).on(call, x).lines(call):
    x = _checked_mean(call, x, dtype, line) if line.size > 1 else x
  return convert(x, dtype)


def _checked_mean(call: FilterCall, x: jax.Array, output: Any, line: Window) -> jax.Array:
  dtype, box = call.result_type(output, x, jnp.iscomplexobj(x)), line.line(call, x)
  call.check_line("size", line.size, x, *line.axes)
  return _mean(x, box, correlation.cval_of(call, x, line), dtype)


def _mean(x: jax.Array, box: Footprint, cval: Any, dtype: np.dtype) -> jax.Array:
  if x.size == 0:
    return convert(x, dtype)
  real = float_type(x.dtype, dtype)
  if not dtypes.is_whole(dtype):
    return _float_mean(x, jnp.asarray(cval, real), box, dtype)
  # The pixels and `cval` are each split into a value of one integer type and a float remainder.
  is_whole = dtypes.is_whole(x.dtype)
  with jax.ensure_compile_time_eval():
    fill = clipped(cval, number_type(x.dtype) if is_whole else dtypes.wide_type(dtype))
  if isinstance(cval, jax.core.Tracer):
    return _whole_mean(x, fill, cval.astype(real) - fill.astype(real), box, dtype)
  excess = None if is_whole and cval == int(fill) else real.type(cval - int(fill))
  return _whole_mean(x, fill, excess, box, dtype)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _float_mean(x: jax.Array, fill: jax.Array, box: Footprint, dtype: np.dtype) -> jax.Array:
  factor = 1.0 if dtypes.is_whole(x.dtype) else dtypes.headroom_for(math.prod(box.window))
  return convert(
    filtering.apply(_core("mean", _pooled_mean, factor), box, x.astype(fill.dtype), fill), dtype
  )


@functools.partial(jax.jit, static_argnums=(3, 4))
def _whole_mean(
  x: jax.Array, fill: jax.Array, excess: Any, box: Footprint, dtype: np.dtype
) -> jax.Array:
  """The mean for an integer result, by long division on as many bits at a time as cannot overflow.

  `excess` is `cval - fill`, or None if the input is integers and `fill` equals `cval`.
  """
  size, bits, least = math.prod(box.window), 8 * fill.dtype.itemsize, int(np.iinfo(fill.dtype).min)
  whole, wide = x.astype(fill.dtype), dtypes.wide_type(x.dtype, dtype)
  unsigned, offset = np.dtype(f"u{wide.name}"), dtypes.wrapped(least, wide)
  # Subtracting the type's least value makes every value nonnegative.
  values = [(v.astype(wide) - offset).astype(unsigned) for v in (whole, fill)]
  step = 8 * wide.itemsize - 1 - size.bit_length()
  quotient = remainder = jnp.zeros((), unsigned)
  for shift in reversed(range(0, bits, step)):
    part, part_of_fill = ((v >> shift) & unsigned.type(2**step - 1) for v in values)
    total = (remainder << step) + filtering.apply(_core("sum", _total), box, part, part_of_fill)
    digits = lax.div(total, unsigned.type(size))
    quotient, remainder = (quotient << step) + digits, total - digits * size
  if least or bits < 8 * wide.itemsize:
    quotient = quotient.astype(wide) + offset
  if excess is None:
    return convert(quotient + ((quotient < 0) & (remainder != 0)).astype(quotient.dtype), dtype)
  real = excess.dtype
  rests = filtering.apply(_core("sum", _total), box, x.astype(real) - whole.astype(real), excess)
  rest = dtypes.rescaled(remainder.astype(real) + rests, divisor=size)
  rough = quotient.astype(real) + rest if quotient.dtype.kind == "i" else None
  return convert(dtypes.truncated(quotient, rest, rough), dtype)


def pool(x: jax.Array, reducer: str, window: Sequence[int]) -> jax.Array:
  return BY_NAME[reducer].bind(
    x,
    windows=Windows(tuple(map(Axis, x.shape, window))),
    reducer=reducer,
    ignores_padding=reducer != "sum",
    options=Options(),
    context=Context(),
  )


def _total(views: Views, box: Footprint) -> jax.Array:
  return pool(views.padded, "sum", box.window)


def _core(operation: str, run: Callable[..., jax.Array], *settings: Any) -> Core:
  return Core(operation, "pool", run, settings, "a box is a pool")


def extreme(reducer: str) -> Core:
  return _core(reducer, _extreme, reducer)


def _pooled_mean(views: Views, box: Footprint, factor: float) -> jax.Array:
  """Values are divided by `factor` before they are summed, to avoid overflow."""
  sums = pool(views.padded * (1 / factor), "sum", box.window)
  return dtypes.rescaled(sums, factor, math.prod(box.window))


def _extreme(views: Views, box: Footprint, reducer: str) -> jax.Array:
  """Pools integer keys, because comparing floats would flush denormals to zero. NaNs propagate."""
  pooled = functools.partial(pool, reducer=reducer, window=box.window)
  exact = jax.custom_jvp(lambda x: from_keys(pooled(to_keys(x, reducer == "max")), x.dtype))
  exact.defjvp(lambda primals, tangents: (exact(*primals), jax.jvp(pooled, primals, tangents)[1]))
  return exact(views.padded)
