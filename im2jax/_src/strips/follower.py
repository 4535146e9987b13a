"""Follows an axis through a jaxpr, and finds each value's rate and delay."""

from collections.abc import Callable, Sequence
import contextlib
import dataclasses
from fractions import Fraction
import functools
import math
from typing import Any

import jax
from jax import lax
from jax.extend import core
import jax.numpy as jnp
import numpy as np

from im2jax._src.conv.family import CONVOLUTIONS
from im2jax._src.jax_compat import jaxprs
from im2jax._src.jax_compat.derivatives import zeros_of
from im2jax._src.passes.interpreter import interpret
from im2jax._src.pool.primitives import POOLS
from im2jax._src.strips import axes, expansions, rearrangements, recurrences, sliding, values, views
from im2jax._src.strips.step import placed, spread
from im2jax._src.strips.values import (
  ANY_TIME,
  Fold,
  Origin,
  Unsupported,
  Value,
  Walked,
  Whole,
  given,
  replaced,
)
from im2jax._src.strips.views import Segment

# A buffer or a stride of this many positions is allowed however short the axis is.
_SHORT = 256
# How many equations deep a whole value is taken apart, to compute it in strips.
_MAX_DEPTH = 48

_RULES: dict[str, Any] = {
  **{name: recurrences.reduction for name in axes.REDUCTIONS},
  **{name: recurrences.cumulative for name in axes.CUMULATIVE},
  **dict(dot_general=recurrences.contraction, scan=recurrences.scan),
  **{primitive.name: sliding.pool for primitive in (*POOLS.originals, *POOLS.replacements)},
  **{p.name: sliding.convolution for p in (*CONVOLUTIONS.originals, *CONVOLUTIONS.replacements)},
  **dict(im2jax_filter=sliding.filter, im2jax_resize=sliding.resize),
  **dict(reshape=rearrangements.reshape, slice=rearrangements.crop, split=rearrangements.split),
  **dict(pad=rearrangements.pad, concatenate=rearrangements.concatenate, rev=rearrangements.flip),
  **dict(broadcast_in_dim=rearrangements.repeat, tile=rearrangements.repeat),
}


