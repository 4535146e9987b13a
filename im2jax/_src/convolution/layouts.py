"""Moves operands from a geometry's layout to the axis order that a schedule works in, and back.

An order is a string: `n` batch, `g` group, `c` channel, `f` feature, `*` all spatial axes.

Schedules move images outside the calls that seal them. XLA can then carry one layout
through the activations between two layers, and the transposes of a channels-first network vanish.
Weights move inside those calls, or XLA would copy all of a network's before its first layer.
"""

from collections.abc import Sequence
import math

import jax

from im2jax._src.convolution.problem import Problem
from im2jax._src.windows import symbolic
from im2jax._src.windows.geometry import in_layout
from im2jax._src.windows.sizes import Size


def arrange_input(x: jax.Array, problem: Problem, order: str) -> jax.Array:
  geometry = problem.geometry
  packed = ("gn", "c") if geometry.groups_split_batch else ("n", "gc")
  stored = _stored(packed, geometry.layout.lhs_spec)
  return _move(x, problem, geometry.input_shape, stored, order)


def arrange_kernel(w: jax.Array, problem: Problem, order: str) -> jax.Array:
  stored = _stored(("gf", "c"), problem.geometry.layout.rhs_spec)
  return _move(w, problem, problem.geometry.window_shape, stored, order)


def restore_result(y: jax.Array, problem: Problem, order: str) -> jax.Array:
  """Lays out a result that has the elements of `order`, however its axes are merged."""
  geometry = problem.geometry
  stored = _stored(("n", "gf"), geometry.layout.out_spec)
  # `vmap` moves the groups back to the front. XLA cancels that only if it moves the same axes.
  kept = "n" if geometry.groups != 1 and order.startswith("gn") else ""
  return _move(y, problem, geometry.output_shape, order, stored, kept).reshape(
    geometry.result_shape
  )


def merged(x: jax.Array, *counts: int) -> jax.Array:
  """Merges each run of `counts[i]` neighbouring axes into one."""
  ends = [sum(counts[: i + 1]) for i in range(len(counts))]
  return symbolic.reshape(
    x, [math.prod(x.shape[end - n : end]) for end, n in zip(ends, counts, strict=True)]
  )


def _spatial_labels(rank: int) -> str:
  """Characters past ASCII, so that no number of axes runs into the letters of an order."""
  return "".join(chr(128 + axis) for axis in range(rank))


def _stored(packed: tuple[str, str], spec: Sequence[int]) -> str:
  return "".join(in_layout((*packed, *_spatial_labels(len(spec) - 2)), spec))


def _move(
  array: jax.Array,
  problem: Problem,
  spatial: Sequence[Size],
  source: str,
  target: str,
  kept: str = "",
) -> jax.Array:
  """From one order to another. An axis that only one of them has must have size 1.

  Axes of size 1 stay out of the transpose, except those in `kept`.
  """
  geometry, letters = problem.geometry, _spatial_labels(len(spatial))
  sizes = dict(zip(letters, spatial, strict=True))
  sizes |= dict(n=geometry.batch, g=geometry.groups, c=geometry.channels, f=geometry.features)
  source, target = (order.replace("*", letters) for order in (source, target))
  before, after = (
    [label for label in order if sizes[label] != 1 or label in kept] for order in (source, target)
  )
  shape = [sizes[label] for label in target]
  if before == after:
    return symbolic.reshape(array, shape)
  moved = symbolic.reshape(array, [sizes[label] for label in before])
  return moved.transpose([before.index(label) for label in after]).reshape(shape)
