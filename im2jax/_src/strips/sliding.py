"""The rules for windows that slide along the axis: convolutions, pools, filters and resizing."""

from collections.abc import Callable, Sequence
import dataclasses
from fractions import Fraction
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat import jaxprs, lax_pooling
from im2jax._src.jax_compat.lax_convolution import geometry_of
from im2jax._src.ndimage import filtering
from im2jax._src.sampling.resize import resize_p
from im2jax._src.strips import values, views
from im2jax._src.strips.values import Origin, Unsupported, Value, Walked, Whole, given, replaced
from im2jax._src.strips.views import Segment
from im2jax._src.windows.geometry import Axis, Windows
from im2jax._src.windows.sizes import MIN_CHANNELS, ceil_div, dilated, surely_within


def slide(
  follower: Any,
  origin: Origin,
  operands: Sequence[Value],
  fills: Sequence[Whole],
  axis: Axis,
  run: Callable[[Sequence[Any], Axis], jax.Array],
  mode: str = "constant",
  at: int | None = None,
) -> Walked:
  """The windows of `axis` on the walked operands, whose constant padding is `fills`.

  `run(arrays, part of the axis)` computes some of them. `at` is the result's axis, if it moves.
  """
  x, extent = values.walked_among(operands)[0], dilated(axis.window, axis.dilation)
  holes, stride = axis.input_dilation, axis.stride
  if extent > follower.limit(x) * holes:
    raise Unsupported
  low, high = (max(0, ceil_div(side, holes)) for side in (axis.low, axis.high))
  skipped, unused = low * holes - axis.low, iter(fills)
  # FFT and Winograd spread garbage from where no window reads.
  may_spread = follower.may_spread or getattr(origin.eqn.params.get("options"), "fast_math", False)

  def padded(x: Any) -> Value:
    if isinstance(x, Whole) or axis == Axis(axis.size, 1, dilation=axis.dilation):
      return x
    segments, sides, fill = follower.segments_of(x), (low, high), next(unused)
    if mode != "constant":
      segments, sides = views.extended(segments, low, high, mode), (0, 0)
    needs = may_spread or sides[0], may_spread or sides[1] or (stride > 1 and follower.may_pad_end)
    before, after = ([Segment(fill, n)] * bool(need) for n, need in zip(sides, needs, strict=True))
    return follower.view(x, [*before, *segments, *after], origin)

  inputs = [*map(padded, operands)]
  walked = values.walked_among(inputs)
  delay = (extent - 1 + skipped + max(v.delay for v in walked) * holes) // stride
  ready = max(v.ready for v in walked) * holes // stride

  def compute(step: Any, start: int, size: int) -> jax.Array:
    begin = start * stride + skipped
    first, last = ceil_div(begin, holes), (begin + axis.read(size - 1, axis.window - 1)) // holes
    ranges = [(first, max(1, last + 1 - first))]
    part = dataclasses.replace(axis, size=ranges[0][1], low=first * holes - begin)
    if holes == stride == 1 and axis.dilation > size:  # Skip what lies between the taps.
      ranges = [(first + tap * axis.dilation, size) for tap in range(axis.window)]
      part = Axis(axis.window * size, axis.window, dilation=size)

    def array_of(v: Any) -> Any:
      if isinstance(v, Whole):
        return step.arrays[v]
      return lax.concatenate([step.read(v, *span) for span in ranges], v.axis)

    return run([*map(array_of, inputs)], part.with_output(size))

  pixel = 1 / (x.rate * holes)
  return Walked(
    jaxprs.result_type(origin.eqn),
    inputs,
    origin,
    compute=compute,
    axis=x.axis if at is None else at,
    rate=x.rate * Fraction(holes, stride),
    delay=max(delay, ready),
    outer=x.outer,
    is_stored=True,
    reach=values.reach_of(inputs, -skipped * pixel, (skipped + extent - 1) * pixel),
  )


def convolution(follower: Any, origin: Origin, operands: Sequence[Any]) -> Walked:
  (x, w), params = operands, origin.eqn.params
  lhs, _, out = params["dimension_numbers"]
  if isinstance(x, Whole) or x.axis not in lhs[2:] or x.outer != 1:
    raise Unsupported
  i, context = lhs[2:].index(x.axis), params.get("context")
  modes = context.pad_modes if context else ()

  def run(arrays: Sequence[Any], part: Axis) -> jax.Array:
    changed: dict[str, Any] = dict(
      padding=replaced(params["padding"], i, (part.low, part.high)),
      rhs_dilation=replaced(params["rhs_dilation"], i, part.dilation),
    )
    if modes:
      changed["context"] = dataclasses.replace(
        params["context"], pad_modes=replaced(modes, i, "constant")
      )
    return origin.bind(arrays, **changed)[0]

  axis, mode = geometry_of(x.aval.shape, w.aval.shape, params).axes[i], modes and modes[i]
  if surely_within(MIN_CHANNELS, x.aval.shape[lhs[1]]):
    for source in values.walked_among([x, *(segment.source for segment in x.segments)]):
      source.channel_axis = lhs[1]
  operands = [x, follower.whole(w, origin)]
  return slide(follower, origin, operands, [zero_of(x)], axis, run, mode or "constant", out[2 + i])