@dataclasses.dataclass(eq=False)
class Follower:
  """Builds the graph of values for an input of `length` positions.

  Attributes:
    may_spread: whether the steps may run with `fast_math`, which reads past a window.
    is_derivative: whether the steps may be differentiated, and so need their custom rules.
    is_endless: whether the length is only an example, as for a stream.
    may_pad_end: whether other lengths may pad the end where this one does not, to fill a stride.
    given_delays: the `delays` of another length, to use in place of this one's.
    delays: the least delays at which positions of a stream surely exist, in the order of their use.
    effects: what must run even if nothing reads it.
    gathered: the arrays along the axis that each operation takes or gives whole.
  """

  length: int
  may_spread: bool = True
  is_derivative: bool = False
  is_endless: bool = False
  may_pad_end: bool = False
  given_delays: Sequence[int] = ()

  def __post_init__(self) -> None:
    self.delays: list[int] = []
    self.effects: list[Whole] = []
    self.gathered: dict[Origin, set[Walked]] = {}
    self._converted: dict[Any, Any] = {}
    self._depth = 0

  def follow(
    self, closed: Any, inputs: Sequence[Value], callers: tuple[Any, ...] = ()
  ) -> list[Any]:
    def apply(eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Value]:
      return self._apply(Origin(eqn, callers), operands)

    def literal(atom: Any) -> Whole:
      return Whole(atom.aval, array=atom.val)

    return interpret(closed.jaxpr, [*map(given, closed.consts), *inputs], apply, literal)

  def expand(self, origin: Origin, fn: Callable[..., Any], operands: Sequence[Value]) -> list[Any]:
    """Follows `fn`, which is a part of an equation."""
    with origin.eqn.ctx.manager:
      closed = jax.make_jaxpr(fn)(*(value.aval for value in operands))
    return self.follow(closed, operands, (origin.eqn.source_info, *origin.callers))

  def limit(self, x: Walked) -> int:
    """A buffer longer than this would hold much of the axis."""
    return max(_SHORT, int(self.length * x.rate / 2))

  def certain_delay(self, x: Walked) -> int:
    """In a stream, what a crop at the end would remove has to wait until more has come."""
    if not self.is_endless:
      return x.delay
    own = math.ceil(self.length * x.rate - x.length)
    self.delays.append([*self.given_delays[len(self.delays) :], own][0])
    return max(x.delay, self.delays[-1])

  def segments_of(self, x: Walked) -> list[Segment]:
    """The segments of a value whose end matters to what comes before it."""
    return views.segments_of(x, self.certain_delay(x))

  def view(self, like: Walked, segments: Sequence[Segment], origin: Origin) -> Walked:
    return views.view(like, segments, origin, self.limit(like))

  def whole(self, x: Value, origin: Origin | None) -> Whole:
    """All of a value at once, for `origin`, or for the caller."""
    if not isinstance(x, Walked):
      return x  # type: ignore[return-value]

    def write(step: Any, total: jax.Array) -> jax.Array:
      return placed(x, total, step.read(x, -x.lag, step.sweep.size(x)), -step.distance(x, -x.lag))

    if origin and x.waits:
      self.gathered.setdefault(origin, set()).add(x)
    if x not in self._converted:
      self._converted[x] = x.whole or Whole(
        x.aval, [x], origin, fold=Fold(None, x.aval.dtype, write)
      )
    return self._converted[x]

  def source(
    self, whole: Whole, axis: int, rate: Fraction, delay: int = 0, outer: int = 1
  ) -> Walked:
    """Walks along an array that exists whole."""

    def read(step: Any, start: int, size: int) -> jax.Array:
      return step.read_from(step.arrays[whole], x, start, size)

    x = Walked(
      whole.aval, [whole], compute=read, axis=axis, rate=rate, delay=delay, outer=outer, whole=whole
    )
    return x

  def along(self, x: Value, like: Walked, origin: Origin, axis: int | None = None) -> Walked:
    """`x`, walked in step with `like`, on the same axis unless another is given."""
    key = like.axis if axis is None else axis, like.rate, like.outer
    if isinstance(x, Walked) and (x.axis, x.rate, x.outer) == key:
      return x
    return self._in_strips(self.whole(x, origin), *key)

  def _in_strips(self, whole: Whole, axis: int, rate: Fraction, outer: int) -> Walked:
    """Computes a broadcast, a table of positions or the like a strip at a time, if it can."""
    found = self._converted.get(key := (whole, axis, rate, outer))
    if not found and whole.origin and not whole.fold and self._depth < _MAX_DEPTH:
      with contextlib.suppress(Unsupported), self._at_depth(self._depth + 1):
        found = self._converted[key] = self._from_operands(*key)
    if not found:
      found = self.source(whole, axis, rate, ANY_TIME, outer)
      if whole.origin and not whole.fold:  # Such as random noise.
        self.gathered.setdefault(whole.origin, {found})
    return found

  def _from_operands(self, whole: Whole, axis: int, rate: Fraction, outer: int) -> Walked:
    origin, operands = whole.origin, whole.operands
    name, params = origin.eqn.primitive.name, origin.eqn.params
    if name == "iota" and params["dimension"] == axis:
      return _generated(whole, axis, rate, outer, _positions)
    kept = params.get("broadcast_dimensions", ())
    is_varied = axis in kept and operands[0].aval.shape[kept.index(axis)] != 1
    if name == "iota" or (name == "broadcast_in_dim" and not is_varied):
      return _generated(whole, axis, rate, outer, _same_everywhere)

    def result_with(i: int, walked: Walked) -> Any:
      result = self._by_rule(origin, replaced(operands, i, walked))[whole.index]
      if not isinstance(result, Walked) or (result.axis, result.outer) != (axis, outer):
        raise Unsupported
      return result

    # The rules go forward, so try which axis of which operand becomes this one.
    for i, operand in enumerate(operands if not origin.eqn.effects else ()):
      for at, size in enumerate(getattr(operand.aval, "shape", ())):
        for merged in (n for n in {1, outer} if size > 1 and size % n == 0):
          with contextlib.suppress(Unsupported):
            with self._at_depth(_MAX_DEPTH):
              gain = result_with(i, self.source(operand, at, rate, ANY_TIME, merged)).rate / rate
            return result_with(i, self._in_strips(operand, at, rate / gain, merged))
    raise Unsupported

  @contextlib.contextmanager
  def _at_depth(self, depth: int) -> Any:
    earlier, self._depth = self._depth, depth
    try:
      yield
    finally:
      self._depth = earlier

  def _apply(self, origin: Origin, operands: Sequence[Value]) -> Sequence[Value]:
    eqn, walked = origin.eqn, values.walked_among(operands)
    avals = [v.aval for v in eqn.outvars]
    if walked and not eqn.effects and all(getattr(t, "size", 1) == 0 for t in avals):
      return [given(zeros_of(aval)) for aval in avals]
    keeps_rule = self.is_derivative and eqn.primitive.name.startswith("custom_")
    if not keeps_rule and (body := expansions.expansion_of(eqn, operands)):
      return self.follow(body, operands, (eqn.source_info, *origin.callers))
    if walked and not eqn.effects:
      with contextlib.suppress(Unsupported):
        return self._by_rule(origin, operands)
    wholes = [self.whole(value, origin) for value in operands]
    if eqn.effects:  # It runs after the effects before it.
      wholes += self.effects[-1:]
      self.effects.append(Whole(None, wholes, origin))
    results = [Whole(aval, wholes, origin, index=i) for i, aval in enumerate(avals)]
    return [self._resumed(result, walked[0]) for result in results] if walked else results

  def _resumed(self, result: Whole, like: Walked) -> Value:
    """Walks on after an operation that ran whole. Any axis gives the right values."""
    shape = getattr(result.aval, "shape", ())
    if not shape or not jnp.issubdtype(result.aval.dtype, jnp.generic) or like.length == 1:
      return result
    is_alike = len(shape) == like.aval.ndim and 4 * shape[like.axis] > like.length
    axis = like.axis if is_alike else shape.index(like.length) if like.length in shape else None
    if axis is None or result.aval.sharding.spec[axis]:
      return result
    return self.source(result, axis, like.rate * rate_between(like.length, shape[axis]))

  def _by_rule(self, origin: Origin, operands: Sequence[Any]) -> Sequence[Value]:
    eqn, name = origin.eqn, origin.eqn.primitive.name
    if name == "concatenate" and len(parts := [v for v in operands if v.aval.size]) == 1:
      return parts
    if name == "slice" and jaxprs.result_type(eqn).shape == operands[0].aval.shape:
      return operands
    if name == "custom_jvp_call" and expansions.is_elementwise_call(eqn):
      name = "add"
    walked = values.walked_among(operands)
    may_grow = name == "pad" and self.may_pad_end
    for x in sorted(walked, key=lambda x: x.whole is not None):
      with contextlib.suppress(Unsupported):
        if may_grow and not any(map(any, eqn.params["padding_config"])):
          raise Unsupported
        return self._per_position(
          origin, operands, x, axes.route_of(eqn, operands.index(x), x.axis, name)
        )
    if name not in _RULES:
      raise Unsupported
    results = _RULES[name](self, origin, operands)
    results = results if isinstance(results, list) else [results]
    if values.stride_of(results) > max(_SHORT, self.length // 8):
      raise Unsupported
    return results

  def _per_position(
    self, origin: Origin, operands: Sequence[Value], x: Walked, route: axes.Route
  ) -> list[Value]:
    inputs = [
      self.whole(value, origin) if axis is None else self.along(value, x, origin, axis)
      for value, axis in zip(operands, route.operands, strict=True)
    ]
    walked = values.walked_among(inputs)
    delay, ready = max(v.delay for v in walked), max(v.ready for v in walked)

    def run(step: Any, start: int, size: int) -> list[jax.Array]:
      arrays = [step.read(v, start, size) if v in walked else step.arrays[v] for v in inputs]
      if origin.eqn.primitive.name == "custom_jvp_call":
        return expansions.call_on_strips(origin, arrays)
      if not route.sized:
        return origin.bind(arrays)
      key, at = route.sized
      return origin.bind(arrays, **{key: replaced(origin.eqn.params[key], at, x.outer * size)})

    def compute(i: int, step: Any, *span: int) -> jax.Array:
      return step.once((run, *span), lambda: run(step, *span))[i]

    return [
      Walked(
        v.aval,
        inputs,
        origin,
        compute=functools.partial(compute, i),
        axis=route.result,
        rate=x.rate,
        delay=delay,
        ready=ready,
        outer=x.outer,
        is_stored=delay >= ready,  # Storing padding that comes before the input would delay it.
        reach=values.reach_of(inputs),
      )
      for i, v in enumerate(origin.eqn.outvars)
    ]


def rate_between(length: int, other: int) -> Fraction:
  """The simplest ratio that takes one length to the other, but for a stride's rounding or a pad."""
  rates = (Fraction(max(1, round(other * n / length)), n) for n in range(1, _SHORT))
  close = (rate for rate in rates if abs(length * rate - other) < max(1.0, float(rate), other / 8))
  return next(close, Fraction(1))


def _generated(whole: Whole, axis: int, rate: Fraction, outer: int, compute: Any) -> Walked:
  def run(step: Any, start: int, size: int) -> jax.Array:
    return compute(x, step, start, size)

  x = Walked(
    whole.aval,
    whole.operands,
    whole.origin,
    compute=run,
    axis=axis,
    rate=rate,
    delay=ANY_TIME,
    outer=outer,
  )
  return x


def _same_everywhere(x: Walked, step: Any, _: int, size: int) -> jax.Array:
  return x.origin.bind([step.arrays[value] for value in x.operands], shape=x.shape(size))[0]


def _positions(x: Walked, step: Any, start: int, size: int) -> jax.Array:
  places = spread(x, step.positions(x, start, size))
  if x.outer != 1:
    places += x.length * (lax.broadcasted_iota(np.int32, places.shape, x.axis) // size)
  return zeros_of(x.aval.update(shape=x.shape(size))) + places.astype(x.aval.dtype)
