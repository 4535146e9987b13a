"""The convolution primitives. They take lax's parameters and our options, and share their rules.

Derivatives and batching are lax's own rules with the resulting convolutions replaced by ours, so
`grad(rewrite(f))` and `rewrite(grad(f))` are one program.

`im2jax_quantized_conv` may take two more operands of the result's type: the input's zero point, and
one zero point for each output feature of the kernel.
"""

from collections.abc import Callable, Mapping, Sequence
import dataclasses
import functools
from typing import Any

import jax
from jax import lax
import jax.ad_checkpoint
from jax.extend import core
from jax.interpreters import ad, partial_eval
import numpy as np

from im2jax._src import jaxprs
from im2jax._src.geometry import Geometry, Variant
from im2jax._src.lowering import limits, plan, windows, zero_points
from im2jax._src.lowering.numerics import Numerics, is_integer, is_narrow_integer
from im2jax._src.options import Options
from im2jax._src.primitives import expansion
from im2jax._src.sizes import is_static

lax_conv_p = lax.conv_general_dilated_p


@dataclasses.dataclass(frozen=True)
class Convolution:
  """One use of a convolution primitive, lax's or ours."""

  geometry: Geometry
  operand: np.dtype  # The type that both operands have when they are multiplied.
  result: np.dtype
  precision: Any
  variant: Variant

  @classmethod
  def of(cls, operands: Sequence[Any], params: Mapping[str, Any]) -> "Convolution":
    x, w, *zeros = operands
    geometry = jaxprs.geometry_of(x.shape, w.shape, params)
    preferred = params["preferred_element_type"]
    result = jax.dtypes.canonicalize_dtype(x.dtype if preferred is None else preferred)
    operand = zero_points.contraction_type(geometry, x.dtype, w.dtype, result) if zeros else x.dtype
    widens = is_narrow_integer(x.dtype) and is_integer(result) and not is_narrow_integer(result)
    variant = "quantized" if zeros or widens else geometry.variant
    return cls(geometry, operand, result, params["precision"], variant)

  def numerics(self, target: plan.Target) -> Numerics:
    return Numerics.of(self.operand, self.result, self.precision, target.platform)

  def check(self, options: Options) -> None:
    limits.check_convolution(self.geometry, self.numerics(expansion.default_target()), options)

  def plan(self, options: Options, target: plan.Target) -> plan.Plan:
    return plan.choose(self.geometry, self.numerics(target), options, target)


def replace(eqn: core.JaxprEqn, options: Options) -> core.JaxprEqn:
  """Our equation in place of lax's convolution. Any other is returned as it is."""
  if eqn.primitive is not lax_conv_p:
    return eqn
  convolution = Convolution.of(jaxprs.operand_types(eqn), eqn.params)
  convolution.check(options)
  params = {**eqn.params, "options": options}
  return eqn.replace(primitive=PRIMITIVES[convolution.variant], params=params)


@functools.lru_cache(maxsize=64)
def substitution(options: Options) -> jaxprs.Substitution:
  """Replaces each of lax's convolutions by ours."""
  return jaxprs.Substitution(functools.partial(replace, options=options))


def with_zero_points(
  convolve: Callable[[jax.Array, jax.Array], jax.Array], options: Options, *operands: jax.Array
) -> jax.Array:
  """Binds the quantized primitive, with the parameters that `convolve` gives to lax's."""
  x, w, x_zero, _ = operands
  traced = jax.make_jaxpr(lambda: convolve(x.astype(x_zero.dtype), w.astype(x_zero.dtype)))()
  (params,) = (eqn.params for eqn in traced.eqns if eqn.primitive is lax_conv_p)
  return quantized_conv_p.bind(*operands, **params, options=options)


def _lax_convolve(x: jax.Array, w: jax.Array, **params: Any) -> jax.Array:
  """lax's convolution, in a form on which its rules work with symbolic sizes too.

  They refuse symbolic padding, and the transposes derive some from what the last stride leaves
  unread. So such an axis is first padded or cropped to exactly what its windows read.
  """
  axes = []
  for axis in jaxprs.geometry_of(x.shape, w.shape, params).axes:
    tight = axis.with_output(axis.output)
    axes.append(axis if is_static(axis.low, axis.high, tight.high) else tight)
  x, rest = windows.pad_if_symbolic(x, axes, params["dimension_numbers"].lhs_spec[2:])
  params["padding"] = tuple((axis.low, axis.high) for axis in rest)
  params["lhs_dilation"] = tuple(axis.input_dilation for axis in rest)
  # Not `bind`: the function makes operands agree on the mesh axes that they vary over.
  return lax.conv_general_dilated(x, w, **params)


