"""Slices and reshapes for symbolic sizes that JAX cannot reason about.

JAX expands `(h - 2) * (w - 2)` into a sum, and can then no longer tell that this is not negative.
A gather needs no proof of its bounds, so it is used wherever JAX refuses the plain operation.
"""

from collections.abc import Callable, Sequence
import contextlib
import functools
import math
from typing import TypeVar

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.windows.loops import as_index
from im2jax._src.windows.sizes import Size, is_static

T = TypeVar("T")

# JAX also fails an assertion on some bounds, and raises a TypeError on equal sizes that are
# written as different expressions.
_UNDECIDED = (jax.errors.InconclusiveDimensionOperation, AssertionError, TypeError)


BOUNDS_ADVICE = (
  "Give the spatial sizes a lower bound of a few windows, as in "
  'jax.export.symbolic_shape("n, h, w", constraints=["h >= 8", "w >= 8"]).'
)


def first_provable(sizes: Sequence[Size], plain: Callable[[], T], otherwise: Callable[[], T]) -> T:
  """`plain()`, unless some of `sizes` are symbolic and JAX cannot decide a question about them."""
  if is_static(*sizes):
    return plain()
  with contextlib.suppress(*_UNDECIDED):
    return plain()
  return otherwise()


def is_provable(trace: Callable[[], object]) -> bool:
  """Whether JAX can decide all the questions about symbolic sizes that `trace` asks."""
  with contextlib.suppress(*_UNDECIDED):
    trace()
    return True
  return False


def as_dimension(size: Size) -> Size:
  """Rewrites a size that is never negative in a form that JAX can prove non-negative."""
  return size if is_static(size) else jax.core.max_dim(size, 0)


def reshape(x: jax.Array, shape: Sequence[Size]) -> jax.Array:
  """`x.reshape(shape)`, with `as_dimension` applied to each size."""
  shape = [*map(as_dimension, shape)]

  def by_gather() -> jax.Array:
    # Axes that both shapes start or end with are left alone, which keeps the indices small.
    first = _common(x.shape, shape)
    last = _common(x.shape[first:][::-1], shape[first:][::-1])
    old, new = x.shape[first : x.ndim - last], shape[first : len(shape) - last]
    index = jnp.zeros(new, np.uint32)
    for axis, size in enumerate(new):
      index = index * as_index(size) + lax.broadcasted_iota(np.uint32, new, axis)
    coordinates = (
      index // as_index(math.prod(old[i + 1 :])) % as_index(n) for i, n in enumerate(old)
    )
    source = _nonempty(x, range(first, first + len(old)))
    return source.at[(*[slice(None)] * first, *coordinates)].get(mode="clip")

  return first_provable((*x.shape, *shape), lambda: x.reshape(shape), by_gather)


def every(x: jax.Array, axis: int, start: Size, count: Size, stride: int = 1) -> jax.Array:
  """`count` entries of an axis, `stride` apart, by a gather."""
  return take(x, as_index(start) + lax.iota(np.uint32, count) * stride, axis)


def take(x: jax.Array, index: jax.Array, axis: int) -> jax.Array:
  """`jnp.take` with clipped indices, also from an axis that might be empty."""
  plain = functools.partial(jnp.take, indices=index, axis=axis, mode="clip")
  return first_provable([x.shape[axis]], lambda: plain(x), lambda: plain(_nonempty(x, [axis])))


def _nonempty(x: jax.Array, axes: Sequence[int]) -> jax.Array:
  return lax.pad(x, jnp.zeros((), x.dtype), [(0, int(i in axes), 0) for i in range(x.ndim)])


def _common(these: Sequence[Size], those: Sequence[Size]) -> int:
  unequal = (i for i, (a, b) in enumerate(zip(these, those, strict=False)) if a != b)
  return next(unequal, min(len(these), len(those)))


def move_axis(x: jax.Array, source: int, target: int) -> jax.Array:
  """`jnp.moveaxis`. The transpose omits axes of size 1, so XLA can cancel it with its inverse."""
  order = [axis for axis in range(x.ndim) if axis != source]
  order.insert(target, source)
  kept = [axis for axis in order if x.shape[axis] != 1]
  squeezed = lax.squeeze(x, [axis for axis in order if axis not in kept])
  moved = lax.transpose(squeezed, [sorted(kept).index(axis) for axis in kept])
  return lax.expand_dims(moved, [i for i, axis in enumerate(order) if axis not in kept])
