"""Multiplies shifted views of the input by one weight each. XLA fuses the sum, so no columns exist.

It suits groups with so few channels that gathering columns would cost more than the arithmetic.
"""

from collections.abc import Sequence
import math

import jax
from jax import lax

from im2jax._src.lowering import blocks, windows
from im2jax._src.lowering.layouts import arrange_input, arrange_kernel, merged, restore_result
from im2jax._src.lowering.loops import Span
from im2jax._src.lowering.problem import Problem
from im2jax._src.sizes import Size


def convolve_gathered(problem: Problem, shards: Size, x: jax.Array, w: jax.Array) -> jax.Array:
  """Takes each tap from the input itself, with no padded copy. Each group has one feature."""
  geometry, images = problem.geometry, problem.geometry.batch // shards
  x = arrange_input(x, problem, "n*g")
  x = x.reshape(shards, images * math.prod(geometry.input_shape), geometry.groups)
  w = merged(arrange_kernel(w, problem, "*g"), len(geometry.axes), 1)
  rows, taps = Span(0, images * geometry.positions), Span(0, geometry.taps)
  index = problem.unfused(lambda: windows.locate(geometry, rows, taps))
  views = (windows.take(x, geometry, blocks.item(index, [k]), axis=1) for k in range(taps.size))
  y = blocks.total([_times(problem, v, blocks.item(w, [k]), "nmg") for k, v in enumerate(views)])
  # What computes `x` may fuse with the gathers, and so never be stored. What reads `y` may not:
  # XLA would copy the sum into each reader, and store the gathers in its place.
  shape = (geometry.batch, *geometry.output_shape, geometry.groups)
  return restore_result(problem.unfused(lambda: y.reshape(shape)), problem, "n*g")


def convolve_sliced(
  problem: Problem, block: Sequence[int], order: str, x: jax.Array, w: jax.Array
) -> jax.Array:
  """Slices each tap out of the padded input.

  Args:
    problem: the convolution.
    block: how many taps of each axis are unrolled.
    order: the order in which to compute the result. Its last axis is the one that is vectorised.
    x: the input.
    w: the kernel.
  """
  geometry, rank = problem.geometry, len(problem.geometry.axes)
  x = arrange_input(x, problem, order.replace("f", "c"))
  labels = order.replace("*", "*" * rank)
  first_axis, channel_axis = order.index("*"), labels.index("f")
  x = windows.pad(x, geometry.axes, first_axis)
  if geometry.features == 1:  # MLIR's SimplifyDepthwiseConv: the multiplier axis goes.
    labels = labels.replace("f", "")
  w = arrange_kernel(w, problem, "*c" + "".join(label for label in labels if label in "gf"))

  def terms(block: blocks.Block) -> list[jax.Array]:
    reach, weights = block.reach(x, first_axis), block.weights(w)
    views = {tap: block.view(reach, first_axis, tap) for tap in block.taps()}
    return [
      _times(
        problem,
        lax.index_in_dim(view, c, channel_axis, keepdims=False),
        blocks.item(weights, (*tap, c)),
        labels,
      )
      for tap, view in views.items()
      for c in range(geometry.channels)
    ]

  y = problem.unfused(lambda: blocks.sum_blocks(terms, geometry.axes, block, like=x))
  return restore_result(y, problem, order)


def _times(problem: Problem, view: jax.Array, weights: jax.Array, labels: str) -> jax.Array:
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
