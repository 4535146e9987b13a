"""MLIR's img2col, literally: one gather builds the whole column tensor, one einsum contracts it."""

import dataclasses
import math
from typing import ClassVar

import jax
from jax import lax
import numpy as np

from im2jax._src.conv.columns import Columns
from im2jax._src.conv.layouts import arrange_kernel, merged, restore_result
from im2jax._src.conv.problem import Problem
from im2jax._src.windows import gathers, symbolic
from im2jax._src.windows.sizes import MAX_INDEX, Size, linearize, surely_above


@dataclasses.dataclass(frozen=True)
class Full:
  name: ClassVar[str] = "full"

  def supports(self, problem: Problem) -> bool:
    columns = Columns(problem.geometry)
    counts = (math.prod(columns.plane_shape), *columns.shape[1:])
    return not (
      surely_above(self.workspace(problem), problem.max_column_bytes)
      or any(surely_above(count, MAX_INDEX) for count in counts)
    )

  def workspace(self, problem: Problem) -> Size:
    return math.prod(Columns(problem.geometry).shape) * problem.numerics.column.itemsize

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    return _convolve(problem.without_hints(), x, w)


def _convolve(problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
  geometry = problem.geometry
  columns, rank = Columns(geometry), len(geometry.axes)
  matrix = _gather(columns, x)

  if columns.form == "per_channel":
    matrix = matrix.reshape(geometry.batch, geometry.groups, *matrix.shape[1:])
    if geometry.features == 1:  # MLIR's SimplifyDepthwiseConv: drop the multiplier axis.
      kernel = merged(arrange_kernel(w, problem, "g*"), 1, rank)
      y = problem.einsum("bcmk,ck->cbm", matrix, kernel)
    else:
      kernel = merged(arrange_kernel(w, problem, "g*f"), 1, rank, 1)
      y = problem.einsum("bcmk,ckf->cbmf", matrix, kernel)
    return restore_result(y, problem, "gn*f")

  if geometry.groups != 1 or columns.form == "channel_major":
    return _contract_groups(problem, matrix, w)

  if columns.form == "channels_first":
    kernel = merged(arrange_kernel(w, problem, "fc*"), 1, rank + 1)
    return restore_result(problem.einsum("mk,bkn->bmn", kernel, matrix), problem, "ngf*")
  if geometry.layout.rhs_spec[0] == 0:
    subscripts, kernel = "bmk,nk->bmn", merged(arrange_kernel(w, problem, "f*c"), 1, rank + 1)
  else:
    subscripts, kernel = "bmk,kn->bmn", merged(arrange_kernel(w, problem, "*cf"), rank + 1, 1)
  return restore_result(problem.einsum(subscripts, matrix, kernel), problem, "n*gf")


def _gather(columns: Columns, x: jax.Array) -> jax.Array:
  geometry = columns.geometry
  batch_axis, channel_axis, *spatial_axes = geometry.layout.lhs_spec
  if columns.form == "channels_last":
    x = gathers.pad(x.transpose(batch_axis, *spatial_axes, channel_axis), geometry.axes, 1)
  else:
    major = (
      (channel_axis, batch_axis) if columns.form == "channel_major" else (batch_axis, channel_axis)
    )
    x = gathers.pad(x.transpose(*major, *spatial_axes), geometry.axes, 2)
  planes, *plane = map(symbolic.as_dimension, columns.shape)
  d1, d2 = (lax.broadcasted_iota(np.uint32, plane, axis) for axis in (0, 1))
  index = linearize(columns.source(d1, d2) or [d1], columns.plane_shape)
  return symbolic.take(symbolic.reshape(x, (planes, math.prod(columns.plane_shape))), index, 1)


def _contract_groups(problem: Problem, matrix: jax.Array, w: jax.Array) -> jax.Array:
  geometry, columns = problem.geometry, Columns(problem.geometry)
  images, channels = ("gn", "c") if geometry.groups_split_batch else ("n", "gc")
  labels = {
    "channels_last": f"{images}mk{channels}",
    "channels_first": f"{images}{channels}km",
    "channel_major": f"{channels}{images}mk",
  }[columns.form]
  sizes = dict(
    n=geometry.batch, g=geometry.groups, c=geometry.channels, m=geometry.positions, k=geometry.taps
  )
  matrix = symbolic.reshape(matrix, [sizes[label] for label in labels])
  kernel = merged(arrange_kernel(w, problem, "g*cf"), 1, len(geometry.axes), 1, 1)
  return restore_result(problem.einsum(f"{labels},gkcf->gnmf", matrix, kernel), problem, "gn*f")
