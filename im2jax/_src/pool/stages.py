"""A pool as a sequence of small ones, each of which is a fused loop over shifted views.

The first of equal maxima stays the first: inner axes come before outer ones, and each stage picks
the first of its parts that holds the maximum.
"""

from collections.abc import Callable, Iterator, Sequence
import dataclasses
import functools
import itertools
import math
import operator
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat import fusion
from im2jax._src.jax_compat.lax_pooling import Reducer, identity_of
from im2jax._src.planning import work
from im2jax._src.planning.work import Work
from im2jax._src.pool.problem import is_pooled
from im2jax._src.target import Target
from im2jax._src.windows import blocks, gathers
from im2jax._src.windows.dtypes import widened
from im2jax._src.windows.geometry import Axis, Windows
from im2jax._src.windows.loops import Span
from im2jax._src.windows.sizes import ceil_div, is_static, surely_within

# An axis with more taps than this is split again, into windows of `RADIX`.
MAX_TAPS, RADIX = 16, 8

_COMBINE: dict[str, Callable[..., jax.Array]] = {"sum": lax.add, "max": lax.max, "min": lax.min}


def by_axis(windows: Windows) -> Iterator[tuple[int, Axis]]:
  return ((i, axis) for i, axis in reversed([*enumerate(windows.axes)]) if is_pooled(axis))


def along(shape: tuple[int, ...], i: int, axis: Axis) -> Windows:
  """The stage that pools only axis `i` of an array."""
  return Windows(tuple(axis if j == i else Axis(size, 1) for j, size in enumerate(shape)))


