"""Weighted sums over windows. A separable filter runs one pass per axis, in the result's type."""

from collections.abc import Sequence
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

from im2jax._src.api.ndimage import correlation, means
from im2jax._src.api.ndimage.arguments import Filter
from im2jax._src.api.ndimage.dtypes import convert
from im2jax._src.api.ndimage.interface import Integers, Mode, Modes, Output, Values, documented
from im2jax._src.api.ndimage.precision import keeps_digits
from im2jax._src.api.ndimage.window import Window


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
  call = Filter("correlate")
  x, window = call.values("input", input), Window(mode=mode, cval=cval, origin=origin, axes=axes)
  return correlation.correlate(call, x, call.values("weights", weights).conj(), output, window)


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
  call = Filter("convolve")
  x, w = call.values("input", input), call.values("weights", weights)
  window = Window(mode=mode, cval=cval, origin=origin, axes=axes).on(call, x)
  if w.ndim == len(window.axes):  # If not, a later check fails.
    sizes = dict(zip(sorted(window.axes), w.shape, strict=True))
    window = window.with_mirrored_origin(call, [sizes[axis] for axis in window.scipys_axes(x)])
  return correlation.correlate(call, x, w[(slice(None, None, -1),) * w.ndim], output, window)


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
  call = Filter("correlate1d")
  x, w = call.values("input", input), _vector(call, weights)
  line = Window(mode=mode, cval=cval, origin=[origin], axes=call.axes(axis, x, "axis"))
  return correlation.along(call, x, w.conj(), output, line)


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
  call = Filter("convolve1d")
  x, w = call.values("input", input), _vector(call, weights)
  line = Window(mode=mode, cval=cval, origin=origin, axes=call.axes(axis, x, "axis"))
  return correlation.along(call, x, w[::-1], output, line.with_mirrored_origin(call, w.shape))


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
  call = Filter("uniform_filter1d")
  x = call.values("input", input)
  size, axes = call.integer("size", size, 1), call.axes(axis, x, "axis")
  return _mean(call, x, output, Window(size, mode=mode, cval=cval, origin=origin, axes=axes))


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
  call = Filter("uniform_filter")
  x = call.values("input", input)
  dtype = call.result_type(output, x, jnp.iscomplexobj(x))
  for line in Window(size, mode=mode, cval=cval, origin=origin, axes=axes).on(call, x).lines(call):
    x = _mean(call, x, dtype, line) if line.size > 1 else x
  return convert(x, dtype)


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
  return _edges(Filter("sobel"), input, [1, 2, 1], axis, output, Window(mode=mode, cval=cval))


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
  return _edges(Filter("prewitt"), input, [1, 1, 1], axis, output, Window(mode=mode, cval=cval))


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
  call = Filter("laplace")
  x, w = call.values("input", input), np.array([1, -2, 1])
  dtype = call.result_type(output, x, jnp.iscomplexobj(x))
  lines = Window(mode=mode, cval=cval, axes=axes).on(call, x).lines(call)
  terms = [correlation.along(call, x, w, dtype, line) for line in lines]
  return functools.reduce(jnp.add, terms) if terms else convert(x, dtype)


def _edges(
  call: Filter, input: Any, smoothing: Sequence[int], axis: Any, output: Any, window: Window
) -> jax.Array:
  x = call.values("input", input)
  (axis,), lines = call.axes(axis, x, "axis"), window.on(call, x).lines(call)
  x = correlation.along(call, x, np.array([-1, 0, 1]), output, lines.pop(axis))
  for line in lines:
    x = correlation.along(call, x, np.array(smoothing), None, line)
  return x


def _mean(call: Filter, x: jax.Array, output: Any, line: Window) -> jax.Array:
  dtype, box = call.result_type(output, x, jnp.iscomplexobj(x)), line.line(call, x)
  call.check_line("size", line.size, x, *line.axes)
  return means.mean(x, box, correlation.cval_of(call, x, line), dtype)


def _vector(call: Filter, weights: Any) -> Any:
  w = call.values("weights", weights)
  if w.ndim != 1 or not w.size:
    raise call.value_error(f"no filter weights given: they must be a vector, got shape {w.shape}.")
  return w
