"""Computes a weighted filter, with integer or float arithmetic depending on the types.

`w` has one weight for each tap, and is a NumPy array unless it is traced. `cval` is a Python number
or a tracer, and 0 unless the mode is constant.
"""

from collections.abc import Sequence
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from im2jax._src.api import request
from im2jax._src.api.arguments import Caller
from im2jax._src.api.ndimage.dtypes import convert, exact_up_to, float_type, largest_of
from im2jax._src.ops.family import Context
from im2jax._src.ops.filters import headroom, integers, primitives, weighted
from im2jax._src.ops.filters.footprint import Footprint, Views
from im2jax._src.ops.filters.primitives import Core
from im2jax._src.windows.blocks import MAX_UNROLLED
from im2jax._src.windows.dtypes import library_of
from im2jax._src.windows.sizes import MIN_CHANNELS, surely_within

# The assumed upper bound on `abs(w).sum()` for traced weights.
_UNKNOWN_GAIN = 255.0


class _Numbers(NamedTuple):
  """The weights and `cval`, in one type. A `fill` of None is 0."""

  w: Any
  fill: Any


def correlate(
  x: jax.Array, w: Any, cval: Any, footprint: Footprint, dtype: np.dtype, odd_axes: Sequence[int]
) -> jax.Array:
  """Correlates `x` with `w`. Flipping the window along `odd_axes`, if any, negates the weights."""
  real, has_integers = float_type(x.dtype, dtype), integers.is_whole(x.dtype)
  if has_integers and _is_whole(w) and real.kind == "f" and not _fits(x.dtype, w, cval, real):
    wide = integers.wide_type(x.dtype, dtype)
    whole = _Numbers(integers.wrapped(w, wide), _fill(integers.wrapped(cval, wide), wide))
    floats = _Numbers(jnp.asarray(w, real), _fill(cval, real))
    return _exact(x, whole, floats, _fill(integers.fraction_of(cval), real), footprint, dtype)
  if integers.is_whole(dtype) and not _is_whole(w) and x.ndim:
    is_split = has_integers and largest_of(x.dtype) > exact_up_to(real)
    fills = integers.split(cval, real) if is_split else (jnp.asarray(cval, real),)
    total = [jnp.asarray(part, real) for part in _total(w, real)]
    anchor = int(abs(w).argmax()) if _is_known(w) and not w[len(w) // 2] else len(w) // 2
    return _around_anchor(x, jnp.asarray(w, real), total, fills, anchor, footprint, dtype)
  if has_integers:
    factor, odd_axes = 1.0, () if _is_whole(w) else odd_axes
  else:
    gain = abs(w + 0.0).sum(dtype=float) if _is_known(w) else _UNKNOWN_GAIN
    factor = headroom.factor_for(max(gain, 2) if odd_axes else gain)  # A difference may double.
  may_round = not (integers.is_whole(dtype) or (has_integers and _is_whole(w)))
  w, fill = jnp.asarray(w, real), _fill(cval, real)
  return _rounded(x, w, fill, factor, tuple(odd_axes), may_round, footprint, dtype)


def _is_known(value: Any) -> bool:
  return not isinstance(value, jax.core.Tracer)


def _is_whole(value: Any) -> bool:
  if not _is_known(value):
    return integers.is_whole(value.dtype)
  if isinstance(value, int):
    return True
  return np.isrealobj(value) and np.isfinite(value).all() and not integers.fraction_of(value).any()


def _fits(image: np.dtype, w: Any, cval: Any, real: np.dtype) -> bool:
  """Whether `real`, which is faster than integers, holds every partial sum exactly."""
  if not (_is_known(w) and _is_known(cval) and _is_whole(cval)):
    return False
  return abs(w + 0.0).sum(dtype=float) * max(largest_of(image), abs(cval)) <= exact_up_to(real)


def _fill(value: Any, dtype: np.dtype) -> jax.Array | None:
  """`value` as an array, or None if it is known to be 0, since zero padding is free."""
  return None if _is_known(value) and value == 0 else jnp.asarray(value, dtype)


def _total(w: Any, real: np.dtype) -> tuple[Any, Any]:
  """The sum of the weights as (integer, remainder). A sum within rounding of 1 gives (1, 0)."""
  xp = library_of(w)
  # The rounding error of normalising this many weights, in the type that they were given in.
  rounding = np.finfo(np.float64 if w.dtype == np.float64 else np.float32).eps * (4 + len(w) ** 0.5)
  w = w.astype(np.float64 if xp is np else real)
  # Multiples of this unit add up without rounding, and what is left of the weights is small.
  unit = xp.ldexp(xp.ones((), w.dtype), xp.frexp(abs(w).sum())[1] - jnp.finfo(w.dtype).nmant + 2)
  coarse = xp.round(w / unit) * unit
  whole = xp.round(coarse.sum())
  rest = (coarse.sum() - whole) + (w - coarse).sum()
  return whole, xp.where((whole == 1) & (abs(rest) <= float(rounding)), 0, rest)


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6, 7))
def _rounded(
  x: jax.Array,
  w: jax.Array,
  fill: jax.Array | None,
  factor: float,
  odd_axes: tuple[int, ...],
  may_round: bool,
  footprint: Footprint,
  dtype: np.dtype,
) -> jax.Array:
  x, fill = jax.tree.map(lambda v: v.astype(w.dtype) / factor, (x, fill))
  if odd_axes:
    y = _of_pairs(x, w, fill, footprint, odd_axes)
  else:
    y = _plain(x, w, fill, footprint, may_round)
  return convert(y if factor == 1 else headroom.rescaled(y, factor), dtype)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _exact(
  x: jax.Array,
  whole: _Numbers,
  floats: _Numbers,
  fraction: jax.Array | None,
  footprint: Footprint,
  dtype: np.dtype,
) -> jax.Array:
  """Filters integers with integer weights. `fraction` is the fractional part of `cval`."""
  y, real = _plain(x.astype(whole.w.dtype), *whole, footprint), floats.w.dtype
  rest = jnp.zeros((), real)
  if fraction is not None:
    rest = _plain(jnp.zeros_like(x, real), floats.w, fraction, footprint)
  if integers.is_whole(dtype):
    y = y.astype(dtype) if dtype.itemsize == y.dtype.itemsize else y
    return convert(y if fraction is None else integers.truncated(y, rest), dtype)
  # The integer sum may have wrapped, but its low bits still correct the float sum's rounding.
  guess = jnp.trunc(_plain(x.astype(real), *floats, footprint))
  return convert(guess + ((y - integers.wrapped(guess, y.dtype)).astype(real) + rest), dtype)


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def _around_anchor(
  x: jax.Array,
  w: jax.Array,
  total: list[jax.Array],
  fills: tuple[jax.Array, ...],
  anchor: int,
  footprint: Footprint,
  dtype: np.dtype,
) -> jax.Array:
  """Filters to an integer type, where truncation after any rounding could lower a flat region by 1.

  So it computes the value at the tap `anchor` times the sum of the weights, plus the weighted
  differences from that value. Integers that are too wide for floats are split into two images, of
  their high and their low bits.
  """
  images = integers.split(x, w.dtype) if len(fills) == 2 else (x.astype(w.dtype),)
  settings = (anchor, integers.wide_type(x.dtype, dtype), dtype)
  core = Core("weighted", "taps", _sum_around_anchor, settings)
  return primitives.apply(core, footprint, images, fills, w, total, dtype=dtype)


