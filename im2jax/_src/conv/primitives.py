"""The convolution primitives. They take lax's parameters, `options` and `context`.

Derivatives and batching are lax's own rules with the resulting convolutions replaced by ours, so
`grad(rewrite(f))` and `rewrite(grad(f))` are one program.

`im2jax_quantized_conv` may take two more operands of the result's type: the input's zero point, and
one zero point for each output feature of the kernel.
"""

from collections.abc import Callable, Mapping, Sequence
import dataclasses
import functools
import math
from typing import Any

import jax
from jax import lax
from jax.extend import core
import numpy as np

from im2jax._src import boundaries
from im2jax._src.conv import onednn_check, planning, sharding, zero_points
from im2jax._src.conv.column_matrix import Tiling
from im2jax._src.conv.columns import Columns
from im2jax._src.conv.problem import Numerics, Problem
from im2jax._src.conv.schedules.full import Full
from im2jax._src.conv.schedules.xla import Xla
from im2jax._src.family import Context
from im2jax._src.jax_compat import derivatives, experiments, jaxprs, primitives
from im2jax._src.jax_compat.lax_convolution import geometry_of, lax_convolve
from im2jax._src.options import Options, Strategy
from im2jax._src.passes.substitution import Substitution
from im2jax._src.sharding.labels import Labels
from im2jax._src.target import Target
from im2jax._src.windows import gathers
from im2jax._src.windows.dtypes import has_zero, is_integer, is_narrow_integer
from im2jax._src.windows.gathers import check_count, check_indices, check_steps
from im2jax._src.windows.geometry import Axis, Geometry, Variant
from im2jax._src.windows.sizes import is_static, surely_above
from im2jax._src.windows.symbolic import BOUNDS_ADVICE

lax_conv_p = lax.conv_general_dilated_p


def replace(eqn: core.JaxprEqn, options: Options, context: Context) -> core.JaxprEqn:
  """Our equation, with `options`, in place of a convolution's."""
  convolution = Convolution.of(jaxprs.operand_types(eqn), eqn.params)
  plain = dataclasses.replace(options, onednn=False)  # Do not run oneDNN's self-check yet.
  _check_limits(convolution.problem(plain, context, primitives.default_target()), options.strategy)
  params = {**eqn.params, "options": options, "context": context}
  return eqn.replace(primitive=PRIMITIVES[convolution.variant], params=params)


@functools.lru_cache(maxsize=64)
def substitution(options: Options, context: Context) -> Substitution:
  """Replaces each of lax's convolutions by ours."""
  return Substitution(
    lambda eqn, _: replace(eqn, options, context) if eqn.primitive is lax_conv_p else eqn
  )


def with_zero_points(
  convolve: Callable[[jax.Array, jax.Array], jax.Array],
  options: Options,
  context: Context,
  *operands: jax.Array,
) -> jax.Array:
  """Binds the quantized primitive, with the parameters that `convolve` gives to lax's."""
  x, w, x_zero, _ = operands
  wide = x_zero.dtype
  params = jaxprs.params_in(lambda: convolve(x.astype(wide), w.astype(wide)), lax_conv_p)
  return quantized_conv_p.bind(*operands, **params, options=options, context=context)


def _with_static_padding(x: jax.Array, w: jax.Array, **params: Any) -> jax.Array:
  """lax's convolution, in a form on which its rules work with symbolic sizes too.

  The rules refuse symbolic padding, and the transpose rules derive padding from the number of
  pixels after the last window. So an axis where either is symbolic is first padded or cropped to
  exactly what its windows read.
  """
  axes = []
  for axis in geometry_of(x.shape, w.shape, params).axes:
    tight = axis.with_output(axis.output)
    axes.append(axis if is_static(axis.low, axis.high, tight.high) else tight)
  x, rest = gathers.pad_if_symbolic(x, axes, params["dimension_numbers"].lhs_spec[2:])
  params["padding"] = tuple((axis.low, axis.high) for axis in rest)
  params["lhs_dilation"] = tuple(axis.input_dilation for axis in rest)
  # Unlike `bind`, lax's function makes operands agree on the mesh axes that they vary over.
  return lax_convolve(x, w, **params)


