"""Gives primitives their rules for JAX's experimental `jet`, `sparsify` and `roofline`.

Only those tools need the rules, so a tool that JAX has removed or changed is skipped.
"""

from collections.abc import Callable
import contextlib
import dataclasses
import functools
from typing import Any

import jax
from jax.extend import core

_if_present = functools.partial(contextlib.suppress, ImportError, AttributeError, KeyError)


def treat_as(primitive: core.Primitive, original: core.Primitive) -> None:
  """Reuses the tools' rules for `original`, whose parameters lack only `options` and `context`."""
  with _if_present():
    from jax.experimental import jet

    rule: Any = jet.jet_rules[original]  # The generic rule for bilinear primitives.

    def jet_rule(*args: Any, **params: Any) -> Any:
      is_plain = not params["context"].pad_modes
      return (_without_options(rule) if is_plain else functools.partial(rule.func, primitive))(
        *args, **params
      )

    jet.jet_rules[primitive] = jet_rule
  with _if_present():
    from jax.experimental.sparse.transform import sparse_rules_bcoo

    sparse_rules_bcoo[primitive] = _without_options(sparse_rules_bcoo[original])
  with _if_present():
    from jax.experimental import roofline

    def estimate(ctx: Any, *_: Any, options: Any, context: Any, **params: Any) -> Any:
      shapes = (jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in ctx.avals_in)
      _, cost = roofline.roofline(functools.partial(original.bind, **params))(*shapes)
      return dataclasses.replace(cost, peak_hbm_bytes=0)  # The caller counts the live arrays.

    roofline.register_roofline(primitive)(estimate)


def treat_as_linear(primitive: core.Primitive) -> None:
  with _if_present():
    from jax.experimental import jet

    jet.deflinear(primitive)


def treat_as_bilinear(primitive: core.Primitive) -> None:
  with _if_present():
    from jax.experimental import jet

    rule: Any = jet.jet_rules[jax.lax.mul_p]
    jet.jet_rules[primitive] = functools.partial(rule.func, primitive)


def treat_as_expansion(primitive: core.Primitive, expand: Callable[..., jax.Array]) -> None:
  with _if_present():
    from jax.experimental import jet

    jet.jet_rules[primitive] = lambda primals, series, **params: jet.jet(
      functools.partial(expand, **params), primals, series, factorial_scaled=False
    )


def treat_as_copy(primitive: core.Primitive) -> None:
  with _if_present():
    from jax.experimental import roofline

    def estimate(ctx: Any, *_: Any, **__: Any) -> Any:
      size = sum(aval.size * aval.dtype.itemsize for aval in (*ctx.avals_in, *ctx.avals_out))
      return roofline.RooflineResult(unfused_hbm_bytes=size)

    roofline.register_roofline(primitive)(estimate)


def _without_options(rule: Callable[..., Any]) -> Callable[..., Any]:
  def as_original(*args: Any, options: Any, context: Any, **params: Any) -> Any:
    if context.pad_modes:
      raise NotImplementedError(
        "im2jax: on a mesh, this tool has no rule for a pad_mode. Pad with jnp.pad instead."
      )
    return rule(*args, **params)

  return as_original
