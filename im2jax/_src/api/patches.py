"""`im2col` and `col2im`, also known as unfold and fold."""

import cmath
from collections.abc import Callable, Sequence
import contextlib
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

from im2jax._src.api import dtypes, layouts
from im2jax._src.api.arguments import Caller, PerAxis, is_sequence
from im2jax._src.api.padding import PAD_MODES, Padding, pad_explicitly, sliding_axes
from im2jax._src.patches.expansions import Form, carrier_of
from im2jax._src.patches.primitives import col2im_p, im2col_p
from im2jax._src.windows.dtypes import accumulator_of
from im2jax._src.windows.geometry import Axis, Windows


def im2col(
  x: ArrayLike,
  window: PerAxis,
  *,
  strides: PerAxis = 1,
  padding: Padding = "VALID",
  dilation: PerAxis = 1,
  layout: str | None = None,
  pad_mode: str = "constant",
  pad_value: ArrayLike = 0,
) -> jax.Array:
  """Extracts each window of `x` as a row or column of a matrix: a bit-exact copy, for any dtype.

  >>> im2jax.im2col(jnp.arange(4).reshape(1, 4, 1), 3)
  Array([[[0, 1, 2],
          [1, 2, 3]]], dtype=int32)

  Args:
    x: a batch of images with any number of spatial axes.
    window: the window's size: an int, or one for each spatial axis.
    strides: as for `conv`.
    padding: as for `conv`.
    dilation: as for `conv`.
    layout: as for `conv`.
    pad_mode: as for `conv`.
    pad_value: the scalar that constant padding holds. It must fit the type of `x`; one that is
      traced cannot be checked, and is converted as by `astype`.

  Returns:
    `[N, windows, taps * C]` for channels-last. Otherwise `[N, C * taps, windows]`, as
    `torch.nn.functional.unfold` does.
  """
  caller = Caller("im2col")
  x = caller.array("x", x)
  image, window = layouts.layout_and_window(caller, x, window, layout)
  sizes = [x.shape[axis] for axis in image.spatial]
  axes = sliding_axes(caller, sizes, window, strides, dilation, padding)
  caller.choice("pad_mode", pad_mode, PAD_MODES)
  plain = pad_mode == "constant" and type(pad_value) is int and pad_value == 0
  value = np.zeros((), x.dtype) if plain else _pad_value(caller, pad_value, x.dtype)
  if pad_mode != "constant" and (not isinstance(value, np.ndarray) or value != 0):
    raise caller.value_error(
      f'pad_value={pad_value!r} is for pad_mode="constant", not "{pad_mode}". Pass only one.'
    )
  order = _primitive_order(image)

  def bind(x: jax.Array, axes: tuple[Axis, ...]) -> jax.Array:
    x = x.transpose(order)
    return im2col_p.bind(x, windows=Windows(axes), form=_form(image))

  def unfold(x: jax.Array, value: Any) -> jax.Array:
    rest = axes
    if not plain and pad_mode == "constant" and jnp.issubdtype(x.dtype, jnp.unsignedinteger):
      # XLA:CPU compiles a padded copy of bfloat16 as floats, even when it is given their bits.
      # With the value XORed out and back in, the primitive's own zeros do the padding.
      return bind(x ^ value, rest) ^ value
    if not plain:
      x, rest = pad_explicitly(caller, x, image.spatial, axes, pad_mode, value)
    return bind(x, rest)

  only_the_primitive = plain and order == tuple(range(x.ndim))
  return unfold(x, value) if only_the_primitive else _keeping_bits(unfold, x, jnp.asarray(value))


