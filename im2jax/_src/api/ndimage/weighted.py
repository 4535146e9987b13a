"""Weighted sums over windows. Separable ones go an axis at a time, in the result's type."""

from collections.abc import Callable, Sequence
import functools
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

from im2jax._src.api import convolutions
from im2jax._src.api.ndimage.arguments import Filter, convert, float_type, in_scipys_order, mirrored
from im2jax._src.api.ndimage.boxes import pool_along
from im2jax._src.ops.filters.footprint import Footprint, Views
from im2jax._src.windows.dtypes import is_integer

# SciPy takes a Gaussian that is narrower, or a weight that is smaller, for none.
_MIN_SIGMA, _MIN_WEIGHT = 1e-15, np.finfo(np.float64).eps


def correlate(
  input: ArrayLike,
  weights: ArrayLike,
  output: Any = None,
  mode: Any = "reflect",
  cval: Any = 0.0,
  origin: Any = 0,
  *,
  axes: Any = None,
) -> jax.Array:
  """The sum of each window times `weights`. A weight that is known to be zero reads nothing.

  >>> im2jax.ndimage.correlate(jnp.array([1, 2, 4]), [1, 0, 10])
  Array([21, 41, 42], dtype=int32)
  """
  call = Filter("correlate")
  return _correlate(
    call, input, call.values("weights", weights).conj(), output, mode, cval, origin, axes
  )


def convolve(
  input: ArrayLike,
  weights: ArrayLike,
  output: Any = None,
  mode: Any = "reflect",
  cval: Any = 0.0,
  origin: Any = 0,
  *,
  axes: Any = None,
) -> jax.Array:
  """As `correlate`, with the weights reversed."""
  call = Filter("convolve")
  w = call.values("weights", weights)
  return _correlate(
    call, input, w[(slice(None, None, -1),) * w.ndim], output, mode, cval, origin, axes, True
  )


def correlate1d(
  input: ArrayLike,
  weights: ArrayLike,
  axis: int = -1,
  output: Any = None,
  mode: Any = "reflect",
  cval: Any = 0.0,
  origin: int = 0,
) -> jax.Array:
  """`correlate` along one axis. As in SciPy, a weight of zero still spreads a NaN here."""
  call = Filter("correlate1d")
  return _along(call, input, _vector(call, weights).conj(), axis, output, mode, cval, origin)


def convolve1d(
  input: ArrayLike,
  weights: ArrayLike,
  axis: int = -1,
  output: Any = None,
  mode: Any = "reflect",
  cval: Any = 0.0,
  origin: int = 0,
) -> jax.Array:
  """As `correlate1d`, with the weights reversed."""
  call = Filter("convolve1d")
  w = _vector(call, weights)
  return _along(call, input, w[::-1], axis, output, mode, cval, *mirrored(call, origin, w.shape))


def gaussian_filter1d(
  input: ArrayLike,
  sigma: Any,
  axis: int = -1,
  order: int = 0,
  output: Any = None,
  mode: Any = "reflect",
  cval: Any = 0.0,
  truncate: float = 4.0,
  *,
  radius: int | None = None,
) -> jax.Array:
  """A Gaussian, or a derivative of one, along one axis. With `radius`, `sigma` may be traced."""
  call = Filter("gaussian_filter1d")
  return _along(
    call, input, _gaussian(call, sigma, order, truncate, radius), axis, output, mode, cval
  )


def gaussian_filter(
  input: ArrayLike,
  sigma: Any,
  order: Any = 0,
  output: Any = None,
  mode: Any = "reflect",
  cval: Any = 0.0,
  truncate: float = 4.0,
  *,
  radius: Any = None,
  axes: Any = None,
) -> jax.Array:
  """`gaussian_filter1d` along each of `axes`."""
  return _blur(
    Filter("gaussian_filter"), input, sigma, order, output, mode, cval, truncate, radius, axes
  )


