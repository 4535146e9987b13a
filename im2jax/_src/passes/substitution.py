"""Replaces equations at any depth of a jaxpr."""

from collections.abc import Callable, Sequence
import dataclasses
import functools
from typing import Any, TypeVar
import weakref

import jax
from jax.extend import core, source_info_util

from im2jax._src.jax_compat.inner import identical, with_inner_edited
from im2jax._src.jax_compat.jaxprs import Traced, trace
from im2jax._src.jax_compat.sources import name_of, source_of
from im2jax._src.passes.sites import TOP, Callers, Site

T = TypeVar("T")


class Substitution:
  """Replaces equations at any depth of a jaxpr.

  `replace` returns the equation that it was given, another one, or a jaxpr to put inline. Results
  are cached and unchanged jaxprs keep their identity, because JAX's caches are keyed by identity.
  `inspect` sees each derivative rule's jaxpr, which exists only once JAX differentiates. With
  `by_site`, a jaxpr that is called from several lines or scopes is edited for each of them.
  """

  def __init__(
    self,
    replace: Callable[[core.JaxprEqn, Site], core.JaxprEqn | core.ClosedJaxpr],
    inspect: Callable[[Any], None] = lambda jaxpr: None,
    by_site: bool = False,
  ):
    self._replace, self._inspect, self._by_site = replace, inspect, by_site
    self._memo: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()

  def call(self, call: Callable[[], T], callers: Callers = TOP) -> T:
    """Runs `call` with the substitution applied."""
    traced = trace(call)
    # A traceback ends where its trace began. Drop it, so that each equation gets our caller's.
    blank, inner = source_info_util.new_source_info(), traced.jaxpr.jaxpr
    eqns = [
      e.replace(source_info=blank.replace(name_stack=e.source_info.name_stack)) for e in inner.eqns
    ]
    closed = core.ClosedJaxpr(inner.replace(eqns=eqns), traced.jaxpr.consts)
    return self.evaluate(dataclasses.replace(traced, jaxpr=closed), callers)

  def evaluate(self, traced: Traced, callers: Callers = TOP) -> Any:
    closed = self.apply(traced.jaxpr, callers)
    # Not `jaxpr_as_fun`, which turns `jax_debug_nans` off.
    return traced.rebuild(jax.core.eval_jaxpr(closed.jaxpr, closed.consts))

  def apply(self, jaxpr: Any, callers: Callers = TOP) -> Any:
    infos = callers.infos if self._by_site else ()
    key = (callers.layers, infos and (source_of(*infos), name_of(*infos), callers.in_loop))
    edits = self._memo.setdefault(jaxpr, {})
    if key not in edits:
      edited = self._edit(jaxpr, callers)
      edits[key] = None if edited is jaxpr else edited  # A value must not keep its key alive.
    return jaxpr if edits[key] is None else edits[key]

  def _edit(self, jaxpr: Any, callers: Callers) -> Any:
    if not isinstance(jaxpr, core.Jaxpr):
      inner = self.apply(jaxpr.jaxpr, callers)
      return jaxpr if inner is jaxpr.jaxpr else jaxpr.replace(jaxpr=inner)
    eqns: list[core.JaxprEqn] = []
    site = Site(jaxpr, callers)
    for eqn in jaxpr.eqns:
      new = self._replace(self._edit_params(eqn, site.inside(eqn)), site)
      eqns.extend([new] if isinstance(new, core.JaxprEqn) else _inline(self.apply(new), eqn))
    return jaxpr if identical(eqns, jaxpr.eqns) else jaxpr.replace(eqns=eqns)

  def _edit_params(self, eqn: core.JaxprEqn, callers: Callers) -> core.JaxprEqn:
    if eqn.primitive.name == "pallas_call":  # Its compilers do not know our primitives.
      return eqn
    edit, call = (
      functools.partial(self.apply, callers=callers),
      functools.partial(self._call_rule, callers),
    )
    return with_inner_edited(eqn, edit, functools.partial(self._edit_rule, callers), call)

  def _edit_rule(self, callers: Callers, jaxpr: Any) -> Any:
    self._inspect(jaxpr)
    return self.apply(jaxpr, callers)

  def _call_rule(self, callers: Callers, call: Callable[[], Any]) -> Any:
    traced = trace(call)
    self._inspect(traced.jaxpr)
    return self.evaluate(traced, callers)


def _inline(body: core.ClosedJaxpr, eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
  """The equations of `body`, on the variables of `eqn`. Each result must come from an equation."""
  names = dict(zip(body.jaxpr.invars, eqn.invars, strict=True))
  names |= dict(zip(body.jaxpr.outvars, eqn.outvars, strict=True))

  def rename(atoms: Sequence[Any]) -> list[Any]:
    return [atom if isinstance(atom, core.Literal) else names.get(atom, atom) for atom in atoms]

  return [e.replace(invars=rename(e.invars), outvars=rename(e.outvars)) for e in body.jaxpr.eqns]
