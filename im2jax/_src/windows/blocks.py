"""Sums over a window's taps: unrolled within a block of taps, and in loops from block to block."""

from collections.abc import Callable, Iterator, Sequence
import dataclasses
import functools
import itertools
import operator

import jax
from jax import lax
import numpy as np

from im2jax._src.windows import loops, symbolic
from im2jax._src.windows.budget import fit
from im2jax._src.windows.geometry import Axis, Windows
from im2jax._src.windows.loops import Span
from im2jax._src.windows.sizes import dilated

# Independent partial sums, so that each multiply-add need not wait for the one before it.
_CHAINS = 4


@dataclasses.dataclass(frozen=True)
class Block:
  """A range of taps on each spatial axis."""

  axes: Sequence[Axis]
  spans: Sequence[Span]

  def taps(self) -> Iterator[tuple[int, ...]]:
    return np.ndindex(*(span.size for span in self.spans))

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
  """A block of at most `taps` taps, which spans the inner axes first."""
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


def total(terms: Sequence[jax.Array]) -> jax.Array:
  chains = [terms[i::_CHAINS] for i in range(min(_CHAINS, len(terms)))]
  return functools.reduce(operator.add, (functools.reduce(operator.add, c) for c in chains))


def item(array: jax.Array, index: Sequence[int]) -> jax.Array:
  """`array[index]`, in a fraction of the time that NumPy-style indexing takes to trace."""
  rest = array.shape[len(index) :]
  limits = [*(i + 1 for i in index), *rest]
  return lax.reshape(lax.slice(array, [*index, *[0] * len(rest)], limits), rest)