def _sum_around_anchor(
  images: Sequence[Views],
  footprint: Footprint,
  anchor: int,
  wide: np.dtype,
  dtype: np.dtype,
  w: jax.Array,
  total: Sequence[Any],
) -> jax.Array:
  taps, (whole, rest) = footprint.taps, total
  levels = [views.at(taps[anchor]) for views in images]
  changes = [weighted.weighted_sum(views, taps, w, [taps[anchor]] * len(taps)) for views in images]
  y = functools.reduce(jnp.add, changes) + rest * functools.reduce(jnp.add, levels)
  y += whole * levels[-1]
  if len(images) == 1:
    return convert(y, dtype)
  high = integers.wrapped(whole, wide) * integers.wrapped(levels[0], wide)
  return convert(integers.truncated(high, y, whole * levels[0] + y), dtype)


def _of_pairs(
  x: jax.Array, w: jax.Array, fill: jax.Array | None, footprint: Footprint, axes: Sequence[int]
) -> jax.Array:
  """Subtracts the values under opposite weights first, so that a flat region gives exactly 0."""
  taps, window = footprint.taps, footprint.window
  opposite = [tuple(window[i] - 1 - n if i in axes else n for i, n in enumerate(t)) for t in taps]
  kept = [k for k, tap in enumerate(taps) if tap >= opposite[k]]
  pairs = tuple((taps[k], opposite[k]) for k in kept)
  fill = jnp.zeros((), x.dtype) if fill is None else fill
  core = Core("differences", "taps", _sum_of_pairs, (pairs,))
  return primitives.apply(core, footprint, x, fill, w[np.array(kept)])


def _sum_of_pairs(views: Views, _: Any, pairs: Sequence[Any], w: jax.Array) -> jax.Array:
  taps, partners = zip(*pairs, strict=True)
  return weighted.weighted_sum(views, taps, w, partners)


def _plain(
  x: jax.Array, w: jax.Array, fill: jax.Array | None, footprint: Footprint, may_round: bool = False
) -> jax.Array:
  """The plain weighted sum. With `may_round`, `fast_math` from `rewrite` or `enable` applies."""
  window = footprint.window
  if math.prod(window) == 1:
    return x * w[0]
  if footprint.mask is not None or math.prod(window) <= MAX_UNROLLED:
    fill = jnp.zeros((), w.dtype) if fill is None else fill
    core = Core("weighted", "taps", weighted.of_footprint)
    return primitives.apply(core, footprint, x, fill, w, follows_fast_math=may_round)
  # A short last axis that is not filtered becomes channels, which the convolution can vectorise.
  is_short = surely_within(x.shape[-1], MIN_CHANNELS)
  has_channels = window[-1] == 1 and is_short and not jax.typeof(x).sharding.spec[-1]
  images, rank = x[None] if has_channels else x[None, ..., None], x.ndim - has_channels
  kernel = jnp.broadcast_to(w.reshape(*window[:rank], 1), (*window[:rank], images.shape[-1]))
  asked = request.Request(
    convention="depthwise",
    options=dict(strategy="auto"),
    padding=footprint.sides[:rank],
    pad_mode=footprint.mode,
    pad_value=fill,
    precision="highest",
    context=Context(whole_numbers=not may_round, follows_fast_math=may_round),
  )
  y = request.convolve(Caller("ndimage"), images, kernel, asked)
  return y[0] if has_channels else y[0, ..., 0]
