"""The filters of `scipy.ndimage` for JAX arrays, with SciPy's names, arguments and values."""

from im2jax._src.api.ndimage.generic import generic_filter
from im2jax._src.api.ndimage.order import (
  grey_closing,
  grey_dilation,
  grey_erosion,
  grey_opening,
  maximum_filter,
  median_filter,
  minimum_filter,
  percentile_filter,
  rank_filter,
)
from im2jax._src.api.ndimage.weighted import (
  convolve,
  convolve1d,
  correlate,
  correlate1d,
  gaussian_filter,
  gaussian_filter1d,
  gaussian_laplace,
  laplace,
  prewitt,
  sobel,
  uniform_filter,
  uniform_filter1d,
)

__all__ = [
  "convolve",
  "convolve1d",
  "correlate",
  "correlate1d",
  "gaussian_filter",
  "gaussian_filter1d",
  "gaussian_laplace",
  "generic_filter",
  "grey_closing",
  "grey_dilation",
  "grey_erosion",
  "grey_opening",
  "laplace",
  "maximum_filter",
  "median_filter",
  "minimum_filter",
  "percentile_filter",
  "prewitt",
  "rank_filter",
  "sobel",
  "uniform_filter",
  "uniform_filter1d",
]
