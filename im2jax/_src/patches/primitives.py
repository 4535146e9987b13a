"""The im2col and col2im primitives: linear, and each other's transposes.

Their arrays may have several leading batch axes, which is all that batching needs. With
`is_flat` the columns list all windows along one axis; otherwise they keep the spatial axes.
"""

from collections.abc import Callable, Mapping, Sequence
import functools
import math
from typing import Any

import jax
from jax import lax
from jax.extend import core
import jax.numpy as jnp

from im2jax._src.jax_compat import derivatives, experiments, primitives
from im2jax._src.patches import expansions
from im2jax._src.patches.expansions import PatchOrder
from im2jax._src.sharding.halos import Cut, Shards
from im2jax._src.sharding.labels import Labels
from im2jax._src.target import Target
from im2jax._src.windows.dtypes import accumulator_of, carrier_of
from im2jax._src.windows.gathers import check_indices
from im2jax._src.windows.geometry import Windows
from im2jax._src.windows.symbolic import as_dimension


def _columns_type(x: Any, *, windows: Windows, form: PatchOrder, is_flat: bool) -> Any:
  check_indices(windows, images=1)
  batch_rank = x.ndim - len(windows.axes) - 1
  depth = x.shape[batch_rank if form == "channels_first" else -1] * windows.taps
  places = (as_dimension(windows.positions),) if is_flat else windows.output_shape
  matrix = (depth, *places) if form == "channels_first" else (*places, depth)
  image, columns = _axes_of(batch_rank, len(windows.axes), form, is_flat)
  return _sharded_like(x, image, columns, (*x.shape[:batch_rank], *matrix))


def _image_type(y: Any, *, windows: Windows, form: PatchOrder, is_flat: bool) -> Any:
  check_indices(windows, images=1)
  batch_rank = y.ndim - 1 - (1 if is_flat else len(windows.axes))
  channels = y.shape[batch_rank if form == "channels_first" else -1] // windows.taps
  spatial = windows.input_shape
  shape = (channels, *spatial) if form == "channels_first" else (*spatial, channels)
  image, columns = _axes_of(batch_rank, len(spatial), form, is_flat)
  return _sharded_like(y, columns, image, (*y.shape[:batch_rank], *shape))


def _sharded_like(aval: Any, old: Sequence[Any], new: Sequence[Any], shape: tuple[Any, ...]) -> Any:
  """A type whose axes are sharded as those of `aval` with the same label, if that divides them."""
  spec, mesh = (
    {axis[0]: names for axis, names in zip(old, aval.sharding.spec, strict=True)},
    aval.sharding.mesh,
  )

  def kept(label: str, size: Any) -> Any:
    count = math.prod(mesh.shape[name] for name in jax.tree.leaves(spec.get(label)))
    return spec.get(label) if size % count == 0 else None

  new_spec = jax.sharding.PartitionSpec(*(kept(a[0], n) for a, n in zip(new, shape, strict=True)))
  return aval.update(shape=shape, sharding=aval.sharding.update(spec=new_spec), weak_type=False)


def _define(name: str, result_type: Any, compute: Any) -> core.Primitive:
  folds = result_type is _image_type

  def expand(
    target: Target, x: jax.Array, *, windows: Windows, form: PatchOrder, is_flat: bool
  ) -> Any:
    shape = result_type(jax.typeof(x), windows=windows, form=form, is_flat=is_flat).shape
    if is_flat:
      return compute(target, windows, form, shape, x)
    image = jax.typeof(jax.ShapeDtypeStruct(shape if folds else x.shape, x.dtype))
    flat = _columns_type(image, windows=windows, form=form, is_flat=True).shape
    if folds:
      return compute(target, windows, form, shape, x.reshape(flat))
    return compute(target, windows, form, flat, x).reshape(shape)

  def batch(operands: Sequence[jax.Array], axes: Sequence[int], **params: Any) -> jax.Array:
    return primitive.bind(jnp.moveaxis(operands[0], axes[0], 0), **params)

  def label(_: Target, x: Any, **params: Any) -> Labels:
    image = result_type(x, **params) if folds else x
    return _labels_of(im2col_p.bind, folds, image.shape, **params)

  primitive = primitives.define(name, result_type, expand, batch, label)
  experiments.treat_as_linear(primitive)
  return primitive


def _labels_of(
  im2col: Callable[..., jax.Array],
  folds: bool,
  shape: Sequence[int],
  windows: Windows,
  form: PatchOrder,
  is_flat: bool,
) -> Labels:
  """The `Labels` of im2col, or of col2im if `folds`. `shape` is the shape of the image."""
  rank = len(windows.axes)
  image, columns = _axes_of(len(shape) - rank - 1, rank, form, is_flat)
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


im2col_p = _define("im2jax_im2col", _columns_type, expansions.im2col)
col2im_p = _define("im2jax_col2im", _image_type, expansions.col2im)
derivatives.define_linear(
  im2col_p, lambda cotangent, _, **params: col2im_p.bind(cotangent, **params)
)
derivatives.define_linear(
  col2im_p, lambda cotangent, _, **params: im2col_p.bind(cotangent, **params)
)


def _axes_of(
  batch_rank: int, rank: int, form: PatchOrder, is_flat: bool
) -> tuple[list[tuple[str, ...]], list[tuple[str, ...]]]:
  """The labels of an image and of its columns. Flat windows are sharded like spatial axis 0."""
  batch, space = [(f"batch {i}",) for i in range(batch_rank)], [(str(i),) for i in range(rank)]
  places = (space[:1] or [("window",)]) if is_flat else space
  if form == "channels_first":
    return [*batch, ("c",), *space], [*batch, ("c", "taps"), *places]
  depth = ("taps", "c") if form == "channels_last" else ("c", "taps")
  return [*batch, *space, ("c",)], [*batch, *places, depth]
