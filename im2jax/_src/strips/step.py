"""Evaluates walked values for one strip, and carries their line buffers to the next."""

from collections.abc import Callable, Mapping, Sequence
import dataclasses
import functools
import math
from typing import Any, NamedTuple, cast

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat import sources
from im2jax._src.jax_compat.derivatives import zeros_of
from im2jax._src.strips.values import Value, Walked
from im2jax._src.windows.sizes import ceil_div

ENDLESS = np.iinfo(np.int32).max
"""A distance that never shrinks: that to the end of a stream, until it comes."""
_LONG_AGO = -ENDLESS + 2**28

# A buffer of more strips and bytes than this is a ring, in which a step moves only the new strip.
_MAX_SHIFTED, _MAX_SHIFTED_BYTES = 2, 2**18


class State(NamedTuple):
  """What a step leaves to the next. `distances` say how far the starts and ends of values are."""

  distances: Any
  turns: Any
  buffers: Sequence[Any]
  carries: Sequence[Any]


@dataclasses.dataclass
class Sweep:
  """A pass over the axis, in which each step takes `strip` positions of the input.

  Attributes:
    walked: the values that it computes, in order.
    is_guarded: whether to clear all garbage. A gradient would multiply it by 0, and might get NaN.
    history: how many positions from before the present strip are read, for each value.
    widest: the longest of those reads.
    marks: the positions whose distance is needed, and how far each step moves them.
    origins: for each mark that gives positions themselves, the operation that they are for.
    carries: the types of what recurrences carry on.
  """

  walked: Sequence[Walked]
  strip: int
  is_guarded: bool = False
  history: dict[Walked, int] = dataclasses.field(default_factory=dict)
  widest: dict[Walked, int] = dataclasses.field(default_factory=dict)
  marks: list[tuple[int, int]] = dataclasses.field(default_factory=list)
  origins: dict[int, Any] = dataclasses.field(default_factory=dict)
  carries: list[Any] = dataclasses.field(default_factory=list)

  def rehearse(self, arrays: Mapping[Value, Any], body: Callable[["Step"], Any]) -> None:
    """Traces a step that ends in `body`, to find what its state must hold."""
    jax.eval_shape(lambda: body(Step(self, None, arrays)))

  def size(self, value: Walked) -> int:
    return int(value.rate * self.strip)

  def slots(self, value: Walked) -> int:
    """The strips in a value's ring, or 0 if its buffer is shifted."""
    size = self.size(value)
    is_long = self.history[value] > _MAX_SHIFTED * size >= self.widest[value] / 2
    is_ring = is_long and self.buffer_bytes(value) > _MAX_SHIFTED_BYTES
    return is_ring * (1 + ceil_div(self.history[value], size))

  def buffer_bytes(self, value: Walked) -> int:
    return math.prod(value.shape(self.history[value])) * value.aval.dtype.itemsize

  def distances(self, steps: int) -> np.ndarray:
    """The distances after this many steps."""
    exact = [min(max(at - steps * size, _LONG_AGO), ENDLESS) for at, size in self.marks]
    return np.array(exact, np.int32)

  def start(self, distances: np.ndarray) -> State:
    def buffer(value: Walked) -> jax.Array:
      if slots := self.slots(value):
        return lax.broadcast(_packed(value, zeros(value, self.size(value))), [slots])
      return _packed(value, zeros(value, self.history[value]))

    turns = [jnp.zeros((), np.int32) for value in self.history if self.slots(value)]
    buffers, carries = [*map(buffer, self.history)], jax.tree.map(zeros_of, self.carries)
    return State(jnp.asarray(distances) if self.marks else None, turns, buffers, carries)


