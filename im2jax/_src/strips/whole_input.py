"""Runs a graph of values on arrays that exist whole: one pass over the axis for each statistic."""

from collections.abc import Callable, Sequence
import dataclasses
import math
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp

from im2jax._src.jax_compat import jaxprs
from im2jax._src.jax_compat.derivatives import zeros_of
from im2jax._src.jax_compat.primitives import default_platform, default_target
from im2jax._src.strips import values
from im2jax._src.strips.follower import Follower
from im2jax._src.strips.step import Step, Sweep
from im2jax._src.strips.values import Value, Walked, Whole
from im2jax._src.windows.sizes import ceil_div

# Past 32 MiB glibc maps a call's temporaries afresh each time. Schedules take the rest, for tiles.
_CPU_BYTES, _CPU_STRIP_BYTES = 2**25, 2**24

# Only what follows one of these takes longer to compute again than to keep.
_COSTLY = ("conv_general", "dot_general", "im2jax", "reduce_window", "scan")


@dataclasses.dataclass(frozen=True)
class Passes:
  """`rewritten(fn)` runs a function of no arguments with its convolutions replaced."""

  follower: Follower
  strip: int | None
  max_bytes: int
  rewritten: Callable[[Callable[[], Any]], Any]

  def is_one_strip(self, graph: Sequence[Value]) -> bool:
    if self.strip:
      return self._rounded(self.strip, graph) >= self.follower.length
    limit = _CPU_BYTES if default_platform() == "cpu" else self.max_bytes
    return _peak_bytes(values.walked_among(graph)) * self.follower.length <= limit

  def run(self, graph: Sequence[Any], results: Sequence[Whole]) -> list[Any]:
    arrays: dict[Value, Any] = {}
    wholes = [value for value in graph if isinstance(value, Whole)]
    for level in range(1 + max((value.level for value in graph), default=0)):
      values.evaluate((v for v in wholes if v.level == level and not v.fold), arrays)
      if folds := [v for v in wholes if v.level == level + 1 and v.fold]:
        walked = _needed_by(folds, arrays)
        kept = self._worth_keeping(
          walked, [v for v in wholes if v.level > level + 1 and v.fold], arrays
        )
        totals = self._sweep(
          walked, [*folds, *(self.follower.whole(v, None) for v in kept)], arrays
        )
        arrays |= zip((*folds, *kept), totals, strict=True)
    return [arrays[result] for result in results]

  def _worth_keeping(
    self, walked: Sequence[Walked], later: Sequence[Whole], arrays: dict[Value, Any]
  ) -> list[Walked]:
    """The last values of this pass that later ones read, as many as fit beside older ones."""
    needed = _needed_by(later, arrays)
    room = self.max_bytes - sum(v.bytes for v in {*walked, *needed} if v in arrays)
    costly: set[Value] = set()
    for value in walked:
      name = value.origin.eqn.primitive.name if value.origin and value not in arrays else ""
      if name.startswith(_COSTLY) or (name and not costly.isdisjoint(value.operands)):
        costly.add(value)
    kept, read = [], {operand for fold in later for operand in fold.operands}
    for value in reversed(needed):
      if value not in read or value in arrays:
        continue
      if value in costly and value.is_stored and value.bytes <= room:
        kept.append(value)
        room -= value.bytes
      else:
        read.update(value.operands)
    return kept

  def _sweep(self, walked: Sequence[Walked], folds: Sequence[Any], arrays: Any) -> list[jax.Array]:
    def added(step: Step, totals: Sequence[jax.Array]) -> list[jax.Array]:
      return [value.fold.add(step, total) for value, total in zip(folds, totals, strict=True)]

    def empty(value: Any) -> jax.Array:
      zeros = zeros_of(value.aval.update(dtype=value.fold.dtype))
      return zeros if value.fold.start is None else jnp.full_like(zeros, value.fold.start)

    def rehearsed(strip: int) -> Sweep:
      sweep = Sweep(walked, self._rounded(strip, walked), self.follower.is_derivative)
      sweep.rehearse(arrays, lambda step: added(step, [*map(empty, folds)]))
      return sweep

    sweep = rehearsed(self.strip or self._default_strip(walked, 0))
    if not self.strip:
      buffers = sum(map(sweep.buffer_bytes, sweep.history))
      strip = self._rounded(self._default_strip(walked, buffers), walked)
      sweep = sweep if strip == sweep.strip else rehearsed(strip)

    def advance(carry: Any, _: None) -> Any:
      def run() -> Any:
        step = Step(sweep, carry[0], arrays)
        totals = added(step, carry[1])
        return step.next_state(), totals

      return self.rewritten(run), None

    # Each fold reads its operands at their common lag, and nothing happens before the least delay.
    reads = [
      (v, max(u.lag for u in read))
      for fold in folds
      for read in [values.walked_among(fold.operands)]
      for v in read
    ]
    first = min(
      v.lag // sweep.size(v)
      for v in (*(v for v, _ in reads), *(v for v in walked if v.is_stored and v not in arrays))
    )
    last = max(ceil_div(v.length + lag, sweep.size(v)) for v, lag in reads)
    if self.follower.is_derivative:
      advance = jax.checkpoint(advance, prevent_cse=False)
    start = sweep.start(sweep.distances(first)), [*map(empty, folds)]
    (_, totals), _ = lax.scan(advance, start, length=last - first)
    return [jaxprs.as_type(total, value.aval) for value, total in zip(folds, totals, strict=True)]

  def _default_strip(self, walked: Sequence[Walked], buffer_bytes: int) -> int:
    limit = _CPU_STRIP_BYTES if default_platform() == "cpu" else self.max_bytes
    length = self.follower.length
    strip = max(limit - 2 * buffer_bytes, limit // 4) / _peak_bytes(walked)
    if self.follower.is_derivative:  # A gradient stores the buffers of every step, and all of one.
      strip = max(strip, math.sqrt(length * buffer_bytes / sum(map(_bytes_per_position, walked))))
    # XLA:CPU shares a strip's rows among its threads, and an uneven share is far slower.
    stride = values.stride_of(walked)
    unit = math.lcm(stride, default_target().machine.cores)
    unit = next((n for n in (unit, math.lcm(stride, 2)) if n <= strip), stride)
    return min(length, max(stride, int(strip) // unit * unit))

  def _rounded(self, strip: int, graph: Sequence[Value]) -> int:
    return ceil_div(strip, stride := values.stride_of(graph)) * stride


def _needed_by(folds: Sequence[Whole], arrays: dict[Value, Any]) -> list[Walked]:
  operands = (operand for fold in folds for operand in fold.operands)
  found = values.behind(operands, lambda value: isinstance(value, Whole) or value in arrays)
  return values.walked_among(found)


def _bytes_per_position(value: Walked) -> float:
  return float(value.bytes * value.rate / max(1, value.length))


def _peak_bytes(walked: Sequence[Walked]) -> float:
  """The most bytes that are in use at once, for each position of the input."""
  last_use = {operand: value for value in walked for operand in value.operands}
  live, peak = {}, 1e-9
  for value in walked:
    live[value] = _bytes_per_position(value)
    peak = max(peak, sum(live.values()))
    live = {v: size for v, size in live.items() if last_use.get(v) is not value}
  return peak
