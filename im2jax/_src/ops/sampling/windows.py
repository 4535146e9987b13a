"""The windows around computed positions: what they read, and the transposes of that."""

from collections.abc import Callable
import dataclasses
import functools
import math
from typing import Any, NamedTuple, Self

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.ops.sampling.positions import Interpolation
from im2jax._src.windows import blocks
from im2jax._src.windows.loops import Span

_TRUSTED: dict[str, Any] = dict(mode="promise_in_bounds", wrap_negative_indices=False)


class _Tap(NamedTuple):
  """A tap's offset into the flat pixels, along one axis or several.

  `is_inside=None` means always inside, and `weight=None` means a weight of 1.
  """

  offset: Any
  is_inside: Any
  weight: Any

  def then(self, other: "_Tap") -> "_Tap":
    def product(a: Any, b: Any) -> Any:
      return b if a is None else a if b is None else a * b

    return _Tap(self.offset + other.offset, *map(product, self[1:], other[1:]))

  def times(self, values: jax.Array) -> jax.Array:
    return values if self.weight is None else values * self.weight[..., None].astype(values.dtype)


@dataclasses.dataclass(frozen=True)
class Windows:
  """`[rows, K]` windows. A pixel's channels are split into equal parts, and a window reads one.

  Attributes:
    shape: `[N, *space, parts]`, the shape of the pixels before they were flattened.
    rows: the range of rows that this object covers.
    rows_per_image: the number of rows in each image.
    starts: `[rank, rows, K]`, the first tap on each axis. Window `k` reads part `k % parts`.
    fractions: shaped like `starts`, with an optional extra entry on the first axis that scales each
      window. A NaN marks an invalid window.
  """

  how: Interpolation
  shape: tuple[int, ...]
  rows: Span
  rows_per_image: int
  starts: jax.Array
  fractions: jax.Array

  def of(self, rows: Span) -> Self:
    """The windows of these `rows`, which are one tile of the full range."""
    return dataclasses.replace(
      self,
      rows=rows,
      starts=rows.of(self.starts, 1),
      fractions=rows.of(self.fractions, 1),
    )

  def read(self, pixels: jax.Array, fills: Any) -> jax.Array:
    """Interpolates the pixels into `[rows, K, channels]`.

    `fills` holds the value of the padding, and the result of an invalid window.
    """

    def mixed(axis: int, at: _Tap) -> jax.Array:
      if axis == len(self.starts):
        values = pixels.at[at.offset].get(**_TRUSTED)
        return (
          values if at.is_inside is None else jnp.where(at.is_inside[..., None], values, fills[0])
        )

      def add(total: jax.Array | None, tap: _Tap) -> jax.Array:
        term = tap.times(mixed(axis + 1, at.then(tap)))
        return term if total is None else total + term

      return self._over_taps(axis, add, None)

    first = self._first
    return jnp.where(self._is_none[..., None], fills[1], first.times(mixed(0, first)))

  def spread(self, pixels: jax.Array, values: jax.Array) -> jax.Array:
    """Adds to `pixels` the transpose of `read`."""

    def add(axis: int, at: _Tap, pixels: jax.Array, tap: _Tap) -> jax.Array:
      at = at.then(tap)
      if axis < len(self.starts):
        return self._over_taps(axis, functools.partial(add, axis + 1, at), pixels)
      index = jnp.where(at.is_inside, at.offset, pixels.shape[0])
      return pixels.at[index].add(at.times(values), mode="drop", wrap_negative_indices=False)

    return add(0, self._first, pixels, _Tap(0, ~self._is_none, None))

  def slope(self, pixels: jax.Array, fills: Any, row: int) -> jax.Array:
    """The derivative of `read` by one row of `fractions`."""

    def read(changed: jax.Array) -> jax.Array:
      rows = [changed if i == row else fraction for i, fraction in enumerate(self.fractions)]
      return dataclasses.replace(self, fractions=rows).read(pixels, fills)  # type: ignore[arg-type]

    return jax.jvp(read, [self.fractions[row]], [jnp.ones_like(self.fractions[row])])[1]

  @property
  def _is_none(self) -> jax.Array:
    return functools.reduce(jnp.logical_or, map(jnp.isnan, self.fractions[: len(self.starts)]))

  @property
  def _first(self) -> _Tap:
    """What all the taps of a window share."""
    rank, part = len(self.starts), lax.broadcasted_iota(np.int32, self.starts.shape[1:], 1)
    images = lax.div(self.rows.indices(), np.uint32(self.rows_per_image)).astype(np.int32)
    index = images[:, None] * math.prod(self.shape[1:]) + part % self.shape[-1]
    return _Tap(index, None, self.fractions[rank] if len(self.fractions) > rank else None)

  def _over_taps(self, axis: int, step: Callable[[Any, _Tap], Any], value: Any) -> Any:
    """Folds `step` over the taps of one axis, starting from `value`."""
    taps, stride = [], math.prod(self.shape[2 + axis :])
    for k, weight in enumerate(self.how.weights(jnp.where(self._is_none, 0, self.fractions[axis]))):
      pixel, is_inside = self.how.pixel(self.starts[axis] + k, self.shape[1 + axis])
      taps.append(_Tap(pixel * stride, is_inside, weight if self.how.order else None))
    if len(taps) ** (len(self.starts) - axis) <= blocks.MAX_UNROLLED:
      return functools.reduce(step, taps, value)
    rest = jax.tree.map(lambda *parts: jnp.stack(parts), *taps[1:])
    return lax.scan(lambda value, tap: (step(value, tap), None), step(value, taps[0]), rest)[0]
