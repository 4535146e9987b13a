"""`max_pool`, `avg_pool` and `max_unpool`."""

from collections.abc import Mapping, Sequence
import dataclasses
import math
from typing import Any, Unpack

import jax
from jax import lax
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

from im2jax._src.arguments import layouts
from im2jax._src.arguments.caller import Caller, PerAxis
from im2jax._src.arguments.padding import Padding, sliding_axes
from im2jax._src.family import Context
from im2jax._src.options import OptionKeywords, Options
from im2jax._src.pool.primitives import gather_p, max_p, sum_p
from im2jax._src.windows.dtypes import accumulator_of, has_zero, is_integer
from im2jax._src.windows.gathers import check_count
from im2jax._src.windows.geometry import Axis, Windows
from im2jax._src.windows.means import mean_of
from im2jax._src.windows.sizes import ceil_div, dilated, is_static, linearize


def max_pool(
  x: ArrayLike,
  window: PerAxis,
  *,
  strides: PerAxis = 1,
  padding: Padding = "VALID",
  dilation: PerAxis = 1,
  layout: str | None = None,
  ceil_mode: bool = False,
  return_indices: bool = False,
  **options: Unpack[OptionKeywords],
) -> Any:
  """The maximum of each window.

  >>> x = jnp.array([[[1], [5], [2], [2]]])
  >>> y, indices = im2jax.max_pool(x, 2, strides=2, return_indices=True)
  >>> y.ravel().tolist(), indices.ravel().tolist()
  ([5, 2], [1, 2])

  If several values tie for the maximum, the first in the window gets the index and the whole
  derivative. A window that contains a NaN gives NaN. A window that contains only padding gives the
  type's least value, and index -1.

  Args:
    x: images with any number of spatial axes.
    window: as for `im2col`.
    strides: as for `im2col`. The default is 1, where PyTorch's is the window.
    padding: as for `im2col`, except that `"CIRCULAR"` and `"REFLECT"` are not accepted. Padding is
      ignored when the maximum is taken.
    dilation: as for `im2col`.
    layout: as for `im2col`.
    ceil_mode: whether to round the number of windows up, so that the last may extend past the
      padded input. It is added only if it starts before the padding at the end of the axis.
    return_indices: whether to return `(maxima, indices)`. An index is the maximum's position in the
      flattened spatial axes of `x`, not counting padding.
    **options: `strategy`, by default `"im2col"`.
  """
  caller = Caller("max_pool")
  x = caller.array("x", x)
  if jnp.issubdtype(x.dtype, jnp.complexfloating):
    raise caller.type_error(f"x is {x.dtype}, which has no order. Pool abs(x) or x.real.")
  x, image, axes = _axes(caller, x, window, strides, padding, dilation, layout)
  params = _params(caller, "max", x.shape, image, _ceiled(caller, axes, ceil_mode), options)
  y = image.strip(max_p.bind(x, **params))
  if not caller.flag("return_indices", return_indices):
    return y
  sizes = [axis.size for axis in axes]
  check_count("pixels in an image", math.prod(sizes))
  coordinates = [
    lax.broadcasted_iota(np.int32, _map_shape(x.shape, image), i) for i in image.spatial
  ]
  # Positions count from 1 here, since padding gathers as 0 and must become index -1.
  counts = jnp.ones_like(x, np.int32) + linearize(coordinates or [0], sizes or [1])
  return y, image.strip(gather_p.bind(counts, lax.stop_gradient(x), **params) - 1)


def avg_pool(
  x: ArrayLike,
  window: PerAxis,
  *,
  strides: PerAxis = 1,
  padding: Padding = "VALID",
  dilation: PerAxis = 1,
  layout: str | None = None,
  ceil_mode: bool = False,
  count_padding: bool = True,
  **options: Unpack[OptionKeywords],
) -> jax.Array:
  """The mean of each window. As with `jnp.mean`, the mean of integers is a float.

  >>> im2jax.avg_pool(jnp.array([[[2.0], [4.0]]]), 2, padding=1, count_padding=False).ravel()
  Array([2., 3., 4.], dtype=float32)

  `count_padding` says whether the padding's zeros count in the divisor; the extra padding that
  `ceil_mode` adds never does. A window with nothing to count gives 0. The other arguments are
  `max_pool`'s.
  """
  caller = Caller("avg_pool")
  x = caller.array("x", x)
  x, image, axes = _axes(caller, x, window, strides, padding, dilation, layout)
  ceiled = _ceiled(caller, axes, ceil_mode)
  for i, axis in enumerate(ceiled):
    for count in (axis.size, axis.padded):
      check_count(f"positions on spatial axis {i}", count)
  dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else jnp.result_type(float)
  wide = accumulator_of(dtype)
  sums = sum_p.bind(x.astype(wide), **_params(caller, "sum", x.shape, image, ceiled, options))
  if caller.flag("count_padding", count_padding):
    ceiled = [
      dataclasses.replace(more, size=axis.padded, low=0, high=more.high - axis.high)
      for axis, more in zip(axes, ceiled, strict=True)
    ]
  counts = jnp.ones([1] * x.ndim, wide)
  for i, axis in zip(image.spatial, ceiled, strict=True):
    counts *= lax.expand_dims(_taps_inside(axis).astype(wide), [j for j in range(x.ndim) if j != i])
  return image.strip(mean_of(sums, counts).astype(dtype))


