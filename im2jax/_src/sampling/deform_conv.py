"""`deform_conv`: a convolution whose columns are sampled between pixels."""

from collections.abc import Sequence
import dataclasses
import functools
from typing import Any, Unpack

import jax
from jax import lax
from jax.extend import core
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
import numpy as np

from im2jax._src.arguments import dtypes, layouts
from im2jax._src.arguments.caller import Caller, PerAxis, check_precision
from im2jax._src.arguments.padding import Padding, sliding_axes
from im2jax._src.conv import kernels
from im2jax._src.conv.columns import Columns
from im2jax._src.conv.family import Record
from im2jax._src.conv.schedules.full import Full
from im2jax._src.conv.schedules.tiles import Tiles
from im2jax._src.family import Family, shared_fields
from im2jax._src.jax_compat import fusion, primitives
from im2jax._src.options import OptionKeywords, Options
from im2jax._src.passes.sites import Site
from im2jax._src.planning.plan import Plan
from im2jax._src.sampling import sample
from im2jax._src.sampling.positions import Interpolation, Neighbourhoods, Position
from im2jax._src.sampling.sample import DEFORM_CONV, Sampling, bind, tables_of
from im2jax._src.sharding.blockwise import Device, nested_in
from im2jax._src.windows import loops
from im2jax._src.windows.dtypes import accumulator_of
from im2jax._src.windows.geometry import Geometry, in_layout
from im2jax._src.windows.loops import Span
from im2jax._src.windows.sizes import known_or

_REASON = "its columns are read between pixels"


def deform_conv(
  x: ArrayLike,
  w: ArrayLike,
  offsets: ArrayLike,
  bias: ArrayLike | None = None,
  *,
  mask: ArrayLike | None = None,
  strides: PerAxis = 1,
  padding: Padding = "VALID",
  dilation: PerAxis = 1,
  groups: int = 1,
  layout: str | None = None,
  kernel_layout: str | None = None,
  precision: lax.PrecisionLike = None,
  preferred_element_type: DTypeLike | None = None,
  **options: Unpack[OptionKeywords],
) -> jax.Array:
  """A convolution whose taps each move by an offset, as in torchvision and ONNX's DeformConv.

  >>> x, w = jnp.array([[[0.0], [8.0]]]), jnp.ones((1, 1, 1))
  >>> im2jax.deform_conv(x, w, offsets=jnp.full((1, 2, 1), 0.25)).ravel()
  Array([2., 6.], dtype=float32)

  Taps interpolate linearly between pixels, and read zeros outside the image. Integers give floats.
  The arguments that are not listed are `conv`'s.

  Args:
    offsets: how far each tap moves, in pixels, with the result's layout and spatial shape. Its
      channel axis is `[offset groups, taps, spatial axes]`, flattened. The channels of `x` are
      split equally among the offset groups.
    mask: a factor for each tap, laid out like `offsets` with the channels `[offset groups, taps]`.
    **options: `max_column_bytes`, and `strategy="full"` for all the columns at once.
  """
  caller = Caller("deform_conv")
  checked = Options().updated(caller.function, options)
  check_precision(caller, precision)
  x, w = caller.array("x", x), caller.array("w", w)
  image = layouts.layout_of(caller, x, layout)
  if "C" in image.lacks:
    raise caller.value_error(f"layout {image.typed} has no C, which offsets needs. Add that axis.")
  images = layouts.to_channels_last(caller, image, x)
  kernel = kernels.dense(caller, image.complete(x), image, w, kernel_layout, groups)
  if 0 in kernel.window:
    raise caller.value_error(f"w has an empty window (shape {w.shape}).")
  axes = sliding_axes(caller, images.shape[1:-1], kernel.window, strides, dilation, padding, False)
  sizes = images.shape[0], w.shape[kernel.spec[1]], kernel.features // kernel.groups, kernel.groups
  numbers = lax.ConvDimensionNumbers(image.spec, kernel.spec, image.spec)
  geometry = Geometry(axes, *sizes, False, numbers)
  offsets, mask = _offsets_and_mask(caller, image, geometry, offsets, mask)

  bias = None if bias is None else dtypes.per_feature(caller, "bias", bias, kernel.features)
  x, w = (v if jnp.issubdtype(v.dtype, jnp.inexact) else v.astype(float) for v in (images, w))
  result = dtypes.result_type(caller, x, w, bias, preferred_element_type)
  wide = functools.reduce(np.promote_types, (accumulator_of(t) for t in (x.dtype, w.dtype, result)))
  how, parts = Interpolation(1, "constant"), offsets.shape[-3]
  precision = tuple(precision) if isinstance(precision, list) else precision
  if precision is None:  # By the time it is lowered, the caller's `with` block may have ended.
    precision = jax.default_matmul_precision.value or "default"
  program = DeformConv(how, parts, geometry=geometry, precision=precision)
  w = w.transpose(*kernel.spec[2:], *kernel.spec[1::-1]).reshape(
    geometry.taps, sizes[1], kernel.features
  )
  _check_columns(caller, geometry, wide, checked)
  y = _deform_conv(x.astype(wide), w.astype(wide), offsets, mask, program, checked)
  if bias is not None:
    y += jnp.broadcast_to(bias.astype(wide), (*[1] * (y.ndim - 1), kernel.features))
  return image.from_channels_last(y.astype(result))


