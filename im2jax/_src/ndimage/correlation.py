"""Filters with weights. A separable filter runs one pass per axis, in the result's type."""

from collections.abc import Sequence
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

from im2jax._src.ndimage import sums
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
from im2jax._src.ndimage.dtypes import convert, keeps_digits

# SciPy treats a weight of at most this magnitude as zero.
_MIN_WEIGHT = np.finfo(np.float64).eps


@keeps_digits
@documented()
def correlate(
  input: Values,
  weights: Values,
  output: Output = None,
  mode: Mode = "reflect",
  cval: ArrayLike = 0.0,
  origin: Integers = 0,
  *,
  axes: Integers | None = None,
) -> jax.Array:
  """The sum of each window times `weights`. Zero weights are skipped, unless `weights` is traced.

  >>> im2jax.ndimage.correlate(jnp.array([1, 2, 4]), [1, 0, 10])
  Array([21, 41, 42], dtype=int32)
  """
  call = FilterCall("correlate")
  x, window = call.values("input", input), Window(mode=mode, cval=cval, origin=origin, axes=axes)
  return _correlate(call, x, call.values("weights", weights).conj(), output, window)


@keeps_digits
@documented()
def convolve(
  input: Values,
  weights: Values,
  output: Output = None,
  mode: Mode = "reflect",
  cval: ArrayLike = 0.0,
  origin: Integers = 0,
  *,
  axes: Integers | None = None,
) -> jax.Array:
  """As `correlate`, with the weights reversed."""
  call = FilterCall("convolve")
  x, w = call.values("input", input), call.values("weights", weights)
  window = Window(mode=mode, cval=cval, origin=origin, axes=axes).on(call, x)
  if w.ndim == len(window.axes):  # If not, a later check fails.
    sizes = dict(zip(sorted(window.axes), w.shape, strict=True))
    window = window.with_mirrored_origin(call, [sizes[axis] for axis in window.scipys_axes(x)])
  return _correlate(call, x, w[(slice(None, None, -1),) * w.ndim], output, window)


@keeps_digits
@documented()
def correlate1d(
  input: Values,
  weights: Values,
  axis: int = -1,
  output: Output = None,
  mode: Mode = "reflect",
  cval: ArrayLike = 0.0,
  origin: int = 0,
) -> jax.Array:
  """`correlate` along one axis. As in SciPy, zero weights are not skipped, so they spread NaNs."""
  call = FilterCall("correlate1d")
  x, w = call.values("input", input), _vector(call, weights)
  line = Window(mode=mode, cval=cval, origin=[origin], axes=call.axes(axis, x, "axis"))
  return along(call, x, w.conj(), output, line)


@keeps_digits
@documented()
def convolve1d(
  input: Values,
  weights: Values,
  axis: int = -1,
  output: Output = None,
  mode: Mode = "reflect",
  cval: ArrayLike = 0.0,
  origin: int = 0,
) -> jax.Array:
  """As `correlate1d`, with the weights reversed."""
  call = FilterCall("convolve1d")
  x, w = call.values("input", input), _vector(call, weights)
  line = Window(mode=mode, cval=cval, origin=origin, axes=call.axes(axis, x, "axis"))
  return along(call, x, w[::-1], output, line.with_mirrored_origin(call, w.shape))


@keeps_digits
@documented()
def sobel(
  input: Values,
  axis: int = -1,
  output: Output = None,
  mode: Modes = "reflect",
  cval: ArrayLike = 0.0,
) -> jax.Array:
  """The difference along `axis`, smoothed by 1, 2, 1 along the others."""
  return _edges(FilterCall("sobel"), input, [1, 2, 1], axis, output, Window(mode=mode, cval=cval))


