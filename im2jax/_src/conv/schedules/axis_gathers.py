"""Gathers one tap at a time, along one axis after another, and multiplies it.

It never merges or compares symbolic sizes, so it takes any symbolic shape.
"""

from collections.abc import Sequence
import dataclasses
from typing import ClassVar

import jax
from jax import lax
import numpy as np

from im2jax._src.conv.layouts import arrange_input, arrange_kernel, restore_result
from im2jax._src.conv.problem import Problem
from im2jax._src.windows import gathers
from im2jax._src.windows.geometry import Axis
from im2jax._src.windows.loops import as_index
from im2jax._src.windows.sizes import Size, delinearize, is_static


@dataclasses.dataclass(frozen=True)
class AxisGathers:
  name: ClassVar[str] = "axis gathers"
  reason: ClassVar[str] = "JAX cannot bound the symbolic sizes that a faster schedule needs"

  def supports(self, problem: Problem) -> bool:
    return self.workspace(problem) <= problem.max_column_bytes

  def workspace(self, problem: Problem) -> Size:
    geometry = problem.geometry.exchanged() if _is_by_outputs(problem) else problem.geometry
    # One tap's view, its product, and the sum so far.
    width = geometry.groups * (geometry.channels + 2 * geometry.features)
    return problem.oversized(geometry.rows * width * problem.numerics.accumulator.itemsize)

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    return (_by_outputs if _is_by_outputs(problem) else _by_taps)(problem, x, w)


def _is_by_outputs(problem: Problem) -> bool:
  geometry = problem.geometry
  return is_static(geometry.positions) and (
    geometry.is_kernel_gradient or not is_static(geometry.taps)
  )


def _by_taps(problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
  geometry, dtype = problem.geometry, problem.numerics.accumulator
  x, w = arrange_input(x, problem, "n*gc"), arrange_kernel(w, problem, "*gcf")

  def add(step: jax.Array, total: jax.Array) -> jax.Array:
    tap = _coordinates(step, geometry.window_shape)
    view, weights = _view(x, geometry.axes, tap), w.at[tap].get(mode="clip")
    if geometry.channels == 1:
      return total + view.astype(dtype) * lax.expand_dims(
        weights[:, 0].astype(dtype), range(view.ndim - 2)
      )
    return total + problem.einsum("...gc,gcf->...gf", view, weights)

  shape = (geometry.batch, *geometry.output_shape, geometry.groups, geometry.features)
  y = lax.fori_loop(0, geometry.taps, add, lax.full_like(x, 0, dtype, shape))
  return restore_result(y, problem, "n*gf")


def _by_outputs(problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
  """A kernel gradient, each of whose outputs is one product of a view and the whole cotangent."""
  geometry, dtype = problem.geometry, problem.numerics.accumulator
  x, w = arrange_input(x, problem, "c*gn"), arrange_kernel(w, problem, "c*gf")
  axes = geometry.exchanged().axes
  # Each device adds up its own images, so that nothing communicates inside the loop.
  shards = problem.exchanged().shards
  x, w = (v.reshape(shards, geometry.channels // shards, *v.shape[1:]) for v in (x, w))

  def write(step: jax.Array, y: jax.Array) -> jax.Array:
    output = _coordinates(step, geometry.output_shape)
    view = jax.vmap(lambda x: _view(x, axes, output, geometry.window_shape))(x)
    part = problem.einsum("s...gn,s...gf->sgnf", view, w)
    return lax.dynamic_update_index_in_dim(y, part, step, 1)

  shape = (shards, geometry.positions, geometry.groups, geometry.batch, geometry.features)
  y = lax.fori_loop(0, geometry.positions, write, lax.full_like(x, 0, dtype, shape))
  return restore_result(y.sum(0, dtype=dtype), problem, "*gnf")


def _coordinates(step: jax.Array, shape: Sequence[Size]) -> tuple[jax.Array, ...]:
  return tuple(delinearize(as_index(step), [*map(as_index, shape)]))


def _view(
  x: jax.Array, axes: Sequence[Axis], tap: Sequence[jax.Array], counts: Sequence[Size] | None = None
) -> jax.Array:
  """What one tap reads for each output."""
  counts = counts or [axis.output for axis in axes]
  for i, (axis, k, count) in enumerate(zip(axes, tap, counts, strict=True), 1):
    x = gathers.take_along(x, i, axis, axis.read(lax.iota(np.uint32, count), k))
  return x
