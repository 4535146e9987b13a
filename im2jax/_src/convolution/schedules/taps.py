"""Multiplies shifted views of the input by one weight each. XLA fuses the sum, so no columns exist.

It suits groups with so few channels that gathering columns would cost more than the arithmetic.
"""

from collections.abc import Iterator, Sequence
import dataclasses
from typing import ClassVar, Self

import jax
from jax import lax
import jax.numpy as jnp

from im2jax._src.convolution.layouts import arrange_input, arrange_kernel, restore_result
from im2jax._src.convolution.problem import Problem
from im2jax._src.convolution.schedules.schedule import MAX_UNROLLED
from im2jax._src.windows import blocks, gathers
from im2jax._src.windows.sizes import (
  Size,
  is_static,
  surely_within,
)


@dataclasses.dataclass(frozen=True)
class Taps:
  """Slices each tap out of the padded input.

  Attributes:
    order: the order in which to compute the result. Its last axis is the one that is vectorised.
    unrolled: the most terms in one fused sum. A loop adds up the blocks of a larger window.
  """

  name: ClassVar[str] = "taps"
  order: str = "n*gf"
  unrolled: int = MAX_UNROLLED

  @classmethod
  def candidates(cls, problem: Problem) -> Iterator[Self]:
    geometry = problem.geometry
    yield cls("n*fg" if geometry.features == 1 else "n*gf")
    if 1 not in (geometry.groups, geometry.features):
      yield from (cls("n*fg"), cls("gn*f"))
    if geometry.axes and geometry.groups * geometry.features != 1:
      yield cls("ngf*")

  def supports(self, problem: Problem) -> bool:
    geometry = problem.geometry
    return (
      is_static(geometry.taps)
      and surely_within(geometry.channels, self.unrolled)
      and self.workspace(problem) <= problem.max_column_bytes
    )

  def workspace(self, problem: Problem) -> Size:
    is_looped = problem.geometry.terms > self.unrolled  # Then each block copies what it reads.
    return problem.oversized((1 + is_looped) * problem.padded_bytes)

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    block = blocks.shape_of(problem.geometry, self.unrolled // problem.geometry.channels)
    return _convolve(problem, block, self.order, x, w)


def _convolve(
  problem: Problem, block: Sequence[int], order: str, x: jax.Array, w: jax.Array
) -> jax.Array:
  geometry, rank = problem.geometry, len(problem.geometry.axes)
  x = arrange_input(x, problem, order.replace("f", "c"))
  labels = order.replace("*", "*" * rank)
  first_axis, channel_axis = order.index("*"), labels.index("f")
  x, w = gathers.pad(widened(problem, x), geometry.axes, first_axis), widened(problem, w)
  if geometry.features == 1:  # MLIR's SimplifyDepthwiseConv: the multiplier axis goes.
    labels = labels.replace("f", "")
  w = arrange_kernel(w, problem, "*c" + "".join(label for label in labels if label in "gf"))

  def terms(block: blocks.Block) -> list[jax.Array]:
    reach, weights = block.reach(x, first_axis), block.weights(w)
    views = {tap: block.view(reach, first_axis, tap) for tap in block.taps()}
    return [
      times(
        problem,
        lax.index_in_dim(view, c, channel_axis, keepdims=False),
        blocks.item(weights, (*tap, c)),
        labels,
      )
      for tap, view in views.items()
      for c in range(geometry.channels)
    ]

  # Under `vmap`, "gn*f" is the program's own result, and any reshape of it would be a copy.
  y = problem.unfused(
    lambda: blocks.sum_blocks(terms, geometry.axes, block, like=x).astype(problem.numerics.result),
    keeps_ones=order == "gn*f",
  )
  return restore_result(y, problem, order)


def widened(problem: Problem, operand: jax.Array) -> jax.Array:
  """XLA:CPU would widen and round a narrow float around each operation that moves it."""
  is_float = jnp.issubdtype(operand.dtype, jnp.floating)
  return operand.astype(problem.numerics.column) if is_float else operand


def times(problem: Problem, view: jax.Array, weights: jax.Array, labels: str) -> jax.Array:
  """The product with the axes `labels`: `view` has all but `f`, and `weights` only `g` and `f`."""
  view, weights = (
    lax.convert_element_type(v, problem.numerics.accumulator) for v in (view, weights)
  )
  if "f" in labels:
    at = labels.index("f")
    shape = (*view.shape[:at], problem.geometry.features, *view.shape[at:])
    view = lax.broadcast_in_dim(view, shape, [i for i in range(len(shape)) if i != at])
  axes = [i for i, label in enumerate(labels) if label in "gf"]
  return lax.mul(view, lax.broadcast_in_dim(weights, view.shape, axes))
