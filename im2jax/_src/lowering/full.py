"""MLIR's img2col, literally: one gather builds the whole column tensor, one einsum contracts it."""

import math

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.columns import Columns
from im2jax._src.geometry import Geometry
from im2jax._src.lowering import windows
from im2jax._src.lowering.layouts import arrange_input, arrange_kernel, merged, restore_result
from im2jax._src.lowering.numerics import Numerics
from im2jax._src.sizes import delinearize, linearize


def convolve(geometry: Geometry, numerics: Numerics, x: jax.Array, w: jax.Array) -> jax.Array:
  if geometry.channels_lead_batch:
    return _kernel_gradient(geometry, numerics, x, w)
  columns, rank = Columns(geometry), len(geometry.axes)
  matrix = _gather(columns, x)

  if columns.form == "per_channel":
    matrix = matrix.reshape(geometry.batch, geometry.groups, *matrix.shape[1:])
    if geometry.features == 1:  # MLIR's SimplifyDepthwiseConv: the multiplier axis goes.
      kernel = merged(arrange_kernel(w, geometry, "g*"), 1, rank)
      y = numerics.einsum("bcmk,ck->cbm", matrix, kernel)
    else:
      kernel = merged(arrange_kernel(w, geometry, "g*f"), 1, rank, 1)
      y = numerics.einsum("bcmk,ckf->cbmf", matrix, kernel)
    return restore_result(y, geometry, "gn*f")

  if geometry.groups != 1:
    return _contract_groups(columns, numerics, matrix, w)

  if columns.form == "channels_first":
    kernel = merged(arrange_kernel(w, geometry, "fc*"), 1, rank + 1)
    return restore_result(numerics.einsum("mk,bkn->bmn", kernel, matrix), geometry, "ngf*")
  if geometry.layout.rhs_spec[0] == 0:
    y = numerics.einsum(
      "bmk,nk->bmn", matrix, merged(arrange_kernel(w, geometry, "f*c"), 1, rank + 1)
    )
  else:
    y = numerics.einsum(
      "bmk,kn->bmn", matrix, merged(arrange_kernel(w, geometry, "*cf"), rank + 1, 1)
    )
  return restore_result(y, geometry, "n*gf")


def _kernel_gradient(
  geometry: Geometry, numerics: Numerics, x: jax.Array, w: jax.Array
) -> jax.Array:
  """Its channels are the images, which may be sharded, so the gather must not cross them."""
  rank, shape = len(geometry.axes), (geometry.positions, geometry.taps)
  x = merged(windows.pad(arrange_input(x, geometry, "cgn*"), geometry.axes, 3), 1, 1, 1, rank)
  position, tap = (lax.broadcasted_iota(np.uint32, shape, axis) for axis in (0, 1))
  pixel = Columns(geometry).pixel(position, delinearize(tap, geometry.window_shape))
  matrix = jnp.take(x, linearize(pixel or [tap], geometry.padded_shape), axis=3, mode="clip")
  kernel = merged(arrange_kernel(w, geometry, "cg*f"), 1, 1, rank, 1)
  return restore_result(numerics.einsum("cgnmk,cgkf->gnmf", matrix, kernel), geometry, "gn*f")


def _gather(columns: Columns, x: jax.Array) -> jax.Array:
  geometry = columns.geometry
  batch_axis, channel_axis, *spatial_axes = geometry.layout.lhs_spec
  if columns.form == "channels_last":
    x = windows.pad(x.transpose(batch_axis, *spatial_axes, channel_axis), geometry.axes, 1)
  else:
    x = windows.pad(x.transpose(batch_axis, channel_axis, *spatial_axes), geometry.axes, 2)
  planes, *plane = columns.shape
  d1, d2 = (lax.broadcasted_iota(np.uint32, plane, axis) for axis in (0, 1))
  index = linearize(columns.source(d1, d2) or [d1], columns.plane_shape)
  return jnp.take(x.reshape(planes, math.prod(columns.plane_shape)), index, axis=1, mode="clip")


def _contract_groups(
  columns: Columns, numerics: Numerics, matrix: jax.Array, w: jax.Array
) -> jax.Array:
  geometry = columns.geometry
  images, channels = ("gn", "c") if geometry.groups_split_batch else ("n", "gc")
  labels = images + (f"mk{channels}" if columns.form == "channels_last" else f"{channels}km")
  sizes = dict(
    n=geometry.batch, g=geometry.groups, c=geometry.channels, m=geometry.positions, k=geometry.taps
  )
  matrix = matrix.reshape([sizes[label] for label in labels])
  kernel = merged(arrange_kernel(w, geometry, "g*cf"), 1, len(geometry.axes), 1, 1)
  return restore_result(numerics.einsum(f"{labels},gkcf->gnmf", matrix, kernel), geometry, "gn*f")
