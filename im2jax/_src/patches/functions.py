"""`im2col` and `col2im`, also known as unfold and fold."""

from collections.abc import Callable, Sequence

import jax
from jax import lax
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

from im2jax._src import boundaries
from im2jax._src.arguments import layouts
from im2jax._src.arguments.caller import Caller, PerAxis, is_sequence
from im2jax._src.arguments.padding import Padding, sliding_axes
from im2jax._src.boundaries import PadMode, left_over, shard_count
from im2jax._src.patches.expansions import PatchOrder
from im2jax._src.patches.primitives import col2im_p, im2col_p
from im2jax._src.windows.dtypes import accumulator_of, carrier_of
from im2jax._src.windows.geometry import Windows
from im2jax._src.windows.means import mean_of
from im2jax._src.windows.symbolic import as_dimension


def im2col(
  x: ArrayLike,
  window: PerAxis,
  *,
  strides: PerAxis = 1,
  padding: Padding = "VALID",
  dilation: PerAxis = 1,
  layout: str | None = None,
  pad_mode: PadMode = "constant",
  pad_value: ArrayLike = 0,
) -> jax.Array:
  """Extracts each window of `x` as a row or column of a matrix: a bit-exact copy, for any dtype.

  >>> im2jax.im2col(jnp.arange(4).reshape(1, 4, 1), 3)
  Array([[[0, 1, 2],
          [1, 2, 3]]], dtype=int32)

  Args:
    x: images with any number of spatial axes.
    window: the window's size: an int, or one for each spatial axis.
    strides: as for `conv`.
    padding: as for `conv`.
    dilation: as for `conv`.
    layout: as for `conv`.
    pad_mode: as for `conv`.
    pad_value: the value of constant padding, a scalar that must fit the type of `x`. A traced
      value cannot be checked, and is converted as by `astype`.

  Returns:
    `[N, windows, taps * C]` for channels-last, and otherwise `[N, C * taps, windows]` as in
    `torch.nn.functional.unfold`. If `layout` has no N, neither has the result. If it has no C, the
    result is that of a channels-last image with one channel.
  """
  caller = Caller("im2col")
  x = caller.array("x", x)
  image, window = layouts.layout_and_window(caller, x, window, layout)
  sizes = [x.shape[image.typed.index(letter)] for letter in image.letters]
  axes = sliding_axes(caller, sizes, window, strides, dilation, padding)
  modes = boundaries.modes_of(caller, pad_mode, padding, len(axes))
  is_zero = type(pad_value) is int and pad_value == 0
  value = None if is_zero else boundaries.value_of(caller, pad_value, modes, x.dtype)
  order = _primitive_order(image)

  def unfold(x: jax.Array, value: jax.Array | None = None) -> jax.Array:
    if value is not None and jnp.issubdtype(x.dtype, jnp.unsignedinteger):
      # XLA:CPU pads bfloat16 as floats, even after a bitcast to integers. So XOR with the value
      # before and after: the primitive's zero padding then becomes the value.
      return unfold(x ^ value) ^ value
    x, rest = boundaries.checked_pad(caller, x, image.spatial, axes, modes, value)
    return im2col_p.bind(x.transpose(order), windows=Windows(rest), form=_form(image), is_flat=True)

  def as_typed(x: jax.Array, *value: jax.Array) -> jax.Array:
    columns = unfold(image.complete(x), *value)
    return lax.squeeze(columns, [0]) if "N" in image.lacks else columns

  moves_nothing = {*modes} <= {"constant"} and order == tuple(range(x.ndim)) and not image.lacks
  if value is None:
    return unfold(x) if moves_nothing else _keeping_bits(as_typed, x)
  return _keeping_bits(as_typed, x, jnp.asarray(value))


