"""Gathers the column matrix one tile at a time, and contracts each tile while it is in cache."""

import functools

import jax

from im2jax._src.lowering import loops
from im2jax._src.lowering.column_matrix import ColumnMatrix, Tile
from im2jax._src.lowering.layouts import arrange_input, arrange_kernel, merged, restore_result
from im2jax._src.lowering.loops import Span
from im2jax._src.lowering.problem import Problem


def convolve(problem: Problem, tile: Tile, x: jax.Array, w: jax.Array) -> jax.Array:
  """Contracts taps and channels: each tile of rows gives rows of the result."""
  geometry, numerics = problem.geometry, problem.numerics
  matrix = ColumnMatrix(problem, geometry, tile, arrange_input(x, problem, "gn*c"))
  w = arrange_kernel(w, problem, "g*cf").astype(numerics.column)
  w = merged(w, 1, len(geometry.axes), 1, 1)
  add = functools.partial(loops.sum_tiles, like=x)
  join = functools.partial(loops.concatenate_tiles, like=x)

  def product(groups: Span, rows: Span, taps: Span, channels: Span) -> jax.Array:
    kernel = merged(channels.of(taps.of(groups.of(w, 0), 1), 2), 1, 2, 1)
    return problem.numerics.einsum(
      "gbmk,gkn->gbmn", matrix.take(groups, rows, taps, channels), kernel
    )

  def result_rows(groups: Span, rows: Span) -> jax.Array:
    def over_channels(taps: Span) -> jax.Array:
      return add(functools.partial(product, groups, rows, taps), geometry.channels, tile.channels)

    return add(over_channels, geometry.taps, tile.taps).astype(numerics.result)

  def result_groups(groups: Span) -> jax.Array:
    return join(functools.partial(result_rows, groups), matrix.rows, tile.rows, axis=2)

  return restore_result(join(result_groups, geometry.groups, tile.groups, axis=0), problem, "gn*f")


def reduce(problem: Problem, tile: Tile, transposes: bool, x: jax.Array, w: jax.Array) -> jax.Array:
  """Contracts rows, for a kernel gradient.

  Args:
    problem: the convolution.
    tile: a tile of the exchanged geometry's columns.
    transposes: whether to transpose each tile of `w`, and so compute the result's transpose.
    x: the input.
    w: the kernel, which is the cotangent of the exchanged geometry's result.
  """
  forward = problem.geometry.exchanged()
  matrix = ColumnMatrix(problem, forward, tile, arrange_input(x, problem, "gc*n"))
  w = arrange_kernel(w, problem, "gc*f")
  w = w.reshape(forward.groups, tile.shards, matrix.rows, forward.features)
  join = functools.partial(loops.concatenate_tiles, like=x)
  order, tap_axis = ("gf*n", 3) if transposes else ("g*nf", 2)

  def product(groups: Span, taps: Span, channels: Span, rows: Span) -> jax.Array:
    columns, cotangent = matrix.take(groups, rows, taps, channels), rows.of(groups.of(w, 0), 2)
    if transposes:
      y = problem.numerics.einsum("gbnm,gbmk->gbnk", problem.unfused(lambda: cotangent.mT), columns)
    else:
      y = problem.numerics.einsum("gbmk,gbmn->gbkn", columns, cotangent)
    return y.reshape(*y.shape[:tap_axis], taps.size, channels.size, *y.shape[tap_axis + 1 :])

  def over_rows(groups: Span, taps: Span, channels: Span) -> jax.Array:
    body = functools.partial(product, groups, taps, channels)
    return loops.sum_tiles(body, matrix.rows, tile.rows, like=x)

  def result_groups(groups: Span) -> jax.Array:
    def result_taps(taps: Span) -> jax.Array:
      body = functools.partial(over_rows, groups, taps)
      return join(body, forward.channels, tile.channels, axis=tap_axis + 1)

    return join(result_taps, forward.taps, tile.taps, axis=tap_axis)

  per_shard = join(result_groups, forward.groups, tile.groups, axis=0)
  return restore_result(per_shard.sum(1, dtype=per_shard.dtype), problem, order)