def uniform_filter1d(
  input: ArrayLike,
  size: int,
  axis: int = -1,
  output: Any = None,
  mode: Any = "reflect",
  cval: Any = 0.0,
  origin: int = 0,
) -> jax.Array:
  """The mean of `size` neighbours along one axis."""
  call = Filter("uniform_filter1d")
  x = call.values("input", input)
  (axis,) = call.axes(axis, x, "axis")
  return _mean(call, x, call.integer("size", size, 1), axis, output, mode, cval, origin)


def uniform_filter(
  input: ArrayLike,
  size: Any = 3,
  output: Any = None,
  mode: Any = "reflect",
  cval: Any = 0.0,
  origin: Any = 0,
  *,
  axes: Any = None,
) -> jax.Array:
  """The mean of each box."""
  call = Filter("uniform_filter")
  x = call.values("input", input)
  dtype, axes = call.result_type(output, x, jnp.iscomplexobj(x)), call.axes(axes, x)
  for axis, n, shift, edge in zip(
    axes,
    call.box(size, axes),
    call.each("origin", origin, axes),
    call.each("mode", mode, axes),
    strict=True,
  ):
    x = _mean(call, x, n, axis, dtype, edge, cval, shift) if n > 1 else x
  return convert(x, dtype)


def sobel(
  input: ArrayLike, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0
) -> jax.Array:
  """The difference along `axis`, smoothed by 1, 2, 1 along the others."""
  return _edges(Filter("sobel"), input, [1, 2, 1], axis, output, mode, cval)


def prewitt(
  input: ArrayLike, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0
) -> jax.Array:
  """The difference along `axis`, smoothed by 1, 1, 1 along the others."""
  return _edges(Filter("prewitt"), input, [1, 1, 1], axis, output, mode, cval)


def laplace(
  input: ArrayLike, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, *, axes: Any = None
) -> jax.Array:
  """The sum of the second differences along `axes`."""
  call = Filter("laplace")

  def difference(x: jax.Array, axis: int, dtype: np.dtype, mode: str) -> jax.Array:
    return _along(call, x, np.array([1, -2, 1]), axis, dtype, mode, cval)

  return _sum_over_axes(call, call.values("input", input), difference, output, mode, axes)


def gaussian_laplace(
  input: ArrayLike,
  sigma: Any,
  output: Any = None,
  mode: Any = "reflect",
  cval: Any = 0.0,
  *,
  axes: Any = None,
  truncate: float = 4.0,
  radius: Any = None,
) -> jax.Array:
  """The sum of a Gaussian's second derivatives along `axes`."""
  call = Filter("gaussian_laplace")
  x = call.values("input", input)
  chosen = call.axes(axes, x)
  given = dict(
    zip(
      in_scipys_order(chosen, x),
      call.each("sigma", sigma, chosen),
      strict=True,
    )
  )
  sigmas = [given.get(i, 0) for i in range(x.ndim)]

  def derivative(x: jax.Array, axis: int, dtype: np.dtype, mode: str) -> jax.Array:
    orders = [2 * (i == axis) for i in range(x.ndim)]
    return _blur(call, x, sigmas, orders, dtype, mode, cval, truncate, radius, None)

  return _sum_over_axes(call, x, derivative, output, mode, axes)


