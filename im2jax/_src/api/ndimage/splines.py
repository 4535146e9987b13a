"""Finds the coefficients of the B-spline that passes through an image's pixels."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from im2jax._src.api.ndimage import sums
from im2jax._src.api.ndimage.arguments import Filter
from im2jax._src.api.ndimage.dtypes import convert, float_type
from im2jax._src.api.ndimage.interface import Mode, Output, Values, documented
from im2jax._src.api.ndimage.precision import keeps_digits
from im2jax._src.ops.filters.footprint import Footprint
from im2jax._src.ops.sampling.positions import Interpolation

_documented = documented(
  order="the spline's degree, up to 5.",
  output="the result's type. It cannot be an array.",
  mode="the mode that the later interpolation will use.",
)


@keeps_digits
@_documented
def spline_filter1d(
  input: Values, order: int = 3, axis: int = -1, output: Output = np.float64, mode: Mode = "mirror"
) -> jax.Array:
  """The coefficients of the B-spline that interpolates `input` along one axis."""
  call = Filter("spline_filter1d")
  x = call.values("input", input)
  return _filtered(call, x, order_of(call, order, 0), call.axes(axis, x, "axis"), output, mode)


@keeps_digits
@_documented
def spline_filter(
  input: Values, order: int = 3, output: Output = np.float64, mode: Mode = "mirror"
) -> jax.Array:
  """The coefficients of the B-spline that interpolates `input`, for use with `prefilter=False`."""
  call = Filter("spline_filter")
  x = call.values("input", input)
  return _filtered(call, x, order_of(call, order, 2), range(x.ndim), output, mode)


def order_of(call: Filter, order: Any, least: int) -> int:
  if not least <= (order := call.integer("order", order)) <= 5:
    raise call.value_error(
      f"spline order not supported: it must be from {least} to 5, got {order}."
    )
  return order


def coefficients(x: jax.Array, order: int, axis: int, mode: str, dtype: np.dtype) -> jax.Array:
  """The spline's coefficients along `axis`.

  The response of SciPy's recursive filter decays so fast that a short filter matches it to within
  rounding.
  """
  if order < 2 or x.shape[axis] < 2 or not x.size:
    return convert(x, dtype)
  w = _weights(order, float(jnp.finfo(float_type(x.dtype, dtype)).eps))
  sides = tuple((len(w) // 2,) * 2 if i == axis else (0, 0) for i in range(x.ndim))
  symmetric = dict.fromkeys(("reflect", "grid-mirror", "nearest"), "symmetric")
  boundary = (symmetric | {"grid-wrap": "wrap"}).get(mode, "reflect")
  return sums.correlate(x, w, 0, Footprint(sides, boundary), dtype, ())


def _filtered(call: Filter, x: jax.Array, order: int, axes: Any, output: Any, mode: Any) -> Any:
  dtype = call.result_type(output, x, jnp.iscomplexobj(x))
  call.mode(mode)
  call.check_shape_is_known(x)
  for axis in axes:
    x = coefficients(x, order, axis, mode, dtype)
  return convert(x, dtype)


@functools.cache
def _weights(order: int, eps: float) -> np.ndarray:
  """The inverse of the filter that evaluates a spline at the pixels."""
  at_pixels = np.trim_zeros(np.array(Interpolation(order, "edge").weights(0.5 * (1 - order % 2))))
  slowest = max(abs(pole) for pole in np.roots(at_pixels) if abs(pole) < 1)
  radius, length = math.ceil(math.log(eps / 4, slowest)), 256
  response = np.fft.irfft(1 / abs(np.fft.rfft(at_pixels, length)))
  w = response[abs(np.arange(-radius, radius + 1))]
  return w / w.sum()
