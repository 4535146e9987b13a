"""`distance_transform_edt`."""

from collections.abc import Sequence
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

from im2jax._src.api.ndimage.arguments import Filter
from im2jax._src.api.ndimage.interface import Values, documented
from im2jax._src.ops.filters import distances as transform
from im2jax._src.windows.indices import check_count


@documented(
  sampling="the distance between neighbouring pixels, on all axes or on each. By default 1.",
  return_distances="whether to return the distances.",
  return_indices="whether to return the index of each pixel's nearest zero, in an array of shape "
  "`(input.ndim, *input.shape)`. Of several equally near zeros, any may be chosen.",
  distances="must be None, since JAX cannot write into an array.",
  indices="must be None, like `distances`.",
)
def distance_transform_edt(
  input: Values,
  sampling: ArrayLike | Sequence[float] | None = None,
  return_distances: bool = True,
  return_indices: bool = False,
  distances: None = None,
  indices: None = None,
) -> Any:
  """The exact Euclidean distance from each pixel to the nearest zero.

  >>> im2jax.ndimage.distance_transform_edt(jnp.array([1, 1, 0, 1]))
  Array([2., 1., 0., 1.], dtype=float32)

  As in SciPy, an array without a zero is treated as having one at index `(-1, 0, ..., 0)`.
  """
  call = Filter("distance_transform_edt")
  x = jnp.atleast_1d(call.marks("input", input))
  if distances is not None or indices is not None:
    raise call.type_error("JAX cannot write into distances or indices. Use the result.")
  call.check_shape_is_known(x)
  check_count("pixels", x.size)
  check_count("pixels on an axis, counted three times,", 3 * max(x.shape))
  wanted = (
    call.flag("return_distances", return_distances),
    call.flag("return_indices", return_indices),
  )
  if not any(wanted):
    raise call.value_error("at least one of return_distances and return_indices must be True.")
  given = call.each(
    "sampling", 1 if sampling is None else call.static("sampling", sampling), x.shape
  )
  spacing = abs(np.array([call.finite("sampling", step) for step in given], float))
  if not spacing.all():
    raise call.value_error(f"sampling must not be 0, got {sampling!r}.")
  # Squares of very small or large units would leave the range of float32.
  unit = 2.0 ** np.frexp(spacing.min())[1]
  results = _transform(x, jnp.asarray(spacing / unit), jnp.asarray(unit), wanted[1])
  return results if all(wanted) else results[wanted[1]]


@functools.partial(jax.jit, static_argnums=3)
def _transform(x: jax.Array, spacing: jax.Array, unit: jax.Array, has_indices: bool) -> Any:
  def compute(x: jax.Array, spacing: jax.Array) -> tuple[jax.Array, jax.Array]:
    offsets = jnp.indices(x.shape, np.int32, sparse=True)
    steps = [(n + int(i == 0)).astype(spacing.dtype) * spacing[i] for i, n in enumerate(offsets)]
    squares = functools.reduce(jnp.add, map(jnp.square, steps))
    indices = jnp.zeros((x.ndim, *x.shape), np.int32).at[0].set(-1)
    if not x.size:
      return squares, indices
    found = (
      transform.nearest(x, spacing) if has_indices else (transform.squared(x, spacing), indices)
    )
    has_zero = found[0][(0,) * x.ndim] < np.inf
    return jnp.where(has_zero, found[0], squares), jnp.where(has_zero, found[1], indices)

  if axes := (sharding := jax.typeof(x).sharding).mesh.explicit_axes:
    specs = sharding, sharding.update(spec=jax.P(None, *sharding.spec))
    compute = jax.sharding.auto_axes(compute, axes=axes, out_sharding=specs)
  squares, indices = compute(x, spacing)
  return jnp.sqrt(squares) * unit, indices if has_indices else None