def col2im(
  columns: ArrayLike,
  spatial_shape: Sequence[int],
  window: PerAxis,
  *,
  strides: PerAxis = 1,
  padding: Padding = "VALID",
  dilation: PerAxis = 1,
  layout: str | None = None,
  pad_mode: PadMode = "constant",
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
    padding: as for `im2col`.
    dilation: as for `im2col`.
    layout: the result's axes. The default is channels-last.
    pad_mode: as for `im2col`. An entry that came from padding is added to the pixel that the
      padding copies. Entries from constant padding are dropped.
    reduce: `"sum"` or `"mean"`. The mean inverts `im2col`, and is 0 at pixels that no window
      covers. As with `jnp.mean`, the mean of integers is a float.
  """
  caller = Caller("col2im", {"x": "spatial_shape"})
  columns = caller.array("columns", columns)
  caller.choice("reduce", reduce, ("sum", "mean"))
  image = layouts.image_layout(
    caller, layout, len(spatial_shape) if is_sequence(spatial_shape) else 1
  )
  rank = len(image.spatial)
  sizes = Caller("col2im", {"x": f"layout {image.typed}"}).per_axis(
    "spatial_shape", spatial_shape, rank, 0
  )
  window = caller.on_space("window", window, rank)
  axes = sliding_axes(caller, sizes, window, strides, dilation, padding)
  modes = boundaries.modes_of(caller, pad_mode, padding, rank)
  _check_columns(caller, columns, Windows(axes), image)
  # On an explicit mesh, sharded windows give an image whose first spatial axis is sharded.
  count = shard_count(columns, -2 if image.channels_last else -1)
  shards = [count if i == 0 and sizes[0] % count == 0 else 1 for i in range(rank)]
  windows = Windows(left_over(axes, modes, False, shards))

  def fold(columns: jax.Array) -> jax.Array:
    wide = columns if windows.axes == axes else columns.astype(accumulator_of(columns.dtype))
    folded = col2im_p.bind(wide, windows=windows, form=_form(image), is_flat=True)
    folded = folded.transpose(np.argsort(_primitive_order(image)))
    if windows.axes == axes:
      return folded
    return boundaries.unpad(caller, folded, image.spatial, axes, modes).astype(columns.dtype)

  columns = columns[None] if "N" in image.lacks else columns
  if reduce == "sum":
    return image.strip(fold(columns))
  dtype = columns.dtype if jnp.issubdtype(columns.dtype, jnp.inexact) else jnp.result_type(float)
  wide, matrix = accumulator_of(dtype), (as_dimension(windows.positions), windows.taps)
  counts = fold(jnp.ones((1, *(matrix if image.channels_last else matrix[::-1])), np.int32))
  mean = mean_of(fold(columns.astype(wide)), jnp.maximum(counts, 1))
  return image.strip(mean.astype(dtype))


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


def _form(image: layouts.Layout) -> PatchOrder:
  return "channels_last" if image.channels_last else "channels_first"


def _primitive_order(image: layouts.Layout) -> tuple[int, ...]:
  return (image.spec[0], *image.spatial, image.spec[1]) if image.channels_last else image.spec


def _check_columns(
  caller: Caller, columns: jax.Array, windows: Windows, image: layouts.Layout
) -> None:
  batch, has_channels = ["N"] * ("N" not in image.lacks), "C" not in image.lacks
  if columns.ndim == len(batch) + 2:
    count, depth = columns.shape[-2:] if image.channels_last else columns.shape[:-3:-1]
    fits = depth % windows.taps == 0 if has_channels else depth == windows.taps
    if count in (windows.positions, as_dimension(windows.positions)) and fits:
      return
  matrix = [str(windows.positions), f"{windows.taps}{' * C' * has_channels}"]
  expected = ", ".join([*batch, *(matrix if image.channels_last else matrix[::-1])])
  raise caller.value_error(
    f"columns has shape {columns.shape}, but spatial_shape {windows.input_shape} has "
    f"{windows.output_shape} windows of size {windows.window_shape}, so layout {image.typed} needs "
    f"({expected}). Pass the strides, padding, dilation and layout that im2col was given."
  )