def _blur(
  call: Filter,
  input: Any,
  sigma: Any,
  order: Any,
  output: Any,
  mode: Any,
  cval: Any,
  truncate: float,
  radius: Any,
  axes: Any,
) -> jax.Array:
  x = call.values("input", input)
  dtype, axes = call.result_type(output, x, jnp.iscomplexobj(x)), call.axes(axes, x)
  named = dict(sigma=sigma, order=order, mode=mode, radius=radius)
  for axis, width, nth, edge, reach in zip(
    axes, *(call.each(*item, axes) for item in named.items()), strict=True
  ):
    # An axis without a width is left as it is.
    has_width = call.scalar("sigma", width) > _MIN_SIGMA
    if isinstance(has_width, jax.core.Tracer):
      w = _gaussian(call, jnp.where(has_width, width, 1), nth, truncate, reach)
      w = jnp.where(has_width, w, np.arange(len(w)) == len(w) // 2)
    elif has_width:
      w = _gaussian(call, width, nth, truncate, reach)
    else:
      continue
    x = _along(call, x, w, axis, dtype, edge, cval)
  return convert(x, dtype)


def _gaussian(call: Filter, sigma: Any, order: Any, truncate: Any, radius: Any) -> Any:
  """The weights to correlate with: NumPy's, unless `sigma` is traced."""
  sigma, order = call.scalar("sigma", sigma), call.integer("order", order, 0)
  is_traced = isinstance(sigma, jax.core.Tracer)
  if radius is None:
    radius = int(
      call.static("truncate", truncate) * call.static("without radius, sigma", sigma) + 0.5
    )
  if not isinstance(call.static("radius", radius), int | np.integer) or radius < 0:
    raise call.value_error(f"Radius must be a nonnegative integer, got {radius!r}.")
  if not is_traced and sigma == 0:
    raise call.value_error("sigma must not be 0.")
  sigma = jnp.maximum(abs(sigma), _MIN_SIGMA) if is_traced else sigma
  t = np.arange(-int(radius), radius + 1.0) / sigma
  bell = (jnp if is_traced else np).exp(-0.5 * t * t)
  before, hermite = 0, 1  # The n-th derivative is the bell times the n-th Hermite polynomial.
  for n in range(order):
    before, hermite = hermite, t * hermite - n * before
  return bell / bell.sum() * hermite / sigma**order


def _edges(
  call: Filter, input: Any, smoothing: Sequence[int], axis: Any, output: Any, mode: Any, cval: Any
) -> jax.Array:
  x = call.values("input", input)
  (axis,), modes = call.axes(axis, x, "axis"), call.each("mode", mode, range(x.ndim))
  x = _along(call, x, np.array([-1, 0, 1]), axis, output, modes[axis], cval)
  for other in (i for i in range(x.ndim) if i != axis):
    x = _along(call, x, np.array(smoothing), other, None, modes[other], cval)
  return x


def _sum_over_axes(
  call: Filter, x: jax.Array, term: Callable[..., jax.Array], output: Any, mode: Any, axes: Any
) -> jax.Array:
  dtype, axes = call.result_type(output, x, jnp.iscomplexobj(x)), call.axes(axes, x)
  terms = [
    term(x, axis, dtype, edge)
    for axis, edge in zip(axes, call.each("mode", mode, axes), strict=True)
  ]
  return functools.reduce(jnp.add, terms) if terms else convert(x, dtype)


def _mean(
  call: Filter, x: jax.Array, size: int, axis: int, output: Any, mode: Any, cval: Any, origin: Any
) -> jax.Array:
  dtype, sides = call.result_type(output, x, jnp.iscomplexobj(x)), call.sides(size, origin)
  fill = _fill(call, x, mode, cval)
  # Integers are added up exactly where they can be, or a flat region could come out one lower.
  is_exact = (
    x.dtype.itemsize <= 2 and size < 2**15 and _are_whole(x.dtype, dtype, fill, below=2**16)
  )
  wide = np.dtype(np.int32) if is_exact else float_type(x.dtype, dtype)
  sums = pool_along(
    x.astype(wide),
    "sum",
    axis,
    sides,
    call.mode(mode),
    jnp.asarray(0 if fill is None else fill, wide),
  )
  # Behind the barrier, XLA does not multiply by a rounded reciprocal.
  return convert(lax.div(sums, lax.optimization_barrier(jnp.asarray(size, wide))), dtype)


def _vector(call: Filter, weights: Any) -> Any:
  w = call.values("weights", weights)
  if w.ndim != 1 or not w.size:
    raise call.value_error(f"no filter weights given: they must be a vector, got shape {w.shape}.")
  return w


def _along(
  call: Filter, input: Any, w: Any, axis: Any, output: Any, mode: Any, cval: Any, origin: Any = 0
) -> jax.Array:
  x = call.values("input", input)
  return _correlate(
    call, x, w, output, mode, cval, [origin], call.axes(axis, x, "axis"), skips_zeros=False
  )


def _correlate(
  call: Filter,
  input: Any,
  w: Any,
  output: Any,
  mode: Any,
  cval: Any,
  origin: Any,
  axes: Any,
  is_reversed: bool = False,
  skips_zeros: bool = True,
) -> jax.Array:
  x = call.values("input", input)
  axes, dtype = (
    call.axes(axes, x),
    call.result_type(output, x, jnp.iscomplexobj(x) or jnp.iscomplexobj(w)),
  )
  is_known = isinstance(w, np.ndarray | np.generic)
  mask = ~(abs(w + 0.0) <= _MIN_WEIGHT) if is_known and skips_zeros else np.ones(w.shape, bool)
  if is_reversed and w.ndim == len(axes):
    origin = mirrored(
      call, origin, [w.shape[sorted(axes).index(axis)] for axis in in_scipys_order(axes, x)]
    )
  footprint = call.footprint(x, np.asarray(mask), axes, origin, mode, "weights")
  fill = _fill(call, x, mode, cval)
  wide = float_type(x.dtype, dtype)
  if _are_whole(x.dtype, dtype, fill, w, below=2**31):
    # Floats are faster, but hold whole numbers only up to 2**24.
    is_small = is_known and fill is None and abs(w + 0.0).sum() * np.iinfo(x.dtype).max < 2**23
    wide = wide if is_small else np.dtype(f"int{8 * max(4, x.dtype.itemsize, dtype.itemsize)}")
  if x.size == 0 or not footprint.taps:
    return jnp.zeros_like(x, dtype)
  fill = None if fill is None else jnp.asarray(fill, wide)
  return _filter(
    x,
    jnp.asarray(w.ravel()[np.flatnonzero(mask)] if is_known else w.ravel(), wide),
    fill,
    footprint,
    dtype,
  )


@functools.partial(jax.jit, static_argnums=(3, 4))
def _filter(
  x: jax.Array, w: jax.Array, fill: jax.Array | None, footprint: Footprint, dtype: np.dtype
) -> jax.Array:
  """`w` has one weight for each tap, in the type to compute in."""
  x, window = x.astype(w.dtype), [1 + sum(pair) for pair in footprint.sides]
  if w.size == 1 and np.prod(window) == 1:
    return convert(x * w[0], dtype)
  if w.size < np.prod(window):

    def weighted(views: Views, w: jax.Array) -> jax.Array:
      return views.reduce(footprint.taps, lax.add, lambda view, k: view * w[k])

    fill = jnp.zeros((), w.dtype) if fill is None else fill
    return convert(footprint.apply(weighted, x, fill, w), dtype)
  # A last axis that is not filtered becomes channels, which the convolution can vectorise.
  has_channels = window[-1] == 1 and not jax.typeof(x).sharding.spec[-1]
  images, rank = x[None] if has_channels else x[None, ..., None], x.ndim - has_channels
  kernel = jnp.broadcast_to(w.reshape(*window[:rank], 1), (*window[:rank], images.shape[-1]))
  y = convolutions.depthwise_conv(
    images,
    kernel,
    padding=footprint.sides[:rank],
    pad_mode=footprint.mode,
    pad_value=fill,
    precision="highest",
    strategy="auto",
  )
  return convert(y[0] if has_channels else y[0, ..., 0], dtype)


def _fill(call: Filter, x: jax.Array, mode: Any, cval: Any) -> Any:
  """What constant padding holds, or None for zeros and for the other modes."""
  fill = call.scalar("cval", cval)
  if jnp.iscomplexobj(fill) and not jnp.iscomplexobj(x):
    raise call.value_error("Cannot provide a complex-valued cval when the input is real.")
  is_zero = not isinstance(fill, jax.core.Tracer) and fill == 0
  return None if is_zero or call.mode(mode) != "constant" else fill


def _are_whole(operand: np.dtype, result: np.dtype, *numbers: Any, below: int) -> bool:
  """Whether the types are integers, and the numbers surely whole and smaller than `below`."""

  def is_whole(n: Any) -> bool:
    if isinstance(n, jax.core.Tracer):
      return is_integer(n.dtype) and np.iinfo(n.dtype).max < below
    return n is None or bool(np.all((abs(n + 0.0) < below) & (np.floor(n + 0.0) == n)))

  return is_integer(operand) and is_integer(result) and all(map(is_whole, numbers))
