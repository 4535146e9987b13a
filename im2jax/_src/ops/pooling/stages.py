"""Splits a pool with a large window into small pools, one after the other.

The first of equal maxima stays the first: inner axes come before outer ones, and each stage picks
the first of its parts that holds the maximum.
"""

from collections.abc import Iterator
import dataclasses
import math

from im2jax._src.ops.pooling.problem import is_pooled
from im2jax._src.windows.geometry import Axis, Windows

# An axis with more taps than this is split again, into windows of `RADIX`.
MAX_TAPS, RADIX = 16, 8


def by_axis(windows: Windows) -> Iterator[tuple[int, Axis]]:
  return ((i, axis) for i, axis in reversed([*enumerate(windows.axes)]) if is_pooled(axis))


def along(shape: tuple[int, ...], i: int, axis: Axis) -> Windows:
  """The stage that pools only axis `i` of an array."""
  return Windows(tuple(axis if j == i else Axis(size, 1) for j, size in enumerate(shape)))


def factors(axis: Axis) -> tuple[Axis, Axis]:
  """Splits a window that is a multiple of `RADIX` into `RADIX` taps and a pool of the results."""
  span = RADIX * axis.dilation
  stride = span if axis.output == 1 else axis.stride
  step = math.gcd(stride, span)
  inner = dataclasses.replace(axis, window=RADIX, stride=step)
  outer = Axis(inner.output, axis.window // RADIX, stride // step, span // step)
  return inner, outer.with_output(axis.output)


def overlapping(windows: Windows) -> list[Windows]:
  """The stages of a maximum or minimum, which may read a pixel twice."""
  stages, shape = [], windows.input_shape
  for i, axis in by_axis(windows):
    for part in _overlapping(axis):
      stages.append(along(shape, i, part))
      shape = stages[-1].output_shape
  return stages


def _overlapping(axis: Axis) -> list[Axis]:
  if axis.window <= MAX_TAPS:
    return [axis]
  if extra := axis.window % RADIX:
    first = dataclasses.replace(axis, window=extra + 1, stride=1)
    rest = Axis(first.output, axis.window - extra, axis.stride, axis.dilation)
    return [first, *_overlapping(rest)]
  inner, outer = factors(axis)
  return [inner, *_overlapping(outer)]
