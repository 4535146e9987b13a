"""The functions of `scipy.ndimage` that im2jax does not have. SciPy's own run, on the host."""

from collections.abc import Callable
import functools
from typing import Any

import jax
import numpy as np

from im2jax._src.ndimage.arguments import FilterCall

NAMES = (
  *("center_of_mass", "extrema", "find_objects", "histogram", "label", "labeled_comprehension"),
  *("maximum", "maximum_position", "mean", "median", "minimum", "minimum_position"),
  *("standard_deviation", "sum", "sum_labels", "value_indices", "variance", "watershed_ift"),
  *("distance_transform_bf", "distance_transform_cdt", "geometric_transform"),
  *("fourier_ellipsoid", "fourier_gaussian", "fourier_shift", "fourier_uniform"),
  *("generic_filter1d", "generic_gradient_magnitude", "generic_laplace", "vectorized_filter"),
)


@functools.cache
def function_named(name: str) -> Callable[..., Any]:
  import scipy.ndimage  # It is slow to import, and most programs never get here.

  function = getattr(scipy.ndimage, name)

  def on_host(value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
      raise FilterCall(name).type_error(
        "this is SciPy's own function, which cannot take the traced arrays of jit, grad or vmap. "
        'Call it outside those, or through jax.pure_callback: see "Labels and measurements" in '
        "docs/reference/ndimage.md."
      )
    if type(value) in (list, tuple):
      return type(value)(map(on_host, value))
    return np.asarray(value) if isinstance(value, jax.Array) else value

  @functools.wraps(function, updated=())
  def call(*args: Any, **kwargs: Any) -> Any:
    return function(*map(on_host, args), **{key: on_host(v) for key, v in kwargs.items()})

  call.__module__ = "im2jax.ndimage"
  return call
