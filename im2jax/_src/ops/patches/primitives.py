"""The im2col and col2im primitives: linear, and each other's transposes.

Their arrays may have several leading batch axes, which is all that batching needs.
"""

from collections.abc import Sequence
import functools
from typing import Any

import jax
import jax.numpy as jnp

from im2jax._src.jax_compat import derivatives, experiments, primitives
from im2jax._src.jax_compat.jaxprs import Primitive
from im2jax._src.ops.patches import expansions
from im2jax._src.ops.patches.expansions import Form
from im2jax._src.target import Target
from im2jax._src.windows.geometry import Windows
from im2jax._src.windows.indices import check_indices
from im2jax._src.windows.symbolic import as_dimension


def _columns_type(x: Any, *, windows: Windows, form: Form) -> Any:
  check_indices(windows, images=1)
  batch_rank = x.ndim - len(windows.axes) - 1
  depth = x.shape[batch_rank if form == "channels_first" else -1] * windows.taps
  count = as_dimension(windows.positions)
  matrix = (depth, count) if form == "channels_first" else (count, depth)
  return _with_batch_of(x, batch_rank, matrix)


def _image_type(columns: Any, *, windows: Windows, form: Form) -> Any:
  check_indices(windows, images=1)
  channels = columns.shape[-2 if form == "channels_first" else -1] // windows.taps
  spatial = windows.input_shape
  image = (channels, *spatial) if form == "channels_first" else (*spatial, channels)
  return _with_batch_of(columns, columns.ndim - 2, image)


def _with_batch_of(aval: Any, batch_rank: int, shape: tuple[Any, ...]) -> Any:
  """The type that keeps the batch axes of `aval` and their sharding, followed by `shape`."""
  spec = jax.sharding.PartitionSpec(*tuple(aval.sharding.spec)[:batch_rank], *[None] * len(shape))
  sharding = aval.sharding.update(spec=spec)
  return aval.update(shape=(*aval.shape[:batch_rank], *shape), sharding=sharding, weak_type=False)


def _define(name: str, result_type: Any, compute: Any) -> Primitive:
  def expand(target: Target, x: jax.Array, *, windows: Windows, form: Form) -> jax.Array:
    result = result_type(jax.typeof(x), windows=windows, form=form)
    return compute(target, windows, form, result.shape, x)

  def batch(operands: Sequence[jax.Array], axes: Sequence[int], **params: Any) -> jax.Array:
    return primitive.bind(jnp.moveaxis(operands[0], axes[0], 0), **params)

  primitive = primitives.define(name, result_type, expand, batch)
  experiments.treat_as_linear(primitive)
  return primitive


def _transpose(adjoint: Primitive, cotangent: jax.Array, operand: Any, **params: Any) -> jax.Array:
  result, sharding = adjoint.bind(cotangent, **params), operand.sharding
  return jax.sharding.reshard(result, sharding) if sharding.mesh.explicit_axes else result


im2col_p = _define("im2jax_im2col", _columns_type, expansions.im2col)
col2im_p = _define("im2jax_col2im", _image_type, expansions.col2im)
derivatives.define_linear(im2col_p, functools.partial(_transpose, col2im_p))
derivatives.define_linear(col2im_p, functools.partial(_transpose, im2col_p))