def _without_zero_points(
  *operands: jax.Array,
  options: Options,
  context: Context,
  target: Target | None = None,
  **params: Any,
) -> jax.Array:
  def plain(x: jax.Array, w: jax.Array) -> jax.Array:
    return substitution(options, context).call(lambda: _with_static_padding(x, w, **params))

  geometry = Convolution.of(operands, params).geometry
  return zero_points.convolve(geometry, plain, target, context.zero_points, *operands)


def _abstract_eval(*avals: Any, options: Options, context: Context, **params: Any) -> Any:
  if len(avals) > 2:
    centred = functools.partial(zero_points.centred, Convolution.of(avals, params).geometry)
    plain = jax.make_jaxpr(lambda *v: _with_static_padding(*centred(*v), **params))
    return plain(*avals).out_avals[0]
  result, _ = lax_conv_p.abstract_eval(*avals, **params)
  return result


def _expand(
  target: Target, *operands: jax.Array, options: Options, context: Context, **params: Any
) -> jax.Array:
  if len(operands) > 2:
    return _without_zero_points(
      *operands, options=options, context=context, target=target, **params
    )
  convolution = Convolution.of(operands, params)
  problem = convolution.problem(options, context, target)
  y = sharding.convolve(problem, options.strategy, context.pad_modes, *operands)
  return y.astype(convolution.result)


def _label(
  target: Target, *avals: Any, options: Options, context: Context, **params: Any
) -> Labels | None:
  convolution = Convolution.of(avals, params)
  if len(avals) > 2 or not has_zero(convolution.result):
    return None
  if target.platform != "cpu" and options.strategy == "auto" and not context.pad_modes:
    spread = convolution.problem(options, context, target)
    if planning.choose(spread, "auto").schedule == Xla() and not options.fast_math:
      return None  # XLA partitions its own convolution.
  problem = convolution.problem(options, context, dataclasses.replace(target, devices=1))
  return sharding.labels_of(problem, options.strategy, context.pad_modes)


def _batch(
  operands: Sequence[jax.Array],
  axes: tuple[int | None, ...],
  *,
  options: Options,
  context: Context,
  **params: Any,
) -> jax.Array:
  context = dataclasses.replace(context, is_mapped=True)
  if len(operands) > 2:
    convolve = functools.partial(_without_zero_points, options=options, context=context, **params)
  else:
    convolve = functools.partial(_with_static_padding, **params)
  return substitution(options, context).call(lambda: jax.vmap(convolve, axes)(*operands))


def _transpose(
  linear: int,
  cotangent: jax.Array,
  *operands: Any,
  options: Options,
  context: Context,
  **params: Any,
) -> jax.Array:
  """The cotangent of `operands[linear]`. That operand is given only as a type."""

  def convolve(operand: jax.Array) -> jax.Array:
    x, w = (operand, operands[1]) if linear == 0 else (operands[0], operand)
    if not modes:
      return _with_static_padding(x, w, **params)
    x, rest = boundaries.pad(x, params["dimension_numbers"].lhs_spec[2:], axes, modes)
    return lax_convolve(x, w, **{**params, "padding": [(axis.low, axis.high) for axis in rest]})

  aval, axes = operands[linear], geometry_of(operands[0].shape, operands[1].shape, params).axes
  context = dataclasses.replace(context, fusion=None)
  # A gradient keeps `pad_modes` where it can: a kernel gradient reads the same padding, and a
  # periodic convolution's transpose is periodic. Otherwise the padding is transposed explicitly.
  modes = context.pad_modes if linear == 0 else ()
  if all(map(_keeps_its_mode, axes, modes)):
    modes = ()
  else:
    context = dataclasses.replace(context, pad_modes=())
  try:
    return substitution(options, context).call(
      lambda: jax.linear_transpose(convolve, aval)(cotangent)[0]
    )
  except (ValueError, jax.errors.InconclusiveDimensionOperation) as error:
    if is_static(*cotangent.shape, *aval.shape) or str(error).startswith("im2jax"):
      raise
    raise ValueError(
      f"im2jax: this gradient needs a result that is surely not empty, got {cotangent.shape}. "
      + BOUNDS_ADVICE
    ) from error


def _keeps_its_mode(axis: Axis, mode: str) -> bool:
  return mode == "constant" or (mode == "wrap" and (axis.stride, axis.output) == (1, axis.size))


