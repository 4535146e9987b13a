"""`distance_transform_edt`: the exact Euclidean distance transform, one axis after another."""

from collections.abc import Callable, Sequence
import functools
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

from im2jax._src.ndimage.arguments import FilterCall, Values, documented
from im2jax._src.windows import blocks, loops
from im2jax._src.windows.gathers import check_count
from im2jax._src.windows.loops import fit

# Shifts are tried this many at a time. Beyond `_MAX_SHIFT`, the lower envelope is cheaper.
_SHIFTS_PER_STEP, _MAX_SHIFT = 8, 160
_SLAB_PIXELS = 2**22


@documented(
  sampling="the distance between neighbouring pixels, on all axes or on each. By default 1.",
  return_distances="whether to return the distances.",
  return_indices="whether to return the index of each pixel's nearest zero, in an array of shape "
  "`(input.ndim, *input.shape)`. Of several equally near zeros, any may be chosen.",
  distances="must be None, since JAX cannot write into an array.",
  indices="must be None, like `distances`.",
)
def distance_transform_edt(
  input: Values,
  sampling: ArrayLike | Sequence[float] | None = None,
  return_distances: bool = True,
  return_indices: bool = False,
  distances: None = None,
  indices: None = None,
) -> Any:
  """The exact Euclidean distance from each pixel to the nearest zero.

  >>> im2jax.ndimage.distance_transform_edt(jnp.array([1, 1, 0, 1]))
  Array([2., 1., 0., 1.], dtype=float32)

  As in SciPy, an array without a zero is treated as having one at index `(-1, 0, ..., 0)`.
  """
  call = FilterCall("distance_transform_edt")
  x = jnp.atleast_1d(call.marks("input", input))
  if distances is not None or indices is not None:
    raise call.type_error("JAX cannot write into distances or indices. Use the result.")
  call.check_shape_is_known(x)
  check_count("pixels", x.size)
  check_count("pixels on an axis, counted three times,", 3 * max(x.shape))
  wanted = (
    call.flag("return_distances", return_distances),
    call.flag("return_indices", return_indices),
  )
  if not any(wanted):
    raise call.value_error("at least one of return_distances and return_indices must be True.")
  given = call.each(
    "sampling", 1 if sampling is None else call.static("sampling", sampling), x.shape
  )
  spacing = abs(np.array([call.finite("sampling", step) for step in given], float))
  if not spacing.all():
    raise call.value_error(f"sampling must not be 0, got {sampling!r}.")
  # Squares of very small or large units would leave the range of float32.
  unit = 2.0 ** np.frexp(spacing.min())[1]
  results = _transform(x, jnp.asarray(spacing / unit), jnp.array([unit, 1 / unit]), wanted[1])
  return results if all(wanted) else results[wanted[1]]


@functools.partial(jax.jit, static_argnums=3)
def _transform(x: jax.Array, spacing: jax.Array, units: jax.Array, has_indices: bool) -> Any:
  def compute(x: jax.Array, spacing: jax.Array) -> tuple[jax.Array, jax.Array]:
    offsets = jnp.indices(x.shape, np.int32, sparse=True)
    steps = [(n + int(i == 0)).astype(spacing.dtype) * spacing[i] for i, n in enumerate(offsets)]
    squares = functools.reduce(jnp.add, map(jnp.square, steps))
    indices = jnp.zeros((x.ndim, *x.shape), np.int32).at[0].set(-1)
    if not x.size:
      return squares, indices
    found = _nearest_zeros(x, spacing) if has_indices else (_squared_distances(x, spacing), indices)
    has_zero = found[0][(0,) * x.ndim] < np.inf
    return jnp.where(has_zero, found[0], squares), jnp.where(has_zero, found[1], indices)

  if axes := (sharding := jax.typeof(x).sharding).mesh.explicit_axes:
    specs = sharding, sharding.update(spec=jax.P(None, *sharding.spec))
    compute = jax.sharding.auto_axes(compute, axes=axes, out_sharding=specs)
  (squares, indices), (unit, per_unit) = compute(x, spacing), units
  distances = jnp.sqrt(squares) * unit
  whole = jnp.round(distances)  # A GPU's root is approximate, even that of a square.
  distances = jnp.where(((whole * per_unit) ** 2 == squares) & (whole > 0), whole, distances)
  return distances, indices if has_indices else None


