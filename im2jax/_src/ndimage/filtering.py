"""The primitive behind every filter that does not run as a convolution.

It pads the image, and gives a `Core` the shifted views of that, for fused passes over them.
"""

from collections.abc import Callable, Sequence
import dataclasses
import functools
import math
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src import boundaries
from im2jax._src.family import Context
from im2jax._src.jax_compat import fusion
from im2jax._src.sharding import halos
from im2jax._src.sharding.blockwise import Blockwise, Device, Tangent, Transposed
from im2jax._src.sharding.halos import Cut
from im2jax._src.target import Target
from im2jax._src.windows import blocks, loops
from im2jax._src.windows.geometry import Axis
from im2jax._src.windows.loops import Span, fit
from im2jax._src.windows.sizes import surely_above

Tap = tuple[int, ...]

FILTER = Blockwise("im2jax_filter")

# A larger image is filtered in strips, so that intermediate results stay in cache.
_MAX_WHOLE_BYTES, _STRIP_BYTES = 2**24, 2**22

_REDUCTIONS: dict[Any, Any] = {jnp.add: jnp.sum, lax.min: jnp.min, lax.max: jnp.max}


@dataclasses.dataclass(frozen=True)
class Footprint:
  """The taps that a filter reads, and how the image is padded for them.

  Attributes:
    sides: the padding before and after each axis of the image, which together span the window.
    mode: what the padding holds, as in `jnp.pad`.
    mask: for each position of the window, in row-major order, whether it is read. None for all.
  """

  sides: tuple[tuple[int, int], ...]
  mode: str
  mask: bytes | None = None

  @property
  def window(self) -> tuple[int, ...]:
    return tuple(1 + low + high for low, high in self.sides)

  @functools.cached_property
  def taps(self) -> tuple[Tap, ...]:
    """The positions that are read."""
    if self.mask is None:
      return tuple(np.ndindex(self.window))
    return tuple(
      map(tuple, np.argwhere(np.frombuffer(self.mask, bool).reshape(self.window)).tolist())
    )

  def axes(self, shape: Sequence[int]) -> list[Axis]:
    return [
      Axis(size, taps, 1, 1, *sides)
      for size, taps, sides in zip(shape, self.window, self.sides, strict=True)
    ]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Views:
  """A padded image. The view of a tap holds what that tap reads for each pixel of `shape`."""

  padded: jax.Array
  shape: tuple[int, ...] = dataclasses.field(metadata=dict(static=True))
  target: Target = dataclasses.field(metadata=dict(static=True))
  fast_math: bool = dataclasses.field(default=False, metadata=dict(static=True))

  def with_values(self, padded: jax.Array) -> "Views":
    return dataclasses.replace(self, padded=padded)

  def at(self, corner: Any) -> jax.Array:
    """The view of one tap, which may be traced."""
    return lax.dynamic_slice(self.padded, [*corner], self.shape)

  def fuse(
    self, taps: Sequence[Tap], combine: Callable[..., jax.Array], beside: "Reads | None" = None
  ) -> jax.Array:
    """Computes `combine(views of taps)` in one elementwise pass. `beside` adds a second list."""
    reads = self._staggered(taps, beside)
    # Only the innermost axis is vectorised, so merge the last filtered axis with those after it.
    sizes = [*enumerate(zip(self.shape, reads[0][0].padded.shape, strict=True))]
    last = max((i for i, (size, padded) in sizes if size != padded), default=len(sizes) - 1)
    inner = math.prod(self.shape[last + 1 :])
    shape = (*self.shape[:last], self.shape[last] * inner)
    merged = [(lax.collapse(views.padded, last), taps) for views, taps in reads]

    def view(image: jax.Array, tap: Tap) -> jax.Array:
      starts = (*tap[:last], tap[last] * inner)
      return lax.slice(image, starts, [a + b for a, b in zip(starts, shape, strict=True)])

    def compute() -> jax.Array:
      return combine(*([view(image, tap) for tap in taps] for image, taps in merged))

    return fusion.unfused(compute, self.target).reshape(self.shape)

  def reduce(
    self,
    taps: Sequence[Tap],
    combine: Callable[[jax.Array, jax.Array], jax.Array],
    term: Callable[..., jax.Array] = lambda view, _: view,
    *arrays: jax.Array,
    beside: "Reads | None" = None,
  ) -> jax.Array:
    """Reduces `term(view, tap index, *arrays)` over the taps. `arrays` have the result's shape.

    With `beside`, `term` gets a second view after the first: that of the same tap index there.
    """

    def combined(first: Any, *views: Sequence[jax.Array]) -> jax.Array:
      others = [array.reshape(views[0][0].shape) for array in arrays]
      terms = [term(*row, first + k, *others) for k, row in enumerate(zip(*views, strict=True))]
      return blocks.total(fusion.on_all_cores(terms, self.target), combine)

    if len(taps) <= blocks.MAX_UNROLLED:
      return self.fuse(taps, functools.partial(combined, 0), beside)
    tables = [(v, jnp.asarray(np.array(t, np.uint32))) for v, t in self._staggered(taps, beside)]

    def of_tap(k: jax.Array, *corners: jax.Array) -> jax.Array:
      return term(
        *(v.at(corner) for (v, _), corner in zip(tables, corners, strict=True)), k, *arrays
      )

    if self.target.is_accelerator:  # One kernel, where a loop would launch some for each step.
      terms = jax.vmap(of_tap)(lax.iota(np.uint32, len(taps)), *(corners for _, corners in tables))
      return _REDUCTIONS[combine](terms, 0).astype(terms.dtype)

    def of(span: Span) -> jax.Array:
      return combined(span.start, *([*map(v.at, span.of(corners, 0))] for v, corners in tables))

    return blocks.over_taps(of, len(taps), self.padded, combine)

  def locate(self, taps: Sequence[Tap], pixels: jax.Array, numbers: jax.Array) -> jax.Array:
    """The flat indices into `padded` that `taps[numbers]` read for the flat output `pixels`."""
    strides = [math.prod(self.padded.shape[i + 1 :]) for i in range(len(self.shape))]
    places = jnp.unravel_index(pixels, self.shape)
    corners = sum(place * stride for place, stride in zip(places, strides, strict=True))
    offsets = np.ravel_multi_index(tuple(np.transpose(taps)), self.padded.shape)
    return corners + jnp.asarray(offsets, np.int32)[numbers]

  def _staggered(self, taps: Sequence[Tap], beside: "Reads | None") -> list["Reads"]:
    reads = [(self, taps), *filter(None, [beside])]
    corners = [tap for _, some in reads for tap in some[: blocks.MAX_UNROLLED]]
    if not self.target.takes_fusion_hints:
      return reads
    return [(v.with_values(blocks.staggered(v.padded, corners)), some) for v, some in reads]


