"""Treats a convolution as a kernel gradient: adds up products of column tiles and the kernel.

The columns are those of the exchanged geometry, and the kernel is its cotangent. This suits a
window that is larger than the result.
"""

from collections.abc import Iterator
import dataclasses
import functools
from typing import ClassVar, Self

import jax

from im2jax._src.conv.column_matrix import ColumnMatrix, Tiling, has_few_rows, tilings
from im2jax._src.conv.layouts import arrange_input, arrange_kernel, moves, restore_result
from im2jax._src.conv.problem import Problem
from im2jax._src.planning import work
from im2jax._src.planning.work import Work
from im2jax._src.windows import loops
from im2jax._src.windows.loops import Span
from im2jax._src.windows.sizes import Size, surely_within


@dataclasses.dataclass(frozen=True)
class Reduction(Tiling):
  """Contracts the rows of the exchanged geometry's columns.

  Attributes:
    transposes: whether to transpose each tile of the kernel, and so compute the result's transpose.
    by_channel: whether the transposed result has its taps innermost, as an OIHW kernel does.
  """

  name: ClassVar[str] = "reduction"
  reason: ClassVar[str] = "its few outputs are long sums, added up over tiles of columns"
  transposes: bool = False
  by_channel: bool = False

  @classmethod
  def candidates(cls, problem: Problem) -> Iterator[Self]:
    forward, (channels, features, *window) = problem.exchanged(), problem.geometry.layout.out_spec
    is_oihw = forward.geometry.taps != 1 and features < channels < min(window)
    for settings in tilings(forward):
      # Without `transposes`, XLA:CPU in JAX 0.10 and 0.11 first copies bfloat16 columns to float32.
      if not problem.multiplies_bfloat16_on_cpu:
        yield cls(**settings)
      yield cls(**settings, transposes=True)
      if is_oihw and has_few_rows(forward):
        yield cls(**settings, transposes=True, by_channel=True)

  @property
  def order(self) -> str:
    """The axis order of the result, whose batch `n` is the forward convolution's channels."""
    return "gfn*" if self.by_channel else "gf*n" if self.transposes else "g*nf"

  def supports(self, problem: Problem) -> bool:
    fits = self.transposes and surely_within(self.workspace(problem), problem.max_column_bytes)
    return (fits or not self.by_channel) and self.can_gather(problem.exchanged())

  def workspace(self, problem: Problem) -> Size:
    return self.column_bytes(problem.exchanged()) * (2 if self.by_channel else 1)

  def work(self, problem: Problem) -> Work:
    forward = problem.exchanged()
    tile, steps, features = self.tile(forward), self.steps(forward), forward.geometry.features
    rows, terms = tile.shards * tile.rows, tile.taps * tile.channels
    yield from moves(problem, "gc*n", "gc*f", self.order)
    yield from self.gather_work(forward)
    if self.by_channel:
      yield from self.reorder_work(forward)
    count, dtype = steps * tile.groups, problem.numerics.column
    if self.transposes:
      form = "plain" if tile.groups == 1 else "batched"
      yield from work.products(dtype, count, features, rows, terms, form)
      yield work.movement("transposed cotangents", count * rows * features * (features > 1))
    else:
      form = "transposed" if tile.groups == 1 else "batched transposed"
      yield from work.products(dtype, count, terms, rows, features, form)
    if steps > 1:
      yield from work.copy(tile.groups * rows * features * dtype.itemsize, steps)
      yield work.movement("summed tiles", count * terms * features)

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    x, w = arrange_input(x, problem, "gc*n"), arrange_kernel(w, problem, "gc*f")
    return problem.unfused(
      lambda: restore_result(_reduce(problem, self, x, w), problem, self.order)
    )


def _reduce(problem: Problem, schedule: Reduction, x: jax.Array, w: jax.Array) -> jax.Array:
  forward, tile = problem.geometry.exchanged(), schedule.tile(problem.exchanged())
  matrix = ColumnMatrix(problem.exchanged(), schedule, x)
  w = w.reshape(forward.groups, tile.shards, matrix.rows, forward.features)
  join = functools.partial(loops.concatenate_tiles, like=x)
  take = matrix.take_by_channel if schedule.by_channel else matrix.take
  tap_axis, channel_axis = (1 + schedule.order.index(label) for label in "*n")  # After the shards.

  def product(groups: Span, taps: Span, channels: Span, rows: Span) -> jax.Array:
    columns, cotangent = take(groups, rows, taps, channels), rows.of(groups.of(w, 0), 2)
    if schedule.transposes:
      y = problem.einsum("gbnm,gbmk->gbnk", problem.unfused(lambda: cotangent.mT), columns)
    else:
      y = problem.einsum("gbmk,gbmn->gbkn", columns, cotangent)
    sizes = {"f": forward.features, "*": taps.size, "n": channels.size}
    return y.reshape(*y.shape[:2], *(sizes[label] for label in schedule.order[1:]))

  def over_rows(groups: Span, taps: Span, channels: Span) -> jax.Array:
    body = functools.partial(product, groups, taps, channels)
    return loops.sum_tiles(body, matrix.rows, tile.rows, like=x)

  def result_groups(groups: Span) -> jax.Array:
    def result_taps(taps: Span) -> jax.Array:
      body = functools.partial(over_rows, groups, taps)
      return join(body, forward.channels, tile.channels, axis=channel_axis)

    return join(result_taps, forward.taps, tile.taps, axis=tap_axis)

  per_shard = join(result_groups, forward.groups, tile.groups, axis=0)
  return per_shard.sum(1, dtype=per_shard.dtype)
