"""Winograd's transforms: `m` outputs of a 3-tap window from `m + 2` products.

A patch of `m + 2` pixels, the taps and the outputs are each turned into values at `m + 2` points,
where the convolution is a plain product. The points of all transformed axes are merged into one
leading axis, with those of the last axis outermost.
"""

from collections.abc import Mapping, Sequence
import functools
import math
from typing import Literal

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.ops.convolution.problem import Problem
from im2jax._src.windows import blocks
from im2jax._src.windows.sizes import without_ones

Role = Literal["pixels", "taps", "outputs"]

POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
"""For each `m`, all the points but infinity. Magnitudes near 1 give the least rounding error."""


def to_points(problem: Problem, role: Role, x: jax.Array, outputs: Mapping[int, int]) -> jax.Array:
  """Transforms patches into a new leading axis of points. `outputs` maps each axis to its `m`."""
  shape = [*x.shape]
  for axis, m in outputs.items():
    x = _along(
      problem, _matrix(role, m), x.reshape(-1, shape[axis], math.prod(shape[axis + 1 :])), m
    )
    shape[axis] = x.shape[2]
  return x.reshape(-1, *shape)


def from_points(
  problem: Problem, role: Role, y: jax.Array, outputs: Mapping[int, int]
) -> jax.Array:
  """The transpose of `to_points`, for patches that do not overlap."""
  shape = [*y.shape[1:]]
  for axis, m in reversed([*outputs.items()]):
    matrix = _matrix(role, m).T
    y = _across(problem, matrix, y.reshape(m + 2, -1, math.prod(shape[axis + 1 :])))
    shape[axis] *= len(matrix)
  return y.reshape(shape)


@functools.cache
def _matrix(role: Role, m: int) -> np.ndarray:
  """One of the matrices in `y = outputs.T @ ((pixels @ x) * (taps @ w))`: transposed Toom-Cook."""
  width = {"pixels": m + 2, "taps": 3, "outputs": m}[role]
  powers = np.vstack([np.vander(POINTS[m], width, increasing=True), np.eye(width)[-1]])
  matrix = np.linalg.inv(powers).T if role == "pixels" else powers
  return np.where(abs(matrix) < 1e-12, 0, matrix)


def _along(problem: Problem, matrix: np.ndarray, x: jax.Array, step: int) -> jax.Array:
  """From `[outer, pixels, inner]` to `[points, outer, patches, inner]`."""
  (outer, size, inner), width = x.shape, matrix.shape[1]
  # XLA moves axes of size 1 around, and then stores each slice in place of fusing it.
  x, axis = x.reshape(without_ones(x.shape)), int(outer != 1)

  def mix() -> jax.Array:
    parts = [lax.slice_in_dim(x, j, j + size - width + 1, step, axis) for j in range(width)]
    return jnp.stack(_sums(matrix, parts))

  return problem.unfused(mix).reshape(len(matrix), outer, -1, inner)


def _across(problem: Problem, matrix: np.ndarray, y: jax.Array) -> jax.Array:
  """From `[points, outer, inner]` to `[outer, values, inner]`."""
  (points, outer, _), y = y.shape, lax.collapse(y, 0, 2)

  def mix() -> jax.Array:
    parts = [lax.slice_in_dim(y, point * outer, (point + 1) * outer) for point in range(points)]
    return jnp.stack(_sums(matrix, parts), axis=1)

  return problem.unfused(mix)


def _sums(matrix: np.ndarray, parts: Sequence[jax.Array]) -> list[jax.Array]:
  """`matrix @ parts`, skipping the zero entries of `matrix`."""
  return [
    blocks.total([part * float(c) for c, part in zip(row, parts, strict=True) if c])
    for row in matrix
  ]