Reads = tuple[Views, Sequence[Tap]]
"""An image, and the taps to read from it."""


@dataclasses.dataclass(frozen=True)
class Core:
  """A filter's arithmetic: `run(views, footprint, *settings, *arrays)`.

  `explain` shows `operation`, `schedule` and `reason`. `run` must not be a closure, since
  JAX's persistent cache knows it only by its name.
  """

  operation: str
  schedule: str
  run: Callable[..., jax.Array]
  settings: tuple[Any, ...] = ()
  reason: str = "one fused pass over shifted views, or a loop of such passes"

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
    _FilterProgram(core, footprint, image.shape, tree),
    operands,
    labels=(*[pixels] * images, *(("",) * jnp.ndim(operand) for operand in others), pixels),
    result=jax.ShapeDtypeStruct(image.shape, image.dtype if dtype is None else dtype),
    context=Context(follows_fast_math=follows_fast_math),
    has_effects=has_effects,
  )


@dataclasses.dataclass(frozen=True)
class _FilterProgram:
  """A filter's `Program`. Its operands are the leaves of `(images, fills, the core's arrays)`.

  `padded_axis` is one on which the images already have their padding.
  """

  core: Core
  footprint: Footprint
  sizes: tuple[int, ...]
  tree: Any
  padded_axis: int | None = None

  def run(self, device: Device, /, *operands: jax.Array) -> jax.Array:
    images, fills, arrays = jax.tree.unflatten(self.tree, operands)
    first, shape, mode = operands[0], operands[0].shape, self.footprint.mode
    axes, shards = self.footprint.axes(self.sizes), device.shards
    if (at := self.padded_axis) is not None:
      shape = (*shape[:at], shape[at] + 1 - axes[at].window, *shape[at + 1 :])
    cuts = {
      i: Cut.of_outputs(a, shards[str(i)], mode) for i, a in enumerate(axes) if str(i) in shards
    }

    def views_of(rows: Span, x: jax.Array, fill: jax.Array) -> Views:
      done = {*cuts, at}
      if rows.size != shape[0]:
        x, done = _rows_of(x, fill, axes[0], mode, rows), {0, at}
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
    if may_loop and at != 0 and surely_above(first.size * first.dtype.itemsize, _MAX_WHOLE_BYTES):
      room = _STRIP_BYTES // (math.prod(shape[1:]) * first.dtype.itemsize)
      (rows,) = fit([rows], max(room, 4 * axes[0].window))
    return loops.concatenate_tiles(strip, shape[0], rows, 0, first)


def along_axis(program: Any, label: str) -> tuple[Any, tuple[int, int], str, dict[int, int]] | None:
  """A filter for strips that are already padded on the axis with this label.

  Returns that program, the padding and its mode, and the place of each image's fill among the
  operands. An image without one is a tangent whose fill is 0. For a transpose it returns None.
  """
  if isinstance(program, _FilterProgram):
    count = len(
      jax.tree.leaves(jax.tree.unflatten(program.tree, range(program.tree.num_leaves))[0])
    )
    fills, footprint = {i: count + i for i in range(count)}, program.footprint
    if not label.isdigit():  # An axis from `vmap`.
      return program, (0, 0), "constant", fills
    sizes = tuple(1 if str(i) == label else size for i, size in enumerate(program.sizes))
    program = dataclasses.replace(program, sizes=sizes, padded_axis=int(label))
    return program, footprint.sides[int(label)], footprint.mode, fills
  if isinstance(program, Transposed) or not (found := along_axis(program.of, label)):
    return None
  if isinstance(program, Tangent):
    tangents = {primal: program.count + i for i, primal in enumerate(program.perturbed)}
    for image, fill in [*found[3].items()]:
      if fill in tangents and image not in tangents:
        return None
      found[3].update({tangents[image]: tangents[fill]} if fill in tangents else {})
  return dataclasses.replace(program, of=found[0]), *found[1:]


def _rows_of(x: jax.Array, fill: jax.Array, axis: Axis, mode: str, rows: Span) -> jax.Array:
  """The rows of the padded image that these `rows` of the result read."""
  positions = Span(rows.start, rows.size + axis.window - 1).indices().astype(np.int32) - axis.low
  taken = jnp.take(x, halos.copied_pixel(positions, axis.size, mode), 0, mode="clip")
  is_inside = jnp.expand_dims((positions >= 0) & (positions < axis.size), range(1, x.ndim))
  return jnp.where(is_inside, taken, fill) if mode == "constant" else taken
