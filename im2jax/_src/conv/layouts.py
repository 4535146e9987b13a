"""Moves operands from a geometry's layout to the axis order that a schedule works in, and back.

An order is a string: `n` batch, `g` group, `c` channel, `f` feature, `*` all spatial axes.

Schedules transpose images outside their `unfused` calls. There XLA can cancel the transposes
against those of `passes/channels.py`, so that a channels-first network runs channels-last.
Weights are transposed inside those calls, or XLA would copy all of a network's weights before its
first layer.
"""

from collections.abc import Sequence
import math

import jax

from im2jax._src.conv.problem import Problem
from im2jax._src.planning import work
from im2jax._src.planning.work import Work
from im2jax._src.windows import symbolic
from im2jax._src.windows.geometry import Geometry, in_layout
from im2jax._src.windows.sizes import Size


def arrange_input(x: jax.Array, problem: Problem, order: str) -> jax.Array:
  geometry = problem.geometry
  return _move(x, problem, geometry.input_shape, _stored_orders(geometry)[0], order)


def arrange_kernel(w: jax.Array, problem: Problem, order: str) -> jax.Array:
  geometry = problem.geometry
  return _move(w, problem, geometry.window_shape, _stored_orders(geometry)[1], order)


def restore_result(y: jax.Array, problem: Problem, order: str) -> jax.Array:
  """Moves a result from `order` to the geometry's layout. Axes of `y` may be merged."""
  geometry = problem.geometry
  # `vmap` moves the groups back to the front. XLA cancels that only if it moves the same axes.
  kept = "n" if geometry.groups != 1 and order.startswith("gn") else ""
  y = _move(y, problem, geometry.output_shape, order, _stored_orders(geometry)[2], kept)
  return y.reshape(geometry.result_shape)


def moves(problem: Problem, x_order: str, w_order: str, y_order: str) -> Work:
  """The work of the three functions above. An empty order leaves its array as it is."""
  geometry, numerics = problem.geometry, problem.numerics
  x_stored, w_stored, y_stored = _stored_orders(geometry)
  w_order = "" if problem.has_constant_kernel else w_order
  for spatial, source, target, dtype in (
    (geometry.input_shape, x_stored, x_order, numerics.operand),
    (geometry.window_shape, w_stored, w_order, numerics.operand),
    (geometry.output_shape, y_order, y_stored, numerics.result),
  ):
    sizes, before, after = _labels(geometry, spatial, source, target)
    if source and target and before != after:
      moved = [i for i, label in enumerate(after) if label != before[i]]
      shape = [sizes[label] for label in after]
      whole, block, run = (math.prod(shape[i:]) for i in (0, moved[0], moved[-1] + 1))
      yield from work.transpose(whole, block, run, dtype.itemsize)
  if w_order and numerics.operand != numerics.column:
    yield work.movement("widened weights", math.prod(geometry.operand_shapes[1]))


def merged(x: jax.Array, *counts: int) -> jax.Array:
  """Merges each run of `counts[i]` neighbouring axes into one."""
  ends = [sum(counts[: i + 1]) for i in range(len(counts))]
  return symbolic.reshape(
    x, [math.prod(x.shape[end - n : end]) for end, n in zip(ends, counts, strict=True)]
  )


def _spatial_labels(rank: int) -> str:
  """Characters past ASCII, so that no number of axes runs into the letters of an order."""
  return "".join(chr(128 + axis) for axis in range(rank))


def _stored_orders(geometry: Geometry) -> list[str]:
  """The orders of the input, the kernel and the result in the geometry's layout."""
  images = ("gn", "c") if geometry.groups_split_batch else ("n", "gc")
  spatial = _spatial_labels(len(geometry.axes))
  pairs = zip((images, ("gf", "c"), ("n", "gf")), geometry.layout, strict=True)
  return ["".join(in_layout((*packed, *spatial), spec)) for packed, spec in pairs]


def _labels(
  geometry: Geometry, spatial: Sequence[Size], source: str, target: str, kept: str = ""
) -> tuple[dict[str, Size], str, str]:
  """The size of each label, and both orders without the axes of size 1 that are not `kept`."""
  letters = _spatial_labels(len(spatial))
  sizes = dict(zip(letters, spatial, strict=True))
  sizes |= dict(n=geometry.batch, g=geometry.groups, c=geometry.channels, f=geometry.features)
  before, after = (
    "".join(label for label in order.replace("*", letters) if sizes[label] != 1 or label in kept)
    for order in (source, target)
  )
  return sizes, before, after


def _move(
  array: jax.Array,
  problem: Problem,
  spatial: Sequence[Size],
  source: str,
  target: str,
  kept: str = "",
) -> jax.Array:
  """Transposes from one order to another. An axis that only one order has must have size 1.

  Axes of size 1 stay out of the transpose, except those in `kept`.
  """
  sizes, before, after = _labels(problem.geometry, spatial, source, target, kept)
  shape = [sizes[label] for label in target.replace("*", _spatial_labels(len(spatial)))]
  if before == after:
    return symbolic.reshape(array, shape)
  moved = symbolic.reshape(array, [sizes[label] for label in before])
  return moved.transpose([before.index(label) for label in after]).reshape(shape)
