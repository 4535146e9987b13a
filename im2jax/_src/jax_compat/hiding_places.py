"""Finds the code in a jaxpr that a `Substitution` cannot edit."""

from typing import Any
import weakref

import jax
from jax.extend import core, source_info_util

from im2jax._src.jax_compat import sources
from im2jax._src.jax_compat.inner import inner_jaxprs, is_remat3, within
from im2jax._src.jax_compat.jaxprs import body_of

# Primitives that hold code which substitution cannot edit.
_OPAQUE = {
  "call_exported": "an exported function",
  "call_hi_primitive": "a hijax primitive",
  "custom_partitioning": "a custom_partitioning rule",
  "custom_vmap_call": "a custom_vmap rule",
  "linear_call": "a linear_call transpose",
  "pallas_call": "a Pallas kernel",
}

_hiding_places: weakref.WeakKeyDictionary[Any, tuple[str, ...]] = weakref.WeakKeyDictionary()


def hiding_places(jaxpr: Any) -> tuple[str, ...]:
  """The places in `jaxpr` where a convolution may be out of a `Substitution`'s reach."""
  if jaxpr not in _hiding_places:
    places = []
    for eqn in jaxpr.eqns:
      if eqn.primitive.name in _OPAQUE and not is_remat3(eqn) and _may_convolve(eqn):
        source = sources.source_of(eqn.source_info, source_info_util.current())
        places.append(f"{_OPAQUE[eqn.primitive.name]} at {source}")
      for inner in inner_jaxprs(eqn):
        places.extend(hiding_places(inner))
    _hiding_places[jaxpr] = tuple(dict.fromkeys(places))
  return _hiding_places[jaxpr]


def _may_convolve(eqn: core.JaxprEqn) -> bool:
  if eqn.primitive.name == "call_exported":
    module = eqn.params["exported"].mlir_module()
    return "stablehlo.convolution" in module or "stablehlo.dynamic_conv" in module
  if eqn.primitive.name == "pallas_call":
    return _convolves(eqn.params["jaxpr"])
  if eqn.primitive.name == "call_hi_primitive":  # Much of `jax.numpy` is made of these.
    expansion = body_of(eqn)
    return _convolves(expansion) or bool(hiding_places(expansion))
  return True


def _convolves(jaxpr: Any) -> bool:
  eqns = (inner for eqn in jaxpr.eqns for inner in within(eqn))
  return any(eqn.primitive is jax.lax.conv_general_dilated_p for eqn in eqns)
