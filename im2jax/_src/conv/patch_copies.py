"""Recognises `lax.conv_general_dilated_patches`, a convolution that only copies its windows."""

from collections.abc import Sequence
import dataclasses
import functools
from typing import Any

import jax
from jax.extend import core
from jax.lax import ConvDimensionNumbers
import numpy as np

from im2jax._src.jax_compat import jaxprs
from im2jax._src.jax_compat.lax_convolution import geometry_of
from im2jax._src.passes.sites import Site
from im2jax._src.patches.primitives import im2col_p
from im2jax._src.windows import gathers
from im2jax._src.windows.dtypes import has_zero
from im2jax._src.windows.geometry import Axis, Geometry, Windows, channels_last, in_layout
from im2jax._src.windows.sizes import is_static


class Copy:
  """What `explain` shows in place of a schedule."""

  name = "copy"


def is_copy(eqn: core.JaxprEqn, site: Site) -> bool:
  """Whether each channel's kernel is the identity, from taps to features."""
  x, w = jaxprs.operand_types(eqn)
  geometry = _in_kernel_order(geometry_of(x.shape, w.shape, eqn.params))
  lhs, rhs, out = geometry.layout
  if (geometry.channels, geometry.features) != (1, geometry.taps) or geometry.groups_split_batch:
    return False
  if not is_static(*w.shape) or 0 in w.shape:
    return False
  x_spec, y_spec = x.sharding.spec, jaxprs.result_type(eqn).sharding.spec
  if [x_spec[axis] for axis in lhs] != [y_spec[axis] for axis in out]:
    return False  # A copy keeps the sharding of each axis.
  return _is_patch_kernel(eqn, site.jaxpr, rhs, geometry.groups, geometry.taps)


def copy(geometry: Geometry, x: jax.Array) -> jax.Array:
  """The patches, in lax's order: all the taps of one channel, then those of the next."""
  geometry = _in_kernel_order(geometry)
  lhs, _, out = geometry.layout
  x, axes = gathers.pad_axes(x, geometry.axes, lhs[2:], _needs_padding_first)
  batch, features = geometry.batch, geometry.groups * geometry.taps
  # Symbolic sizes need the flat form, but only the unflattened form preserves every sharding.
  im2col = functools.partial(im2col_p.bind, windows=Windows(axes), is_flat=not is_static(*x.shape))
  if not geometry.features_last:
    y = im2col(x.transpose(lhs), form="channels_first")
    return y.reshape(batch, features, *geometry.output_shape).transpose(np.argsort(out))
  last = channels_last(len(axes)).lhs_spec
  y = im2col(x.transpose(in_layout(lhs, last)), form="taps_last")
  return y.reshape(batch, *geometry.output_shape, features).transpose(in_layout(last, out))


def _in_kernel_order(geometry: Geometry) -> Geometry:
  """The geometry with its spatial axes in the kernel's order, in which lax numbers the taps."""
  order = np.argsort(geometry.layout.rhs_spec[2:])
  specs = ((*spec[:2], *(spec[2 + i] for i in order)) for spec in geometry.layout)
  axes = tuple(geometry.axes[i] for i in order)
  return dataclasses.replace(geometry, axes=axes, layout=ConvDimensionNumbers(*specs))


def _needs_padding_first(axis: Axis) -> bool:
  return axis.input_dilation > 1 or not is_static(axis.low, axis.high)


def _is_patch_kernel(
  convolution: core.JaxprEqn, jaxpr: Any, order: Sequence[int], channels: int, taps: int
) -> bool:
  """Whether an equation's kernel, transposed to `order`, is an identity matrix for each channel.

  lax makes one identity matrix, repeats it, reshapes it, and moves two axes. Only that sequence
  of equations is recognised.
  """
  makers = {eqn.outvars[0]: eqn for eqn in jaxpr.eqns if len(eqn.outvars) == 1}

  def made_by(atom: Any, name: str, **params: Any) -> core.JaxprEqn | None:
    eqn = makers.get(atom) if isinstance(atom, core.Var) else None
    fits = eqn and eqn.primitive.name == name and all(eqn.params[k] == params[k] for k in params)
    return eqn if fits else None

  def before(atom: Any, name: str, **params: Any) -> Any:
    """The input of the `name` equation that produced `atom`, or `atom` if lax omitted that step."""
    return eqn.invars[0] if (eqn := made_by(atom, name, **params)) else atom

  kernel = before(convolution.invars[1], "pvary")
  if moved := made_by(kernel, "transpose"):
    kernel, order = moved.invars[0], [moved.params["permutation"][axis] for axis in order]
  repeated = made_by(
    before(kernel, "reshape", dimensions=None),
    "broadcast_in_dim",
    shape=(channels, taps, taps),
    broadcast_dimensions=(1, 2),
  )
  if not (repeated and [*order] == sorted(order) and has_zero(kernel.aval.dtype)):
    return False
  if not (diagonal := made_by(before(repeated.invars[0], "convert_element_type"), "eq")):
    return False
  rows, columns = diagonal.invars
  if (offset := made_by(rows, "add")) and getattr(offset.invars[1], "val", None) == 0:
    rows = offset.invars[0]
  return all(
    made_by(index, "iota", shape=(taps, taps), dimension=axis, dtype=np.int32)
    for axis, index in enumerate((rows, columns))
  )
