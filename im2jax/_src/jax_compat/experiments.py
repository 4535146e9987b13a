"""Gives primitives their rules for JAX's experimental `jet`, `sparsify` and `roofline`.

Those tools are slow to import, so each gets its rules when a program imports it. Only they need
the rules, so a tool that JAX has changed is skipped.
"""

from collections.abc import Callable
import contextlib
import dataclasses
import functools
from typing import Any

import jax
from jax.extend import core
import wrapt


def treat_as(primitive: core.Primitive, original: core.Primitive) -> None:
  """Reuses the tools' rules for `original`, whose parameters lack only `options` and `context`."""

  def for_jet(jet: Any) -> None:
    rule = jet.jet_rules[original]  # The generic rule for bilinear primitives.
    plain, padded = _without_options(rule), functools.partial(rule.func, primitive)
    jet.jet_rules[primitive] = lambda *args, **params: (
      padded if params["context"].pad_modes else plain
    )(*args, **params)

  def for_sparsify(sparse: Any) -> None:
    sparse.sparse_rules_bcoo[primitive] = _without_options(sparse.sparse_rules_bcoo[original])

  def estimate(roofline: Any, ctx: Any, *_: Any, options: Any, context: Any, **params: Any) -> Any:
    shapes = (jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in ctx.avals_in)
    _, cost = roofline.roofline(functools.partial(original.bind, **params))(*shapes)
    return dataclasses.replace(cost, peak_hbm_bytes=0)  # The caller counts the live arrays.

  _when_imported("jet", for_jet)
  _when_imported("sparse.transform", for_sparsify)
  _estimate_with(primitive, estimate)


def treat_as_linear(primitive: core.Primitive) -> None:
  _when_imported("jet", lambda jet: jet.deflinear(primitive))


def treat_as_bilinear(primitive: core.Primitive) -> None:
  def for_jet(jet: Any) -> None:
    jet.jet_rules[primitive] = functools.partial(jet.jet_rules[jax.lax.mul_p].func, primitive)

  _when_imported("jet", for_jet)


def treat_as_expansion(primitive: core.Primitive, expand: Callable[..., jax.Array]) -> None:
  def for_jet(jet: Any) -> None:
    jet.jet_rules[primitive] = lambda primals, series, **params: jet.jet(
      functools.partial(expand, **params), primals, series, factorial_scaled=False
    )

  _when_imported("jet", for_jet)


def treat_as_copy(primitive: core.Primitive) -> None:
  def estimate(roofline: Any, ctx: Any, *_: Any, **__: Any) -> Any:
    size = sum(aval.size * aval.dtype.itemsize for aval in (*ctx.avals_in, *ctx.avals_out))
    return roofline.RooflineResult(unfused_hbm_bytes=size)

  _estimate_with(primitive, estimate)


def _estimate_with(primitive: core.Primitive, estimate: Callable[..., Any]) -> None:
  _when_imported(
    "roofline", lambda tool: tool.register_roofline(primitive)(functools.partial(estimate, tool))
  )


def _when_imported(tool: str, register: Callable[[Any], None]) -> None:
  def if_unchanged(module: Any) -> None:
    with contextlib.suppress(AttributeError, KeyError):
      register(module)

  wrapt.register_post_import_hook(if_unchanged, f"jax.experimental.{tool}")


def _without_options(rule: Callable[..., Any]) -> Callable[..., Any]:
  def as_original(*args: Any, options: Any, context: Any, **params: Any) -> Any:
    if context.pad_modes:
      raise NotImplementedError(
        "im2jax: on a mesh, this tool has no rule for a pad_mode. Pad with jnp.pad instead."
      )
    return rule(*args, **params)

  return as_original
