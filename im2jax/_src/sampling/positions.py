"""Positions between pixels, and the neighbourhood of pixels that each one reads."""

from collections.abc import Callable
import dataclasses
import functools
import math
from typing import Any, Literal, NamedTuple, Self

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.sharding.halos import copied_pixel
from im2jax._src.windows import blocks
from im2jax._src.windows.dtypes import is_integer, library_of
from im2jax._src.windows.loops import Span

FAR = 2**29
"""Positions are kept within this distance of 0, so that a few can be added up."""

Boundary = Literal["constant", "edge", "reflect", "symmetric", "wrap"]
"""What lies past an axis, as in `jnp.pad`."""

_TRUSTED: dict[str, Any] = dict(mode="promise_in_bounds", wrap_negative_indices=False)


def _float_bits(dtype: np.dtype) -> int:
  return jnp.finfo(dtype).bits if jnp.issubdtype(dtype, jnp.floating) else 0


class Position(NamedTuple):
  """`whole + fraction`, where the fraction is from 0 to 1, or NaN for an invalid position."""

  whole: Any
  fraction: Any

  @classmethod
  def of(cls, value: Any, real: np.dtype, period: int = 0) -> Self:
    """Splits `value` into a position. A NumPy array is split in 64 bits, before it is narrowed.

    A value beyond `FAR` is clamped, or with a `period` is replaced by an equivalent one near 0.
    """
    xp = library_of(value)
    if is_integer(value.dtype) and value.dtype.itemsize > 2 and xp is jnp:
      far, fraction = value.dtype.type(FAR), jnp.zeros_like(value, real)
      whole = jnp.where(value > far, value % period + period, value) if period else value
      whole = jnp.minimum(whole, far)
      if value.dtype.kind == "i":
        whole = jnp.where(whole < -far, whole % period - period if period else -far, whole)
      return cls(whole.astype(np.int32), fraction)
    value = value.astype(np.float64 if xp is np else max(value.dtype, real, key=_float_bits))
    with np.errstate(invalid="ignore"):
      value = value if period else xp.where(abs(value) > FAR, xp.sign(value) * FAR, value)
      whole = xp.floor(value)
      fraction = (value - whole).astype(real)
      if xp is np:  # Narrowing must not make a tie, or the nearest pixel would change.
        side = np.sign(value + 0.5 - whole - 1) * (fraction == 0.5)
        fraction = (fraction + side * np.finfo(real).eps).astype(real)
      if period:
        phase = whole - period * (xp.trunc(whole / period) - xp.sign(whole))
        whole = xp.where(abs(whole) > FAR, phase, whole).clip(-FAR, FAR)
      return cls(xp.where(xp.isnan(whole), 0, whole).astype(np.int32), fraction)

  def plus(self, other: "Position") -> "Position":
    """Adds two positions. A sum within rounding error of a pixel snaps to that pixel."""
    total, rounding = self.fraction + other.fraction, 4 * jnp.finfo(self.fraction.dtype).eps
    error = lax.stop_gradient(jnp.round(total) - total)
    total += jnp.where(abs(error) < rounding, error, 0)
    carry = (total >= 1).astype(np.int32) + (total >= 2).astype(np.int32)
    whole = (self.whole + other.whole + carry).clip(-2 * FAR + 1, 2 * FAR - 1)
    return Position(whole, total - carry.astype(total.dtype))

  def onto_edges(self, size: int, slack: Any) -> "Position":
    """Moves a position onto the first or the last pixel, if it is at most `slack` past that."""
    slack = jnp.asarray(slack, self.fraction.dtype)
    is_before = (self.whole == -1) & (1 - self.fraction <= slack)
    is_after = (self.whole == size - 1) & (self.fraction <= slack)
    zero = self.fraction - lax.stop_gradient(self.fraction)
    return Position(
      self.whole + is_before.astype(np.int32), jnp.where(is_before | is_after, zero, self.fraction)
    )

  def mirrored(self, where: jax.Array, twice_the_centre: int) -> "Position":
    step = (self.fraction > 0).astype(np.int32)
    whole, fraction = twice_the_centre - self.whole - step, step.astype(self.fraction.dtype)
    return Position(
      jnp.where(where, whole, self.whole), jnp.where(where, fraction - self.fraction, self.fraction)
    )

  def is_outside(self, size: int) -> jax.Array:
    """Whether it lies before the first pixel's centre, or after the last one's."""
    return (self.whole < 0) | (self.whole + (self.fraction > 0).astype(np.int32) >= size)


@dataclasses.dataclass(frozen=True)
class Interpolation:
  """How pixels are mixed: by a B-spline of `order`, or else by PyTorch's cubic."""

  order: int
  boundary: Boundary
  is_spline: bool = True

  @property
  def taps(self) -> int:
    return self.order + 1

  def period(self, size: int) -> int:
    """The period with which the boundary mode repeats an axis of `size`, or 0 if it does not."""
    return dict(reflect=max(1, 2 * size - 2), symmetric=2 * size, wrap=size).get(self.boundary, 0)

  def folded(self, position: Position, size: int) -> Position:
    """Maps a position to the equivalent one in or next to the axis, if the boundary repeats."""
    if not (period := self.period(size)):
      return position
    whole = position.whole % period
    if self.boundary == "wrap":
      return Position(whole, position.fraction)
    # Whether a position in the last pixel is mirrored affects only ties. This matches SciPy.
    is_reflect = self.boundary == "reflect"
    is_back = (whole >= size) | (is_reflect & (position.whole < 0) & (whole == size - 1))
    return Position(whole, position.fraction).mirrored(is_back, 2 * size - 1 - is_reflect)

  def window(self, position: Position, size: int) -> Position:
    """The first tap of a folded position, and the fraction for `weights`."""
    whole, fraction = position
    if self.order % 2 == 0:  # The window is around the nearest pixel.
      is_up = fraction >= 0.5
      whole, fraction = (
        whole + is_up.astype(np.int32),
        jnp.where(is_up, fraction - 0.5, fraction + 0.5),
      )
    return Position((whole - self.order // 2).clip(-self.taps, size), fraction)

  def pixel(self, tap: jax.Array, size: int) -> tuple[jax.Array, jax.Array | None]:
    """The pixel that a tap reads, and whether it is inside (None unless padding is constant)."""
    if self.boundary == "constant":
      return tap.clip(0, size - 1), (tap >= 0) & (tap < size)
    if self.boundary == "edge" or size <= self.taps:
      return copied_pixel(tap, size, self.boundary), None
    # A tap lies at most a window past the end, which needs no division.
    skip = int(self.boundary == "reflect")
    before, after = (
      (tap + size, tap - size)
      if self.boundary == "wrap"
      else (skip - 1 - tap, 2 * size - 1 - skip - tap)
    )
    return jnp.where(tap < 0, before, jnp.where(tap >= size, after, tap)).clip(0, size - 1), None

  def weights(self, t: Any) -> list[Any]:
    if not self.is_spline:
      a, s = -0.75, 1 - t
      near = [((a + 2) * d - (a + 3)) * d * d + 1 for d in (t, s)]
      return [a * t * s * s, *near, a * s * t * t]
    weights: list[Any] = [1]
    for k in range(1, self.taps):  # De Boor's recursion.
      rising = [0, *((t + (k - j)) * w for j, w in enumerate(weights, 1))]
      falling = [*((j + 1 - t) * w for j, w in enumerate(weights)), 0]
      weights = [(up + down) / k for up, down in zip(rising, falling, strict=True)]
    return weights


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
class Neighbourhoods:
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