def pool(follower: Any, origin: Origin, operands: Sequence[Any]) -> Value:
  """lax's pools and ours, and their derivatives in forward mode."""
  eqn, x = origin.eqn, values.walked_among(operands)[0]
  if windows := eqn.params.get("windows"):
    meaning = eqn.primitive.name.removeprefix("im2jax_window_"), eqn.params["reducer"]
  else:
    windows, meaning = lax_pooling.windows_of(x.aval.shape, eqn.params), lax_pooling.meaning_of(eqn)  # type: ignore[assignment]
  if not meaning or meaning[0] in ("scatter", "spread"):
    raise Unsupported
  axis, count = windows.axes[x.axis], 1 + (meaning[0] == "gather")
  is_index = count == 2 and not jnp.issubdtype(operands[0].aval.dtype, jnp.inexact)
  if is_index and axis.padded > axis.size:  # The padding could win a tie with a pixel.
    raise Unsupported

  def run(arrays: Sequence[Any], part: Axis) -> jax.Array:
    axes = (dataclasses.replace(a, size=n) for a, n in zip(windows.axes, x.shape(0), strict=True))
    part = dataclasses.replace(part, size=part.size * x.outer)
    local = Windows(replaced([*axes], x.axis, part))
    changed = dict(windows=local) if "windows" in eqn.params else lax_pooling.params_of(local)
    return origin.bind(arrays, **changed)[0]

  def of_statistic(image: jax.Array, *rest: jax.Array) -> jax.Array:
    reduce = getattr(jnp, meaning[1])
    return run([reduce(image, x.axis, keepdims=True).astype(image.dtype), *rest], Axis(1, 1))

  if count == x.outer == 1 and axis == Axis(x.length, x.length, axis.stride):
    return follower.expand(origin, of_statistic, operands)[0]
  images = [follower.along(v, x, origin) for v in operands[:count]]
  identity = np.array(
    lax_pooling.identity_of(meaning[1], images[-1].aval.dtype), images[-1].aval.dtype
  )
  fills = [*map(zero_of, images[:-1]), given(identity)]
  return slide(follower, origin, [*images, *operands[count:]], fills, axis, run)


def filter(follower: Any, origin: Origin, operands: Sequence[Any]) -> Walked:
  x, (*labels, pixels) = values.walked_among(operands)[0], origin.eqn.params["labels"]
  label = labels[operands.index(x)][x.axis]
  if not label or not (found := filtering.along_axis(origin.eqn.params["program"], label)):
    raise Unsupported
  program, (low, high), mode, fill_places = found
  inputs, fills = [], []
  for i, (value, axes) in enumerate(zip(operands, labels, strict=True)):
    if label not in axes:
      inputs.append(follower.whole(value, origin))
      continue
    inputs.append(follower.along(value, x, origin, axes.index(label)))
    fill = operands[fill_places[i]] if i in fill_places else zero_of(value)
    if (low or high) and (fill.aval.ndim or fill.aval.dtype != value.aval.dtype):
      if mode == "constant":
        raise Unsupported
      fill = zero_of(value)
    fills.append(fill)

  def run(arrays: Sequence[Any], part: Axis) -> jax.Array:
    shape = replaced(origin.eqn.params["shape"], pixels.index(label), part.output * x.outer)
    return origin.bind(arrays, program=program, shape=shape)[0]

  axis = Axis(x.length, 1 + low + high, low=low, high=high)
  return slide(follower, origin, inputs, fills, axis, run, mode, pixels.index(label))


def resize(follower: Any, origin: Origin, operands: Sequence[Any]) -> Value:
  """A whole factor has the same weights everywhere, but at the edges, where they are normalised."""
  (x,), resizing = operands, origin.eqn.params["resizing"]
  up, down = Fraction(resizing.output, resizing.size).as_integer_ratio()
  if min(up, down) != 1 or resizing.aligns_corners or resizing.is_transposed:
    raise Unsupported
  name = resizing.method.name
  if name == "NEAREST":
    if not (follower.is_endless or resizing.picks_evenly):
      raise Unsupported

    def picked(image: jax.Array) -> jax.Array:
      return jnp.repeat(lax.slice_in_dim(image, down // 2, None, down, x.axis), up, x.axis)

    return follower.expand(origin, picked, operands)[0]
  halo = resizing.radius * (down if resizing.antialias or name == "AREA" else 1)
  margin = ceil_div(halo, down)  # In steps of `down` pixels, each of which gives `up` outputs.

  def run(arrays: Sequence[Any], part: Axis) -> jax.Array:
    local = dataclasses.replace(resizing, size=part.size, output=part.size // down * up)
    sums, weights = (
      lax.slice_in_dim(
        resize_p.bind(v, resizing=local, at=x.axis), margin * up, -margin * up or None, axis=x.axis
      )
      for v in arrays
    )
    return (sums / weights).reshape(*x.shape(0)[: x.axis], -1, up, *x.shape(0)[x.axis + 1 :])

  shape = replaced([1] * x.aval.ndim, x.axis, x.length)
  (ones,) = follower.expand(origin, lambda: jnp.ones(shape, jnp.finfo(x.aval.dtype).dtype), [])
  inputs = [x, follower.along(ones, x, origin)]
  axis = Axis(x.length, (1 + 2 * margin) * down, down, 1, margin * down, margin * down)
  mode = "edge" if name == "CUBIC_PYTORCH" and not resizing.antialias else "constant"
  y = slide(follower, origin, inputs, [*map(zero_of, inputs)], axis, run, mode)
  before, after = x.aval.shape[: x.axis], x.aval.shape[x.axis + 1 :]
  spec = x.aval.sharding.spec
  sharding = x.aval.sharding.update(spec=jax.P(*spec[: x.axis], None, *spec[x.axis :]))
  y.aval = x.aval.update(shape=(*before, axis.output, up, *after), sharding=sharding)
  return follower.expand(origin, lambda y: lax.collapse(y, x.axis, x.axis + 2), [y])[0]


def zero_of(value: Value) -> Whole:
  return given(np.zeros((), value.aval.dtype))
