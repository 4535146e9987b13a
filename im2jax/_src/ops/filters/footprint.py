"""Which pixels a filter reads, and passes over the views of a padded image that show them."""

from collections.abc import Callable, Sequence
import dataclasses
import math
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat import fusion, primitives
from im2jax._src.ops import boundaries
from im2jax._src.windows import halos
from im2jax._src.windows.geometry import Axis
from im2jax._src.windows.halos import Cut, Shards
from im2jax._src.windows.loops import Span

Tap = tuple[int, ...]

MAX_UNROLLED = 128
"""The most views that one pass writes out. More go in a loop."""
_TAPS_PER_STEP = 32


@dataclasses.dataclass(frozen=True)
class Footprint:
  """The taps that a filter reads, and how the image is padded for them.

  Attributes:
    taps: their positions in the window, in row-major order.
    sides: the padding before and after each axis of the image, which together span the window.
    mode: what the padding holds, as in `jnp.pad`.
  """

  taps: tuple[Tap, ...]
  sides: tuple[tuple[int, int], ...]
  mode: str

  def apply(
    self, core: Callable[..., jax.Array], x: jax.Array, fill: jax.Array, *arrays: Any
  ) -> jax.Array:
    """Pads `x`, with `fill` if the mode is constant, and runs `core(views, *arrays)` on each
    device's part. On an explicit mesh, `core` cannot close over traced arrays."""
    sharding = jax.typeof(x).sharding
    axes = [
      Axis(n, 1 + sum(pair), 1, 1, *pair) for n, pair in zip(x.shape, self.sides, strict=True)
    ]
    names = {i: tuple(jax.tree.leaves(entry)) for i, entry in enumerate(sharding.spec) if entry}

    def run(x: jax.Array, fill: jax.Array, arrays: Any) -> jax.Array:
      shape, here = x.shape, [i for i in range(x.ndim) if i not in names]
      value = fill if self.mode == "constant" else None
      x, _ = boundaries.pad(x, here, [axes[i] for i in here], [self.mode] * len(here), value)
      shards = {i: Shards(names[i], sharding.mesh.shape) for i in names}
      cuts = {i: Cut.of_outputs(axes[i], shards[i], self.mode) for i in names}
      return core(Views(halos.fetch(x, cuts, fill), shape), *arrays)

    if not names:
      return run(x, fill, arrays)
    used, specs = {name for group in names.values() for name in group}, sharding.spec
    mapped = jax.shard_map(
      run,
      mesh=sharding.mesh,
      in_specs=(specs, jax.P(), jax.P()),
      out_specs=specs,
      axis_names=used,
      check_vma=False,
    )
    return mapped(x, fill, arrays)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Views:
  """A padded image. The view of a tap holds what that tap reads for each pixel of `shape`."""

  padded: jax.Array
  shape: tuple[int, ...] = dataclasses.field(metadata=dict(static=True))

  def with_values(self, padded: jax.Array) -> "Views":
    return Views(padded, self.shape)

  def fuse(self, taps: Sequence[Tap], combine: Callable[[list[jax.Array]], jax.Array]) -> jax.Array:
    """`combine` of the taps' views, in one pass. It must be elementwise."""
    # Only the innermost axis is vectorised, so it takes in the unfiltered axes after it.
    sizes = [*zip(self.shape, self.padded.shape, strict=True)]
    last = max(
      (i for i, (size, padded) in enumerate(sizes) if size != padded), default=len(sizes) - 1
    )
    inner, merged = math.prod(self.shape[last + 1 :]), lax.collapse(self.padded, last)
    shape = (*self.shape[:last], self.shape[last] * inner)

    def view(tap: Tap) -> jax.Array:
      starts = (*tap[:last], tap[last] * inner)
      return lax.slice(merged, starts, [a + b for a, b in zip(starts, shape, strict=True)])

    target = primitives.default_target(jax.typeof(merged), sees_shards=False)
    return fusion.unfused(lambda: combine([*map(view, taps)]), target).reshape(self.shape)

  def reduce(
    self,
    taps: Sequence[Tap],
    combine: Callable[[jax.Array, jax.Array], jax.Array],
    term: Callable[..., jax.Array] = lambda view, _: view,
    *arrays: jax.Array,
  ) -> jax.Array:
    """Combines `term(view, tap's number, *arrays)` over the taps. `arrays` are like the result."""

    def combined(views: Sequence[jax.Array], first: Any, arrays: Sequence[jax.Array]) -> jax.Array:
      terms = [term(view, first + k, *arrays) for k, view in enumerate(views)]
      while len(terms) > 1:  # As a tree, so that no step waits for all those before it.
        terms = [*map(combine, terms[::2], terms[1::2]), *terms[len(terms) // 2 * 2 :]]
      return terms[0]

    if len(taps) <= MAX_UNROLLED:
      return self.fuse(taps, lambda v: combined(v, 0, [a.reshape(v[0].shape) for a in arrays]))
    corners = jnp.asarray(np.array(taps, np.uint32))

    @jax.checkpoint
    def of(first: Any, corners: jax.Array) -> jax.Array:
      views = [lax.dynamic_slice(self.padded, [*corner], self.shape) for corner in corners]
      return combined(views, first, arrays)

    def step(total: jax.Array, first: jax.Array) -> tuple[jax.Array, None]:
      return combine(total, of(first, Span(first, _TAPS_PER_STEP).of(corners, 0))), None

    done = (len(taps) - 1) % _TAPS_PER_STEP + 1
    return lax.scan(step, of(0, corners[:done]), jnp.arange(done, len(taps), _TAPS_PER_STEP))[0]

  def locate(self, taps: Sequence[Tap], pixels: jax.Array, numbers: jax.Array) -> jax.Array:
    """Where in the flat padded image the taps with these `numbers` lie for these flat `pixels`."""
    strides = [math.prod(self.padded.shape[i + 1 :]) for i in range(len(self.shape))]
    places = jnp.unravel_index(pixels, self.shape)
    corners = sum(place * stride for place, stride in zip(places, strides, strict=True))
    offsets = np.ravel_multi_index(tuple(np.transpose(taps)), self.padded.shape)
    return corners + jnp.asarray(offsets, np.int32)[numbers]
