"""Weighted sums of a window's taps, with integer or float arithmetic depending on the types.

The sum is a primitive whose transpose is the same pass. JAX's would store an image for each tap.
"""

from collections.abc import Sequence
import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.arguments.caller import Caller
from im2jax._src.conv import planning, request
from im2jax._src.conv.primitives import substitution
from im2jax._src.conv.problem import Numerics, Problem
from im2jax._src.family import Context
from im2jax._src.jax_compat import derivatives, experiments, primitives
from im2jax._src.jax_compat.lax_convolution import lax_convolve
from im2jax._src.ndimage import dtypes, filtering
from im2jax._src.ndimage.dtypes import convert, exact_up_to, float_type, largest_of
from im2jax._src.ndimage.filtering import Core, Footprint, Tap, Views
from im2jax._src.options import Options
from im2jax._src.target import Target
from im2jax._src.windows.blocks import MAX_UNROLLED
from im2jax._src.windows.dtypes import library_of
from im2jax._src.windows.geometry import Geometry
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
  real, has_integers = float_type(x.dtype, dtype), dtypes.is_whole(x.dtype)
  if has_integers and _is_whole(w) and real.kind == "f" and not _fits(x.dtype, w, cval, real):
    wide = dtypes.wide_type(x.dtype, dtype)
    whole = _Numbers(dtypes.wrapped(w, wide), _fill(dtypes.wrapped(cval, wide), wide))
    floats = _Numbers(jnp.asarray(w, real), _fill(cval, real))
    return _exact(x, whole, floats, _fill(dtypes.fraction_of(cval), real), footprint, dtype)
  if dtypes.is_whole(dtype) and not _is_whole(w) and x.ndim:
    is_split = has_integers and largest_of(x.dtype) > exact_up_to(real)
    fills = dtypes.split_digits(cval, real) if is_split else (jnp.asarray(cval, real),)
    total = [jnp.asarray(part, real) for part in _total(w, real)]
    anchor = int(abs(w).argmax()) if _is_known(w) and not w[len(w) // 2] else len(w) // 2
    return _around_anchor(x, jnp.asarray(w, real), total, fills, anchor, footprint, dtype)
  if has_integers:
    factor, odd_axes = 1.0, () if _is_whole(w) else odd_axes
  else:
    gain = abs(w + 0.0).sum(dtype=float) if _is_known(w) else _UNKNOWN_GAIN
    factor = dtypes.headroom_for(max(gain, 2) if odd_axes else gain)  # A difference may double.
  may_round = not (dtypes.is_whole(dtype) or (has_integers and _is_whole(w)))
  w, fill = jnp.asarray(w, real), _fill(cval, real)
  return _rounded(x, w, fill, factor, tuple(odd_axes), may_round, footprint, dtype)


def _is_known(value: Any) -> bool:
  return not isinstance(value, jax.core.Tracer)


def _is_whole(value: Any) -> bool:
  if not _is_known(value):
    return dtypes.is_whole(value.dtype)
  if isinstance(value, int):
    return True
  return np.isrealobj(value) and np.isfinite(value).all() and not dtypes.fraction_of(value).any()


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
  info = jnp.finfo(w.dtype)  # Not `ldexp`, which newer JAX expands after a float64 block has ended.
  bits = xp.maximum(abs(w).sum(), info.tiny / info.eps).view(f"u{w.dtype.itemsize}")
  unit = (bits >> info.nmant << info.nmant).view(w.dtype) * (8 * info.eps)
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
  x, fill = jax.tree.map(lambda v: v.astype(w.dtype) * (1 / factor), (x, fill))
  if odd_axes:
    y = _of_pairs(x, w, fill, footprint, odd_axes)
  else:
    y = _plain(x, w, fill, footprint, may_round)
  return convert(y if factor == 1 else dtypes.rescaled(y, factor), dtype)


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
  if dtypes.is_whole(dtype):
    y = y.astype(dtype) if dtype.itemsize == y.dtype.itemsize else y
    return convert(y if fraction is None else dtypes.truncated(y, rest), dtype)
  # The integer sum may have wrapped, but its low bits still correct the float sum's rounding.
  guess = jnp.trunc(_plain(x.astype(real), *floats, footprint))
  return convert(guess + ((y - dtypes.wrapped(guess, y.dtype)).astype(real) + rest), dtype)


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
  images = dtypes.split_digits(x, w.dtype) if len(fills) == 2 else (x.astype(w.dtype),)
  settings = (anchor, dtypes.wide_type(x.dtype, dtype), dtype)
  core = Core("weighted", "taps", _sum_around_anchor, settings)
  return filtering.apply(core, footprint, images, fills, w, total, dtype=dtype)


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
  changes = [weighted_sum(views, taps, w, [taps[anchor]] * len(taps)) for views in images]
  y = functools.reduce(jnp.add, changes) + rest * functools.reduce(jnp.add, levels)
  y += whole * levels[-1]
  if len(images) == 1:
    return convert(y, dtype)
  high = dtypes.wrapped(whole, wide) * dtypes.wrapped(levels[0], wide)
  return convert(dtypes.truncated(high, y, whole * levels[0] + y), dtype)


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
  return filtering.apply(core, footprint, x, fill, w[np.array(kept)])


def _sum_of_pairs(views: Views, _: Any, pairs: Sequence[Any], w: jax.Array) -> jax.Array:
  taps, partners = zip(*pairs, strict=True)
  return weighted_sum(views, taps, w, partners)


def _plain(
  x: jax.Array, w: jax.Array, fill: jax.Array | None, footprint: Footprint, may_round: bool = False
) -> jax.Array:
  """The plain weighted sum. With `may_round`, `fast_math` from `rewrite` or `enable` applies."""
  window = footprint.window
  if math.prod(window) == 1:
    return x * w[0]
  if footprint.mask is not None or math.prod(window) <= MAX_UNROLLED:
    fill = jnp.zeros((), w.dtype) if fill is None else fill
    core = Core("weighted", "taps", of_footprint)
    return filtering.apply(core, footprint, x, fill, w, follows_fast_math=may_round)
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


@dataclasses.dataclass(frozen=True)
class _Terms:
  """The terms of a sum: each weight multiplies `tap`, or `tap - partner` if there are partners."""

  window: tuple[int, ...]
  taps: tuple[Tap, ...]
  partners: tuple[Tap, ...]

  def result_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
    """Any axes before the window's are a batch."""
    window = (1,) * (len(shape) - len(self.window)) + self.window
    return tuple(size - taps + 1 for size, taps in zip(shape, window, strict=True))


def of_footprint(views: Views, footprint: Footprint, w: jax.Array) -> jax.Array:
  if not (views.fast_math and suits_fft(views.target, footprint, views.shape, w.dtype)):
    return weighted_sum(views, footprint.taps, w)
  kernel = jnp.zeros(footprint.window, w.dtype).at[tuple(np.transpose(footprint.taps))].set(w)
  convolve = functools.partial(
    lax_convolve, views.padded[None, None], kernel[None, None], [1] * kernel.ndim, "VALID"
  )
  return substitution(Options("auto", fast_math=True), Context()).call(convolve)[0, 0]


def suits_fft(target: Target, footprint: Footprint, shape: Sequence[int], dtype: Any) -> bool:
  """Whether an FFT of the whole window is cheaper than summing the footprint's taps directly."""
  axes, spec = [a.after_padding() for a in footprint.axes(shape)], tuple(range(len(shape) + 2))
  geometry = Geometry(tuple(axes), 1, 1, 1, 1, False, lax.ConvDimensionNumbers(spec, spec, spec))
  numerics = Numerics.of(dtype, dtype, None, target.platform)
  problem = Problem(geometry, numerics, target, Options().max_column_bytes)
  return planning.gain_of_fft(problem) * len(footprint.taps) > geometry.taps


def weighted_sum(
  views: Views, taps: Sequence[Tap], w: jax.Array, partners: Sequence[Tap] = ()
) -> jax.Array:
  """Sums `w[k] * view(taps[k])`, or `w[k] * (view(taps[k]) - view(partners[k]))` with partners.

  Subtracting first gives exactly 0 where the image is flat.
  """
  x = views.padded
  window = tuple(padded - size + 1 for padded, size in zip(x.shape, views.shape, strict=True))
  # In a `shard_map`, these products make both operands vary over the same devices.
  x, w = x * lax.full_like(w, 1, shape=()), w * lax.full_like(x, 1, shape=())
  return _sum_p.bind(x, w, terms=_Terms(window, tuple(taps), tuple(partners)))


def _for_each_image(fn: Any, batch_axes: int) -> Any:
  return functools.reduce(lambda fn, _: jax.vmap(fn), range(batch_axes), fn)


def _expand(target: Target, x: jax.Array, w: jax.Array, *, terms: _Terms) -> jax.Array:
  def of_image(x: jax.Array, w: jax.Array) -> jax.Array:
    views = Views(x, terms.result_shape(x.shape), target)
    total = functools.partial(views.reduce, terms.taps, jnp.add)
    if not terms.partners:
      return total(lambda view, k: view * w[k])
    if len({*terms.partners}) == 1:
      return total(lambda view, k, level: (view - level) * w[k], views.at(terms.partners[0]))
    return total(lambda a, b, k: (a - b) * w[k], beside=(views, terms.partners))

  return _for_each_image(of_image, w.ndim - 1)(x, w)


def _batch(operands: Sequence[jax.Array], axes: Sequence[int | None], *, terms: _Terms) -> Any:
  return _sum_p.bind(*jax.vmap(lambda *operands: operands, tuple(axes))(*operands), terms=terms)


def _transpose(linear: int, cotangent: jax.Array, x: Any, w: Any, *, terms: _Terms) -> jax.Array:
  def of_image(cotangent: jax.Array, w: jax.Array) -> jax.Array:
    ends = np.array(terms.window) - 1
    sides = [(0, 0, 0)] * (w.ndim - 1) + [(end, end, 0) for end in ends.tolist()]
    mirrored = tuple(map(tuple, (ends - (terms.taps + terms.partners)).tolist()))
    padded = lax.pad(cotangent, jnp.zeros((), cotangent.dtype), sides)
    w = jnp.concatenate([w, -w], -1) if terms.partners else w
    return _sum_p.bind(padded, w, terms=_Terms(terms.window, mirrored, ()))

  def of_weights(cotangent: jax.Array, x: jax.Array) -> jax.Array:
    @jax.checkpoint
    def of_weight(corners: jax.Array) -> jax.Array:
      views = [lax.dynamic_slice(x, [*corner], cotangent.shape) for corner in corners]
      return (functools.reduce(lax.sub, views) * cotangent).sum()

    corners = np.array([taps for taps in (terms.taps, terms.partners) if taps], np.uint32)
    return lax.map(of_weight, corners.swapaxes(0, 1))

  if linear == 0:
    return of_image(cotangent, w)
  return _for_each_image(of_weights, w.ndim - 1)(cotangent, x)


def _result_type(x: Any, _: Any, *, terms: _Terms) -> Any:
  return x.update(shape=terms.result_shape(x.shape))


_sum_p = primitives.define("im2jax_weighted_sum", _result_type, _expand, _batch)
derivatives.define_bilinear(_sum_p, _transpose)
experiments.treat_as_bilinear(_sum_p)
experiments.treat_as_copy(_sum_p)
