"""`resize`, the drop-in for `jax.image.resize`.

A linear primitive resizes one axis, `at`. Its transpose is the same pass, on another band.
"""

from collections.abc import Mapping, Sequence
import dataclasses
import functools
from typing import Any

import jax
from jax import lax
from jax.image import ResizeMethod
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

from im2jax._src.arguments.caller import Caller, check_precision, is_sequence
from im2jax._src.boundaries import shard_count
from im2jax._src.jax_compat import derivatives, experiments, primitives
from im2jax._src.sampling import resize_passes
from im2jax._src.sampling.bands import Resizing, band_of, jax_resize
from im2jax._src.sharding.blockwise import Blockwise, Device
from im2jax._src.sharding.halos import Cut, Shards
from im2jax._src.sharding.labels import Labels
from im2jax._src.target import Target
from im2jax._src.windows.dtypes import accumulator_of
from im2jax._src.windows.geometry import Axis
from im2jax._src.windows.loops import Span
from im2jax._src.windows.sizes import is_static

TABLE = Blockwise("im2jax_table_pass")


def resize(
  image: ArrayLike,
  shape: Sequence[int],
  method: str | ResizeMethod,
  antialias: bool = True,
  precision: lax.PrecisionLike = lax.Precision.HIGHEST,
  *,
  align_corners: bool = False,
) -> jax.Array:
  """`jax.image.resize`, in time that is linear in the number of pixels.

  >>> im2jax.resize(jnp.array([0.0, 4.0]), (4,), "linear")
  Array([0., 1., 3., 4.], dtype=float32)

  A NaN affects only the outputs whose windows contain it.

  Args:
    image: an array with any number of axes.
    shape: the result's shape, with a size for each axis of `image`.
    method: any of JAX's, such as `"nearest"`, `"linear"`, `"cubic"`, `"lanczos3"` or `"area"`.
    antialias: whether to widen the window where an axis shrinks.
    precision: checked as in JAX, but without effect: the result is always as precise as `HIGHEST`,
      since there is no matrix product.
    align_corners: whether the centres of the outer pixels stay in place, as in PyTorch.
  """
  caller = Caller("resize")
  x = caller.array("image", image)
  if not is_sequence(shape) or len(shape) != x.ndim:
    raise caller.value_error(
      f"shape must have a size for each axis of image, which has shape {x.shape}, got {shape!r}."
    )
  shape = tuple(caller.integer("shape", size, 0, whole=shape) for size in shape)
  caller.check_result("shape", shape, x, has_tables=False)
  if not isinstance(method, str | ResizeMethod):
    raise caller.type_error(f'method must be a name such as "linear", got {method!r}.')
  try:
    method = ResizeMethod.from_string(method) if isinstance(method, str) else method
  except ValueError as error:
    raise caller.value_error(f"{error}. The methods are those of jax.image.resize.") from None
  check_precision(caller, precision)
  is_aligned = caller.flag("align_corners", align_corners)
  if is_aligned and method in (ResizeMethod.NEAREST, ResizeMethod.AREA):
    raise caller.value_error(f"align_corners needs a method that interpolates, got {method.name}.")
  if is_aligned and not all(m == n or is_static(m, n) for m, n in zip(x.shape, shape, strict=True)):
    raise caller.value_error(f"align_corners needs known sizes, got {x.shape} and {shape}.")
  antialias = antialias is not None and caller.flag("antialias", antialias)
  return _resize(x, shape, method, antialias, is_aligned)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _resize(
  x: jax.Array, shape: Sequence[Any], method: ResizeMethod, antialias: bool, is_aligned: bool
) -> jax.Array:
  if is_aligned and 0 not in x.shape:  # An axis resized to 1 keeps its first pixel.
    x = x[tuple(slice(1) if size == 1 else slice(None) for size in shape)]
  changed = [i for i in range(x.ndim) if x.shape[i] != shape[i]]
  is_known = is_static(*(size for i in changed for size in (x.shape[i], shape[i])))
  by_jax = functools.partial(jax_resize, shape=shape, method=method, antialias=antialias)
  if 0 in shape:  # JAX would first build the weights of the other axes.
    return jnp.zeros(shape, jax.eval_shape(by_jax, x).dtype)
  if not (changed and is_known) or 0 in x.shape:
    return by_jax(x)
  dtype = x.dtype
  if method != ResizeMethod.NEAREST:
    dtype = jax.eval_shape(lambda x: jax_resize(x, x.shape, method), x).dtype
  if jnp.issubdtype(dtype, jnp.inexact):
    x = x.astype(accumulator_of(dtype))
  return along_axes(x, shape, Resizing(0, 0, method, antialias, False, is_aligned)).astype(dtype)