class Step:
  """One step of a sweep. Without a `state` it is a rehearsal, which notes what it reads.

  `arrays` has the whole values. For a walked value it may have the present strip if that is stored,
  or else all of it.
  """

  def __init__(self, sweep: Sweep, state: State | None, arrays: Mapping[Value, Any]):
    self.sweep, self.arrays, self._state = sweep, arrays, state
    self._known: dict[Any, Any] = {}
    self._strips: dict[Walked, jax.Array] = {}
    self._carries: list[Any] = []
    self._marks = 0
    self._buffers = dict(zip(sweep.history, state.buffers, strict=True)) if state else {}
    self._turns = (
      dict(zip(filter(sweep.slots, self._buffers), state.turns, strict=True)) if state else {}
    )
    for value in sweep.walked:
      if value.is_stored and (value.compute is None or value not in arrays):
        self._store(value)

  def next_state(self) -> State:
    sweep, distances = self.sweep, cast(State, self._state).distances
    if sweep.marks:
      moved = jnp.maximum(distances - np.array([n for _, n in sweep.marks], np.int32), _LONG_AGO)
      distances = jnp.where(distances == ENDLESS, distances, moved)
    turns = [lax.rem(self._turns[v] + 1, np.int32(sweep.slots(v))) for v in self._turns]
    buffers = [
      self._buffers[v]
      if v in self._turns
      else _packed(v, self._from_buffer(v, sweep.size(v) - n, n))
      for v, n in sweep.history.items()
    ]
    return State(distances, turns, buffers, self._carries)

  def once(self, key: Any, compute: Callable[[], Any]) -> Any:
    if key not in self._known:
      self._known[key] = compute()
    return self._known[key]

  def read(self, value: Walked, start: int, size: int) -> jax.Array:
    """A range of positions, counted from where this step would begin without a delay."""
    if value in self._strips:
      read = functools.partial(self._from_buffer, value, start + value.delay, size)
    else:
      read = functools.partial(self._computed, value, start, size)
    return self.once((value, start, size), read)

  def read_from(self, array: jax.Array, like: Walked, start: int, size: int) -> jax.Array:
    """The same, from an array that has all the positions."""
    index = self.positions(like, start, size)
    return like.along(lambda axis, x: taken(x, index, axis), array)

  def begins_with_zeros(self, value: Value) -> bool:
    """Whether all that can be read before position 0 is the zeros that a buffer starts with."""
    return value in self._strips and value.delay == 0

  def distance(self, value: Walked, start: int, position: int = 0) -> jax.Array:
    """How far a position lies after the start of a range."""
    self._marks += 1
    if self._state:
      return lax.index_in_dim(self._state.distances, self._marks - 1, keepdims=False)
    self.sweep.marks.append((position - start, self.sweep.size(value)))
    return jnp.zeros((), np.int32)

  def positions(self, value: Walked, start: int, size: int) -> jax.Array:
    self.sweep.origins[self._marks] = value.origin or (value.whole and value.whole.origin)
    return lax.iota(np.int32, size) - self.distance(value, start)

  def where_from(self, value: Walked, start: int, size: int, later: Any, earlier: Any) -> jax.Array:
    """`later` from position 0 on, and `earlier` before it."""
    is_later = lax.iota(np.int32, size) >= self.distance(value, start)
    return jnp.where(spread(value, is_later), later, earlier)

  def is_inside(self, value: Walked, start: int, size: int) -> jax.Array:
    places = lax.iota(np.int32, size)
    begin, end = (self.distance(value, start, at) for at in (0, value.length))
    return (places >= begin) & (places < end)

  def masked(self, value: Walked, start: int, strip: jax.Array, fill: Any) -> jax.Array:
    """A strip with `fill` in place of its garbage."""
    is_inside = self.is_inside(value, start, strip.shape[value.axis] // value.outer)
    return jnp.where(spread(value, is_inside), strip, np.array(fill, strip.dtype))

  def carried(self, value: Walked, start: int, first: Any, advance: Callable[[Any], Any]) -> Any:
    """Runs `advance(carry) -> (carry, results)`. The carry is `first` until `value` has begun."""
    if not self._state:
      self.sweep.carries.append(jax.tree.map(jax.typeof, first))
    has_begun = self.distance(value, start) < 0
    earlier = self._state.carries[len(self._carries)] if self._state else first
    carry, results = advance(jax.tree.map(functools.partial(lax.select, has_begun), earlier, first))
    self._carries.append(carry)
    return carry, results

  def _store(self, value: Walked) -> None:
    if value.compute is None:
      strip = self.arrays[value]
    else:
      strip = self._computed(value, -value.delay, self.sweep.size(value))
    self._strips[value] = strip
    if value in self._turns:  # Writing before any read lets XLA do so in place.
      ring = self._buffers[value]
      self._buffers[value] = lax.dynamic_update_index_in_dim(
        ring, _packed(value, strip), self._turns[value], 0
      )

  def _computed(self, value: Walked, start: int, size: int) -> jax.Array:
    if value in self.arrays:
      strip = self.read_from(self.arrays[value], value, start, size)
    else:
      with sources.at_line_of(value.origin and value.origin.located):
        strip = value.compute(self, start, size)
    is_guarded = self.sweep.is_guarded and jnp.issubdtype(strip.dtype, jnp.inexact)
    return self.masked(value, start, strip, 1) if is_guarded else strip

  def _from_buffer(self, value: Walked, start: int, size: int) -> jax.Array:
    """A range that is counted from the present strip. The future is zeros."""
    sweep, count = self.sweep, self.sweep.size(value)
    if not self._state:
      if start < 0:
        sweep.history[value] = max(sweep.history.get(value, 0), -start)
        sweep.widest[value] = max(sweep.widest.get(value, 0), size)
      return zeros(value, size)
    parts = [(0, self._strips[value])]
    if start < 0 and value in self._turns:
      slots = sweep.slots(value)
      for back in range(max(1, 1 - ceil_div(start + size, count)), ceil_div(-start, count) + 1):
        slot = lax.rem(self._turns[value] + (slots - back), np.int32(slots))
        strip = lax.dynamic_index_in_dim(self._buffers[value], slot, keepdims=False)
        parts.insert(0, (-back * count, jnp.moveaxis(strip, -1, value.channel_axis)))
    elif start < 0:
      parts.insert(
        0, (-sweep.history[value], jnp.moveaxis(self._buffers[value], -1, value.channel_axis))
      )
    if start + size > count:
      parts.append((max(start, count), zeros(value, size)))

    def joined(axis: int, *arrays: jax.Array) -> jax.Array:
      pieces = []
      for (at, _), array in zip(parts, arrays, strict=True):
        first, end = max(0, start - at), min(array.shape[axis], start + size - at)
        pieces += [lax.slice_in_dim(array, first, end, axis=axis)] if first < end else []
      return lax.concatenate(pieces, axis)

    return value.along(joined, *(array for _, array in parts))


def spread(value: Walked, by_position: jax.Array) -> jax.Array:
  """A vector with an entry for each position, ready to broadcast against a strip."""
  others = [axis for axis in range(value.aval.ndim) if axis != value.axis]
  return lax.expand_dims(jnp.tile(by_position, value.outer), others)


def placed(like: Walked, whole: jax.Array, part: jax.Array, at: jax.Array) -> jax.Array:
  """`whole` with `part` written from position `at` on. What falls outside it is dropped."""

  def write(axis: int, whole: jax.Array, part: jax.Array) -> jax.Array:
    count = min(part.shape[axis], whole.shape[axis])
    first = jnp.clip(at, 0, whole.shape[axis] - count)  # An update never leaves its array.
    index = lax.iota(np.int32, count) + (first - at)
    is_new = lax.expand_dims(
      (index >= 0) & (index < part.shape[axis]), [i for i in range(part.ndim) if i != axis]
    )
    new = jnp.where(
      is_new, taken(part, index, axis), lax.dynamic_slice_in_dim(whole, first, count, axis)
    )
    return lax.dynamic_update_slice_in_dim(whole, new, first, axis)

  return like.along(write, whole, part)


def taken(x: jax.Array, index: jax.Array, axis: int) -> jax.Array:
  sharding = jax.typeof(x).sharding
  given = sharding if sharding.mesh.explicit_axes else None
  return (
    jnp.asarray(x)
    .at[(slice(None),) * axis + (index,)]
    .get(mode="clip", wrap_negative_indices=False, out_sharding=given)
  )


def zeros(value: Walked, size: int) -> jax.Array:
  return zeros_of(value.aval.update(shape=value.shape(size), weak_type=False))


def _packed(value: Walked, strip: jax.Array) -> jax.Array:
  return jnp.moveaxis(strip, value.channel_axis, -1)
