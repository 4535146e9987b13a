"""Multiplies shifted views of the input by one weight each. XLA fuses the sum, so no columns exist.

It suits groups with so few channels that gathering columns would cost more than the arithmetic.
"""

from collections.abc import Iterator, Sequence
import dataclasses
import itertools
import math
from typing import ClassVar, Self

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.conv.layouts import arrange_input, arrange_kernel, moves, restore_result
from im2jax._src.conv.problem import Problem
from im2jax._src.jax_compat import fusion
from im2jax._src.planning import work
from im2jax._src.planning.work import LANES, Work
from im2jax._src.windows import blocks, gathers
from im2jax._src.windows.blocks import MAX_UNROLLED
from im2jax._src.windows.loops import Span
from im2jax._src.windows.sizes import Size, ceil_div, is_static, surely_above, surely_within


@dataclasses.dataclass(frozen=True)
class Taps:
  """Slices each tap out of the padded input.

  Attributes:
    order: the order in which to compute the result. Its last axis is the one that is vectorised.
  """

  name: ClassVar[str] = "taps"
  reason: ClassVar[str] = "a fused sum of shifted views needs no columns"
  order: str = "n*gf"

  @classmethod
  def candidates(cls, problem: Problem) -> Iterator[Self]:
    geometry = problem.geometry
    yield cls("n*fg" if geometry.features == 1 else "n*gf")
    if 1 not in (geometry.groups, geometry.features):
      yield from (cls("n*fg"), cls("gn*f"))
    if geometry.axes and geometry.groups * geometry.features != 1:
      yield cls("ngf*")

  def supports(self, problem: Problem) -> bool:
    geometry = problem.geometry
    return (
      self.order in ("n*gf", "n*fg", "gn*f", "ngf*")
      and is_static(geometry.taps)
      and surely_within(geometry.channels, MAX_UNROLLED)
      and self.workspace(problem) <= problem.max_column_bytes
    )

  def workspace(self, problem: Problem) -> Size:
    # In a loop, each block copies what it reads.
    copies = 1 + surely_above(problem.geometry.terms, MAX_UNROLLED)
    return problem.oversized(copies * self._padded_bytes(problem))

  def _padded_bytes(self, problem: Problem) -> Size:
    widening = _read_as(problem, self.order).itemsize // problem.numerics.column.itemsize
    return problem.padded_bytes * max(1, widening)

  def work(self, problem: Problem) -> Work:
    geometry, dtype, order = problem.geometry, problem.numerics.accumulator, self.order
    kernel_order = "*c" + "".join(label for label in order if label in "gf")
    yield from moves(problem, order.replace("f", "c"), kernel_order, order)
    sizes = {"g": geometry.groups, "f": geometry.features, "*": (1, *geometry.output_shape)[-1]}
    inner = next((label for label in order[::-1] if sizes.get(label, 1) > 1), "*")
    # How far apart the inputs of neighbouring lanes lie.
    stride = geometry.axes[-1].stride if geometry.axes else 1
    along_rows = stride * (geometry.channels if order[-1] != "*" else 1)
    step = {"f": 0, "g": geometry.channels if order == "n*gf" else 1, "*": along_rows}[inner]
    outputs, length = geometry.rows * geometry.groups * geometry.features, sizes[inner]
    products = outputs * geometry.terms * dtype.itemsize / 4
    spill = min(geometry.terms, MAX_UNROLLED) / MAX_UNROLLED  # A measure of register spills.
    if dtype.kind == "c":
      reads = {0: "broadcast", 1: "contiguous"}.get(step, "strided")
      amounts = {f"complex {reads} tap products": products, "complex tap runs": products / length}
    else:
      lanes = {"f": "features", "g": "groups", "*": "rows"}[inner]
      amounts = {
        f"tap products along {lanes}": products,
        f"tap remainders along {lanes}": products * (length % LANES) / length,
        "ragged tap products": products * (inner != "*" and length > LANES and length % LANES > 0),
        "tap runs": products / length,
        "strided tap products": products * math.log2(max(1, min(step, 32))),
        "spilled tap products": products * spill,
        "spilled tap runs": products / length * spill,
      }
    if order[-1] == "*":  # Each feature reads all the channels' planes anew.
      plane_bytes = problem.padded_bytes / geometry.batch / geometry.groups
      amounts["rereads of planes"] = products / geometry.taps * work.spilled(plane_bytes)
    else:  # Each pixel reads all the weights anew.
      weights = spill * MAX_UNROLLED * geometry.groups * geometry.features * dtype.itemsize
      amounts["rereads of weights"] = products * min(1, weights / 2**17)
    yield from (work.arithmetic(name, amount) for name, amount in amounts.items())
    yield work.arithmetic("tap outputs", outputs)
    yield work.UNROLLED, min(geometry.terms, MAX_UNROLLED)
    if geometry.padded_shape != geometry.input_shape or dtype != problem.numerics.operand:
      yield from work.copy(self._padded_bytes(problem))
      yield work.movement("padded holes", problem.padded_bytes * geometry.is_transposed)
    block = blocks.shape_of(geometry, MAX_UNROLLED // geometry.channels)
    steps = math.prod(map(ceil_div, geometry.window_shape, block))
    yield work.unshared("unshared tap products", min(products, steps * 2**20))
    if steps > 1:
      spans = zip(geometry.axes, block, strict=True)
      reach = [axis.read(axis.output - 1, taps - 1) + 1 for axis, taps in spans]
      reach_bytes = problem.padded_bytes * math.prod(reach) / math.prod(geometry.padded_shape)
      yield from work.passes(reach_bytes, steps)
      yield work.movement("bytes copied for blocks of taps", steps * reach_bytes)
      yield work.arithmetic("looped tap products", products * min(geometry.channels, 16) / 16)

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    block = blocks.shape_of(problem.geometry, MAX_UNROLLED // problem.geometry.channels)
    return _convolve(problem, block, self.order, x, w)


def _convolve(
  problem: Problem, block: Sequence[int], order: str, x: jax.Array, w: jax.Array
) -> jax.Array:
  geometry, rank = problem.geometry, len(problem.geometry.axes)
  labels = order.replace("*", "*" * rank)
  first_axis, channel_axis = order.index("*"), labels.index("f")
  dtype = _read_as(problem, order)

  def padded() -> jax.Array:
    arranged = arrange_input(x, problem, order.replace("f", "c"))
    return gathers.pad(arranged.astype(dtype), geometry.axes, first_axis)

  # Fused into a pad or a transpose, a costly function would often not be vectorised.
  x = problem.unfused(padded) if problem.has_costly_input else padded()
  w = w.astype(dtype)
  if geometry.features == 1:  # MLIR's SimplifyDepthwiseConv: drop the multiplier axis.
    labels = labels.replace("f", "")
  w = arrange_kernel(w, problem, "*c" + "".join(label for label in labels if label in "gf"))
  corners = blocks.Block(geometry.axes, [Span(0, size) for size in block]).corners()
  wide = blocks.staggered(x, corners, first_axis) if problem.target.takes_fusion_hints else x

  def reach_of(block: blocks.Block) -> jax.Array:
    is_whole = all(s.size == n for s, n in zip(block.spans, geometry.window_shape, strict=True))
    if wide is x or is_whole:
      return block.reach(wide, first_axis)
    # A loop stores the part that each block reads, which must keep the padding from `staggered`.
    return problem.unfused(lambda: block.reach(wide, first_axis))

  def view_of(block: blocks.Block, channel: jax.Array, tap: Sequence[int]) -> jax.Array:
    view = block.view(channel, first_axis - (channel_axis < first_axis), tap)
    if wide is x:
      return view
    sizes = (*x.shape[:channel_axis], *x.shape[channel_axis + 1 :])
    return lax.slice(view, [0] * view.ndim, [*map(min, view.shape, sizes)])

  def terms(block: blocks.Block) -> list[jax.Array]:
    # Compile time grows with the number of operations, so each term slices each operand only once.
    reach, weights = reach_of(block), block.weights(w)
    channels = [lax.index_in_dim(reach, c, channel_axis, False) for c in range(geometry.channels)]
    size, weights = weights.shape[rank + 1], lax.collapse(weights, 0, rank + 2)
    products = [
      times(
        problem,
        view_of(block, channel, tap),
        lax.slice_in_dim(weights, k * size, (k + 1) * size),
        labels,
      )
      for k, (tap, channel) in enumerate(itertools.product(block.taps(), channels))
    ]
    return fusion.on_all_cores(products, problem.target)

  # Under `vmap`, "gn*f" is the program's own result, and any reshape of it would be a copy.
  y = problem.unfused(
    lambda: blocks.sum_blocks(terms, geometry.axes, block, like=x).astype(problem.numerics.result),
    keeps_ones=order == "gn*f",
  )
  return restore_result(y, problem, order)


def _read_as(problem: Problem, order: str) -> np.dtype:
  """The type in which the operands are read.

  Narrow integers stay narrow, unless features are innermost: LLVM often fails to vectorise that.
  """
  numerics = problem.numerics
  if order.endswith("f") and problem.geometry.features != 1:
    return numerics.accumulator
  return _moved_as(problem, numerics.operand)


def widened(problem: Problem, operand: jax.Array) -> jax.Array:
  """Widens a narrow float once, or XLA:CPU would widen and round it around each move."""
  return operand.astype(_moved_as(problem, operand.dtype))


def _moved_as(problem: Problem, dtype: np.dtype) -> np.dtype:
  return problem.numerics.column if jnp.issubdtype(dtype, jnp.floating) else dtype


def times(problem: Problem, view: jax.Array, weights: jax.Array, labels: str) -> jax.Array:
  """The product with the axes `labels`: `view` has all but `f`, and `weights` only `g` and `f`."""
  view, weights = (
    lax.convert_element_type(v, problem.numerics.accumulator) for v in (view, weights)
  )
  if "f" in labels:
    at = labels.index("f")
    shape = (*view.shape[:at], problem.geometry.features, *view.shape[at:])
    view = lax.broadcast_in_dim(view, shape, [i for i in range(len(shape)) if i != at])
  axes = [i for i, label in enumerate(labels) if label in "gf"]
  return lax.mul(view, lax.broadcast_in_dim(weights, view.shape, axes))