def along_axes(x: jax.Array, shape: Sequence[int], like: Resizing) -> jax.Array:
  """Resizes `x` to `shape` one axis at a time, with the method and settings of `like`."""
  # An inner axis costs more for each element than an outer one, so it gets the smaller array.
  changed = [i for i in range(x.ndim) if x.shape[i] != shape[i]]
  shrinking = [i for i in changed if shape[i] < x.shape[i]]
  for i in (*shrinking, *(i for i in reversed(changed) if i not in shrinking)):
    aligns = like.aligns_corners and x.shape[i] > 1
    resizing = dataclasses.replace(like, size=x.shape[i], output=shape[i], aligns_corners=aligns)
    x = resize_p.bind(x, resizing=resizing, at=i)
  return x


def gather_and_weigh(x: jax.Array, at: int, sources: Any, weights: Any = None) -> jax.Array:
  """Runs `weighted_gathers` with tables that may be traced. Axis `at` is never sharded."""
  labels = tuple("" if i == at else str(i) for i in range(x.ndim))
  tables = [sources] if weights is None else [sources, weights]
  result = jax.ShapeDtypeStruct((*x.shape[:at], sources.shape[1], *x.shape[at + 1 :]), x.dtype)
  program = _TablePass(at, tuple(len(sources) if i == at else 1 for i in range(x.ndim)))
  return TABLE(program, [x, *tables], (labels, *[("", "")] * len(tables), labels), result)


@dataclasses.dataclass(frozen=True)
class _TablePass:
  at: int
  window: tuple[int, ...]

  def run(self, device: Device, /, *operands: jax.Array) -> jax.Array:
    return resize_passes.weighted_gathers(device.target, operands[0], self.at, *operands[1:])


def _result_type(x: Any, *, resizing: Resizing, at: int) -> Any:
  shape, spec = [*x.shape], [*x.sharding.spec]
  shape[at] = resizing.rows
  spec[at] = None if shape[at] % shard_count(x, at) else spec[at]
  return x.update(shape=tuple(shape), sharding=x.sharding.update(spec=jax.P(*spec)))


def _expand(target: Target, x: jax.Array, *, resizing: Resizing, at: int) -> jax.Array:
  if resizing.fits_table:
    return resize_passes.by_table(target, resizing, x, at, *band_of(resizing))
  if resizing.method == ResizeMethod.NEAREST:
    return resize_passes.by_jax(resizing, x, at)
  return resize_passes.in_tiles(target, resizing, x, at, Span(0, resizing.rows))


def _label(target: Target, x: Any, *, resizing: Resizing, at: int) -> Labels | None:
  if resizing.method == ResizeMethod.NEAREST and not resizing.fits_table:
    return None
  local = Target(target.platform)

  def run(shards: Mapping[str, Shards], x: jax.Array) -> jax.Array:
    if not (spread := shards.get(str(at))):
      return _expand(local, x, resizing=resizing, at=at)

    def fetched(starts: np.ndarray, ends: np.ndarray) -> jax.Array:
      axes = [Axis(int((ends - starts).max()), 1)]
      return Cut(spread, resizing.sources, starts.tolist(), axes).fetch(x, at)

    if not resizing.fits_table:
      count = spread.block(resizing.rows)
      rows = count * np.arange(spread.count)
      starts, lasts = (resizing.first_source(r) for r in (rows, rows + count - 1))
      span, start = Span(spread.own(rows.tolist()), count), spread.own(starts.tolist())
      return resize_passes.in_tiles(
        local, resizing, fetched(starts, lasts + resizing.taps), at, span, start
      )
    extra = -resizing.rows % spread.count
    sources, weights = (
      np.stack(np.split(np.pad(table, [(0, 0), (0, extra)], "edge"), spread.count, 1))
      for table in band_of(resizing)
    )
    starts, own = sources.min((1, 2)), lax.axis_index(spread.names)
    tables = (jnp.asarray(table)[own] for table in (sources - starts[:, None, None], weights))
    return resize_passes.by_table(
      local, resizing, fetched(starts, sources.max((1, 2)) + 1), at, *tables
    )

  return Labels.one_to_one(x.shape, 2, run)


def _batch(
  operands: Sequence[jax.Array], axes: Sequence[int], *, resizing: Resizing, at: int
) -> jax.Array:
  return resize_p.bind(jnp.moveaxis(operands[0], axes[0], 0), resizing=resizing, at=at + 1)


def _transpose(cotangent: jax.Array, _: Any, *, resizing: Resizing, at: int) -> jax.Array:
  return resize_p.bind(cotangent, resizing=resizing.transposed(), at=at)


resize_p = primitives.define("im2jax_resize", _result_type, _expand, _batch, _label)
derivatives.define_linear(resize_p, _transpose)
experiments.treat_as_linear(resize_p)
experiments.treat_as_copy(resize_p)
