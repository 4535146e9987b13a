"""Gives each device the pixels that its windows read: its shard, and a halo from its neighbours.

This runs on each device. As in XLA, an axis is cut into equal blocks, rounded up, so the last
blocks may end in undefined values.
"""

from collections.abc import Callable, Mapping, Sequence
import dataclasses
import itertools
import math
from typing import Any, Self

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.windows.geometry import Axis
from im2jax._src.windows.sizes import ceil_div, dilated


@dataclasses.dataclass(frozen=True)
class Shards:
  """The mesh axes over which one axis of an array is cut, from major to minor, and their mesh."""

  names: tuple[str, ...]
  mesh: Mapping[str, int]

  @property
  def count(self) -> int:
    return math.prod(self.mesh[name] for name in self.names)

  def send(self, x: jax.Array, pairs: Sequence[tuple[int, int]]) -> jax.Array:
    """Sends `x` from the first shard of each pair to the second. Other shards receive zeros."""
    in_order = tuple(name for name in self.mesh if name in self.names)  # As `ppermute` counts.
    places = np.arange(self.count).reshape([self.mesh[name] for name in in_order])
    place = places.transpose([*map(in_order.index, self.names)]).ravel().tolist()
    return lax.ppermute(x, in_order, [(place[a], place[b]) for a, b in pairs])

  def block(self, size: int) -> int:
    return ceil_div(size, self.count)

  def own(self, values: Sequence[int]) -> Any:
    """This device's entry of `values`, which has one number for each shard."""
    if len({*values}) == 1:
      return values[0]
    return jnp.asarray(values, np.int32)[lax.axis_index(self.names)]

  def fill_beyond(self, x: jax.Array, at: int, size: int, fill: Any = 0) -> jax.Array:
    """Replaces the undefined values past the global `size` of axis `at` with `fill`."""
    if size % self.count == 0:
      return x
    left = self.own([size - i * x.shape[at] for i in range(self.count)])
    return jnp.where(
      lax.broadcasted_iota(np.int32, x.shape, at) < left, x, jnp.full((), fill, x.dtype)
    )