def _define_bilinear(name: str) -> core.Primitive:
  primitive = primitives.define(name, _abstract_eval, _expand, _batch, _label)
  derivatives.define_bilinear(primitive, _transpose)
  derivatives.checkpoint_as(primitive, lax_conv_p)
  experiments.treat_as(primitive, lax_conv_p)
  return primitive


conv_p = _define_bilinear("im2jax_conv")
depthwise_conv_p = _define_bilinear("im2jax_depthwise_conv")
conv_transpose_p = _define_bilinear("im2jax_conv_transpose")
quantized_conv_p = primitives.define(
  "im2jax_quantized_conv", _abstract_eval, _expand, _batch, _label
)
derivatives.define_constant(quantized_conv_p)

PRIMITIVES: Mapping[Variant, core.Primitive] = {
  "dense": conv_p,
  "grouped": conv_p,
  "depthwise": depthwise_conv_p,
  "transposed": conv_transpose_p,
  "quantized": quantized_conv_p,
}


@dataclasses.dataclass(frozen=True)
class Convolution:
  """What a convolution computes, wherever it runs."""

  geometry: Geometry
  operand: np.dtype  # The type that both operands have when they are multiplied.
  result: np.dtype
  precision: Any
  variant: Variant

  @classmethod
  def of(cls, operands: Sequence[Any], params: Mapping[str, Any]) -> "Convolution":
    x, w, *zeros = operands
    geometry = geometry_of(x.shape, w.shape, params)
    preferred = params["preferred_element_type"]
    result = jax.dtypes.canonicalize_dtype(x.dtype if preferred is None else preferred)
    operand = zero_points.contraction_type(geometry, x.dtype, w.dtype, result) if zeros else x.dtype
    widens = is_narrow_integer(x.dtype) and is_integer(result) and not is_narrow_integer(result)
    variant = "quantized" if zeros or widens else geometry.variant
    return cls(geometry, operand, result, params["precision"], variant)

  def problem(self, options: Options, context: Context, target: Target) -> Problem:
    # Schedules pad with zeros, so a type that has none is widened for them.
    operand, result = (t if has_zero(t) else np.float32 for t in (self.operand, self.result))
    numerics = Numerics.of(operand, result, self.precision, target.platform)
    return Problem(
      self.geometry,
      numerics,
      target,
      options.max_column_bytes,
      in_network=context.in_network,
      is_mapped=context.is_mapped,
      has_constant_kernel=context.has_constant_kernel,
      has_costly_input=context.has_costly_input,
      fusion=context.fusion,
      is_filter=context.whole_numbers or context.follows_fast_math,
      fast_math=options.fast_math and not context.whole_numbers,
      onednn=onednn_check.operand_types(numerics, target, options),
    )


def _check_limits(problem: Problem, strategy: Strategy) -> None:
  geometry, numerics = problem.geometry, problem.numerics
  check_steps(geometry)
  # The kernel gradient of an empty result has an empty window, and is zero.
  if 0 in geometry.window_shape and not geometry.is_kernel_gradient:
    raise ValueError(
      f"im2jax: the kernel has an empty window (shape {geometry.operand_shapes[1]})."
    )
  # A kernel gradient's channels are the images of the convolution that it belongs to.
  exchanged = problem.exchanged()
  is_gradient = geometry.is_kernel_gradient and Tiling().can_gather(exchanged)
  indexed = exchanged.geometry if is_gradient else geometry
  check_indices(indexed, indexed.batch)
  if problem.max_column_bytes < numerics.column.itemsize:
    raise ValueError(
      f"im2jax: max_column_bytes={problem.max_column_bytes} is less than one {numerics.column} "
      "element. Raise it; the default is 2**30."
    )
  if strategy != "full":
    return
  columns = Columns(geometry)
  size = Full().workspace(problem)
  if surely_above(size, problem.max_column_bytes):
    raise ValueError(
      f'im2jax: strategy="full" needs a column tensor of {size} bytes ({size / 2**20:,.1f} MiB, '
      f"shape {columns.shape}, {numerics.column}), but max_column_bytes is "
      f'{problem.max_column_bytes}. Use strategy="im2col", which tiles, or raise max_column_bytes.'
    )
  for count in (math.prod(columns.plane_shape), *columns.shape[1:]):
    check_count('elements per image with strategy="full"', count)