def _offsets_and_mask(
  caller: Caller, image: layouts.Layout, geometry: Geometry, offsets: Any, mask: Any
) -> tuple[jax.Array, jax.Array | None]:
  """Returns `offsets` as `[N, *output, offset groups, taps, rank]`, and `mask` without `rank`."""
  rank, pixels = len(geometry.axes), (geometry.batch, *geometry.output_shape)

  def read(name: str, value: Any, per_group: int, parts: int | None = None) -> jax.Array:
    array = caller.real(name, value)
    found = array.shape[image.typed.index("C")] if array.ndim == len(image.typed) else 0
    parts = parts or max(1, found // per_group)
    wanted = in_layout((pixels[0], parts * per_group, *pixels[1:]), image.spec)
    if array.shape != (wanted := wanted[len(image.lacks) :]):
      raise caller.value_error(
        f"{name} has shape {array.shape}, but needs {wanted}: the result's layout and spatial "
        f"shape, with {per_group} channels for each offset group."
      )
    return layouts.to_channels_last(caller, image, array).reshape(
      *pixels, parts, geometry.taps, per_group // geometry.taps
    )

  offsets = read("offsets", offsets, geometry.taps * rank)
  if (channels := geometry.groups * geometry.channels) % (parts := offsets.shape[-3]):
    raise caller.value_error(
      f"offsets has {parts} offset groups, which do not divide the {channels} channels of x."
    )
  return offsets, None if mask is None else read("mask", mask, geometry.taps, parts)[..., 0]


def _check_columns(caller: Caller, geometry: Geometry, dtype: np.dtype, options: Options) -> None:
  is_whole = options.strategy == "full"
  rows = known_or(geometry.batch, 1) * geometry.positions if is_whole else sample.COPIES
  needed = rows * geometry.groups * geometry.terms * dtype.itemsize
  if needed > options.max_column_bytes:
    raise caller.value_error(
      f'strategy="{options.strategy}" needs {needed} bytes for a tile of columns, but '
      f"max_column_bytes is {options.max_column_bytes}."
    )


@functools.partial(jax.jit, static_argnums=(4, 5))
def _deform_conv(
  x: jax.Array, w: jax.Array, offsets: jax.Array, mask: Any, program: Any, options: Options
) -> jax.Array:
  geometry, real, positions = program.geometry, jnp.finfo(x.dtype).dtype, []
  if 0 in (*x.shape, *w.shape, *offsets.shape):
    return jnp.zeros((*offsets.shape[:-3], w.shape[-1]), x.dtype)
  offsets, mask = offsets.swapaxes(-2, -3), None if mask is None else mask.mT.astype(real)
  taps = np.indices(geometry.window_shape, np.int32).reshape(
    -1, *[1] * (x.ndim - 1), geometry.taps, 1
  )
  for i, axis in enumerate(geometry.axes):
    whole, fraction = Position.of(offsets[..., i], real)
    outputs = lax.broadcasted_iota(np.int32, whole.shape, 1 + i)
    positions.append(Position(whole + axis.read(outputs, taps[i]) - axis.low, fraction))
  return _convolve(program, x, w, positions, mask, options)


def _replace(eqn: core.JaxprEqn, _: Site, options: Options) -> core.JaxprEqn:
  return eqn.replace(params={**eqn.params, "options": options})


def _describe(eqn: core.JaxprEqn, site: Site, options: Any) -> Record:
  program, dtype = nested_in(eqn.params["program"])[-1], eqn.params["dtype"]
  geometry, is_whole = program.geometry, options.strategy == "full"
  terms, device = geometry.groups * geometry.terms, Device(primitives.default_target(), {}, options)
  fields = shared_fields(eqn, site, geometry, Plan(Full if is_whole else Tiles, _REASON))
  fields |= dict(input_shape=geometry.operand_shapes[0], output_shape=geometry.result_shape)
  return Record(
    **fields | dict(dtype=dtype),
    variant="deformable",
    kernel_shape=geometry.operand_shapes[1],
    groups=geometry.groups,
    column_shape=Columns(geometry).shape,
    column_bytes=program.tile(device, geometry.rows, terms, dtype) * terms * dtype.itemsize,
    flops=geometry.flops,
    index_map=Columns(geometry).index_map,
  )


DEFORMABLE = Family((), {DEFORM_CONV.primitive}, _replace, _describe)


def _convolve(
  program: "DeformConv",
  x: jax.Array,
  w: jax.Array,
  positions: Sequence[Position],
  mask: jax.Array | None,
  options: Options,
) -> jax.Array:
  """A deformable convolution of `x` with the kernel `w[taps, C, F]`.

  The positions and the mask have the shape `[N, *output, taps, offset groups]`.
  """
  starts, fractions = tables_of(program.how, x, positions)
  fractions = fractions if mask is None else jnp.concatenate([fractions, mask[None]])
  operands = x, lax.collapse(starts, x.ndim), lax.collapse(fractions, x.ndim), w
  return bind(DEFORM_CONV, program, operands, w.shape[-1], options)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeformConv(Sampling):
  """Like `Sampling`, with a kernel in place of `fills`. `geometry` is the layer without offsets."""

  geometry: Geometry
  precision: Any

  def run(self, device: Device, /, *operands: jax.Array) -> jax.Array:
    (pixels, windows), w = self._flat(*operands[:3]), operands[3]
    transposed = fusion.unfused(lambda: w.transpose(2, 0, 1), device.target)

    def product(span: Span) -> jax.Array:
      columns = self._columns(device, windows.of(span), pixels)
      return self._einsum("mtgc,gftc->mgf", columns, transposed).reshape(span.size, -1)

    rows = windows.rows.size
    tile = self.tile(device, rows, windows.starts.shape[-1] * pixels.shape[-1], pixels.dtype)
    y = loops.concatenate_tiles(product, rows, tile, 0, pixels)
    return y.reshape(*operands[1].shape[1:-1], -1)

  def _columns(self, device: Device, windows: Neighbourhoods, pixels: jax.Array) -> jax.Array:
    return fusion.unfused(lambda: windows.read(pixels, self._fills(pixels)), device.target)

  def _fills(self, last: jax.Array) -> Any:
    return np.array([0, np.nan], last.dtype)

  def _columns_cotangent(self, dy: jax.Array, last: jax.Array) -> jax.Array:
    return self._einsum("mgf,tcgf->mtgc", dy, last)

  def _last_operand_cotangent(
    self, device: Device, windows: Neighbourhoods, pixels: Any, dy: Any, last: Any
  ) -> Any:
    transposed = fusion.unfused(lambda: dy.T, device.target)  # The plain product is the fastest.
    columns = self._columns(device, windows, pixels)
    y = fusion.unfused(lambda: self._einsum("gfm,mtgc->gftc", transposed, columns), device.target)
    return y.reshape(last.shape[-1], -1).T

  def _einsum(self, subscripts: str, *operands: jax.Array) -> jax.Array:
    """`jnp.einsum`, after reshaping the operands to fit. With one group they are plain matrices."""
    layer = self.geometry
    sizes = dict(m=-1, t=layer.taps * layer.channels, c=1, g=layer.groups, f=layer.features)
    if layer.groups == 1:
      subscripts = subscripts.replace("g", "").replace("c", "")
    else:
      sizes |= dict(t=layer.taps, c=layer.channels)
    pairs = zip(operands, subscripts.split("->")[0].split(","), strict=True)
    shaped = (operand.reshape([sizes[label] for label in labels]) for operand, labels in pairs)
    return jnp.einsum(subscripts, *shaped, precision=self.precision)