@dataclasses.dataclass(frozen=True)
class Cut:
  """One sharded axis of an operation over windows.

  Attributes:
    shards: how its pixels are spread.
    size: how many there are.
    starts: the first pixel that each shard reads, which may lie in the padding.
    axes: how each shard's windows slide over the pixels from there on.
    mode: what the padding holds, as in `jnp.pad`.
  """

  shards: Shards
  size: int
  starts: Sequence[int]
  axes: Sequence[Axis]
  mode: str = "constant"

  @classmethod
  def of_outputs(
    cls,
    axis: Axis,
    shards: Shards,
    mode: str = "constant",
    firsts: Sequence[int] = (),
    count: int = 0,
  ) -> Self:
    """A cut in which shard `i` computes `count` outputs from `firsts[i]`, by default its block."""
    count = count or shards.block(axis.output)
    firsts = firsts or range(0, shards.count * count, count)
    parts = [_part(axis, axis.read(first, 0), count, axis.window) for first in firsts]
    return cls(shards, axis.size, [start for start, _ in parts], [a for _, a in parts], mode)

  @classmethod
  def of_taps(cls, axis: Axis, shards: Shards, mode: str) -> Self:
    """Each shard adds up its block of a long window, as in a kernel gradient."""
    count = shards.block(axis.window)
    parts = [
      _part(axis, axis.read(0, first), axis.output, min(count, max(0, axis.window - first)))
      for first in range(0, shards.count * count, count)
    ]
    return cls(shards, axis.size, [start for start, _ in parts], [a for _, a in parts], mode)

  def with_padding_apart(self) -> Self:
    """This cut with the padding moved into each shard's `Axis`, so it is distinct from pixels."""
    starts = [min(max(start, 0), self.size) for start in self.starts]
    axes = [
      dataclasses.replace(
        axis,
        size=max(0, min(old + axis.size, self.size) - new),
        low=axis.low + (new - old) * axis.input_dilation,
      ).with_output(axis.output)
      for axis, old, new in zip(self.axes, self.starts, starts, strict=True)
    ]
    return dataclasses.replace(self, starts=starts, axes=axes)

  def fetch(self, x: jax.Array, at: int, fill: Any = 0) -> jax.Array:
    """The pixels from this shard's start on, along axis `at`."""
    length = max(1, *(axis.size for axis in self.axes))
    is_ring = self.mode == "wrap" and self.size % self.shards.count == 0
    if self.mode == "constant" or is_ring:
      return self._exchange(x, at, self.starts, length, fill, is_ring)
    positions = np.add.outer(self.starts, np.arange(length))
    reach = np.hstack([positions, copied_pixel(positions, self.size, self.mode)])
    firsts = reach.min(1).tolist()
    x = self._exchange(x, at, firsts, int(np.ptp(reach, axis=1).max()) + 1, fill, False)
    own = self.shards.own(self.starts) + lax.iota(np.int32, length)
    index = copied_pixel(own, self.size, self.mode) - self.shards.own(firsts)
    return jnp.take(x, index, at, mode="clip")

  def _exchange(
    self, x: jax.Array, at: int, starts: Sequence[int], length: int, fill: Any, is_ring: bool
  ) -> jax.Array:
    shards, block = self.shards, x.shape[at]
    x = shards.fill_beyond(x, at, self.size, fill)
    offsets = [start - i * block for i, start in enumerate(starts)]
    low, high, parts = min(offsets), max(offsets) + length, []
    for distance in range(low // block, ceil_div(high, block)):
      first, last = max(0, low - distance * block), min(block, high - distance * block)
      part = lax.slice_in_dim(x, first, last, axis=at)
      senders = [i + distance for i in range(shards.count)]
      senders = [i % shards.count for i in senders] if is_ring else senders
      pairs = [(sender, i) for i, sender in enumerate(senders) if 0 <= sender < shards.count]
      if any(sender != i for sender, i in pairs):
        part = shards.send(part, pairs)
      if not pairs or (not (isinstance(fill, int) and fill == 0) and len(pairs) < shards.count):
        arrives = shards.own([0 <= sender < shards.count for sender in senders])
        part = jnp.where(arrives, part, jnp.full((), fill, x.dtype))
      parts.append(part)
    start = shards.own([offset - low for offset in offsets])
    return lax.dynamic_slice_in_dim(lax.concatenate(parts, at), start, length, at)


def fetch(x: jax.Array, cuts: Mapping[int, Cut], fill: Any = 0) -> jax.Array:
  """Fetches the halos one axis after another, which also brings in the corners."""
  for at, cut in cuts.items():
    x = cut.fetch(x, at, fill)
  return x


def add_back(fetched: jax.Array, cuts: Mapping[int, Cut]) -> jax.Array:
  """The adjoint of `fetch`: adds each halo to the shard that it came from."""
  shape = [
    cuts[i].shards.block(cuts[i].size) if i in cuts else n for i, n in enumerate(fetched.shape)
  ]
  shard = jax.ShapeDtypeStruct(shape, fetched.dtype)
  return jax.linear_transpose(lambda x: fetch(x, cuts), shard)(fetched)[0]


def with_own_axes(
  cuts: Mapping[int, Cut], run: Callable[[dict[int, Axis]], jax.Array]
) -> jax.Array:
  """Calls `run` with this device's `Axis` for each cut. It branches only if the shards differ."""
  index: Any = 0
  kinds = [[*dict.fromkeys(cut.axes)] for cut in cuts.values()]
  for cut, axes in zip(cuts.values(), kinds, strict=True):
    index = index * len(axes) + cut.shards.own([*map(axes.index, cut.axes)])
  branches = [
    lambda axes=axes: run(dict(zip(cuts, axes, strict=True))) for axes in itertools.product(*kinds)
  ]
  return lax.switch(index, branches)


def copied_pixel(position: Any, size: int, mode: str) -> Any:
  """The index of the pixel that `jnp.pad`'s `mode` puts at `position`, in or outside the axis."""
  if mode == "wrap":
    return position % size
  if mode == "edge" or size == 1:
    return position.clip(0, size - 1)
  if mode == "reflect":
    return size - 1 - abs(position % (2 * size - 2) - (size - 1))
  return size - 1 - abs(2 * (position % (2 * size)) - (2 * size - 1)) // 2


def _part(axis: Axis, position: int, outputs: int, taps: int) -> tuple[int, Axis]:
  """The first pixel and the axis of the windows that start at a padded position."""
  holes = axis.input_dilation
  start = ceil_div(position - axis.low, holes)
  low = start * holes - (position - axis.low)
  extent = (outputs - 1) * axis.stride + dilated(max(1, taps), axis.dilation)
  size = max(1, ceil_div(extent - low, holes))
  dilation = axis.dilation if taps else 1
  return start, Axis(size, taps, axis.stride, dilation, low, 0, holes).with_output(outputs)
