"""`adaptive_avg_pool` and `adaptive_max_pool`."""

from collections.abc import Mapping, Sequence
import functools
import math
from typing import Any

import jax
from jax import lax
from jax.image import ResizeMethod
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

from im2jax._src.arguments import layouts
from im2jax._src.arguments.caller import Caller, is_sequence
from im2jax._src.pool import functions
from im2jax._src.sampling import resize
from im2jax._src.sampling.bands import Resizing
from im2jax._src.sampling.resize import gather_and_weigh
from im2jax._src.windows.dtypes import accumulator_of
from im2jax._src.windows.gathers import check_count
from im2jax._src.windows.means import mean_of
from im2jax._src.windows.sizes import ceil_div, delinearize, is_static, linearize

Shape = int | Sequence[int | None]


def adaptive_avg_pool(x: ArrayLike, output_shape: Shape, *, layout: str | None = None) -> jax.Array:
  """Average pooling to the spatial sizes `output_shape`, with windows chosen as in PyTorch.

  >>> im2jax.adaptive_avg_pool(jnp.array([[[0.0], [2.0], [8.0]]]), 2).ravel()
  Array([1., 5.], dtype=float32)

  Args:
    x: images with any number of spatial axes. The mean of integers is a float.
    output_shape: the result's spatial sizes: an int, or one for each axis. None keeps a size.
    layout: as for `conv`.
  """
  x, image, shape = _checked(Caller("adaptive_avg_pool"), x, output_shape, layout)
  return image.strip(_means(x, shape))


def adaptive_max_pool(
  x: ArrayLike, output_shape: Shape, *, layout: str | None = None, return_indices: bool = False
) -> Any:
  """Max pooling to the spatial sizes `output_shape`, over the windows of `adaptive_avg_pool`.

  >>> im2jax.adaptive_max_pool(jnp.array([[[0], [9], [8]]]), 2, return_indices=True)[1].ravel()
  Array([1, 1], dtype=int32)

  Ties, NaNs and `return_indices` work as in `max_pool`.
  """
  caller = Caller("adaptive_max_pool")
  x, image, shape = _checked(caller, x, output_shape, layout)
  if jnp.iscomplexobj(x):
    raise caller.type_error(f"x is {x.dtype}, which has no order. Pool abs(x) or x.real.")
  has_indices = caller.flag("return_indices", return_indices)
  return jax.tree.map(image.strip, _maxima(x, shape, image, has_indices))


def _checked(
  caller: Caller, x: Any, output_shape: Any, layout: Any
) -> tuple[jax.Array, layouts.Layout, tuple[int, ...]]:
  """Returns `x` with any missing N and C axes added, its layout, and the result's shape."""
  image = layouts.layout_of(caller, x := caller.array("x", x), layout)
  x, rank = image.complete(x), len(image.spatial)
  sizes = [x.shape[i] for i in image.spatial]
  if is_sequence(output_shape) and len(output_shape) == rank:
    output_shape = [n if m is None else m for n, m in zip(sizes, output_shape, strict=True)]
  if not rank:
    raise caller.no_space_error("output_shape", output_shape)
  outputs = caller.per_axis("output_shape", output_shape, rank, 0)
  if not is_static(*sizes, *outputs) or 0 in sizes:
    raise caller.value_error(f"x needs spatial sizes that are known and not 0, got {sizes}.")
  check_count("pixels in an image", np.prod(sizes, dtype=object))
  spatial = dict(zip(image.spatial, outputs, strict=True))
  shape = tuple(spatial.get(i, size) for i, size in enumerate(x.shape))
  caller.check_result("output_shape", shape, x)
  return x, image, shape


@functools.partial(jax.jit, static_argnums=1)
def _means(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
  dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else jnp.result_type(float)
  if 0 in shape:
    return jnp.zeros(shape, dtype)
  whole = [i for i, size in enumerate(shape) if size == 1 != x.shape[i]]
  count = jnp.full([1] * x.ndim, math.prod(x.shape[i] for i in whole))
  x = x.astype(accumulator_of(dtype))
  x = mean_of(x.sum(whole, keepdims=True), count) if whole else x
  like = Resizing(0, 0, ResizeMethod.AREA, False, is_uniform=True)
  return resize.along_axes(x, shape, like).astype(dtype)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _maxima(x: jax.Array, shape: tuple[int, ...], image: layouts.Layout, has_indices: bool) -> Any:
  if 0 in shape:
    y = jnp.zeros(shape, x.dtype)
    return (y, y.astype(np.int32)) if has_indices else y
  tables = {i: _pixels_of_windows(x.shape[i], shape[i]) for i in image.spatial}
  pool = functools.partial(_by_max_pool, image=image, tables=tables, has_indices=has_indices)
  if has_indices or all(x.shape[i] % shape[i] == 0 for i in tables):
    return pool(x)

  @jax.custom_jvp
  def by_passes(x: jax.Array) -> jax.Array:
    return functools.reduce(lambda x, i: gather_and_weigh(x, i, tables[i].T), sorted(tables), x)

  # Differentiate through `max_pool`, which gives a tie's whole derivative to its first pixel.
  by_passes.defjvp(lambda primals, tangents: jax.jvp(pool, primals, tangents))
  return by_passes(x)


def _pixels_of_windows(size: int, output: int) -> np.ndarray:
  """The pixel indices of each window, as `[output, longest window]`.

  A shorter window repeats its last pixel, which is harmless since the first of equal maxima wins.
  """
  steps = np.arange(output)[:, None]
  starts, ends = steps * size // output, ceil_div((steps + 1) * size, output)
  return np.minimum(starts + np.arange((ends - starts).max()), ends - 1).astype(np.uint32)


def _by_max_pool(
  x: jax.Array, image: layouts.Layout, tables: Mapping[int, np.ndarray], has_indices: bool
) -> Any:
  """Runs `max_pool`. Uneven or overlapping windows are first gathered into equal, disjoint ones."""
  sizes, window = [x.shape[i] for i in tables], [table.shape[1] for table in tables.values()]
  for i, table in tables.items():
    x = gather_and_weigh(x, i, table.reshape(1, -1)) if x.shape[i] % len(table) else x
  found = functions.max_pool(
    x, window, strides=window, layout=image.text, return_indices=has_indices, strategy="auto"
  )
  if not has_indices:
    return found
  places = delinearize(found[1], [table.size for table in tables.values()])
  coordinates = [
    lax.broadcast_in_dim(np.int32(table[:, 0]), place.shape, [i]) + place % table.shape[1]
    for place, (i, table) in zip(places, tables.items(), strict=True)
  ]
  return found[0], linearize(coordinates, sizes)
