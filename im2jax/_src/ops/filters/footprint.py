"""Which pixels a filter reads, and fused passes over the shifted views of a padded image."""

from collections.abc import Callable, Sequence
import dataclasses
import functools
import math
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat import fusion
from im2jax._src.target import Target
from im2jax._src.windows import blocks
from im2jax._src.windows.geometry import Axis
from im2jax._src.windows.loops import Span

Tap = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Footprint:
  """The taps that a filter reads, and how the image is padded for them.

  Attributes:
    sides: the padding before and after each axis of the image, which together span the window.
    mode: what the padding holds, as in `jnp.pad`.
    mask: for each position of the window, in row-major order, whether it is read. None for all.
  """

  sides: tuple[tuple[int, int], ...]
  mode: str
  mask: bytes | None = None

  @property
  def window(self) -> tuple[int, ...]:
    return tuple(1 + low + high for low, high in self.sides)

  @functools.cached_property
  def taps(self) -> tuple[Tap, ...]:
    """The positions that are read."""
    if self.mask is None:
      return tuple(np.ndindex(self.window))
    return tuple(
      map(tuple, np.argwhere(np.frombuffer(self.mask, bool).reshape(self.window)).tolist())
    )

  def axes(self, shape: Sequence[int]) -> list[Axis]:
    return [
      Axis(size, taps, 1, 1, *sides)
      for size, taps, sides in zip(shape, self.window, self.sides, strict=True)
    ]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Views:
  """A padded image. The view of a tap holds what that tap reads for each pixel of `shape`."""

  padded: jax.Array
  shape: tuple[int, ...] = dataclasses.field(metadata=dict(static=True))
  target: Target = dataclasses.field(metadata=dict(static=True))
  fast_math: bool = dataclasses.field(default=False, metadata=dict(static=True))

  def with_values(self, padded: jax.Array) -> "Views":
    return dataclasses.replace(self, padded=padded)

  def at(self, corner: Any) -> jax.Array:
    """The view of one tap, which may be traced."""
    return lax.dynamic_slice(self.padded, [*corner], self.shape)

  def fuse(
    self, taps: Sequence[Tap], combine: Callable[..., jax.Array], beside: "Reads | None" = None
  ) -> jax.Array:
    """Computes `combine(views of taps)` in one elementwise pass. `beside` adds a second list."""
    reads = self._staggered(taps, beside)
    # Only the innermost axis is vectorised, so merge the last filtered axis with those after it.
    sizes = [*enumerate(zip(self.shape, reads[0][0].padded.shape, strict=True))]
    last = max((i for i, (size, padded) in sizes if size != padded), default=len(sizes) - 1)
    inner = math.prod(self.shape[last + 1 :])
    shape = (*self.shape[:last], self.shape[last] * inner)
    merged = [(lax.collapse(views.padded, last), taps) for views, taps in reads]

    def view(image: jax.Array, tap: Tap) -> jax.Array:
      starts = (*tap[:last], tap[last] * inner)
      return lax.slice(image, starts, [a + b for a, b in zip(starts, shape, strict=True)])

    def compute() -> jax.Array:
      return combine(*([view(image, tap) for tap in taps] for image, taps in merged))

    return fusion.unfused(compute, self.target).reshape(self.shape)

  def reduce(
    self,
    taps: Sequence[Tap],
    combine: Callable[[jax.Array, jax.Array], jax.Array],
    term: Callable[..., jax.Array] = lambda view, _: view,
    *arrays: jax.Array,
    beside: "Reads | None" = None,
  ) -> jax.Array:
    """Reduces `term(view, tap index, *arrays)` over the taps. `arrays` have the result's shape.

    With `beside`, `term` gets a second view after the first: that of the same tap index there.
    """

    def combined(first: Any, *views: Sequence[jax.Array]) -> jax.Array:
      others = [array.reshape(views[0][0].shape) for array in arrays]
      terms = [term(*row, first + k, *others) for k, row in enumerate(zip(*views, strict=True))]
      return blocks.total(fusion.on_all_cores(terms, self.target), combine)

    if len(taps) <= blocks.MAX_UNROLLED:
      return self.fuse(taps, functools.partial(combined, 0), beside)
    tables = [(v, jnp.asarray(np.array(t, np.uint32))) for v, t in self._staggered(taps, beside)]

    def of(span: Span) -> jax.Array:
      return combined(span.start, *([*map(v.at, span.of(corners, 0))] for v, corners in tables))

    return blocks.over_taps(of, len(taps), self.padded, combine)

  def locate(self, taps: Sequence[Tap], pixels: jax.Array, numbers: jax.Array) -> jax.Array:
    """The flat indices into `padded` that `taps[numbers]` read for the flat output `pixels`."""
    strides = [math.prod(self.padded.shape[i + 1 :]) for i in range(len(self.shape))]
    places = jnp.unravel_index(pixels, self.shape)
    corners = sum(place * stride for place, stride in zip(places, strides, strict=True))
    offsets = np.ravel_multi_index(tuple(np.transpose(taps)), self.padded.shape)
    return corners + jnp.asarray(offsets, np.int32)[numbers]

  def _staggered(self, taps: Sequence[Tap], beside: "Reads | None") -> list["Reads"]:
    reads = [(self, taps), *filter(None, [beside])]
    corners = [tap for _, some in reads for tap in some[: blocks.MAX_UNROLLED]]
    if not self.target.takes_fusion_hints:
      return reads
    return [(v.with_values(blocks.staggered(v.padded, corners)), some) for v, some in reads]


Reads = tuple[Views, Sequence[Tap]]
"""An image, and the taps to read from it."""
