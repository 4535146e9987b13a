"""What every schedule is given beside its arrays: sizes, types, and the target."""

from collections.abc import Callable
import dataclasses
import functools
import itertools
import math
from typing import Any, Self

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat import fusion
from im2jax._src.passes.sites import Fusion
from im2jax._src.planning import formats
from im2jax._src.target import Target
from im2jax._src.windows import loops
from im2jax._src.windows.dtypes import accumulator_of, carrier_of
from im2jax._src.windows.geometry import Geometry, channels_last
from im2jax._src.windows.sizes import MIN_CHANNELS, Size, is_static, surely_above, without_ones

# `halved` leaves an axis at least this long, so that it still fills a vector.
_SHORT = 16

STORED_SIZES = dict.fromkeys(
  ("batch", "channels", "features", "groups", "groups_split_batch"), formats.REQUIRED
)
STORED_TYPES = dict.fromkeys(
  ("operand", "column", "accumulator", "result", "precision"), formats.REQUIRED
)
STORED_FLAGS = dict(
  allows_hints=True, in_network=False, has_constant_kernel=False, fast_math=False, onednn=()
)


@dataclasses.dataclass(frozen=True)
class Numerics:
  """The types of one convolution, from its operands to its result."""

  operand: np.dtype
  column: np.dtype
  accumulator: np.dtype
  result: np.dtype
  precision: Any

  @classmethod
  def of(cls, operand: Any, result: Any, precision: Any, platform: str) -> Self:
    operand, accumulator = np.dtype(operand), accumulator_of(result)
    # Accelerators multiply narrow operands directly. On XLA:CPU it is faster to widen floats first.
    half = operand in (jnp.bfloat16, jnp.float16) and platform != "cpu"
    if operand == np.int8:
      narrow = accumulator == np.int32 or (accumulator == np.float32 and platform != "cpu")
    else:
      narrow = half and accumulator == np.float32
    if precision is None or isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
      precision = lax.Precision.DEFAULT  # lax's convolution ignores a dot algorithm.
    return cls(
      operand, operand if narrow else accumulator, accumulator, np.dtype(result), precision
    )