def factors(axis: Axis) -> tuple[Axis, Axis]:
  """Splits a window that is a multiple of `RADIX` into `RADIX` taps and a pool of the results."""
  span = RADIX * axis.dilation
  stride = span if axis.output == 1 else axis.stride
  step = math.gcd(stride, span)
  inner = dataclasses.replace(axis, window=RADIX, stride=step)
  outer = Axis(inner.output, axis.window // RADIX, stride // step, span // step)
  return inner, outer.with_output(axis.output)


def overlapping(windows: Windows) -> list[Windows]:
  """The stages of a maximum or minimum, which may read a pixel twice."""
  stages, shape = [], windows.input_shape
  for i, axis in by_axis(windows):
    for part in _overlapping(axis):
      stages.append(along(shape, i, part))
      shape = stages[-1].output_shape
  return stages


def _overlapping(axis: Axis) -> list[Axis]:
  if axis.window <= MAX_TAPS:
    return [axis]
  if extra := axis.window % RADIX:
    first = dataclasses.replace(axis, window=extra + 1, stride=1)
    rest = Axis(first.output, axis.window - extra, axis.stride, axis.dilation)
    return [first, *_overlapping(rest)]
  inner, outer = factors(axis)
  return [inner, *_overlapping(outer)]


@dataclasses.dataclass(frozen=True)
class Stage:
  """A pool of at most 127 taps. Its arrays may have size 1 on the axes that it does not pool."""

  windows: Windows
  reducer: Reducer
  target: Target

  def work(self, step: str, itemsize: int) -> Work:
    """The cost-model terms of the method named `step`."""
    windows = self.windows
    is_spread = step == "spread"
    last = next((axis for axis in windows.axes[::-1] if axis.output > 1), Axis(1, 1))
    results = math.prod(windows.input_shape) if is_spread else windows.positions
    taps = math.prod(len(_Cover(a).shifts) for a in windows.axes) if is_spread else windows.taps
    lanes = "contiguous" if last.stride == 1 else "strided"
    wide = max(4, itemsize)
    reads = results * taps * wide / 4
    yield work.UNROLLED, taps
    yield from work.passes(results * wide)
    if is_spread:
      yield work.arithmetic("pool: spread reads", reads)
      yield work.arithmetic("pool: spread runs", reads / max(1, last.output))
    else:
      yield work.arithmetic(f"pool: {'compared' if step == 'winners' else lanes} reads", reads)
    yield work.arithmetic("pool: results", results)
    yield work.arithmetic("pool: widened reads", results * taps * (itemsize == 2))
    if is_spread or windows.padded_shape != windows.input_shape:
      shape = windows.output_shape if is_spread else windows.padded_shape
      yield from work.copy(math.prod(shape) * wide)

  def reduce(self, x: jax.Array) -> jax.Array:
    views = self._views(x, identity_of(self.reducer, x.dtype))

    def compute() -> jax.Array:
      terms = fusion.on_all_cores(views(), self.target)
      return blocks.total(terms, _COMBINE[self.reducer]).astype(x.dtype)

    return fusion.unfused(compute, self.target)

  def winners(self, x: jax.Array, is_pixel: jax.Array | None) -> jax.Array:
    """For each window, the index of the first tap that holds its extreme or a NaN.

    Taps at which `is_pixel` is False cannot win.
    """
    views = self._views(x, identity_of(self.reducer, x.dtype))
    allowed = None if is_pixel is None else self._views(is_pixel, False)

    def find() -> jax.Array:
      taps = fusion.on_all_cores(views(), self.target)
      best = functools.reduce(_COMBINE[self.reducer], taps)
      hits = [(tap == best) | (tap != tap) for tap in taps]
      if allowed:
        hits = [hit & mask for hit, mask in zip(hits, allowed(), strict=True)]
      winner = lax.full_like(best, -1, np.int8)
      for k, hit in reversed([*enumerate(hits)]):
        winner = lax.select(hit, lax.full_like(winner, k), winner)
      return winner

    return fusion.unfused(find, self.target)

  def winners_as_in_lax(
    self, x: jax.Array, hides_nan: jax.Array | None
  ) -> tuple[jax.Array, jax.Array]:
    """For each window the tap that lax's gradient picks, and its value.

    lax keeps a tap while it compares at least as high as the next, which fails on either side of a
    NaN. `hides_nan` marks the values of an earlier stage that followed a NaN in their own windows.
    """
    views = self._views(x, identity_of(self.reducer, x.dtype))
    restarts = None if hides_nan is None else self._views(hides_nan, False)

    def find() -> tuple[jax.Array, jax.Array]:
      (best, *taps), marks = fusion.on_all_cores(views(), self.target), restarts and restarts()
      winner = lax.full_like(best, 0, np.int8)
      for k, tap in enumerate(taps, 1):
        stays = best >= tap if self.reducer == "max" else best <= tap
        stays = stays & ~marks[k] if marks else stays
        winner = lax.select(stays, winner, lax.full_like(winner, k))
        best = lax.select(stays, best, tap)
      return winner, best.astype(x.dtype)

    unfused = functools.partial(fusion.unfused, target=self.target)
    return unfused(lambda: find()[0]), unfused(lambda: find()[1])

  def gather(self, source: jax.Array, winners: jax.Array) -> jax.Array:
    """The value of `source` at each window's winning tap, or 0 if there is none."""
    views = self._views(source, 0)

    def pick() -> jax.Array:
      taps = views()
      picked = lax.full_like(winners, 0, taps[0].dtype)
      for k, tap in enumerate(taps):
        picked = lax.select(winners == k, tap, picked)
      return picked.astype(source.dtype)

    return fusion.unfused(pick, self.target)

  def spread(self, source: jax.Array, winners: jax.Array | None) -> jax.Array:
    """Adds each value of `source` to its window's winning tap, or to all taps, with no scatter.

    Pixels that lie a stride apart form a phase. They meet the same taps of the few windows that
    cover them, so each phase can gather its values.
    """
    axes = [a if _is_plain(a) else a.after_padding() for a in self.windows.axes]
    covers = [_Cover(axis) for axis in axes]
    sides = [cover.sides for cover in covers]
    source = gathers.pad(source, sides, 0)
    winners = None if winners is None else gathers.pad(winners, sides, 0, -1)
    shape = [size for cover in covers for size in (cover.steps, cover.phases)]

    def term(shifts: tuple[int, ...]) -> jax.Array:
      starts = [max(cover.shifts) - shift for cover, shift in zip(covers, shifts, strict=True)]
      limits = [start + cover.steps for cover, start in zip(covers, starts, strict=True)]

      def over_phases(array: jax.Array) -> jax.Array:
        return lax.broadcast_in_dim(
          lax.slice(array, starts, limits), shape, range(0, len(shape), 2)
        )

      tap: Any = 0
      conditions = []
      for i, (cover, shift) in enumerate(zip(covers, shifts, strict=True)):
        k, is_tap = cover.taps(shift, shape, 2 * i + 1)
        tap = tap * cover.axis.window + k
        conditions += [] if is_tap is True else [is_tap]
      if winners is not None:
        conditions.append(over_phases(winners) == jnp.asarray(tap).astype(np.int8))
      reads = functools.reduce(operator.and_, conditions) if conditions else True
      return jnp.where(reads, over_phases(source), jnp.zeros((), source.dtype))

    all_shifts = list(itertools.product(*(cover.shifts for cover in covers)))

    def add_up() -> jax.Array:
      return blocks.total(fusion.on_all_cores([*map(term, all_shifts)], self.target))

    is_broadcast = winners is None and len(all_shifts) == 1  # Its reader need not store it.
    total = add_up() if is_broadcast else fusion.unfused(add_up, self.target)
    total = total.reshape([cover.steps * cover.phases for cover in covers])
    total = lax.slice(total, [0] * len(axes), [axis.size for axis in axes])
    return _without_padding(total, self.windows)

  def _views(self, x: jax.Array, padding: Any) -> Callable[[], list[jax.Array]]:
    """Pads `x` now, to fuse with its producer, and returns a function that slices the taps' views.

    Narrow floats are widened, or XLA:CPU would round them again after each slice and comparison.
    """
    axes = [dataclasses.replace(a, size=n) for a, n in zip(self.windows.axes, x.shape, strict=True)]
    sides = [dataclasses.replace(a, high=0) if surely_within(a.high, 0) else a for a in axes]
    padded = gathers.pad(x, sides, 0, padding)
    block = blocks.Block(axes, [Span(0, axis.window) for axis in axes])
    if self.target.takes_fusion_hints:
      padded = blocks.staggered(padded, block.corners())
    return lambda: [block.view(widened(padded), 0, tap) for tap in block.taps()]


@dataclasses.dataclass(frozen=True)
class _Cover:
  """The windows that cover each pixel: `step - shift` for pixel `step * stride + phase`."""

  axis: Axis

  @property
  def steps(self) -> Any:
    return ceil_div(self.axis.size, self.axis.stride)

  @property
  def phases(self) -> int:
    return self.axis.size if surely_within(self.axis.size, self.axis.stride) else self.axis.stride

  @property
  def shifts(self) -> list[int]:
    axis = self.axis
    return sorted({(axis.read(0, k) - axis.low) // axis.stride for k in range(axis.window)})

  @property
  def sides(self) -> Axis:
    """The padding of the per-window values that gives every shift a value at every step."""
    output, shifts = self.axis.output, self.shifts
    return Axis(output, 1, low=max(shifts), high=self.steps - output - min(shifts))

  def taps(self, shift: int, shape: Sequence[Any], at: int) -> tuple[Any, Any]:
    """Returns the tap of window `step - shift` that reads each phase, and whether there is one.

    The phases lie along axis `at` of `shape`.
    """
    axis = self.axis
    phase = 0 if self.phases == 1 else lax.broadcasted_iota(np.int32, shape, at)
    offset = phase + (shift * axis.stride + axis.low)
    tap = offset if axis.dilation == 1 else offset // axis.dilation
    is_tap = (tap >= 0) & (tap < axis.window)
    return tap, is_tap if axis.dilation == 1 else is_tap & (tap * axis.dilation == offset)


def _is_plain(axis: Axis) -> bool:
  return axis.input_dilation == 1 and is_static(axis.low)


def _without_padding(x: jax.Array, windows: Windows) -> jax.Array:
  """Drops the padding and the holes of the axes with input dilation or symbolic low padding."""
  crops = [
    Axis(1, 1) if _is_plain(a) else Axis(1, 1, low=-a.low, high=-a.high) for a in windows.axes
  ]
  x = gathers.pad(x, crops, 0)
  return lax.slice(x, [0] * x.ndim, x.shape, [axis.input_dilation for axis in windows.axes])
