"""Arithmetic on sizes, which are symbolic under `jax.export`."""

from collections.abc import Sequence
import math
from typing import Any, TypeAlias

import jax

Size: TypeAlias = Any
"""An int or a symbolic dimension, for which JAX has no public type."""

NARROW_LAYER = 16
"""XLA:CPU gives its best kernel, which fuses with neighbours, only layers with more channels."""

MIN_CHANNELS = 16
"""Fewer channels hardly fill a vector, and so are not worth moving to the last axis."""

MAX_INDEX = 2**31 - 1
"""The most positions that 32-bit indices can count."""


def is_static(*sizes: Size) -> bool:
  return not any(map(jax.export.is_symbolic_dim, sizes))


def known_or(size: Size, otherwise: int) -> int:
  return size if is_static(size) else otherwise


def python_int(size: Size) -> Size:
  """Converts a static size to `int`. lax passes NumPy integers through, and they can overflow."""
  return size if jax.export.is_symbolic_dim(size) else int(size)


def surely_above(size: Size, bound: Size) -> bool:
  """Whether `size > bound` is known to hold."""
  return is_static(size, bound) and size > bound


def surely_within(size: Size, bound: Size) -> bool:
  """Whether `size <= bound` is known to hold."""
  return is_static(size, bound) and size <= bound


def ceil_div(size: Size, divisor: Size) -> Size:
  return (size + divisor - 1) // divisor


def dilated(size: Size, dilation: int) -> Size:
  """The extent of `size` elements that lie `dilation` apart."""
  return size if dilation == 1 else jax.core.max_dim((size - 1) * dilation + 1, 0)


def without_ones(shape: Sequence[Size]) -> list[Size]:
  """Drops axes of size 1. XLA moves those around gathers and calls, which adds needless copies."""
  return [size for size in shape if size != 1]


def delinearize(index: Any, shape: Sequence[Size]) -> list[Any]:
  """Row-major coordinates of a flat index: an int, an array or an affine expression."""
  coordinates = []
  for axis in range(len(shape)):
    inner = index % math.prod(shape[axis:]) if axis else index
    coordinates.append(inner // math.prod(shape[axis + 1 :]) if axis + 1 < len(shape) else inner)
  return coordinates


def linearize(coordinates: Sequence[Any], shape: Sequence[Size]) -> Any:
  """The inverse of `delinearize`."""
  index, *rest = coordinates
  for coordinate, size in zip(rest, shape[1:], strict=True):
    index = index * size + coordinate
  return index


def moved_last(entries: Sequence[Any], axis: int) -> tuple[Any, ...]:
  return (*entries[:axis], *entries[axis + 1 :], entries[axis])
