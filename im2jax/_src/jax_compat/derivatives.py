"""Gives primitives their rules for differentiation and for `jax.checkpoint`."""

from collections.abc import Callable, Sequence
import functools
from typing import Any

import jax
import jax.ad_checkpoint
from jax.extend import core
from jax.interpreters import ad, partial_eval
import numpy as np

from im2jax._src.jax_compat.jaxprs import operand_types


def zeros_of(aval: Any) -> jax.Array:
  """Zeros of a type, with its sharding, and in a `shard_map` the mesh axes that it varies over."""
  is_key = jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)  # JAX's would have another shape.
  return jax.lax.full(aval.shape, 0, aval.dtype) if is_key else ad.zeros_like_aval(aval)


def define_linear(primitive: core.Primitive, transpose: Callable[..., jax.Array]) -> None:
  """`transpose` takes `(cotangent, operand's type, **params)` to the one operand's cotangent."""

  def rule(cotangent: jax.Array, x: Any, **params: Any) -> list[jax.Array]:
    return [_sharded_as(x.aval, transpose(cotangent, x.aval, **params))]

  ad.deflinear2(primitive, rule)


def define_bilinear(primitive: core.Primitive, transpose: Callable[..., jax.Array]) -> None:
  """`transpose` takes `(i, cotangent, *operands, **params)` to the cotangent of `operands[i]`.

  `operands[i]` itself is unknown, so its type is passed in its place.
  """

  def rule(i: int, cotangent: jax.Array, *operands: Any, **params: Any) -> jax.Array:
    typed, mesh = [*operands], jax.typeof(cotangent).sharding.mesh
    typed[i] = aval = operands[i].aval
    if aval.sharding.mesh.empty:  # As for a NumPy array. lax would treat its sharding as unknown.
      typed[i] = aval.update(sharding=aval.sharding.update(mesh=mesh))
    return transpose(i, cotangent, *typed, **params)

  ad.defbilinear(primitive, functools.partial(rule, 0), functools.partial(rule, 1))


def define_selection(primitive: core.Primitive, select: Callable[..., jax.Array]) -> None:
  """Defines the JVP of a primitive that picks elements of `x`: `select(tangent, x, **params)`."""
  ad.defjvp(primitive, select)


def define_linear_in_first(primitive: core.Primitive, adjoint: core.Primitive) -> None:
  """Defines the rules of a primitive that is linear in the first of its two operands.

  The second has no derivative. `adjoint` is the transpose, and takes the same second operand.
  """
  ad.defjvp(primitive, lambda tangent, _, x, **params: primitive.bind(tangent, x, **params), None)

  def transpose(cotangent: Any, _: Any, x: jax.Array, **params: Any) -> list[Any]:
    return [None if type(cotangent) is ad.Zero else adjoint.bind(cotangent, x, **params), None]

  ad.primitive_transposes[primitive] = transpose


def define_general(
  primitive: core.Primitive, tangent: Callable[..., jax.Array], transpose: Callable[..., jax.Array]
) -> None:
  """Defines the JVP and the transpose of a primitive with any number of operands.

  `tangent(tangents, *operands, **params)` returns the result's tangent.
  `transpose(i, cotangent, linear, known, **params)` returns the cotangent of operand `i`.
  `tangents`, `linear` (the linear operands' types) and `known` (the other operands) are dicts
  keyed by operand position.
  """

  def jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    result = primitive.bind(*primals, **params)
    given = {i: t for i, t in enumerate(tangents) if type(t) is not ad.Zero and _is_inexact(t)}
    if not (given and _is_inexact(result)):
      return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, tangent(given, *primals, **params)

  def rule(cotangent: Any, *operands: Any, **params: Any) -> list[Any]:
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    known = {i: x for i, x in enumerate(operands) if i not in linear}
    results: list[Any] = [None] * len(operands)
    for i in linear if type(cotangent) is not ad.Zero else ():
      results[i] = _sharded_as(linear[i], transpose(i, cotangent, linear, known, **params))
    return results

  ad.primitive_jvps[primitive], ad.primitive_transposes[primitive] = jvp, rule


def _is_inexact(x: jax.Array) -> bool:
  return jax.dtypes.issubdtype(x.dtype, np.inexact)


def _sharded_as(wanted: Any, x: jax.Array) -> jax.Array:
  return jax.sharding.reshard(x, wanted.sharding) if wanted.sharding.mesh.explicit_axes else x


def define_constant(primitive: core.Primitive) -> None:
  """Makes every derivative zero, as for integers."""

  def jvp(primals: Sequence[jax.Array], _tangents: Any, **params: Any) -> tuple[jax.Array, Any]:
    result = primitive.bind(*primals, **params)
    return result, ad.Zero(jax.typeof(result).to_tangent_aval())

  ad.primitive_jvps[primitive] = jvp


def checkpoint_as(primitive: core.Primitive, original: core.Primitive) -> None:
  """Lets checkpoint policies see `primitive` as `original`. Results do not depend on it."""
  rules = getattr(partial_eval, "partial_eval_jaxpr_custom_rules", {})
  rules[primitive] = functools.partial(_checkpoint, original)


def _checkpoint(
  original: core.Primitive,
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
  params = {name: value for name, value in eqn.params.items() if name not in ("options", "context")}
  decision = saveable(original, *operand_types(eqn), **params)
  if decision and decision is not jax.ad_checkpoint.Recompute:
    return eqn, None, [False], [False], []
  return eqn, eqn, [False], [True], residuals