def max_unpool(
  y: ArrayLike, indices: ArrayLike, spatial_shape: Sequence[int], *, layout: str | None = None
) -> jax.Array:
  """Returns an array of zeros with each maximum put back where `max_pool` found it.

  >>> im2jax.max_unpool(jnp.array([[[5], [2]]]), jnp.array([[[1], [2]]]), (4,)).ravel()
  Array([0, 5, 2, 0], dtype=int32)

  Args:
    y: the values.
    indices: the values' flat positions, as `max_pool` gives them. -1 drops a value. Any other index
      outside the image is an error, or drops its value if `indices` is traced. If several values
      have the same index, one of them is kept.
    spatial_shape: the result's spatial sizes.
    layout: as for `max_pool`.
  """
  caller = Caller("max_unpool", {"x": "y"})
  values, places = caller.array("y", y), caller.array("indices", indices)
  image = layouts.layout_of(caller, values, layout)
  sizes = caller.per_axis("spatial_shape", spatial_shape, len(image.spatial), 0)
  check_count("pixels in an image", pixels := math.prod(sizes))
  if not is_integer(places.dtype):
    raise caller.type_error(
      f"indices must be integers, got {places.dtype}. Are y and indices swapped?"
    )
  if not has_zero(values.dtype):
    raise caller.type_error(f"y is {values.dtype}, which has no zero. Convert it with astype.")
  if places.shape != values.shape:
    raise caller.value_error(f"indices has shape {places.shape}, but y has {values.shape}.")
  if not isinstance(indices, jax.core.Tracer) and places.size and is_static(pixels):
    with jax.ensure_compile_time_eval():  # Reduces on the devices, which may be other hosts'.
      least, greatest = int(np.min(indices)), int(np.max(indices))
    if least < -1 or greatest >= pixels:
      raise caller.value_error(
        f"indices runs from {least} to {greatest}, but spatial_shape {sizes} has {pixels} pixels. "
        "Pass the sizes of max_pool's input. An index counts within one channel of one image."
      )

  def unpool(values: jax.Array, places: jax.Array) -> jax.Array:
    plane = jnp.zeros_like(values, shape=(pixels,)).at[places.ravel()]
    return plane.set(values.ravel(), mode="drop", wrap_negative_indices=False).reshape(sizes)

  inner, outer = sorted(image.spec[:2])
  over_images = jax.vmap(jax.vmap(unpool, inner, inner), outer, outer)
  return image.strip(over_images(image.complete(values), image.complete(places)))


def _axes(
  caller: Caller, x: jax.Array, window: Any, strides: Any, padding: Any, dilation: Any, layout: Any
) -> tuple[jax.Array, layouts.Layout, Sequence[Axis]]:
  image, window = layouts.layout_and_window(caller, x, window, layout)
  x = image.complete(x)
  sizes = [x.shape[i] for i in image.spatial]
  axes = sliding_axes(caller, sizes, window, strides, dilation, padding, has_modes=False)
  if not is_static(*(n for axis in axes for n in (axis.window, axis.stride, axis.dilation))):
    raise caller.value_error(
      f"window {window}, strides and dilation must not be symbolic. To pool whole axes, use "
      "jnp.max or jnp.mean."
    )
  return x, image, axes


def _ceiled(caller: Caller, axes: Sequence[Axis], ceil_mode: Any) -> Sequence[Axis]:
  def extended(axis: Axis) -> Axis:
    rounded_up = ceil_div(axis.padded - dilated(axis.window, axis.dilation), axis.stride) + 1
    starts = ceil_div(axis.low + axis.size, axis.stride)
    output = jax.core.max_dim(axis.output, jax.core.min_dim(rounded_up, starts))
    return axis if output == axis.output else axis.with_output(output)

  return [*map(extended, axes)] if caller.flag("ceil_mode", ceil_mode) else axes


def _params(
  caller: Caller,
  reducer: str,
  shape: Sequence[int],
  image: layouts.Layout,
  axes: Sequence[Axis],
  options: Mapping[str, Any],
) -> dict[str, Any]:
  spatial = dict(zip(image.spatial, axes, strict=True))
  return dict(
    windows=Windows(tuple(spatial.get(i, Axis(size, 1)) for i, size in enumerate(shape))),
    reducer=reducer,
    ignores_padding=reducer != "sum",
    options=Options().updated(caller.function, options),
    context=Context(),
  )


def _map_shape(shape: Sequence[int], image: layouts.Layout) -> list[int]:
  return [size if i in image.spatial else 1 for i, size in enumerate(shape)]


def _taps_inside(axis: Axis) -> jax.Array:
  """For each window, how many of its taps lie on the image, but at least 1."""
  # A pool of ones does not spell out the axis's length, so `stream` can follow it.
  windows, ones = Windows((axis,)), jnp.ones(axis.size, np.int32)
  params = dict(reducer="sum", ignores_padding=False, options=Options(), context=Context())
  return jnp.maximum(sum_p.bind(ones, windows=windows, **params), 1)
