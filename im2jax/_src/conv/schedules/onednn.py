"""The oneDNN kernels that jaxlib ships, for `onednn=True`."""

from collections.abc import Iterator
import dataclasses
from typing import ClassVar, Self

import jax

from im2jax._src.conv.layouts import arrange_input, arrange_kernel, merged, moves, restore_result
from im2jax._src.conv.problem import Problem
from im2jax._src.jax_compat import onednn
from im2jax._src.planning import work
from im2jax._src.planning.work import Work
from im2jax._src.windows import gathers
from im2jax._src.windows.geometry import Axis
from im2jax._src.windows.sizes import MAX_INDEX, Size, ceil_div, dilated

# oneDNN's kernels work on blocks of this many channels or features.
_BLOCK = 16


@dataclasses.dataclass(frozen=True)
class OneDnn:
  name: ClassVar[str] = "onednn"
  reason: ClassVar[str] = "oneDNN's kernel is estimated to be the fastest"

  @classmethod
  def candidates(cls, problem: Problem) -> Iterator[Self]:
    yield cls()

  def supports(self, problem: Problem) -> bool:
    return problem.numerics.column.name in problem.onednn and not misfit(problem)

  def workspace(self, problem: Problem) -> Size:
    return problem.oversized(problem.padded_bytes * any(map(_needs_padding, problem.geometry.axes)))

  def work(self, problem: Problem) -> Work:
    geometry, itemsize = problem.geometry, problem.numerics.column.itemsize
    groups, channels, features = geometry.groups, geometry.channels, geometry.features
    products = geometry.rows * geometry.terms * groups * features * itemsize / 4
    lanes = products * _BLOCK * ceil_div(features, _BLOCK) / features
    kernel = "blocked" if groups == 1 or channels % 4 == features % 4 == 0 else "ragged"
    amounts = {
      f"{kernel} multiply-adds": products,
      f"{kernel} idle lanes": lanes - products,
      f"{kernel} lanes of few channels": lanes / channels,
      f"{kernel} lanes of long windows": lanes * (geometry.window_shape[-1] > _BLOCK),
      "lanes of short rows": lanes / geometry.output_shape[-1],
      "results": geometry.rows * groups * features,
    }
    yield from moves(problem, "n*gc", "*cgf", "n*gf")
    yield from (work.arithmetic(f"oneDNN: {name}", amount) for name, amount in amounts.items())
    yield "oneDNN: weights", geometry.terms * groups * features
    yield "oneDNN: calls", 1
    if problem.numerics.operand != problem.numerics.column:
      yield from work.copy(2 * problem.data_bytes)
    if any(map(_needs_padding, geometry.axes)):
      yield from work.copy(problem.padded_bytes)
    if onednn.needs_spare_channel(problem.numerics.column, channels):
      yield from work.copy(problem.padded_bytes)

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    numerics, ones = problem.numerics, [1] * (len(problem.geometry.axes) + 1)
    x = merged(arrange_input(x, problem, "n*gc"), *ones, 2).astype(numerics.column)
    x, axes = gathers.pad_axes(x, problem.geometry.axes, range(1, x.ndim - 1), _needs_padding)

    def convolve() -> jax.Array:
      kernel = merged(arrange_kernel(w, problem, "*cgf"), *ones, 2).astype(numerics.column)
      dtype = numerics.result if numerics.result == numerics.column else numerics.accumulator
      return onednn.convolve(x, kernel, axes, dtype)

    return restore_result(problem.unfused(convolve), problem, "n*gf")


def misfit(problem: Problem) -> str | None:
  """Why oneDNN cannot take these sizes, or None if it can."""
  if not problem.is_static:
    return "it needs sizes that are known"
  if problem.geometry.is_transposed or not 1 <= len(problem.geometry.axes) <= 3:
    return "it takes one to three axes without input dilation"
  if problem.geometry.groups > 1 == problem.geometry.channels == problem.geometry.features:
    return "its fallback for depthwise layers can deadlock"
  if max(2 * problem.data_bytes, problem.padded_bytes) > MAX_INDEX:
    return "the arrays are too large for its 32-bit offsets"
  if OneDnn().workspace(problem) > problem.max_column_bytes:
    return "its padded input would exceed max_column_bytes"
  return None


def _needs_padding(axis: Axis) -> bool:
  """Whether to pad an axis before calling oneDNN.

  Its fast kernels take only padding that leaves a pixel in each window, and no negative padding.
  """
  reach = min(dilated(axis.window, axis.dilation) - 1, axis.size)
  return not (0 <= axis.low <= reach and 0 <= axis.high <= reach)