def col2im(
  columns: ArrayLike,
  spatial_shape: Sequence[int],
  window: PerAxis,
  *,
  strides: PerAxis = 1,
  padding: Padding = "VALID",
  dilation: PerAxis = 1,
  layout: str | None = None,
  reduce: str = "sum",
) -> jax.Array:
  """Adds each window back into the image that it came from: the adjoint of `im2col`.

  >>> columns = im2jax.im2col(jnp.arange(4.0).reshape(1, 4, 1), 3)
  >>> im2jax.col2im(columns, (4,), 3, reduce="mean").ravel()
  Array([0., 1., 2., 3.], dtype=float32)

  Args:
    columns: an array shaped as `im2col` returns it.
    spatial_shape: the image's spatial sizes.
    window: as for `im2col`.
    strides: as for `im2col`.
    padding: as for `im2col`. What falls on padding is dropped.
    dilation: as for `im2col`.
    layout: the result's axes. The default is channels-last.
    reduce: `"sum"`, or `"mean"`, which inverts `im2col` and gives 0 where no window reads. As
      with `jnp.mean`, the mean of integers is a float.
  """
  caller = Caller("col2im", {"x": "spatial_shape"})
  columns = caller.array("columns", columns)
  caller.choice("reduce", reduce, ("sum", "mean"))
  image = layouts.image_layout(
    caller, layout, len(spatial_shape) if is_sequence(spatial_shape) else 1
  )
  rank = len(image.spatial)
  sizes = Caller("col2im", {"x": f"layout {image.text}"}).per_axis(
    "spatial_shape", spatial_shape, rank, 0
  )
  window = caller.per_axis("window", window, rank)
  windows = Windows(sliding_axes(caller, sizes, window, strides, dilation, padding))
  _check_columns(caller, columns, windows, image)

  def fold(columns: jax.Array) -> jax.Array:
    return col2im_p.bind(columns, windows=windows, form=_form(image))

  if reduce == "sum":
    result = fold(columns)
  else:
    dtype = columns.dtype if jnp.issubdtype(columns.dtype, jnp.inexact) else jnp.result_type(float)
    wide, matrix = accumulator_of(dtype), (windows.positions, windows.taps)
    counts = fold(jnp.ones((1, *(matrix if image.channels_last else matrix[::-1])), np.int32))
    result = (fold(columns.astype(wide)) / jnp.maximum(counts, 1).astype(wide)).astype(dtype)
  return result.transpose(np.argsort(_primitive_order(image)))


def _keeping_bits(copy: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
  """Calls `copy`, which only moves elements, so that the payloads of narrow NaNs survive."""
  dtype = arrays[0].dtype
  carrier = carrier_of(dtype)
  if carrier == dtype:
    return copy(*arrays)

  @jax.custom_jvp
  def exactly(*arrays: jax.Array) -> jax.Array:
    copied = copy(*(lax.bitcast_convert_type(array, carrier) for array in arrays))
    return lax.bitcast_convert_type(copied, dtype)

  exactly.defjvp(lambda primals, tangents: (exactly(*primals), copy(*tangents)))
  return exactly(*arrays)


def _form(image: layouts.Layout) -> Form:
  return "channels_last" if image.channels_last else "channels_first"


def _primitive_order(image: layouts.Layout) -> tuple[int, ...]:
  return (image.spec[0], *image.spatial, image.spec[1]) if image.channels_last else image.spec


def _pad_value(caller: Caller, value: Any, dtype: np.dtype) -> jax.Array | np.ndarray:
  """`value` as a scalar of `dtype`: NumPy's, unless it is traced."""
  # A Python number does not pass through an array, which would keep only 32 of its bits.
  if not isinstance(value, int | float | complex):
    array = caller.array("pad_value", value)
    if array.shape != ():
      raise caller.value_error(f"pad_value must be a scalar, got shape {array.shape}.")
    if isinstance(value, jax.core.Tracer):
      dtypes.check_holds(caller, "the type of x", dtype, {"pad_value": array})
      return array.astype(dtype)
  given = np.asarray(value)
  if given.dtype == dtype:
    return given
  number = given.item()
  number = number.real if number.imag == 0 else number
  with contextlib.suppress(OverflowError, TypeError, ValueError), np.errstate(all="ignore"):
    converted = np.asarray(number, dtype)
    kept = converted.item()
    # Rounding is fine, but not overflow, nor an infinity that the type turns into NaN.
    rounded = jnp.issubdtype(dtype, jnp.inexact) and cmath.isfinite(kept) and cmath.isfinite(number)
    if kept == number or rounded or (cmath.isnan(kept) and cmath.isnan(number)):
      return converted
  raise caller.value_error(f"pad_value={value!r} is not a value of x's type, {dtype}.")


def _check_columns(
  caller: Caller, columns: jax.Array, windows: Windows, image: layouts.Layout
) -> None:
  depth_axis, window_axis = (2, 1) if image.channels_last else (1, 2)
  if columns.ndim == 3:
    count, depth = columns.shape[window_axis], columns.shape[depth_axis]
    if count == windows.positions and depth % windows.taps == 0:
      return
  matrix = [str(windows.positions), f"{windows.taps} * C"]
  expected = ", ".join(["N", *(matrix if image.channels_last else matrix[::-1])])
  raise caller.value_error(
    f"columns has shape {columns.shape}, but spatial_shape {windows.input_shape} has "
    f"{windows.output_shape} windows of size {windows.window_shape}, so layout {image.text} needs "
    f"({expected}). Pass the strides, padding, dilation and layout that im2col was given."
  )
