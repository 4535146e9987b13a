"""The B-spline through an image's pixels: its coefficients, and its values by SciPy's modes."""

from collections.abc import Sequence
import dataclasses
import functools
import math
from typing import Any, Self

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src import boundaries
from im2jax._src.ndimage import sums
from im2jax._src.ndimage.arguments import FilterCall, Mode, Output, Values, documented
from im2jax._src.ndimage.dtypes import clipped, convert, float_type, keeps_digits
from im2jax._src.ndimage.filtering import Footprint
from im2jax._src.sampling import sample
from im2jax._src.sampling.positions import Interpolation, Position
from im2jax._src.sampling.resize import gather_and_weigh
from im2jax._src.windows.dtypes import is_integer, library_of
from im2jax._src.windows.geometry import Axis

_documented = documented(
  order="the spline's degree, up to 5.",
  output="the result's type. It cannot be an array.",
  mode="the mode that the later interpolation will use.",
)

# For two modes SciPy has no exact spline, and adds this many pixels on each side before it filters.
_MARGIN = 12
# The most pixels by which a position may be off and still count as rounded, on any axis.
_MAX_SLACK = 2.0**-8
# The most by which the prefilter and the weights round a value of 1, in units of epsilon.
_ROUNDINGS = 256


@keeps_digits
@_documented
def spline_filter1d(
  input: Values, order: int = 3, axis: int = -1, output: Output = np.float64, mode: Mode = "mirror"
) -> jax.Array:
  """The coefficients of the B-spline that interpolates `input` along one axis."""
  call = FilterCall("spline_filter1d")
  x = call.values("input", input)
  return _filtered(call, x, order_of(call, order, 0), call.axes(axis, x, "axis"), output, mode)


@keeps_digits
@_documented
def spline_filter(
  input: Values, order: int = 3, output: Output = np.float64, mode: Mode = "mirror"
) -> jax.Array:
  """The coefficients of the B-spline that interpolates `input`, for use with `prefilter=False`."""
  call = FilterCall("spline_filter")
  x = call.values("input", input)
  return _filtered(call, x, order_of(call, order, 2), range(x.ndim), output, mode)


def order_of(call: FilterCall, order: Any, least: int) -> int:
  if not least <= (order := call.integer("order", order)) <= 5:
    raise call.value_error(
      f"spline order not supported: it must be from {least} to 5, got {order}."
    )
  return order


