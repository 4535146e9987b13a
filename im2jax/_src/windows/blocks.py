"""Passes over a window's taps: unrolled within a block of taps, in loops from block to block."""

import collections
from collections.abc import Callable, Iterator, Sequence
import dataclasses
import functools
import itertools
import math
import operator
from typing import Any, TypeVar

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.windows import loops, symbolic
from im2jax._src.windows.geometry import Axis, Windows
from im2jax._src.windows.loops import Span, fit
from im2jax._src.windows.sizes import ceil_div, dilated, is_static

T = TypeVar("T")

MAX_UNROLLED = 80
"""The most taps that one pass unrolls, at about 5 ms of compile time each."""

# Taps per step of a loop over a list of taps. Few, because each tap's address needs a register.
_LISTED_PER_STEP = 16
# A core's L1 cache has this many sets, and lines of this many bytes. A set holds 8 to 12 lines.
# A padded copy is worth its cost once about twice that many lines map to one set.
_SETS, _LINE_BYTES, _MAX_SHARING = 64, 64, 16
# Independent partial sums, so that each multiply-add need not wait for the one before it.
_CHAINS = 4


@dataclasses.dataclass(frozen=True)
class Block:
  """A range of taps on each spatial axis."""

  axes: Sequence[Axis]
  spans: Sequence[Span]

  def taps(self) -> Iterator[tuple[int, ...]]:
    return np.ndindex(*(span.size for span in self.spans))

  def corners(self) -> list[list[int]]:
    """Where each tap's view starts in the array that `reach` returns."""
    return [[*map(Axis.read, self.axes, itertools.repeat(0), tap)] for tap in self.taps()]

  def weights(self, w: jax.Array) -> jax.Array:
    """The block's part of a kernel whose spatial axes come first."""
    for i, span in enumerate(self.spans):
      w = span.of(w, i)
    return w

  def reach(self, padded: jax.Array, first_axis: int) -> jax.Array:
    """The part of a padded image that the block's taps read."""
    for i, (axis, span) in enumerate(zip(self.axes, self.spans, strict=True), first_axis):
      if span.size != axis.window:
        extent = axis.read(axis.output - 1, span.size - 1) + 1
        padded = Span(span.start * axis.dilation, extent).of(padded, i)
    return padded

  def view(self, reach: jax.Array, first_axis: int, tap: Sequence[int]) -> jax.Array:
    """What one tap reads for each output."""
    triples = [*zip(itertools.count(first_axis), self.axes, tap)]
    shape = [*reach.shape]
    for i, axis, _ in triples:
      shape[i] = axis.output

    def by_slice() -> jax.Array:
      starts, limits, strides = [0] * reach.ndim, [*reach.shape], [1] * reach.ndim
      for i, axis, k in triples:
        starts[i], strides[i] = axis.read(0, k), axis.stride
        limits[i] = starts[i] + dilated(axis.output, axis.stride)
      return lax.reshape(lax.slice(reach, starts, limits, strides), shape)

    def by_gather() -> jax.Array:
      view = reach
      for i, axis, k in triples:
        view = symbolic.every(view, i, axis.read(0, k), axis.output, axis.stride)
      return view

    return symbolic.first_provable(reach.shape, by_slice, by_gather)


def shape_of(windows: Windows, taps: int) -> list[int]:
  """The shape of a block of at most `taps` taps, filled along the inner axes first."""
  return fit(windows.window_shape[::-1], taps)[::-1]


def sum_blocks(
  terms: Callable[[Block], Sequence[jax.Array]],
  axes: Sequence[Axis],
  shape: Sequence[int],
  like: jax.Array,
) -> jax.Array:
  """Adds up the `terms` of each block of `shape` taps. `like` is an array that they read."""

  def over_remaining_axes(*spans: Span) -> jax.Array:
    if (i := len(spans)) == len(axes):
      return total(terms(Block(axes, spans)))
    body = functools.partial(over_remaining_axes, *spans)
    return loops.sum_tiles(body, axes[i].window, shape[i], like)

  return over_remaining_axes()


def over_taps(body: Callable[[Span], T], count: int, like: jax.Array, combine: Any = jnp.add) -> T:
  """Splits a list of `count` taps into blocks, and combines the results of `body` on each."""
  step = count if count <= MAX_UNROLLED else _LISTED_PER_STEP
  return loops.sum_tiles(body, count, step, like, combine)


def total(terms: Sequence[jax.Array], combine: Any = operator.add) -> jax.Array:
  chains = [terms[i::_CHAINS] for i in range(min(_CHAINS, len(terms)))]
  return functools.reduce(combine, (functools.reduce(combine, chain) for chain in chains))


def staggered(x: jax.Array, corners: Sequence[Sequence[int]], first_axis: int = 0) -> jax.Array:
  """`x`, padded a little if the views at these corners would evict each other from the cache.

  That happens when rows are a power of two long, and makes a pass several times slower.
  """

  def collide(shape: Sequence[int]) -> bool:
    strides = [math.prod(shape[i + 1 :]) * x.dtype.itemsize for i in range(first_axis, x.ndim)]
    lines = {sum(map(operator.mul, corner, strides)) // _LINE_BYTES for corner in corners}
    return max(collections.Counter(line % _SETS for line in lines).values()) > _MAX_SHARING

  if len(corners) <= _MAX_SHARING or not is_static(*x.shape) or not x.size or not collide(x.shape):
    return x
  for axis in reversed(range(first_axis + 1, x.ndim)):
    spare = ceil_div(_LINE_BYTES, math.prod(x.shape[axis + 1 :]) * x.dtype.itemsize)
    sides = [(0, spare * (i == axis), 0) for i in range(x.ndim)]
    shape = [size + high for size, (_, high, _) in zip(x.shape, sides, strict=True)]
    if 8 * spare <= x.shape[axis] and not collide(shape):
      return lax.pad(x, jnp.zeros((), x.dtype), sides)
  return x


def item(array: jax.Array, index: Sequence[int]) -> jax.Array:
  """`array[index]`, in a fraction of the time that NumPy-style indexing takes to trace."""
  rest = array.shape[len(index) :]
  limits = [*(i + 1 for i in index), *rest]
  return lax.reshape(lax.slice(array, [*index, *[0] * len(rest)], limits), rest)