@keeps_digits
@documented()
def prewitt(
  input: Values,
  axis: int = -1,
  output: Output = None,
  mode: Modes = "reflect",
  cval: ArrayLike = 0.0,
) -> jax.Array:
  """The difference along `axis`, smoothed by 1, 1, 1 along the others."""
  return _edges(FilterCall("prewitt"), input, [1, 1, 1], axis, output, Window(mode=mode, cval=cval))


@keeps_digits
@documented()
def laplace(
  input: Values,
  output: Output = None,
  mode: Modes = "reflect",
  cval: ArrayLike = 0.0,
  *,
  axes: Integers | None = None,
) -> jax.Array:
  """The sum of the second differences along `axes`."""
  call = FilterCall("laplace")
  x, w = call.values("input", input), np.array([1, -2, 1])
  dtype = call.result_type(output, x, jnp.iscomplexobj(x))
  lines = Window(mode=mode, cval=cval, axes=axes).on(call, x).lines(call)
  terms = [along(call, x, w, dtype, line) for line in lines]
  return functools.reduce(jnp.add, terms) if terms else convert(x, dtype)


def _edges(
  call: FilterCall, input: Any, smoothing: Sequence[int], axis: Any, output: Any, window: Window
) -> jax.Array:
  x = call.values("input", input)
  (axis,), lines = call.axes(axis, x, "axis"), window.on(call, x).lines(call)
  x = along(call, x, np.array([-1, 0, 1]), output, lines.pop(axis))
  for line in lines:
    x = along(call, x, np.array(smoothing), None, line)
  return x


def _vector(call: FilterCall, weights: Any) -> Any:
  w = call.values("weights", weights)
  if w.ndim != 1 or not w.size:
    raise call.value_error(f"no filter weights given: they must be a vector, got shape {w.shape}.")
  return w


def along(
  call: FilterCall, x: jax.Array, w: Any, output: Any, line: Window, is_odd: bool = False
) -> jax.Array:
  """Correlates along one axis. As in SciPy, taps with a weight of zero are read too."""
  return _correlate(call, x, w, output, line, skips_zeros=False, is_odd=is_odd)


def _correlate(
  call: FilterCall,
  x: jax.Array,
  w: Any,
  output: Any,
  window: Window,
  skips_zeros: bool = True,
  is_odd: bool = False,
) -> jax.Array:
  """Correlates `x` with `w`. For traced weights, `is_odd` says that flipping them negates them."""
  window, is_known = window.on(call, x), isinstance(w, np.ndarray | np.generic)
  dtype = call.result_type(output, x, jnp.iscomplexobj(x) or jnp.iscomplexobj(w))
  mask = ~(abs(w + 0.0) <= _MIN_WEIGHT) if is_known and skips_zeros else np.ones(w.shape, bool)
  footprint, cval = window.taps(call, x, np.asarray(mask), "weights"), cval_of(call, x, window)
  if x.size == 0 or not mask.any():
    return jnp.zeros_like(x, dtype)
  if not is_known:
    return sums.correlate(x, w.ravel(), cval, footprint, dtype, window.axes if is_odd else ())
  odd_axes = _odd_axes(w.reshape(footprint.window))
  return sums.correlate(x, w.ravel()[mask.ravel()], cval, footprint, dtype, odd_axes)


def cval_of(call: FilterCall, x: jax.Array, window: Window) -> Any:
  """The checked `cval` in constant mode, and 0 in the other modes."""
  value = call.scalar("cval", window.cval)
  if jnp.iscomplexobj(value) and not jnp.iscomplexobj(x):
    raise call.value_error("Cannot provide a complex-valued cval when the input is real.")
  return value if call.mode(window.mode) == "constant" else 0


def _odd_axes(w: np.ndarray) -> Sequence[int]:
  """The axes along which flipping `w` negates it: one axis, else all longer than 1, else none."""
  long = [i for i, size in enumerate(w.shape) if size > 1]
  choices = [*((i,) for i in long), tuple(long)]
  return next((axes for axes in choices if np.array_equal(np.flip(w, axes), -(w + 0.0))), ())
