"""Loops over the tiles of an axis, whose code does not grow with the number of tiles."""

from collections.abc import Callable, Sequence
import dataclasses
from typing import Any, TypeVar

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.windows.sizes import Size, ceil_div, is_static

T = TypeVar("T")

_DIVISOR_SEARCH = 64


@dataclasses.dataclass(frozen=True)
class Span:
  """A range of an axis, whose start may be traced."""

  start: Any
  size: Size

  def indices(self) -> jax.Array:
    return lax.iota(np.uint32, self.size) + as_index(self.start)

  def of(self, array: jax.Array, axis: int) -> jax.Array:
    if self.size == array.shape[axis]:
      return array
    return lax.dynamic_slice_in_dim(array, as_index(self.start), self.size, axis)


Body = Callable[[Span], jax.Array]


def as_index(value: Any) -> Any:
  """Converts to uint32, so divisions and gathers need no sign handling. Negative values wrap."""
  if isinstance(value, int | np.integer):
    return np.uint32(int(value) % 2**32)
  return jnp.asarray(value).astype(np.uint32)


def concatenate_tiles(body: Body, size: Size, tile: Size, axis: int, like: jax.Array) -> jax.Array:
  """Concatenates `body` of each tile along `axis`. `like` is an array that `body` reads."""
  tile = jax.core.min_dim(size, tile)
  if tile == size:
    return body(Span(0, size))
  traced = _traced_once(body, tile)

  def write(step: jax.Array, result: jax.Array) -> jax.Array:
    # The last tile overlaps the one before it, so that all have one shape.
    start = jnp.minimum(as_index(step) * as_index(tile), as_index(size - tile))
    return lax.dynamic_update_slice_in_dim(result, traced(start), start, axis)

  part = jax.eval_shape(traced, as_index(0))
  shape = (*part.shape[:axis], size, *part.shape[axis + 1 :])
  return lax.fori_loop(0, ceil_div(size, tile), write, _zeros(shape, part.dtype, like))


def sum_tiles(
  body: Callable[[Span], T], size: Size, tile: Size, like: jax.Array, combine: Any = jnp.add
) -> T:
  """Adds up `body` of each tile, which may be a pytree. `like` is an array that `body` reads."""
  tile = jax.core.min_dim(size, tile)
  if tile == size:
    return body(Span(0, size))
  traced = _traced_once(body, tile)
  if combine is jnp.add and is_static(size, tile) and size % tile == 0:
    part = jax.eval_shape(traced, as_index(0))
    first, total = 0, jax.tree.map(lambda v: _zeros(v.shape, v.dtype, like), part)
  else:
    first = (size - 1) % tile + 1
    total = body(Span(0, first))

  def add(step: jax.Array, total: T) -> T:
    return jax.tree.map(combine, total, traced(as_index(first) + as_index(step) * as_index(tile)))

  return lax.fori_loop(0, (size - first) // tile, add, total)


def fold_tiles(body: Callable[[T, Span], T], size: Size, tile: Size, start: T) -> T:
  """Folds `body` over the tiles, from `start`. XLA can update the carried value in place."""
  tile = jax.core.min_dim(size, tile)
  if tile == size:
    return body(start, Span(0, size))
  steps, rest = divmod(size, tile)
  value = lax.fori_loop(
    0, steps, lambda i, v: body(v, Span(as_index(i) * as_index(tile), tile)), start
  )
  return value if rest == 0 else body(value, Span(size - rest, rest))


def running_max(x: jax.Array, axis: int, reverse: bool = False) -> jax.Array:
  """`lax.cummax`. On a CPU it is a single scan, where XLA would take several passes."""

  def by_scan(x: jax.Array) -> jax.Array:
    x = jnp.moveaxis(x, axis, 0)
    start = x[-1] if reverse else x[0]
    maxima = lax.scan(lambda best, row: (lax.max(best, row),) * 2, start, x, reverse=reverse)[1]
    return jnp.moveaxis(maxima, 0, axis)

  return lax.platform_dependent(x, cpu=by_scan, default=lambda x: lax.cummax(x, axis, reverse))


def _traced_once(body: Callable[[Span], T], tile: Size) -> Callable[[Any], T]:
  return jax.jit(lambda start: body(Span(start, tile)), inline=True)


def _zeros(shape: tuple[Size, ...], dtype: Any, like: jax.Array) -> jax.Array:
  # Inside shard_map, a loop's carry must vary over the mesh axes that its operands vary over.
  return lax.full_like(like, 0, dtype, shape)


def fit(sizes: Sequence[Size], room: int) -> list[int]:
  """A tile size for each of `sizes`, with a product of at most `room`. Earlier sizes go first."""
  tiles = []
  for size in sizes:
    tiles.append(_even_tile(size, max(1, room)))
    room //= tiles[-1]
  return tiles


def _even_tile(size: Size, room: int) -> int:
  """A tile size of at most `room`. It divides `size` if a short search finds such a size.

  The search tries up to `_DIVISOR_SEARCH` tile counts, all below twice the fewest possible.
  """
  if not is_static(size):
    return room
  fewest = ceil_div(size, room)
  counts = range(fewest, fewest + min(fewest, _DIVISOR_SEARCH))
  return ceil_div(size, next((count for count in counts if size % count == 0), fewest))
