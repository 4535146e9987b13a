"""Runs im2col and col2im on each device's shards."""

from collections.abc import Callable, Mapping, Sequence
import functools
import math

import jax
from jax import lax

from im2jax._src.ops.patches.expansions import Form
from im2jax._src.windows.dtypes import accumulator_of, carrier_of
from im2jax._src.windows.geometry import Windows
from im2jax._src.windows.halos import Cut, Shards
from im2jax._src.windows.labels import Labels


def axes_of(
  batch_rank: int, rank: int, form: Form, is_flat: bool
) -> tuple[list[tuple[str, ...]], list[tuple[str, ...]]]:
  """The labels of an image and of its columns. Flat windows are sharded like spatial axis 0."""
  batch, space = [(f"batch {i}",) for i in range(batch_rank)], [(str(i),) for i in range(rank)]
  places = (space[:1] or [("window",)]) if is_flat else space
  if form == "channels_first":
    return [*batch, ("c",), *space], [*batch, ("c", "taps"), *places]
  depth = ("taps", "c") if form == "channels_last" else ("c", "taps")
  return [*batch, *space, ("c",)], [*batch, *places, depth]


def labels_of(
  im2col: Callable[..., jax.Array],
  folds: bool,
  shape: Sequence[int],
  windows: Windows,
  form: Form,
  is_flat: bool,
) -> Labels:
  """The `Labels` of im2col, or of col2im if `folds`. `shape` is the shape of the image."""
  rank = len(windows.axes)
  image, columns = axes_of(len(shape) - rank - 1, rank, form, is_flat)
  sizes = {label: size for (label,), size in zip(image, shape, strict=True)}
  whole = ["taps", "window", *(str(i) for i in range(1, rank) if is_flat)]
  inner = math.prod(windows.output_shape[1:]) if is_flat else 1

  def unfold(shards: Mapping[str, Shards], x: jax.Array) -> jax.Array:
    axes, offsets = [*windows.axes], None
    for i, axis in enumerate(windows.axes):
      if not (spread := shards.get(str(i))):
        continue
      cut = Cut.of_outputs(axis, spread)
      if is_flat:  # A block of windows may start and end inside a row.
        block = spread.block(windows.positions)
        rows, offsets = zip(*(divmod(j * block, inner) for j in range(spread.count)), strict=True)
        cut = Cut.of_outputs(axis, spread, firsts=rows, count=-(-(max(offsets) + block) // inner))
      x, axes[i] = cut.fetch(x, image.index((str(i),))), cut.axes[0]
    y = im2col(x, windows=Windows(tuple(axes)), form=form, is_flat=is_flat)
    return (
      lax.dynamic_slice_in_dim(y, shards["0"].own(offsets), block, columns.index(("0",)))
      if offsets
      else y
    )

  def copy(shards: Mapping[str, Shards], x: jax.Array) -> jax.Array:
    return unfold(shards, x.view(carrier_of(x.dtype))).view(x.dtype)

  def fold(shards: Mapping[str, Shards], y: jax.Array) -> jax.Array:
    wide = y.astype(accumulator_of(y.dtype))
    for i, axis in enumerate(windows.axes):
      if spread := shards.get(str(i)):
        wide = spread.fill_beyond(wide, columns.index((str(i),)), axis.output * inner)
    block = [shards[label].block(n) if label in shards else n for label, n in sizes.items()]
    shard = jax.ShapeDtypeStruct(block, wide.dtype)
    return jax.linear_transpose(functools.partial(unfold, shards), shard)(wide)[0].astype(y.dtype)

  arrays = [columns, image] if folds else [image, columns]
  return Labels(
    arrays, {**sizes, "taps": windows.taps, "window": 1}, whole, fold if folds else copy
  )
