"""The im2col and col2im primitives: linear, and each other's transposes.

Their arrays may have several leading batch axes, which is all that batching needs. With
`is_flat` the columns list all windows along one axis; otherwise they keep the spatial axes.
"""

from collections.abc import Sequence
import math
from typing import Any

import jax
import jax.numpy as jnp

from im2jax._src.jax_compat import derivatives, experiments, primitives
from im2jax._src.jax_compat.jaxprs import Primitive
from im2jax._src.ops.patches import expansions, sharding
from im2jax._src.ops.patches.expansions import Form
from im2jax._src.target import Target
from im2jax._src.windows.geometry import Windows
from im2jax._src.windows.indices import check_indices
from im2jax._src.windows.labels import Labels
from im2jax._src.windows.symbolic import as_dimension


def _columns_type(x: Any, *, windows: Windows, form: Form, is_flat: bool) -> Any:
  check_indices(windows, images=1)
  batch_rank = x.ndim - len(windows.axes) - 1
  depth = x.shape[batch_rank if form == "channels_first" else -1] * windows.taps
  places = (as_dimension(windows.positions),) if is_flat else windows.output_shape
  matrix = (depth, *places) if form == "channels_first" else (*places, depth)
  image, columns = sharding.axes_of(batch_rank, len(windows.axes), form, is_flat)
  return _sharded_like(x, image, columns, (*x.shape[:batch_rank], *matrix))


def _image_type(y: Any, *, windows: Windows, form: Form, is_flat: bool) -> Any:
  check_indices(windows, images=1)
  batch_rank = y.ndim - 1 - (1 if is_flat else len(windows.axes))
  channels = y.shape[batch_rank if form == "channels_first" else -1] // windows.taps
  spatial = windows.input_shape
  shape = (channels, *spatial) if form == "channels_first" else (*spatial, channels)
  image, columns = sharding.axes_of(batch_rank, len(spatial), form, is_flat)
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


def _define(name: str, result_type: Any, compute: Any) -> Primitive:
  folds = result_type is _image_type

  def expand(target: Target, x: jax.Array, *, windows: Windows, form: Form, is_flat: bool) -> Any:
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
    return sharding.labels_of(im2col_p.bind, folds, image.shape, **params)

  primitive = primitives.define(name, result_type, expand, batch, label)
  experiments.treat_as_linear(primitive)
  return primitive


im2col_p = _define("im2jax_im2col", _columns_type, expansions.im2col)
col2im_p = _define("im2jax_col2im", _image_type, expansions.col2im)
derivatives.define_linear(
  im2col_p, lambda cotangent, _, **params: col2im_p.bind(cotangent, **params)
)
derivatives.define_linear(
  col2im_p, lambda cotangent, _, **params: im2col_p.bind(cotangent, **params)
)