def _squared_distances(x: jax.Array, spacing: jax.Array) -> jax.Array:
  """The squared distance from each pixel to the nearest False one, or infinity if there is none."""
  first, *others = _longest_first(x.shape)
  squares = _in_slabs(lambda *v: _to_nearest_zero(*v)[0], x, first, spacing[first])
  for axis in others:
    squares = _in_slabs(_by_shifts, squares, axis, spacing[axis])
  return squares


def _nearest_zeros(x: jax.Array, spacing: jax.Array) -> tuple[jax.Array, jax.Array]:
  """The squared distance to the nearest False pixel, and the index of that pixel on each axis."""
  first, *others = _longest_first(x.shape)
  squares, sources = _to_nearest_zero(x, first, spacing[first])
  indices = {first: sources}
  for axis in others:
    squares, sources = _nearest_along(squares, axis, spacing[axis])
    indices = {i: _along(index, sources, axis) for i, index in indices.items()} | {axis: sources}
  return squares, jnp.stack([indices[axis] for axis in range(x.ndim)])


def _longest_first(shape: Sequence[int]) -> list[int]:
  return sorted(range(len(shape)), key=lambda axis: -shape[axis])


def _in_slabs(
  along_axis: Callable[..., jax.Array], x: jax.Array, axis: int, spacing: jax.Array
) -> jax.Array:
  """`along_axis(x, axis, spacing)` for some lines at a time, so that its temporaries stay small."""
  across = next((i for i, size in enumerate(x.shape) if i != axis and size > 1), axis)
  if across == axis:
    return along_axis(x, axis, spacing)
  (tile,) = fit([size := x.shape[across]], _SLAB_PIXELS * size // x.size)
  return loops.concatenate_tiles(
    lambda span: along_axis(span.of(x, across), axis, spacing), size, tile, across, x
  )


def _along(x: jax.Array, index: jax.Array, axis: int) -> jax.Array:
  return jnp.take_along_axis(x, index, axis, mode="promise_in_bounds", wrap_negative_indices=False)


def _to_nearest_zero(x: jax.Array, axis: int, spacing: jax.Array) -> tuple[jax.Array, jax.Array]:
  places, far = lax.broadcasted_iota(np.int32, x.shape, axis), 2 * x.shape[axis]
  before = loops.running_max(jnp.where(x, -far, places), axis)
  after = -loops.running_max(jnp.where(x, -far, -places), axis, reverse=True)
  steps = jnp.minimum(places - before, after - places)
  squares = jnp.where(steps < x.shape[axis], (steps.astype(spacing.dtype) * spacing) ** 2, np.inf)
  return squares, jnp.where(steps == places - before, before, after)


def _least(these: jax.Array, those: jax.Array) -> jax.Array:
  """The minimum of non-negative floats. Their bits sort in the same order, and compare faster."""
  bits = f"int{8 * these.dtype.itemsize}"
  return lax.min(these.view(bits), those.view(bits)).view(these.dtype)


def _by_shifts(squares: jax.Array, axis: int, spacing: jax.Array) -> jax.Array:
  """Tries growing shifts until none can lower a distance, which is quick if zeros are near."""
  size = squares.shape[axis]
  limit = min(size, _MAX_SHIFT)
  margin = limit + _SHIFTS_PER_STEP
  sides = [(margin, margin) if i == axis else (0, 0) for i in range(squares.ndim)]
  padded = jnp.pad(squares, sides, constant_values=np.inf)

  def cost(shift: jax.Array) -> jax.Array:
    return (shift.astype(spacing.dtype) * spacing) ** 2

  def may_win(shift: jax.Array, best: jax.Array) -> jax.Array:
    return (shift < size) & jnp.any(best > cost(shift))

  def try_more(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    shifts, best = [state[0] + k for k in range(_SHIFTS_PER_STEP)], state[1]
    views = [[loops.Span(margin + n, size).of(padded, axis) for n in (-d, d)] for d in shifts]
    terms = [_least(*pair) + cost(shift) for pair, shift in zip(views, shifts, strict=True)]
    return shifts[-1] + 1, blocks.total([best, *terms], _least)

  shift, best = lax.while_loop(
    lambda state: (state[0] <= limit) & may_win(*state), try_more, (jnp.int32(1), squares)
  )
  if limit == size:
    return best
  return lax.cond(
    may_win(shift, best), lambda: _nearest_along(squares, axis, spacing)[0], lambda: best
  )


def _nearest_along(
  squares: jax.Array, axis: int, spacing: jax.Array
) -> tuple[jax.Array, jax.Array]:
  """The least of `squares` plus the squared shift along `axis`, and the index that it is from."""
  sources = lax.platform_dependent(
    squares,
    spacing,
    cpu=functools.partial(_by_envelope, axis),
    default=functools.partial(_by_all_shifts, axis),
  )
  shifts = sources - lax.broadcasted_iota(np.int32, squares.shape, axis)
  return _along(squares, sources, axis) + (shifts.astype(squares.dtype) * spacing) ** 2, sources


def _by_all_shifts(axis: int, squares: jax.Array, spacing: jax.Array) -> jax.Array:
  """Tries every pixel of the line. That is more work, but an accelerator does it in one kernel."""
  shape = (*squares.shape[: axis + 1], *squares.shape[axis:])
  sources, places = (lax.broadcasted_iota(np.int32, shape, axis + i) for i in (0, 1))
  costs = ((sources - places).astype(squares.dtype) * spacing) ** 2
  return lax.argmin(jnp.expand_dims(squares, axis + 1) + costs, axis, np.int32)


def _by_envelope(axis: int, squares: jax.Array, spacing: jax.Array) -> jax.Array:
  """Meijster's method, whose cost does not depend on the distances.

  Each line keeps a stack of the parabolas in its lower envelope, with the position at which each
  becomes the lowest. In each step a line either pops a parabola or advances by one pixel.
  """
  heights = jnp.moveaxis(squares, axis, -1)
  size, flat = heights.shape[-1], heights.ravel()
  lines = lax.full_like(flat, 0, np.int32, [flat.size // size]) + jnp.arange(
    0, flat.size, size, np.int32
  )
  read = functools.partial(jnp.take, mode="clip")

  def step(state: Any) -> Any:
    pixel, depth, stack = state
    top, top_start = read(stack, lines + depth - 1, 0).T
    height, gap = read(flat, lines + pixel), (pixel - top).astype(flat.dtype)
    crossing = gap / 2 + (height - read(flat, lines + top)) / (2 * spacing**2 * gap)
    start = jnp.where(
      depth > 0, top + 1 + jnp.floor(crossing.clip(-size, size)).astype(np.int32), 0
    )
    is_parabola = (pixel < size) & (height < np.inf)
    pops = is_parabola & (depth > 0) & (start <= top_start)
    pushes = is_parabola & ~pops & (start < size)
    slots = jnp.where(pushes, lines + depth, flat.size)
    stack = stack.at[slots].set(jnp.stack([pixel, start], 1), mode="drop")
    return (
      pixel + (~pops).astype(np.int32),
      depth + pushes.astype(np.int32) - pops.astype(np.int32),
      stack,
    )

  empty = 0 * lines, 0 * lines, lax.full_like(lines, 0, shape=(flat.size, 2))
  _, depth, stack = lax.while_loop(lambda state: jnp.any(state[0] < size), step, empty)
  pixels, starts = stack.T.reshape(2, -1, size)
  places = lax.broadcasted_iota(np.int32, pixels.shape, 1)
  slots = jnp.where(places < depth[:, None], lines[:, None] + starts, flat.size)
  marks = jnp.zeros_like(flat, np.int32).at[slots].set(pixels, mode="drop").reshape(heights.shape)
  return loops.running_max(jnp.moveaxis(marks, -1, axis), axis)
