"""The kernel gradient of groups with few channels: elementwise products, summed over windows.

XLA:CPU stores a product before it reduces it. So each step adds several strips of rows,
elementwise, into partial sums that stay in cache, and only those are reduced.
"""

import dataclasses
import functools
import math
import operator

import jax
from jax import lax
import jax.numpy as jnp

from im2jax._src.lowering import loops, windows
from im2jax._src.lowering.layouts import arrange_input, arrange_kernel, restore_result
from im2jax._src.lowering.loops import Span, as_index
from im2jax._src.lowering.problem import Problem
from im2jax._src.sizes import ceil_div


@dataclasses.dataclass(frozen=True)
class Strips:
  """The partial sums are `[shards, rows, taps, ...]`, and a step adds `count` strips to them."""

  shards: int
  rows: int
  taps: int
  count: int


def reduce(problem: Problem, strips: Strips, x: jax.Array, w: jax.Array) -> jax.Array:
  forward, dtype = problem.geometry.exchanged(), problem.numerics.accumulator
  groups, channels, features = forward.groups, forward.channels, forward.features
  images = forward.batch // strips.shards
  rows, step_rows = images * forward.positions, strips.count * strips.rows
  x = arrange_input(x, problem, "c*gn")
  x = x.reshape(strips.shards, images * math.prod(forward.input_shape), groups * channels)
  w = arrange_kernel(w, problem, "c*gf").reshape(strips.shards, rows, groups * features)

  def step(taps: Span, steps: Span) -> jax.Array:
    fresh = as_index(steps.start) * as_index(step_rows)
    start = jnp.minimum(fresh, as_index(rows - step_rows))  # The last step overlaps the one before.
    index = problem.unfused(lambda: windows.locate(forward, Span(start, step_rows), taps))
    shape = (strips.shards, strips.rows, taps.size, groups, channels, features)

    def strip(offset: int) -> jax.Array:
      span = Span(start + as_index(offset), strips.rows)
      view = windows.take(x, forward, index[:, offset : offset + strips.rows].T, axis=1)
      view = view.astype(dtype).reshape(*shape[:-1], 1)
      cotangent = span.of(w, 1).astype(dtype).reshape(*shape[:2], 1, groups, 1, features)
      if rows % step_rows == 0:
        return view * cotangent
      is_fresh = lax.broadcast_in_dim(span.indices() >= fresh, shape, [1])
      return jnp.where(is_fresh, view * cotangent, 0)

    return functools.reduce(operator.add, map(strip, range(0, step_rows, strips.rows)))

  def totals(taps: Span) -> jax.Array:
    partial_sums = loops.sum_tiles(functools.partial(step, taps), ceil_div(rows, step_rows), 1, x)
    return problem.unfused(lambda: partial_sums.sum(1, dtype=dtype))

  per_shard = loops.concatenate_tiles(totals, forward.taps, strips.taps, axis=1, like=x)
  return restore_result(per_shard.sum(0, dtype=dtype), problem, "*gnf")
