"""Cuts loops into tiles that fit a budget."""

from collections.abc import Sequence

from im2jax._src.windows.sizes import Size, ceil_div, is_static

_DIVISOR_SEARCH = 64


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
