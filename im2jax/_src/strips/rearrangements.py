"""The rules for what only moves positions: reshapes, slices, pads, flips and joins."""

from collections.abc import Sequence
from fractions import Fraction
import itertools
import math
from typing import Any

import jax
from jax import lax

from im2jax._src.jax_compat import jaxprs
from im2jax._src.strips import sliding, values, views
from im2jax._src.strips.values import Origin, Unsupported, Value, Walked, replaced
from im2jax._src.strips.views import Segment
from im2jax._src.windows.geometry import Axis
from im2jax._src.windows.sizes import ceil_div


def reshape(follower: Any, origin: Origin, operands: Sequence[Any]) -> Walked:
  """Merges the axis with its neighbours, or splits it. Blocks of positions stay together."""
  x, aval = operands[0], jaxprs.result_type(origin.eqn)
  if origin.eqn.params["dimensions"]:
    raise Unsupported
  if edge := _repeated_edge(x, aval.shape):
    return repeat(follower, origin, [edge])
  before = math.prod(x.aval.shape[: x.axis]) * x.outer
  axis = next((i for i in range(aval.ndim) if math.prod(aval.shape[: i + 1]) > before), None)
  outer, rest = divmod(before, math.prod(aval.shape[:axis]))
  if axis is None or rest or aval.shape[axis] % outer:
    raise Unsupported
  new, old = Fraction(aval.shape[axis] // outer, x.length).as_integer_ratio()

  def compute(step: Any, start: int, size: int) -> jax.Array:
    first, blocks = start // new, ceil_div(start + size, new) - start // new
    (strip,) = origin.bind(
      [step.read(x, first * old, blocks * old)], new_sizes=y.shape(blocks * new)
    )
    return y.cut(strip, start - first * new, size)

  delay, ready = ceil_div(x.delay, old) * new if x.waits else x.delay, x.ready // old * new
  timing: dict[str, Any] = dict(delay=delay, ready=ready, is_stored=delay >= ready)
  timing |= dict(rate=x.rate * new / old, stride=(x.rate / old).denominator)
  reach = values.reach_of([x], 0, (old - 1) / x.rate)
  y = Walked(aval, [x], origin, compute=compute, axis=axis, outer=outer, reach=reach, **timing)
  return y


def _repeated_edge(x: Walked, shape: Sequence[int]) -> Walked | None:
  """`jnp.pad` repeats an edge by a broadcast to a new axis, and a reshape that merges the two."""
  eqn = x.origin and x.origin.eqn
  if x.length != 1 or not eqn or eqn.primitive.name != "broadcast_in_dim":
    return None
  edge, kept = x.operands[0], [axis for axis in range(x.aval.ndim) if axis != x.axis + 1]
  is_edge = isinstance(edge, Walked) and [*eqn.params["broadcast_dimensions"]] == kept
  is_edge = is_edge and [x.aval.shape[axis] for axis in kept] == [*edge.aval.shape]
  return edge if is_edge and shape == edge.shape(x.aval.size // edge.aval.size) else None


def repeat(follower: Any, origin: Origin, operands: Sequence[Any]) -> Walked:
  """A broadcast or a tiling of one position along the axis."""
  x, shape = operands[0], jaxprs.result_type(origin.eqn).shape
  if x.length != 1 or len(shape) != x.aval.ndim or shape != x.shape(shape[x.axis]):
    raise Unsupported
  return follower.view(x, views.repeated(views.segments_of(x), 0, shape[x.axis]), origin)


def crop(follower: Any, origin: Origin, operands: Sequence[Any]) -> Value:
  (x,), params = operands, origin.eqn.params
  ranges = params["start_indices"], params["limit_indices"], params["strides"] or (1,) * x.aval.ndim
  start, stop, stride = (int(numbers[x.axis]) for numbers in ranges)
  if replaced(jaxprs.result_type(origin.eqn).shape, x.axis, x.aval.shape[x.axis]) != x.aval.shape:
    whole = (0, x.aval.shape[x.axis], 1)
    starts, limits, steps = (replaced(v, x.axis, n) for v, n in zip(ranges, whole, strict=True))

    def in_two(x: jax.Array, axis: int = x.axis) -> jax.Array:
      across = lax.slice(x, starts, limits, params["strides"] and steps)
      return lax.slice_in_dim(across, start, stop, stride, axis)

    return follower.expand(origin, in_two, operands)[0]
  y = follower.view(x, views.cropped(views.segments_of(x), start, stop), origin)

  def every(arrays: Sequence[Any], _: Axis) -> jax.Array:
    return lax.slice_in_dim(arrays[0], 0, None, stride, x.axis)

  axis = Axis(y.length, 1, stride)
  return (
    y if stride == 1 else sliding.slide(follower, origin, [y], [sliding.zero_of(y)], axis, every)
  )


def split(follower: Any, origin: Origin, operands: Sequence[Any]) -> list[Value]:
  (x,), ends = operands, itertools.accumulate(map(int, origin.eqn.params["sizes"]), initial=0)
  pairs = [*itertools.pairwise(ends)]
  return follower.expand(
    origin, lambda v: [lax.slice_in_dim(v, *p, 1, x.axis) for p in pairs], operands
  )


def pad(follower: Any, origin: Origin, operands: Sequence[Any]) -> Value:
  (x, fill), config, none = operands, origin.eqn.params["padding_config"], (0, 0, 0)
  low, high, holes = map(int, config[x.axis])
  if any(map(any, across := replaced(config, x.axis, none))):
    along = replaced([none] * len(config), x.axis, config[x.axis])
    return follower.expand(origin, lambda v, f: lax.pad(lax.pad(v, f, across), f, along), operands)[
      0
    ]

  def with_holes(arrays: Sequence[Any], part: Axis) -> jax.Array:
    return origin.bind(
      arrays, padding_config=replaced(config, x.axis, (part.low, part.high, holes))
    )[0]

  if holes:
    axis = Axis(x.length, 1, 1, 1, low, high, holes + 1)
    return sliding.slide(follower, origin, operands, [fill], axis, with_holes)
  has_end = high > 0 or (high == 0 and follower.may_pad_end)
  segments = follower.segments_of(x) if has_end else views.segments_of(x)
  segments = [Segment(fill, max(0, low)), *segments, Segment(fill, max(0, high))]
  segments = views.cropped(segments, max(0, -low), max(0, low) + x.length + high)
  return follower.view(x, [*segments, *[Segment(fill, 0)] * (has_end and not high)], origin)


def concatenate(follower: Any, origin: Origin, operands: Sequence[Any]) -> Walked:
  like = values.walked_among(operands)[0]
  parts = [follower.along(value, like, origin) for value in operands if value.aval.size]
  x = max(parts, key=lambda part: (part.waits, part.length))
  lists = [follower.segments_of(v) if v is x else views.segments_of(v) for v in parts]
  return follower.view(x, [*itertools.chain(*lists)], origin)


def flip(follower: Any, origin: Origin, operands: Sequence[Any]) -> Value:
  (x,) = operands
  if others := [axis for axis in origin.eqn.params["dimensions"] if axis != x.axis]:
    return follower.expand(origin, lambda v: lax.rev(lax.rev(v, others), [x.axis]), operands)[0]
  return follower.view(x, views.flipped(views.segments_of(x)), origin)
