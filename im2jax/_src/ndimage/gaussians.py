"""Gaussian filters and their derivatives. Each runs one pass per axis, in the result's type."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

from im2jax._src.ndimage import correlation, dtypes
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
from im2jax._src.ndimage.dtypes import convert, float_type, keeps_digits
from im2jax._src.windows.dtypes import library_of

# SciPy skips an axis whose sigma is at most this.
_MIN_SIGMA = 1e-15
# Soon after this order, the weights of a Gaussian's derivative overflow.
_MAX_ORDER = 100


class _Gaussian(NamedTuple):
  """SciPy's arguments, for one axis or for several."""

  sigma: Any
  order: Any
  radius: Any
  truncate: Any


@keeps_digits
@documented()
def gaussian_filter1d(
  input: Values,
  sigma: ArrayLike,
  axis: int = -1,
  order: int = 0,
  output: Output = None,
  mode: Mode = "reflect",
  cval: ArrayLike = 0.0,
  truncate: float = 4.0,
  *,
  radius: int | None = None,
) -> jax.Array:
  """Filters one axis with a Gaussian or its derivative. With `radius`, `sigma` may be traced."""
  call = FilterCall("gaussian_filter1d")
  x = call.values("input", input)
  line = Window(mode=mode, cval=cval, axes=call.axes(axis, x, "axis"))
  dtype = call.result_type(output, x, jnp.iscomplexobj(x))
  return _along(call, x, _Gaussian(sigma, order, radius, truncate), dtype, line)


@keeps_digits
@documented()
def gaussian_filter(
  input: Values,
  sigma: Values,
  order: Integers = 0,
  output: Output = None,
  mode: Modes = "reflect",
  cval: ArrayLike = 0.0,
  truncate: float = 4.0,
  *,
  radius: Integers | None = None,
  axes: Integers | None = None,
) -> jax.Array:
  """Blurs with a Gaussian, or a derivative of one, along each of `axes`.

  >>> im2jax.ndimage.gaussian_filter(jnp.array([0, 0, 100, 0, 0]), sigma=1)
  Array([ 5, 24, 39, 24,  5], dtype=int32)
  """
  call, window = FilterCall("gaussian_filter"), Window(mode=mode, cval=cval, axes=axes)
  x = call.values("input", input)
  dtype = call.result_type(output, x, jnp.iscomplexobj(x))
  return _blur(call, x, _Gaussian(sigma, order, radius, truncate), dtype, window.on(call, x))


@keeps_digits
@documented()
def gaussian_laplace(
  input: Values,
  sigma: Values,
  output: Output = None,
  mode: Modes = "reflect",
  cval: ArrayLike = 0.0,
  *,
  axes: Integers | None = None,
  truncate: float = 4.0,
  radius: Integers | None = None,
) -> jax.Array:
  """The Laplacian of Gaussian: the sum of the blurred input's second derivatives along `axes`."""
  call, window = FilterCall("gaussian_laplace"), Window(mode=mode, cval=cval, axes=axes)
  x = call.values("input", input)
  dtype, window = call.result_type(output, x, jnp.iscomplexobj(x)), window.on(call, x)
  terms = _derivatives(call, x, _Gaussian(sigma, 2, radius, truncate), dtype, window)
  return functools.reduce(jnp.add, terms) if terms else convert(x, dtype)


@keeps_digits
@documented(sigma="the Gaussian's standard deviation: one number, or one for each axis of `input`.")
def gaussian_gradient_magnitude(
  input: Values,
  sigma: Values,
  output: Output = None,
  mode: Modes = "reflect",
  cval: ArrayLike = 0.0,
  *,
  axes: Integers | None = None,
  truncate: float = 4.0,
  radius: Integers | None = None,
) -> jax.Array:
  """The length of the gradient along `axes`, from a Gaussian's first derivatives."""
  call, window = FilterCall("gaussian_gradient_magnitude"), Window(mode=mode, cval=cval, axes=axes)
  x = call.values("input", input)
  dtype, window = call.result_type(output, x, jnp.iscomplexobj(x)), window.on(call, x)
  # Unlike in `gaussian_laplace`, SciPy blurs the other axes too, and takes a sigma for each.
  blurred = dataclasses.replace(window, axes=range(x.ndim))
  terms = _derivatives(call, x, _Gaussian(sigma, 1, radius, truncate), dtype, window, blurred)
  if not terms:
    return convert(x, dtype)
  squares = functools.reduce(jnp.add, (term * term for term in terms))
  if dtypes.is_whole(dtype):
    return convert(jnp.sqrt(squares.astype(float_type(dtype))), dtype)
  is_flat = squares == 0  # The root has no derivative there.
  return jnp.where(is_flat, 0, jnp.sqrt(jnp.where(is_flat, 1, squares)))


