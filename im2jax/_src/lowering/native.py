"""XLA's own convolution, for where `strategy="auto"` keeps it."""

import jax
from jax import lax

from im2jax._src.geometry import Geometry
from im2jax._src.lowering import windows
from im2jax._src.lowering.numerics import Numerics


def convolve(geometry: Geometry, numerics: Numerics, x: jax.Array, w: jax.Array) -> jax.Array:
  return _convolve(geometry, numerics, geometry.layout, x, w)


def convolve_channels_last(
  geometry: Geometry, numerics: Numerics, x: jax.Array, w: jax.Array
) -> jax.Array:
  """In XLA:CPU's fast layout, to which it moves only the convolutions outside loops."""
  rank = len(geometry.axes)
  image, kernel = (0, rank + 1, *range(1, rank + 1)), (rank + 1, rank, *range(rank))
  lhs, rhs, out = geometry.layout
  x, w = jax.numpy.moveaxis(x, lhs, image), jax.numpy.moveaxis(w, rhs, kernel)
  y = _convolve(geometry, numerics, lax.ConvDimensionNumbers(image, kernel, image), x, w)
  return jax.numpy.moveaxis(y, image, out)


def _convolve(
  geometry: Geometry,
  numerics: Numerics,
  layout: lax.ConvDimensionNumbers,
  x: jax.Array,
  w: jax.Array,
) -> jax.Array:
  x, axes = windows.pad_if_symbolic(x, geometry.axes, layout.lhs_spec[2:])
  return lax.conv_general_dilated(
    x,
    w,
    window_strides=[axis.stride for axis in axes],
    padding=[(axis.low, axis.high) for axis in axes],
    lhs_dilation=[axis.input_dilation for axis in axes],
    rhs_dilation=[axis.dilation for axis in axes],
    dimension_numbers=layout,
    feature_group_count=1 if geometry.groups_split_batch else geometry.groups,
    batch_group_count=geometry.groups if geometry.groups_split_batch else 1,
    precision=numerics.precision,
    preferred_element_type=numerics.result,
  )