def coefficients(x: jax.Array, order: int, axis: int, mode: str, dtype: np.dtype) -> jax.Array:
  """The spline's coefficients along `axis`.

  The response of SciPy's recursive filter decays so fast that a short filter matches it to within
  rounding.
  """
  if order < 2 or x.shape[axis] < 2 or not x.size:
    return convert(x, dtype)
  w = _weights(order, float(jnp.finfo(float_type(x.dtype, dtype)).eps))
  sides = tuple((len(w) // 2,) * 2 if i == axis else (0, 0) for i in range(x.ndim))
  symmetric = dict.fromkeys(("reflect", "grid-mirror", "nearest"), "symmetric")
  boundary = (symmetric | {"grid-wrap": "wrap"}).get(mode, "reflect")
  return sums.correlate(x, w, 0, Footprint(sides, boundary), dtype, ())


def _filtered(call: FilterCall, x: jax.Array, order: int, axes: Any, output: Any, mode: Any) -> Any:
  dtype = call.result_type(output, x, jnp.iscomplexobj(x))
  call.mode(mode)
  call.check_shape_is_known(x)
  for axis in axes:
    x = coefficients(x, order, axis, mode, dtype)
  return convert(x, dtype)


@functools.cache
def _weights(order: int, eps: float) -> np.ndarray:
  """The inverse of the filter that evaluates a spline at the pixels."""
  at_pixels = np.trim_zeros(np.array(Interpolation(order, "edge").weights(0.5 * (1 - order % 2))))
  slowest = max(abs(pole) for pole in np.roots(at_pixels) if abs(pole) < 1)
  radius, length = math.ceil(math.log(eps / 4, slowest)), 256
  response = np.fft.irfft(1 / abs(np.fft.rfft(at_pixels, length)))
  w = response[abs(np.arange(-radius, radius + 1))]
  return w / w.sum()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Spline:
  """An image, and SciPy's arguments that say how to interpolate it.

  A position that is less than `slack` past the outer pixels' centres counts as on them.
  """

  x: jax.Array
  cval: jax.Array
  order: int = dataclasses.field(metadata=dict(static=True))
  mode: str = dataclasses.field(metadata=dict(static=True))
  how: Interpolation = dataclasses.field(metadata=dict(static=True))
  is_filtered: bool = dataclasses.field(metadata=dict(static=True))
  dtype: np.dtype = dataclasses.field(metadata=dict(static=True))
  slack: Any = 0.0

  @classmethod
  def of(
    cls, call: FilterCall, input: Any, output: Any, order: Any, mode: Any, cval: Any, prefilter: Any
  ) -> Self:
    x, order = call.values("input", input), order_of(call, order, 0)
    call.check_shape_is_known(x)
    if not x.ndim:
      raise call.value_error("input and output rank must be > 0.")
    dtype, boundary = call.result_type(output, x, jnp.iscomplexobj(x)), call.mode(mode)
    how = Interpolation(order, "reflect" if mode in ("constant", "wrap") else boundary)  # type: ignore[arg-type]
    # Order 0 only copies pixels, so integers skip the cast to float and stay exact.
    picks = order == 0 and is_integer(x.dtype) and dtype == x.dtype
    x, value = x if picks else x.astype(float_type(x.dtype, dtype)), call.scalar("cval", cval)
    if jnp.iscomplexobj(value) and not jnp.iscomplexobj(x):
      raise call.value_error("Cannot provide a complex-valued cval when the input is real.")
    is_filtered = call.flag("prefilter", prefilter) and order > 1
    return cls(x, _rounded(value, x.dtype), order, mode, how, is_filtered, dtype)

  def position(self, values: Any, axis: int) -> Position:
    size = self.x.shape[axis]
    period = {"constant": 0, "wrap": max(1, size - 1)}.get(self.mode, self.how.period(size))
    return Position.of(values, jnp.finfo(float_type(self.x.dtype, self.dtype)).dtype, period)

  def with_rounding(self, numbers: Any, pixels: Any) -> Self:
    """A copy with the `slack` for positions that come from `numbers`, and span this many pixels."""
    types = {getattr(leaf, "dtype", float) for leaf in jax.tree.leaves(numbers)}
    eps = max([0.0, *(float(jnp.finfo(t).eps) for t in types if jnp.issubdtype(t, jnp.floating))])
    return dataclasses.replace(self, slack=4 * eps * library_of(pixels).asarray(pixels, float))

  def check_result(self, call: FilterCall, argument: str, shape: Sequence[int]) -> None:
    if 0 not in shape and not self.x.size:
      raise call.value_error(f"input has no pixel to read (shape {self.x.shape}).")
    call.check_result(argument, shape, self.x)

  @jax.jit
  def at(self, positions: Sequence[Position]) -> jax.Array:
    """Interpolates the leading axes at `positions`, which broadcast. Other axes are kept."""
    rank, shape = len(positions), jnp.broadcast_shapes(*(p.whole.shape for p in positions))
    if 0 in (shape := (*shape, *self.x.shape[rank:])):
      return jnp.zeros(shape, self.dtype)
    x, folded, is_outside = self._prepared(positions)
    marked = [
      Position(whole, jnp.where(is_outside, np.nan, fraction)) for whole, fraction in folded
    ]
    marked = jax.tree.map(lambda v: jnp.broadcast_to(v, is_outside.shape)[None], marked)
    y = sample.sample(self.how, x.reshape(1, *x.shape[:rank], -1), marked, [self.cval] * 2)
    return _rounded(y.reshape(shape), self.dtype)

  @jax.jit
  def on_grid(self, positions: Sequence[Position]) -> jax.Array:
    """Interpolates on a grid given by a vector of positions for each axis, one axis at a time."""
    if 0 in (shape := tuple(len(p.whole) for p in positions)):
      return jnp.zeros(shape, self.dtype)
    axes, how = range(self.x.ndim), self.how
    spread = [
      jax.tree.map(lambda v, i=i: jnp.expand_dims(v, [*axes[:i], *axes[i + 1 :]]), p)
      for i, p in enumerate(positions)
    ]
    x, folded, is_outside = self._prepared(spread)
    for i in sorted(axes, key=lambda i: (shape[i] / x.shape[i], -i)):  # Shrinking axes first.
      starts, fractions = (v.ravel() for v in how.window(folded[i], x.shape[i]))
      taps = starts[None] + np.arange(how.taps, dtype=np.int32)[:, None]
      pixels, is_inside = how.pixel(taps, x.shape[i])
      if is_inside is not None:  # Outside taps read one appended pixel of `cval`.
        pixels, x = jnp.where(is_inside, pixels, x.shape[i]), self._padded(x, i, 0, 1)
      weights = jnp.stack(how.weights(jnp.nan_to_num(fractions))) if self.order else None
      x = gather_and_weigh(x, i, pixels.astype(np.uint32), weights)
    return _rounded(jnp.where(is_outside, self.cval, x), self.dtype)

  def _prepared(self, positions: Sequence[Position]) -> tuple[jax.Array, list[Position], Any]:
    """The coefficients, the positions in them, and where the result is `cval`."""
    x, folded, outside = self.x, [], []
    margin = _MARGIN * (self.is_filtered and self.mode in ("nearest", "grid-constant"))
    for i in range(len(positions)) if margin else ():
      x = self._padded(x, i, margin, margin)
    for i, position in enumerate(positions):
      x = coefficients(x, self.order, i, self.mode, x.dtype) if self.is_filtered else x
      size = self.x.shape[i]
      if self.mode in ("constant", "wrap"):  # Their values jump at the edge.
        position = position.onto_edges(size, jnp.minimum(self.slack, _MAX_SLACK))
      (whole, fraction), is_past = position, position.is_outside(size)
      outside.append(jnp.isnan(fraction) | (is_past & (self.mode == "constant")))
      if self.mode == "wrap":  # The first and the last pixel are one point.
        period = max(1, size - 1)
        phase = jnp.where(
          (whole < 0) & (whole % period == 0) & (fraction == 0), size - 1, whole % period
        )
        whole = jnp.where(is_past, phase, whole)
      position = Position(whole + margin, fraction)
      position = position if self.mode == "constant" else self.how.folded(position, size)
      if self.order == 1 and self.how.boundary == "reflect" and size > 1:
        # The last pixel ends the line before it. The mirror image after it has the opposite slope.
        is_last = (position.whole == size - 1) & (position.fraction == 0)
        whole, fraction = position.whole - is_last.astype(np.int32), position.fraction
        position = Position(whole, jnp.where(is_last, fraction + 1, fraction))
      folded.append(position)
    return x, folded, functools.reduce(jnp.logical_or, outside)

  def _padded(self, x: jax.Array, at: int, low: int, high: int) -> jax.Array:
    axis, mode = Axis(x.shape[at], 1, low=low, high=high), self.how.boundary
    return boundaries.pad(x, [at], [axis], [mode], self.cval if mode == "constant" else None)[0]


def _rounded(y: Any, dtype: np.dtype) -> jax.Array:
  """Casts to `dtype`. For integers SciPy's interpolation rounds and clips, unlike its filters."""
  if dtype == np.bool_:  # SciPy truncates to bools. A 1 must survive that, however it is rounded.
    return convert(y * (1 + _ROUNDINGS * float(jnp.finfo(y.dtype).eps)), dtype)
  if not is_integer(dtype):
    return convert(y, dtype)
  if isinstance(y, int) or is_integer(jnp.result_type(y)):
    return clipped(y, dtype) if np.ndim(y) == 0 else y.astype(dtype)
  return lax.round(jnp.asarray(y)).astype(dtype)  # XLA saturates.