def _derivatives(
  call: FilterCall,
  x: jax.Array,
  gaussian: _Gaussian,
  dtype: np.dtype,
  window: Window,
  blurred: Window | None = None,
) -> list[jax.Array]:
  """The derivative along each of the window's axes. Each uses that axis's mode on all axes."""
  axes = (blurred or window).scipys_axes(x)
  given = dict(zip(axes, call.each("sigma", gaussian.sigma, axes), strict=True))
  sigmas = [given.get(i, 0) for i in range(x.ndim)]

  def along(line: Window) -> jax.Array:
    orders = [gaussian.order * (i in line.axes) for i in range(x.ndim)]
    whole = dataclasses.replace(line, axes=range(x.ndim))
    return _blur(call, x, _Gaussian(sigmas, orders, *gaussian[2:]), dtype, whole)

  return [*map(along, window.lines(call))]


def _blur(
  call: FilterCall, x: jax.Array, gaussian: _Gaussian, dtype: np.dtype, window: Window
) -> jax.Array:
  named = zip(("sigma", "order", "radius"), gaussian, strict=False)
  columns = (call.each(*item, window.axes) for item in named)
  for line, sigma, order, radius in zip(window.lines(call), *columns, strict=True):
    sigma = call.scalar("sigma", sigma)
    if isinstance(sigma, jax.core.Tracer):
      sigma = jnp.maximum(sigma, 0)
    elif not sigma > _MIN_SIGMA:  # An axis with a negligible sigma is not filtered.
      continue
    x = _along(call, x, _Gaussian(sigma, order, radius, gaussian.truncate), dtype, line)
  return convert(x, dtype)


def _along(
  call: FilterCall, x: jax.Array, gaussian: _Gaussian, dtype: np.dtype, line: Window
) -> jax.Array:
  sigma, order = call.scalar("sigma", gaussian.sigma), call.integer("order", gaussian.order, 0)
  if order > _MAX_ORDER:
    raise call.value_error(f"order must be at most {_MAX_ORDER}, got {order}.")
  argument, radius, truncate = "radius", gaussian.radius, gaussian.truncate
  if radius is None:
    sigma = call.finite("sigma", call.static("without radius, sigma", sigma))
    radius = call.finite("truncate * sigma", call.finite("truncate", truncate) * sigma)
    argument, radius = f"sigma={sigma} with truncate={truncate}", int(radius + 0.5)
  if not isinstance(call.static("radius", radius), int | np.integer) or radius < 0:
    raise call.value_error(f"Radius must be a nonnegative integer, got {radius!r}.")
  call.check_line(argument, 2 * int(radius) + 1, x, *line.axes)

  def filtered(sigma: Any) -> jax.Array:
    w = _weights(sigma, order, int(radius))
    return correlation.along(call, x, w, dtype, line, is_odd=order % 2 == 1)

  if not isinstance(sigma, jax.core.Tracer):
    if sigma == 0:
      raise call.value_error("sigma must not be 0.")
    return filtered(sigma)
  sigma = sigma.astype(float_type(np.dtype(np.float64)))
  has_width = ~(abs(sigma) <= _MIN_SIGMA)  # Negated, so that a NaN sigma gives NaN.
  return jnp.where(has_width, filtered(jnp.where(has_width, sigma, 1)), convert(x, dtype))


def _weights(sigma: Any, order: int, radius: int) -> Any:
  """The weights to correlate with, as a NumPy array unless `sigma` is traced."""
  xp = library_of(sigma)
  t = xp.arange(-radius, radius + 1, dtype=sigma.dtype if xp is jnp else float) / sigma
  bell = xp.exp(-0.5 * t * t)
  before, hermite = 0, 1  # The n-th derivative is the bell times the n-th Hermite polynomial.
  for n in range(order):
    before, hermite = hermite, (t * hermite - n / sigma * before) / sigma
  return bell / bell.sum() * hermite
