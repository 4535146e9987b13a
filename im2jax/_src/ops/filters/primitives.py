"""The primitive behind every filter that does not run as a convolution."""

from collections.abc import Callable
import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from im2jax._src.ops import boundaries
from im2jax._src.ops.blockwise.primitives import Blockwise
from im2jax._src.ops.blockwise.programs import Device
from im2jax._src.ops.family import Context
from im2jax._src.ops.filters.footprint import Footprint, Views
from im2jax._src.windows import halos, loops
from im2jax._src.windows.budget import fit
from im2jax._src.windows.geometry import Axis
from im2jax._src.windows.halos import Cut
from im2jax._src.windows.loops import Span
from im2jax._src.windows.sizes import surely_above

FILTER = Blockwise("im2jax_filter")

# A larger image is filtered in strips, so that intermediate results stay in cache.
_MAX_WHOLE_BYTES, _STRIP_BYTES = 2**24, 2**22


@dataclasses.dataclass(frozen=True)
class Core:
  """A filter's arithmetic: `run(views, footprint, *settings, *arrays)`.

  `operation` and `schedule` are the names that `explain` shows. `run` must not be a closure, since
  JAX's persistent cache knows it only by its name.
  """

  operation: str
  schedule: str
  run: Callable[..., jax.Array]
  settings: tuple[Any, ...] = ()

  def __repr__(self) -> str:
    return f"{self.run.__module__}.{self.run.__qualname__}{self.settings}"


def apply(
  core: Core,
  footprint: Footprint,
  x: Any,
  fill: Any,
  *arrays: Any,
  dtype: Any = None,
  follows_fast_math: bool = False,
  has_effects: bool = False,
) -> jax.Array:
  """Pads `x`, with `fill` if the mode is constant, and runs the core. Its result has `dtype`.

  `x` may be a tuple of images of one shape. Then `fill` and the core's views are tuples too.
  """
  operands, tree = jax.tree.flatten((x, fill, arrays))
  image, images = operands[0], len(jax.tree.leaves(x))
  pixels, others = tuple(map(str, range(image.ndim))), operands[images:]
  return FILTER(
    Filter(core, footprint, image.shape, tree),
    operands,
    labels=(*[pixels] * images, *(("",) * jnp.ndim(operand) for operand in others), pixels),
    result=jax.ShapeDtypeStruct(image.shape, image.dtype if dtype is None else dtype),
    context=Context(follows_fast_math=follows_fast_math),
    has_effects=has_effects,
  )


@dataclasses.dataclass(frozen=True)
class Filter:
  """A filter's `Program`. Its operands are the leaves of `(images, fills, the core's arrays)`."""

  core: Core
  footprint: Footprint
  sizes: tuple[int, ...]
  tree: Any

  def run(self, device: Device, /, *operands: jax.Array) -> jax.Array:
    images, fills, arrays = jax.tree.unflatten(self.tree, operands)
    first, shape, mode = operands[0], operands[0].shape, self.footprint.mode
    axes, shards = self.footprint.axes(self.sizes), device.shards
    cuts = {
      i: Cut.of_outputs(a, shards[str(i)], mode) for i, a in enumerate(axes) if str(i) in shards
    }

    def views_of(rows: Span, x: jax.Array, fill: jax.Array) -> Views:
      done = {*cuts}
      if rows.size != shape[0]:
        x, done = _rows_of(x, fill, axes[0], mode, rows), {0}
      rest = [i for i in range(x.ndim) if i not in done]
      value = fill if mode == "constant" else None
      x, _ = boundaries.pad(x, rest, [axes[i] for i in rest], [mode] * len(rest), value)
      padded = halos.fetch(x, cuts, fill)
      return Views(padded, (rows.size, *shape[1:]), device.target, device.options.fast_math)

    def strip(rows: Span) -> jax.Array:
      views = jax.tree.map(functools.partial(views_of, rows), images, fills)
      return self.core.run(views, self.footprint, *self.core.settings, *arrays)

    rows = shape[0]
    # The transpose of the loop would add up a whole image for each strip.
    may_loop = device.target.takes_fusion_hints and device.target.is_compiling and not cuts
    if may_loop and surely_above(first.size * first.dtype.itemsize, _MAX_WHOLE_BYTES):
      room = _STRIP_BYTES // (math.prod(shape[1:]) * first.dtype.itemsize)
      (rows,) = fit([rows], max(room, 4 * axes[0].window))
    return loops.concatenate_tiles(strip, shape[0], rows, 0, first)


def _rows_of(x: jax.Array, fill: jax.Array, axis: Axis, mode: str, rows: Span) -> jax.Array:
  """The rows of the padded image that these `rows` of the result read."""
  positions = Span(rows.start, rows.size + axis.window - 1).indices().astype(np.int32) - axis.low
  taken = jnp.take(x, halos.copied_pixel(positions, axis.size, mode), 0, mode="clip")
  is_inside = jnp.expand_dims((positions >= 0) & (positions < axis.size), range(1, x.ndim))
  return jnp.where(is_inside, taken, fill) if mode == "constant" else taken
