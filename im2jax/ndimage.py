"""`scipy.ndimage` for JAX arrays, with SciPy's names, arguments and values.

The labels, the measurements and a few others are SciPy's own functions, and run on the host.
"""

import typing as _typing

from im2jax._src.ndimage import host as _host
from im2jax._src.ndimage.binary import (
  binary_closing,
  binary_dilation,
  binary_erosion,
  binary_fill_holes,
  binary_hit_or_miss,
  binary_opening,
  binary_propagation,
  generate_binary_structure,
  iterate_structure,
)
from im2jax._src.ndimage.boxes import uniform_filter, uniform_filter1d
from im2jax._src.ndimage.correlation import (
  convolve,
  convolve1d,
  correlate,
  correlate1d,
  laplace,
  prewitt,
  sobel,
)
from im2jax._src.ndimage.distances import distance_transform_edt
from im2jax._src.ndimage.gaussians import (
  gaussian_filter,
  gaussian_filter1d,
  gaussian_gradient_magnitude,
  gaussian_laplace,
)
from im2jax._src.ndimage.generic import generic_filter
from im2jax._src.ndimage.grey import (
  black_tophat,
  grey_closing,
  grey_dilation,
  grey_erosion,
  grey_opening,
  morphological_gradient,
  morphological_laplace,
  white_tophat,
)
from im2jax._src.ndimage.interpolation import affine_transform, map_coordinates, rotate, shift, zoom
from im2jax._src.ndimage.order import (
  maximum_filter,
  maximum_filter1d,
  median_filter,
  minimum_filter,
  minimum_filter1d,
  percentile_filter,
  rank_filter,
)
from im2jax._src.ndimage.splines import spline_filter, spline_filter1d

__all__ = [
  "affine_transform",
  "binary_closing",
  "binary_dilation",
  "binary_erosion",
  "binary_fill_holes",
  "binary_hit_or_miss",
  "binary_opening",
  "binary_propagation",
  "black_tophat",
  "convolve",
  "convolve1d",
  "correlate",
  "correlate1d",
  "distance_transform_edt",
  "gaussian_filter",
  "gaussian_filter1d",
  "gaussian_gradient_magnitude",
  "gaussian_laplace",
  "generate_binary_structure",
  "generic_filter",
  "grey_closing",
  "grey_dilation",
  "grey_erosion",
  "grey_opening",
  "iterate_structure",
  "laplace",
  "map_coordinates",
  "maximum_filter",
  "maximum_filter1d",
  "median_filter",
  "minimum_filter",
  "minimum_filter1d",
  "morphological_gradient",
  "morphological_laplace",
  "percentile_filter",
  "prewitt",
  "rank_filter",
  "rotate",
  "shift",
  "sobel",
  "spline_filter",
  "spline_filter1d",
  "uniform_filter",
  "uniform_filter1d",
  "white_tophat",
  "zoom",
]
__all__ += _host.NAMES


def __getattr__(name: str) -> _typing.Any:
  if name not in _host.NAMES:
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
  return _host.function_named(name)


def __dir__() -> list[str]:
  return __all__
