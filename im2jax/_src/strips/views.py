"""Pads, crops and joins along the axis. They compute nothing, and only say where to read."""

from collections.abc import Sequence
import itertools
from typing import Any, NamedTuple

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.strips import values
from im2jax._src.strips.step import placed, taken, zeros
from im2jax._src.strips.values import ANY_TIME, Unsupported, Walked, Whole, waits_for_input


class Segment(NamedTuple):
  """`size` positions of `source`, from `first` in a `direction` of 1, 0 or -1. Or else a scalar.

  `delay` is at least the source's.
  """

  source: Any
  size: int
  first: int = 0
  direction: int = 1
  delay: int = ANY_TIME

  @property
  def last(self) -> int:
    return self.first + self.direction * (self.size - 1)


def segments_of(x: Walked, delay: int = ANY_TIME) -> list[Segment]:
  """What `x` is made of. A `delay` beyond its own holds back the longest part."""
  if x.outer != 1:
    raise Unsupported
  segments = [*x.segments] or [Segment(x, x.length, delay=x.delay)]
  main = segments[at := _main(segments)]
  segments[at] = main._replace(delay=main.delay + max(0, delay - x.delay))
  return segments


def cropped(segments: Sequence[Segment], start: int, stop: int) -> list[Segment]:
  kept = []
  for segment, offset in zip(segments, _offsets(segments), strict=False):
    skipped, end = max(0, start - offset), min(segment.size, stop - offset)
    if end > skipped:
      first = segment.first + segment.direction * skipped
      kept.append(segment._replace(first=first, size=end - skipped))
  return kept


def flipped(segments: Sequence[Segment]) -> list[Segment]:
  return [s._replace(first=s.last, direction=-s.direction) for s in reversed(segments)]


def repeated(segments: Sequence[Segment], position: int, count: int) -> list[Segment]:
  return [s._replace(size=count, direction=0) for s in cropped(segments, position, position + 1)]


def extended(segments: Sequence[Segment], low: int, high: int, mode: str) -> list[Segment]:
  """With the padding that a mode of `jnp.pad` copies from the array."""
  length, skip = sum(segment.size for segment in segments), int(mode == "reflect")
  if mode == "edge":
    before, after = repeated(segments, 0, low), repeated(segments, length - 1, high)
  elif mode == "wrap" or max(low, high) > length - skip:
    raise Unsupported
  else:
    before = flipped(cropped(segments, skip, skip + low))
    after = flipped(cropped(segments, length - skip - high, length - skip))
  return [*before * bool(low), *segments, *after * bool(high)]


def view(like: Walked, segments: Sequence[Segment], origin: Any, limit: int) -> Walked:
  """The value that is `segments` in a row. It may keep `limit` positions in a buffer."""
  if not segments:
    raise Unsupported
  main, offsets = _main(segments), _offsets(segments)
  delays = [s.first + s.delay - offset for s, offset in zip(segments, offsets, strict=False)]
  sources = [*dict.fromkeys(segment.source for segment in segments)]
  waits = [max(s.first, s.last) + s.delay for s in segments[:main]]
  delay = max(delays[main:])
  ready = max([0, *waits, *(source.ready for source in values.walked_among(sources))])
  for segment, own in zip(segments, delays, strict=True):
    kept = max(max(delay, ready - offsets[main]) - own, segment.size * (segment.direction < 1))
    if waits_for_input(segment.delay) and kept > limit:
      raise Unsupported

  def compute(step: Any, start: int, size: int) -> jax.Array:
    parts = [(s, start - offset) for s, offset in zip(segments, offsets, strict=False)]
    edges = [part for part in parts if part[0].direction < 1 and isinstance(part[0].source, Walked)]
    if len(parts) > 1 and _is_zero(segments[0].source) and segments[1][2:4] == (0, 1):
      parts = parts[step.begins_with_zeros(segments[1].source) :]
    y: Any = None
    for segment, at in (part for part in parts if part not in edges):
      is_scalar = isinstance(segment.source, Whole)
      new = (
        step.arrays[segment.source]
        if is_scalar
        else step.read(segment.source, at + segment.first, size)
      )
      y = new if y is None else step.where_from(result, at, size, new, y)
    if jnp.ndim(y := 0 if y is None else y) == 0:
      y = jnp.full_like(zeros(result, size), y)
    for segment, at in edges:
      y = _with_edge(step, result, y, segment, at)
    return y

  shift = (segments[main].first - offsets[main]) / like.rate
  result = Walked(
    like.aval.update(shape=like.shape(offsets[-1])),
    sources,
    origin,
    compute=compute,
    axis=like.axis,
    rate=like.rate,
    delay=delay,
    ready=ready,
    reach=values.reach_of(sources, -shift, shift),
    segments=segments,
  )
  return result


def _with_edge(step: Any, of: Walked, strip: jax.Array, segment: Segment, start: int) -> jax.Array:
  """Writes a flipped or repeated segment. `start` is counted as if the segment began the view."""
  spread = (1 - segment.direction) * (segment.size - 1)
  nearby = step.read(segment.source, start + segment.first - spread, strip.shape[of.axis] + spread)
  begin = step.distance(of, start)
  index = spread + begin + segment.direction * lax.iota(begin.dtype, segment.size)
  return placed(of, strip, taken(nearby, index, of.axis), begin)


def _is_zero(value: Any) -> bool:
  while isinstance(value, Whole) and value.origin:
    is_converted = value.origin.eqn.primitive.name == "convert_element_type"
    value = value.operands[0] if is_converted and not value.fold else None
  is_known = isinstance(value, Whole) and not isinstance(value.array, jax.Array)
  return is_known and not any(np.asarray(value.array).tobytes())


def _main(segments: Sequence[Segment]) -> int:
  """The place of the segment that keeps pace with the input."""

  def weight(i: int) -> tuple[bool, bool, int]:
    segment = segments[i]
    return waits_for_input(segment.delay), isinstance(segment.source, Walked), segment.size

  return max(range(len(segments)), key=weight)


def _offsets(segments: Sequence[Segment]) -> list[int]:
  return [*itertools.accumulate((segment.size for segment in segments), initial=0)]