@dataclasses.dataclass(frozen=True)
class Problem:
  """One convolution to compute."""

  geometry: Geometry
  numerics: Numerics
  target: Target
  max_column_bytes: int
  allows_hints: bool = True
  in_network: bool = False
  is_mapped: bool = False
  has_costly_input: bool = False
  fusion: Fusion = None
  has_constant_kernel: bool = False  # If so, `freeze` prepares the kernel once, not in each call.
  is_filter: bool = False  # Filters promise exact sums, and that a NaN stays in its windows.
  fast_math: bool = False
  onednn: tuple[str, ...] = ()  # The types in which oneDNN may multiply.

  @property
  def is_empty(self) -> bool:
    return 0 in (*self.geometry.result_shape, *self.geometry.input_shape, self.geometry.terms)

  @property
  def sizes(self) -> list[Size]:
    """All the sizes that may be symbolic: the operands' dimensions and the padding."""
    sides = (side for axis in self.geometry.axes for side in (axis.low, axis.high))
    return [*itertools.chain(*self.geometry.operand_shapes, sides)]

  @functools.cached_property
  def is_static(self) -> bool:
    return is_static(*self.sizes)

  @property
  def operand_types(self) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(s, self.numerics.operand) for s in self.geometry.operand_shapes]

  @property
  def reads(self) -> Size:
    return self.geometry.groups * self.geometry.rows * self.geometry.terms

  @property
  def allows_transforms(self) -> bool:
    """Whether FFT and Winograd may run. They round, and XLA would gather a sharded batch."""
    is_inexact = jnp.issubdtype(self.numerics.operand, jnp.inexact)
    return self.fast_math and is_inexact and self.is_static and self.target.devices == 1

  @functools.cached_property
  def data_bytes(self) -> Size:
    """The size of the operands and the result."""
    operands = sum(map(math.prod, self.geometry.operand_shapes)) * self.numerics.operand.itemsize
    return operands + self.result_bytes

  @property
  def result_bytes(self) -> Size:
    return math.prod(self.geometry.result_shape) * self.numerics.result.itemsize

  @property
  def shards(self) -> int:
    """How many parts of the batch may lie on different devices."""
    batch = self.geometry.batch
    return math.gcd(batch, self.target.devices) if is_static(batch) else 1

  @property
  def padded_bytes(self) -> Size:
    """The size of a copy of the input with its padding and its holes, in the columns' type."""
    geometry = self.geometry
    planes = geometry.batch * geometry.groups * geometry.channels
    return planes * math.prod(geometry.padded_shape) * self.numerics.column.itemsize

  def oversized(self, size: Size) -> Size:
    """The workspace to count for copies of whole arrays: `size` if over twice the data, else 0."""
    return size if surely_above(size, 2 * self.data_bytes) else 0

  def written(self) -> dict[str, Any]:
    g, n = self.geometry, self.numerics
    geometry = dict(axes=formats.written_axes(g.axes), layout=formats.plain(g.layout))
    sizes = g.batch, g.channels, g.features, g.groups, g.groups_split_batch
    types = n.operand, n.column, n.accumulator, n.result, n.precision
    flags = self.allows_hints, self.in_network, self.has_constant_kernel, self.fast_math
    return dict(
      geometry=geometry | formats.written(STORED_SIZES, *sizes),
      numerics=formats.written(STORED_TYPES, *types),
      target=formats.written_target(self.target),
      max_column_bytes=self.max_column_bytes,
      **formats.written(STORED_FLAGS, *flags, self.onednn),
    )

  def with_geometry(self, geometry: Geometry) -> Self:
    return dataclasses.replace(self, geometry=geometry)

  def exchanged(self) -> Self:
    """The convolution whose kernel gradient this one is."""
    return self.with_geometry(self.geometry.exchanged())

  def typical(self) -> Self:
    geometry = self.geometry if self.is_static else self.geometry.typical()
    return self.with_geometry(_as_in_network(geometry) if self.in_network else geometry)

  def halved(self) -> Self | None:
    """This problem with half the images, or else pixels, or else groups; None if it is small."""
    forward = self.exchanged() if self.geometry.is_kernel_gradient else self
    geometry, axes, shards = forward.geometry, [*forward.geometry.axes], forward.shards
    if geometry.batch > shards:
      geometry = dataclasses.replace(geometry, batch=geometry.batch // shards // 2 * shards)
    elif (longest := max(geometry.output_shape, default=0)) > _SHORT:
      at = geometry.output_shape.index(longest)
      axes[at] = axes[at].halved()
      geometry = dataclasses.replace(geometry, axes=tuple(axes))
    elif geometry.groups > _SHORT:
      geometry = dataclasses.replace(geometry, groups=geometry.groups // 2)
    else:
      return None
    return self.with_geometry(geometry if forward is self else geometry.exchanged())

  def without_hints(self) -> Self:
    return dataclasses.replace(self, allows_hints=False)

  def carrier_of(self, dtype: np.dtype) -> np.dtype:
    """The type to move `dtype` as. XLA:CPU widens and rounds narrow floats around each move."""
    moves_bits = self.target.platform == "cpu" and self.target.is_compiling
    return carrier_of(dtype) if moves_bits else dtype

  @property
  def multiplies_bfloat16_on_cpu(self) -> bool:
    return self.target.platform == "cpu" and self.numerics.column == jnp.bfloat16

  def einsum(self, subscripts: str, *operands: jax.Array) -> jax.Array:
    """Multiplies in the columns' type, and adds up in the accumulator's."""
    numerics = self.numerics

    def kept_in_place(array: jax.Array) -> jax.Array:
      # JAX 0.10 would fold a transpose into a bfloat16 product, and have no kernel to run that.
      if not self.multiplies_bfloat16_on_cpu:
        return array
      return lax.optimization_barrier(array.reshape(without_ones(array.shape))).reshape(array.shape)

    y = jnp.einsum(
      subscripts,
      *(kept_in_place(operand.astype(numerics.column)) for operand in operands),
      precision=numerics.precision,
      preferred_element_type=numerics.accumulator,
    )
    return kept_in_place(y)

  def join_results(
    self, body: loops.Body, size: Size, tile: Size, axis: int, like: jax.Array
  ) -> jax.Array:
    """`loops.concatenate_tiles`, for finished tiles, which it rounds to the result's type."""
    result = self.numerics.result
    carrier = self.carrier_of(result)  # Otherwise each tile's write converts the whole result.
    joined = loops.concatenate_tiles(
      lambda span: body(span).astype(result).view(carrier), size, tile, axis, like
    )
    return joined.view(result)

  def unfused(self, compute: Callable[[], jax.Array], keeps_ones: bool = False) -> jax.Array:
    """`compute()`, which XLA:CPU may not fuse with what comes before or after it.

    Around a whole schedule, this seals it from the rest of the program. Otherwise XLA:CPU
    recomputes the input in each gather, and stores the broadcast operands of elementwise
    neighbours that it fuses with a matrix product.
    """
    return fusion.unfused(compute, self.target, keeps_ones) if self.allows_hints else compute()


def _as_in_network(geometry: Geometry) -> Geometry:
  """The geometry as it runs between dense layers, where XLA keeps wide images channels-last."""
  (lhs, rhs, out), last = geometry.layout, channels_last(len(geometry.axes)).lhs_spec
  has_wide_result = geometry.groups * geometry.features >= MIN_CHANNELS
  if geometry.is_kernel_gradient:  # Both operands are images, with two axes exchanged.
    exchanged = (last[1], last[0], *last[2:])
    lhs = exchanged if geometry.groups * geometry.batch >= MIN_CHANNELS else lhs
    rhs = exchanged if has_wide_result else rhs
  else:
    lhs = last if geometry.groups * geometry.channels >= MIN_CHANNELS else lhs
    out = last if has_wide_result else out
  return dataclasses.replace(geometry, layout=lax.ConvDimensionNumbers(lhs, rhs, out))
