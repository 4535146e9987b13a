"""The kernel gradient of groups with few channels: elementwise products, summed over windows.

XLA:CPU stores a product before it reduces it. So each step adds several strips of rows,
elementwise, into partial sums that stay in cache, and only those are reduced.
"""

from collections.abc import Iterator
import dataclasses
import functools
import math
import operator
from typing import ClassVar, Self

import jax
from jax import lax
import jax.numpy as jnp

from im2jax._src.conv.column_matrix import Tiling
from im2jax._src.conv.layouts import arrange_input, arrange_kernel, moves, restore_result
from im2jax._src.conv.problem import Problem
from im2jax._src.conv.schedules.taps import widened
from im2jax._src.jax_compat import fusion
from im2jax._src.planning import work
from im2jax._src.planning.work import Work
from im2jax._src.windows import gathers, loops
from im2jax._src.windows.loops import Span, as_index, fit
from im2jax._src.windows.sizes import Size, ceil_div, is_static, surely_within

# Each step reads and writes the partial sums, so they must fit in a core's own cache.
_PARTIAL_BYTES = 2**18
# With more cores they are up to this many times as large, so that XLA shares a step among them.
_MAX_THREADS = 16
# A step adds this many strips, which is enough to hide that traffic. More only add compile time.
_STRIPS = 8


@dataclasses.dataclass(frozen=True)
class TapSums:
  """Sums over the rows of the exchanged geometry."""

  name: ClassVar[str] = "tap sums"
  reason: ClassVar[str] = "with few channels per group, elementwise sums beat a matrix product"

  @classmethod
  def candidates(cls, problem: Problem) -> Iterator[Self]:
    yield cls()

  def supports(self, problem: Problem) -> bool:
    forward = problem.exchanged()
    return (
      is_static(forward.geometry.rows, forward.geometry.taps)
      and surely_within(_tap_bytes(forward), problem.max_column_bytes)
      and Tiling().can_gather(forward)
    )

  def workspace(self, problem: Problem) -> Size:
    strips = self._strips(problem.exchanged())
    return strips.rows * strips.taps * _tap_bytes(problem.exchanged())

  def work(self, problem: Problem) -> Work:
    forward, strips = problem.geometry.exchanged(), self._strips(problem.exchanged())
    steps = ceil_div(forward.rows, strips.count * strips.rows) * ceil_div(forward.taps, strips.taps)
    reads = steps * strips.count * strips.rows * strips.taps
    products = reads * _tap_bytes(problem.exchanged()) / 4
    length = next((n for n in (forward.features, forward.channels, forward.groups) if n > 1), 1)
    yield from moves(problem, "c*gn", "c*gf", "*gnf")
    if jnp.issubdtype(dtype := problem.numerics.operand, jnp.floating) and dtype.itemsize == 2:
      yield from work.copy(2 * problem.data_bytes)
    yield work.UNROLLED, 5 * strips.count
    yield "steps of partial sums", steps
    yield "reduced partial sums", strips.rows * forward.taps * products / reads
    kind = "complex" if problem.numerics.accumulator.kind == "c" else "real"
    shared = (
      work.arithmetic("reads for partial sums", reads),
      work.arithmetic(f"summed products, {kind}", products),
      work.arithmetic("summed products in thin strips", products / min(strips.rows, strips.taps)),
      work.arithmetic("runs of summed products", products / length),
    )
    threads = min(_threads(problem), ceil_div(self.workspace(problem), _PARTIAL_BYTES))
    yield from work.on_at_most(threads, shared)

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    return _reduce(problem, self._strips(problem.exchanged()), x, w)

  def _strips(self, forward: Problem) -> "_Strips":
    rows = forward.geometry.rows // forward.shards
    count = min(_STRIPS, rows)
    room = min(_PARTIAL_BYTES * _threads(forward), forward.max_column_bytes) // _tap_bytes(forward)
    taps, strip_rows = fit((forward.geometry.taps, rows // count), room)
    return _Strips(forward.shards, strip_rows, taps, count)


def _threads(problem: Problem) -> int:
  """The threads to size a step for. On two cores, larger partial sums cancel the second's gain."""
  cores = problem.target.machine.cores
  return min(cores, _MAX_THREADS) if cores > 2 else 1


def _tap_bytes(forward: Problem) -> Size:
  """The size of the partial sums of one tap and one row."""
  geometry = forward.geometry
  weights = geometry.groups * geometry.channels * geometry.features
  return forward.shards * weights * forward.numerics.accumulator.itemsize


@dataclasses.dataclass(frozen=True)
class _Strips:
  """The partial sums are `[shards, rows, taps, ...]`, and a step adds `count` strips to them."""

  shards: int
  rows: int
  taps: int
  count: int


def _reduce(problem: Problem, strips: _Strips, x: jax.Array, w: jax.Array) -> jax.Array:
  forward, dtype = problem.geometry.exchanged(), problem.numerics.accumulator
  groups, channels, features = forward.groups, forward.channels, forward.features
  images = forward.batch // strips.shards
  rows, step_rows = images * forward.positions, strips.count * strips.rows
  x = arrange_input(widened(problem, x), problem, "c*gn")
  x = x.reshape(strips.shards, images * math.prod(forward.input_shape), groups * channels)
  w = arrange_kernel(widened(problem, w), problem, "c*gf").reshape(
    strips.shards, rows, groups * features
  )

  def step(taps: Span, steps: Span) -> jax.Array:
    fresh = as_index(steps.start) * as_index(step_rows)
    start = jnp.minimum(fresh, as_index(rows - step_rows))  # The last step overlaps the one before.
    index = problem.unfused(lambda: gathers.locate(forward, Span(start, step_rows), taps))
    shape = (strips.shards, strips.rows, taps.size, groups, channels, features)

    def strip(offset: int) -> jax.Array:
      span = Span(start + as_index(offset), strips.rows)
      view = gathers.take(x, forward, index[:, offset : offset + strips.rows].T, axis=1)
      view = view.astype(dtype).reshape(*shape[:-1], 1)
      cotangent = span.of(w, 1).astype(dtype).reshape(*shape[:2], 1, groups, 1, features)
      if rows % step_rows == 0:
        return view * cotangent
      is_fresh = lax.broadcast_in_dim(span.indices() >= fresh, shape, [1])
      return jnp.where(is_fresh, view * cotangent, 0)

    products = [strip(offset) for offset in range(0, step_rows, strips.rows)]
    return functools.reduce(operator.add, fusion.on_all_cores(products, problem.target))

  def totals(taps: Span) -> jax.Array:
    body, steps = functools.partial(step, taps), ceil_div(rows, step_rows)
    partial_sums = problem.unfused(lambda: loops.sum_tiles(body, steps, 1, x))
    return problem.unfused(lambda: partial_sums.sum(1, dtype=dtype))

  per_shard = loops.concatenate_tiles(totals, forward.taps, strips.taps, axis=1, like=x)
  return restore_result(per_shard.sum(0, dtype=dtype), problem, "*gnf")