def _without_zero_points(*operands: jax.Array, options: Options, **params: Any) -> jax.Array:
  def plain(x: jax.Array, w: jax.Array) -> jax.Array:
    return substitution(options).call(lambda: _lax_convolve(x, w, **params))

  return zero_points.convolve(Convolution.of(operands, params).geometry, plain, *operands)


def _abstract_eval(*avals: Any, options: Options, **params: Any) -> Any:
  if len(avals) > 2:
    expand = functools.partial(_without_zero_points, options=options, **params)
    return jax.make_jaxpr(expand)(*avals).out_avals[0]
  result, _ = lax_conv_p.abstract_eval(*avals, **params)
  return result


def _expand(
  target: plan.Target, *operands: jax.Array, options: Options, **params: Any
) -> jax.Array:
  if len(operands) > 2:
    return _without_zero_points(*operands, options=options, **params)
  convolution = Convolution.of(operands, params)
  return convolution.plan(options, target).run(*operands).astype(convolution.result)


def _batch(
  operands: Sequence[jax.Array], axes: tuple[int | None, ...], *, options: Options, **params: Any
) -> jax.Array:
  if len(operands) > 2:
    convolve = functools.partial(_without_zero_points, options=options, **params)
  else:
    convolve = functools.partial(_lax_convolve, **params)
  return substitution(options).call(lambda: jax.vmap(convolve, axes)(*operands))


def _transpose(
  linear: int, cotangent: jax.Array, *operands: Any, options: Options, **params: Any
) -> jax.Array:
  """The cotangent of `operands[linear]`, of which only the type is known."""

  def convolve(operand: jax.Array) -> jax.Array:
    x, w = (operand, operands[1]) if linear == 0 else (operands[0], operand)
    return _lax_convolve(x, w, **params)

  aval = operands[linear].aval
  return substitution(options).call(lambda: jax.linear_transpose(convolve, aval)(cotangent)[0])


def _quantized_jvp(
  primals: Sequence[jax.Array], _tangents: Sequence[Any], **params: Any
) -> tuple[jax.Array, ad.Zero]:
  result = quantized_conv_p.bind(*primals, **params)
  return result, ad.Zero(jax.typeof(result).to_tangent_aval())


def _checkpoint(
  saveable: Callable[..., Any],
  unknown: Sequence[bool],
  available: Sequence[bool],
  eqn: core.JaxprEqn,
) -> tuple[Any, ...]:
  """Splits an equation for `jax.checkpoint`, whose policies know only lax's primitive."""
  residuals = [
    atom
    for atom, is_available in zip(eqn.invars, available, strict=True)
    if isinstance(atom, core.Var) and not is_available
  ]
  if any(unknown):
    return None, eqn, [True], [True], residuals
  params = {name: value for name, value in eqn.params.items() if name != "options"}
  decision = saveable(lax_conv_p, *jaxprs.operand_types(eqn), **params)
  if decision and decision is not jax.ad_checkpoint.Recompute:
    return eqn, None, [False], [False], []
  return eqn, eqn, [False], [True], residuals


def _define_bilinear(name: str) -> core.Primitive:
  primitive = expansion.define(name, _abstract_eval, _expand, _batch)
  ad.defbilinear(primitive, functools.partial(_transpose, 0), functools.partial(_transpose, 1))
  partial_eval.partial_eval_jaxpr_custom_rules[primitive] = _checkpoint
  return primitive


conv_p = _define_bilinear("im2jax_conv")
depthwise_conv_p = _define_bilinear("im2jax_depthwise_conv")
conv_transpose_p = _define_bilinear("im2jax_conv_transpose")
quantized_conv_p = expansion.define("im2jax_quantized_conv", _abstract_eval, _expand, _batch)
ad.primitive_jvps[quantized_conv_p] = _quantized_jvp

PRIMITIVES: Mapping[Variant, core.Primitive] = {
  "dense": conv_p,
  "grouped": conv_p,
  "depthwise": depthwise_conv_p,
  "transposed": conv_transpose_p,
  "quantized": quantized_conv_p,
}
