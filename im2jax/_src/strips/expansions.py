"""Equations that stand for simpler ones: calls, loops over layers, and `jax.image.resize`."""

from collections.abc import Callable, Sequence
import functools
import itertools
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.image import ResizeMethod
import jax.numpy as jnp

from im2jax._src.jax_compat import jaxprs, primitives
from im2jax._src.jax_compat.inner import within
from im2jax._src.jax_compat.jaxprs import body_of
from im2jax._src.passes.interpreter import interpret
from im2jax._src.sampling.bands import jax_resize
from im2jax._src.sampling.resize import resize
from im2jax._src.strips import values
from im2jax._src.strips.axes import PER_ELEMENT
from im2jax._src.strips.values import Origin, Value

# A scan over layers is unrolled, since each layer has its own delay. More take minutes to compile.
_MAX_LAYERS = 128


def expansion_of(eqn: core.JaxprEqn, operands: Sequence[Value]) -> Any:
  """A jaxpr to follow in place of `eqn`, or None."""
  name, walked = eqn.primitive.name, values.walked_among(operands)
  if name == "jit" and walked and (ours := _as_our_resize(eqn, walked[0].axis)):
    return jaxprs.trace_on_operands_of(eqn, ours)
  if name == "im2jax_extend" or (name == "im2jax_quantized_conv" and len(operands) > 2):
    return primitives.expanded(eqn) if walked else None
  if name == "xla_metadata_value":
    return jaxprs.trace_on_operands_of(eqn, lambda x: x)
  if name == "optimization_barrier" and walked:
    return jaxprs.trace_on_operands_of(eqn, lambda *arrays: arrays)
  if name == "scan" and walked and 0 < eqn.params["length"] <= _MAX_LAYERS:
    steps = values.walked_among(operands[sum(jaxprs.counts_of_scan(eqn)) :])
    if all(value.axis for value in steps):
      return jaxprs.trace_on_operands_of(eqn, functools.partial(_unrolled, eqn))
  return body_of(eqn)


def is_elementwise_call(eqn: core.JaxprEqn) -> bool:
  names = {*PER_ELEMENT, "jit", "custom_jvp_call", "broadcast_in_dim"} - {"bitcast_convert_type"}
  shapes = {(), jaxprs.result_type(eqn).shape}
  return not eqn.params["num_consts"] and all(
    inner.primitive.name in names
    and {v.aval.shape for v in (*inner.invars, *inner.outvars)} <= shapes  # type: ignore[attr-defined]
    and (inner.primitive.name != "broadcast_in_dim" or not inner.params["broadcast_dimensions"])
    for inner in within(eqn)
  )


def call_on_strips(origin: Origin, strips: Sequence[jax.Array]) -> list[jax.Array]:
  """Runs an elementwise `custom_jvp`, such as `relu`, with its rule, for second derivatives."""
  eqn, shape = origin.eqn, max((strip.shape for strip in strips), key=len)

  def apply(inner: core.JaxprEqn, arrays: Sequence[Any]) -> list[Any]:
    name = inner.primitive.name
    if name == "custom_jvp_call" and any(map(jnp.ndim, arrays)):
      return call_on_strips(Origin(inner), arrays)
    if body := body_of(inner):
      return run(body, *arrays)
    if name == "broadcast_in_dim" and inner.params["shape"] == jaxprs.result_type(eqn).shape:
      return jaxprs.bind(inner, arrays, shape=shape)
    if name not in PER_ELEMENT:
      raise NotImplementedError(f"tiled: the derivative of {origin} is not elementwise.")
    return jaxprs.bind(inner, arrays)

  def run(closed: Any, *arrays: jax.Array) -> list[Any]:
    return interpret(closed.jaxpr, [*closed.consts, *arrays], apply)

  def rule(primals: Any, tangents: Any) -> Any:
    types = jaxprs.operand_types(eqn)
    traced = jax.make_jaxpr(lambda p, t: jax.jvp(lambda *v: jaxprs.bind(eqn, v), p, t))
    results = run(traced(types, [t.to_tangent_aval() for t in types]), *primals, *tangents)
    return results[: len(eqn.outvars)], results[len(eqn.outvars) :]

  call = jax.custom_jvp(lambda *arrays: run(eqn.params["call_jaxpr"], *arrays))
  call.defjvp(rule)
  return call(*strips)


def _unrolled(eqn: core.JaxprEqn, *arrays: jax.Array) -> list[jax.Array]:
  (constants, carries), body = jaxprs.counts_of_scan(eqn), eqn.params["jaxpr"]
  carry, rows = [*arrays[constants : constants + carries]], list[Any]()
  order = -1 if eqn.params["reverse"] else 1
  for i in range(eqn.params["length"])[::order]:
    layer = (lax.index_in_dim(x, i, keepdims=False) for x in arrays[constants + carries :])
    results = jax.core.eval_jaxpr(body.jaxpr, body.consts, *arrays[:constants], *carry, *layer)
    carry, rows = results[:carries], [*rows, results[carries:]]
  return [*carry, *(jnp.stack(column) for column in zip(*rows[::order], strict=True))]


def _as_our_resize(eqn: core.JaxprEqn, axis: int) -> Callable[..., jax.Array] | None:
  """`jax.image.resize` by a whole factor. Its settings are found by tracing it with each."""
  if not jaxprs.may_be_image_resize(eqn):
    return None
  before, shape = jaxprs.operand_types(eqn)[0].shape, jaxprs.result_type(eqn).shape
  if len(before) != len(shape) or max(sizes := (before[axis], shape[axis])) % max(1, min(sizes)):
    return None
  text = str(eqn.params["jaxpr"])
  for precision, method, antialias in itertools.product(
    (lax.Precision.HIGHEST, None, *lax.Precision), ResizeMethod, (True, False)
  ):
    settings: dict[str, Any] = dict(shape=shape, method=method, antialias=antialias)
    traced = jaxprs.trace_on_operands_of(
      eqn, functools.partial(jax_resize, precision=precision, **settings)
    )
    if [str(inner.params.get("jaxpr")) for inner in traced.eqns] == [text]:
      return functools.partial(resize, **settings)
  return None
