"""Winograd's minimal filtering, on the axes that have a 3-tap window at stride 1.

It gets `m` outputs from `m + 2` products. A patch of `m + 2` pixels, the taps and the outputs are
each turned into values at `m + 2` points, where the convolution is a plain product. The points of
all transformed axes are merged into one leading axis, with those of the last axis outermost.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
import dataclasses
import functools
import math
from typing import ClassVar, Literal, Self

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.conv import scaling
from im2jax._src.conv.column_matrix import ColumnMatrix, Tiling
from im2jax._src.conv.layouts import arrange_input, arrange_kernel, moves, restore_result
from im2jax._src.conv.problem import Numerics, Problem
from im2jax._src.planning import work
from im2jax._src.planning.work import Work
from im2jax._src.windows import blocks, gathers, loops
from im2jax._src.windows.geometry import Axis
from im2jax._src.windows.loops import Span, fit
from im2jax._src.windows.sizes import MAX_INDEX, ceil_div, without_ones

# Each transformed axis multiplies the rounding error.
_MAX_AXES = 3
# About the size of one step's transformed patches.
_TILE_BYTES = 2**21

Role = Literal["pixels", "taps", "outputs"]

POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
"""For each `m`, all the points but infinity. Magnitudes near 1 give the least rounding error."""


def suits(axis: Axis) -> bool:
  return axis.window == 3 and axis.stride == axis.dilation == axis.input_dilation == 1


@dataclasses.dataclass(frozen=True)
class Winograd:
  """Transforms a few patches at a time, multiplies them, and transforms them back.

  Attributes:
    outputs: for each axis, the outputs of a patch: 2, 4, or 1 to leave the axis as it is.
  """

  name: ClassVar[str] = "winograd"
  reason: ClassVar[str] = "patches of 3-tap windows share their products"
  outputs: tuple[int, ...]

  @classmethod
  def candidates(cls, problem: Problem) -> Iterator[Self]:
    axes = cls.forward(problem).geometry.axes if problem.allows_transforms else ()
    suitable = [i for i, axis in enumerate(axes) if suits(axis)]
    for count in range(1, len(suitable) + 1):
      for m in POINTS:
        yield cls(tuple(m if i in suitable[:count] else 1 for i in range(len(axes))))

  @staticmethod
  def forward(problem: Problem) -> Problem:
    """The convolution that has the 3-tap windows."""
    return problem

  def supports(self, problem: Problem) -> bool:
    axes = self.forward(problem).geometry.axes
    return (
      problem.allows_transforms
      and len(axes) == len(self.outputs)
      and all(m == 1 or (m in POINTS and suits(a)) for m, a in zip(self.outputs, axes, strict=True))
      and 0 < sum(m > 1 for m in self.outputs) <= _MAX_AXES
      and self.workspace(problem) <= min(problem.max_column_bytes, MAX_INDEX)
    )

  def workspace(self, problem: Problem) -> int:
    return _Steps(self.forward(problem), self).workspace

  def work(self, problem: Problem) -> Work:
    yield from moves(problem, "gn*c", "g*cf", "gn*f")
    yield from _Steps(problem, self).work(sums=False)

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    x = arrange_input(x, problem, "gn*c")
    y = problem.unfused(lambda: _convolve(problem, _Steps(problem, self), x, w))
    return restore_result(y, problem, "gn*f")


@dataclasses.dataclass(frozen=True)
class WinogradSums(Winograd):
  """The kernel gradient of such a convolution: products at each point, summed over the patches."""

  name: ClassVar[str] = "winograd sums"

  @staticmethod
  def forward(problem: Problem) -> Problem:
    return problem.exchanged()

  def work(self, problem: Problem) -> Work:
    yield from moves(problem, "gc*n", "gc*f", "g*nf")
    yield from _Steps(problem.exchanged(), self).work(sums=True)

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    x, w = arrange_input(x, problem, "gc*n"), arrange_kernel(w, problem, "gc*f")
    steps = _Steps(problem.exchanged(), self)
    return problem.unfused(lambda: restore_result(_reduce(steps, x, w), problem, "g*nf"))


class _Steps:
  """Cuts a forward problem into steps of `images` images, or of `strips` rows of patches of one.

  Its arrays are `[g, n, *spatial, c]`.
  """

  def __init__(self, problem: Problem, schedule: Winograd):
    geometry, dtype = problem.geometry, problem.numerics.accumulator
    numerics = Numerics.of(dtype, dtype, lax.Precision.HIGHEST, problem.target.platform)
    self.problem, self.outputs = dataclasses.replace(problem, numerics=numerics), schedule.outputs
    self.patches = [*map(ceil_div, geometry.output_shape, schedule.outputs)]
    self.matrices = geometry.groups * math.prod(m + 2 for m in self.outputs if m > 1)
    self.terms = geometry.terms // 3 ** len(self.chosen(0))
    row_bytes = self.matrices * max(self.terms, geometry.features) * dtype.itemsize
    strip_bytes = row_bytes * math.prod(self.patches[1:])
    kernel_bytes = self.matrices * self.terms * geometry.features * dtype.itemsize
    budget = (problem.max_column_bytes - kernel_bytes) // 3
    if problem.target.platform == "cpu":  # Steps must amortise reading the whole kernel.
      budget = min(budget, max(_TILE_BYTES, kernel_bytes))
    self.strips, self.images = fit((self.patches[0], geometry.batch), budget // strip_bytes)
    self.workspace = kernel_bytes + 3 * self.images * self.strips * strip_bytes

  def work(self, sums: bool) -> Work:
    geometry, dtype = self.problem.geometry, self.problem.numerics.accumulator
    steps = ceil_div(geometry.batch, self.images) * ceil_div(self.patches[0], self.strips)
    rows, chosen = (
      self.images * self.strips * math.prod(self.patches[1:]),
      [*self.chosen(0).values()],
    )
    m, k = (self.terms, rows) if sums else (rows, self.terms)
    form = "batched transposed" if sums else "batched"
    yield from work.products(dtype, steps * self.matrices, m, k, geometry.features, form)
    # Each axis's transform writes more values than the one before. One extra pass pads the input,
    # or copies into the result.
    values = sum(
      math.prod(chosen[i:]) * math.prod(m + 2 for m in chosen[:i]) for i in range(len(chosen) + 1)
    )
    values *= steps * rows * geometry.groups
    weights = self.matrices * self.terms * geometry.features * dtype.itemsize
    yield "steps of Winograd", steps * len(chosen)
    yield work.BUFFERS, self.workspace
    yield work.movement(
      "bytes at points", values * (geometry.channels + geometry.features) * dtype.itemsize
    )
    yield work.movement("pixels at points", values)
    if sums or not self.problem.has_constant_kernel:
      yield work.movement("weights at points", weights * (1 + steps * sums))
    if self.terms != geometry.channels:
      yield from work.copy(rows * self.matrices * self.terms * dtype.itemsize, steps)

  def chosen(self, first_axis: int) -> dict[int, int]:
    return {i: m for i, m in enumerate(self.outputs, first_axis) if m > 1}

  def columns(self, x: jax.Array, exponent: jax.Array) -> Callable[[Span], jax.Array]:
    """A function from a span of strips of `x` to their columns, `[points * g, patches, terms]`."""
    axes = self.problem.geometry.axes
    padded = self._padded(x, exponent, [*map(Axis.with_output, axes, self._whole_patches)])

    def of_strips(strips: Span) -> jax.Array:
      first, m = axes[0], self.outputs[0]
      rows = Span(
        strips.start * (m * first.stride), first.read(strips.size * m - 1, first.window - 1) + 1
      )
      return self._gather(_to_points(self.problem, "pixels", rows.of(padded, 2), self.chosen(2)))

    return of_strips

  def cotangents(self, dy: jax.Array, exponent: jax.Array) -> Callable[[Span], jax.Array]:
    """A function from a span of strips of `dy` to their transform, `[points * g, patches, f]`."""
    sizes = zip(self.problem.geometry.output_shape, self._whole_patches, strict=True)
    padded = self._padded(dy, exponent, [Axis(n, 1, high=whole - n) for n, whole in sizes])

    def of_strips(strips: Span) -> jax.Array:
      rows = Span(strips.start * self.outputs[0], strips.size * self.outputs[0])
      values = _to_points(self.problem, "outputs", rows.of(padded, 2), self.chosen(2))
      return values.reshape(self.matrices, -1, dy.shape[-1])

    return of_strips

  @property
  def _whole_patches(self) -> list[int]:
    return [count * m for count, m in zip(self.patches, self.outputs, strict=True)]

  def _padded(self, x: jax.Array, exponent: jax.Array, axes: Sequence[Axis]) -> jax.Array:
    x = x.astype(self.problem.numerics.accumulator)
    return self.problem.unfused(lambda: gathers.pad(scaling.scaled_up(x, -exponent), axes, 2))

  def _gather(self, values: jax.Array) -> jax.Array:
    """Gathers the windows of the untransformed axes, treating the points as part of the batch."""
    geometry, values = self.problem.geometry, lax.collapse(values, 0, 3)[None]
    axes = tuple(
      Axis(size, 1) if m > 1 else Axis(size, axis.window, axis.stride, axis.dilation)
      for axis, size, m in zip(geometry.axes, values.shape[2:-1], self.outputs, strict=True)
    )
    rest = dataclasses.replace(geometry, axes=axes, batch=values.shape[1], groups=1)
    problem = dataclasses.replace(self.problem, geometry=rest, max_column_bytes=2 * MAX_INDEX)
    spans = (Span(0, size) for size in (1, rest.rows, rest.taps, rest.channels))
    return (
      ColumnMatrix(problem, Tiling(), values).take(*spans).reshape(self.matrices, -1, self.terms)
    )


def _convolve(problem: Problem, steps: _Steps, x: jax.Array, w: jax.Array) -> jax.Array:
  geometry, numerics = problem.geometry, steps.problem.numerics
  w = arrange_kernel(w, problem, "g*cf").astype(numerics.accumulator)
  # The kernel's scale factor is applied to the images, which saves a pass over the kernel. Half
  # the exponent range is enough for that factor.
  limit = jnp.finfo(w.dtype).maxexp // 2
  kernel_exponent = scaling.exponent_of(problem, w, range(1, w.ndim)).clip(-limit, limit)
  w = _to_points(problem, "taps", w, steps.chosen(1))
  w = w.reshape(steps.matrices, steps.terms, geometry.features)

  def of_images(images: Span) -> jax.Array:
    part = images.of(x, 1)
    wide = part.astype(numerics.accumulator)
    exponent = scaling.exponent_of(problem, wide, range(2, x.ndim)) + kernel_exponent
    columns = steps.columns(part, exponent)

    def of_strips(strips: Span) -> jax.Array:
      y = steps.problem.einsum("pmk,pkf->pmf", columns(strips), w)
      y = y.reshape(-1, geometry.groups, images.size, strips.size, *steps.patches[1:], y.shape[-1])
      y = _from_points(problem, "outputs", y, steps.chosen(2))
      return y.reshape(*y.shape[:2], strips.size, -1, *y.shape[3:])

    y = loops.concatenate_tiles(of_strips, steps.patches[0], steps.strips, axis=2, like=x)
    y = lax.collapse(y, 2, 4)
    y = lax.slice(y, [0] * y.ndim, (*y.shape[:2], *geometry.output_shape, geometry.features))
    return scaling.scaled_up(y, exponent)

  return problem.join_results(of_images, geometry.batch, steps.images, axis=1, like=x)


def _reduce(steps: _Steps, x: jax.Array, dy: jax.Array) -> jax.Array:
  problem, forward = steps.problem, steps.problem.geometry
  x_exponent, dy_exponent = (
    scaling.exponent_of(problem, v.astype(problem.numerics.accumulator), range(1, v.ndim - 1))
    for v in (x, dy)
  )

  def of_images(images: Span) -> jax.Array:
    columns = steps.columns(images.of(x, 1), x_exponent)
    cotangents = steps.cotangents(images.of(dy, 1), dy_exponent)

    def of_strips(strips: Span) -> jax.Array:
      return problem.einsum("pmk,pmf->pkf", columns(strips), cotangents(strips))

    return loops.sum_tiles(of_strips, steps.patches[0], steps.strips, like=x)

  sums = loops.sum_tiles(of_images, forward.batch, steps.images, like=x)
  window = [
    1 if m > 1 else size for m, size in zip(steps.outputs, forward.window_shape, strict=True)
  ]
  sums = sums.reshape(-1, forward.groups, *window, forward.channels, forward.features)
  dw = _from_points(problem, "taps", sums, steps.chosen(1))
  return scaling.scaled_up(dw, x_exponent.mT + dy_exponent)


def _to_points(problem: Problem, role: Role, x: jax.Array, outputs: Mapping[int, int]) -> jax.Array:
  """Transforms patches into a new leading axis of points. `outputs` maps each axis to its `m`."""
  shape = [*x.shape]
  for axis, m in outputs.items():
    x = _along(
      problem, _matrix(role, m), x.reshape(-1, shape[axis], math.prod(shape[axis + 1 :])), m
    )
    shape[axis] = x.shape[2]
  return x.reshape(-1, *shape)


def _from_points(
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
