"""Replaces equations at any depth of a jaxpr."""

from collections.abc import Callable, Sequence
import dataclasses
from typing import Any, TypeVar
import weakref

from jax.extend import core, linear_util, source_info_util

from im2jax._src.jax_compat.jaxprs import Site, Traced, trace

T = TypeVar("T")

_JAXPR_TYPES = (core.Jaxpr, core.ClosedJaxpr)  # One class from JAX 0.11 on.

# Rules that JAX traces only when it differentiates. Each returns `(jaxpr, ...)`.
_LAZY_JAXPRS = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "fun_jaxpr_thunk")


class Substitution:
  """Replaces equations at any depth of a jaxpr.

  `replace` returns the equation that it was given, another one, or a jaxpr to put inline. Results
  are remembered and unchanged jaxprs keep their identity, because JAX's caches go by it.
  `inspect` sees each derivative rule's jaxpr, which exists only once JAX differentiates.
  """

  def __init__(
    self,
    replace: Callable[[core.JaxprEqn, Site], core.JaxprEqn | core.ClosedJaxpr],
    inspect: Callable[[Any], None] = lambda jaxpr: None,
  ):
    self._replace = replace
    self._inspect = inspect
    self._memo: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

  def call(self, call: Callable[[], T]) -> T:
    """Runs `call` with the substitution applied."""
    traced = trace(call)
    # A traceback ends where its trace began. Without one, an equation gets our caller's.
    blank, inner = source_info_util.new_source_info(), traced.jaxpr.jaxpr
    eqns = [
      e.replace(source_info=blank.replace(name_stack=e.source_info.name_stack)) for e in inner.eqns
    ]
    closed = core.ClosedJaxpr(inner.replace(eqns=eqns), traced.jaxpr.consts)
    return self.evaluate(dataclasses.replace(traced, jaxpr=closed))

  def evaluate(self, traced: Traced) -> Any:
    return traced.rebuild(core.jaxpr_as_fun(self.apply(traced.jaxpr))())

  def apply(self, jaxpr: Any) -> Any:
    if jaxpr not in self._memo:
      edited = self._edit(jaxpr)
      self._memo[jaxpr] = None if edited is jaxpr else edited  # A value must not hold its key.
    edited = self._memo[jaxpr]
    return jaxpr if edited is None else edited

  def _edit(self, jaxpr: Any) -> Any:
    if not isinstance(jaxpr, core.Jaxpr):
      inner = self.apply(jaxpr.jaxpr)
      return jaxpr if inner is jaxpr.jaxpr else jaxpr.replace(jaxpr=inner)
    eqns: list[core.JaxprEqn] = []
    for eqn in jaxpr.eqns:
      new = self._replace(self._edit_params(eqn), Site(jaxpr))
      eqns.extend([new] if isinstance(new, core.JaxprEqn) else _inline(self.apply(new), eqn))
    return jaxpr if _identical(eqns, jaxpr.eqns) else jaxpr.replace(eqns=eqns)

  def _edit_params(self, eqn: core.JaxprEqn) -> core.JaxprEqn:
    if eqn.primitive.name == "pallas_call":  # Its compilers do not know our primitives.
      return eqn
    params = {name: self._edit_value(value) for name, value in eqn.params.items()}
    for name in params.keys() & _LAZY_JAXPRS:
      params[name] = _wrap_rule(params[name], self._edit_first_result)
    if "bwd" in params and "fwd_jaxpr_thunk" in params:
      params["bwd"] = _wrap_rule(params["bwd"], self._call_rule)
    unchanged = _identical(list(params.values()), list(eqn.params.values()))
    return eqn if unchanged else eqn.replace(params=params)

  def _edit_value(self, value: Any) -> Any:
    if isinstance(value, _JAXPR_TYPES):
      return self.apply(value)
    if isinstance(value, tuple | list):
      items = [self._edit_value(item) for item in value]
      if not _identical(items, value):
        return getattr(value, "_make", type(value))(items)
    return value

  def _edit_first_result(self, call: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
    jaxpr, *rest = call()
    self._inspect(jaxpr)
    return (self.apply(jaxpr), *rest)

  def _call_rule(self, call: Callable[[], Any]) -> Any:
    traced = trace(call)
    self._inspect(traced.jaxpr)
    return self.evaluate(traced)


def _identical(these: Sequence[Any], those: Sequence[Any]) -> bool:
  return list(map(id, these)) == list(map(id, those))


def _wrap_rule(rule: Any, around: Callable[[Callable[[], Any]], Any]) -> Any:
  if not isinstance(rule, linear_util.WrappedFun):
    return lambda *args: around(lambda: rule(*args))
  return linear_util.wrap_init(
    lambda *args: around(lambda: rule.call_wrapped(*args)), debug_info=rule.debug_info
  )


def _inline(body: core.ClosedJaxpr, eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
  """The equations of `body`, on the variables of `eqn`. It must compute each of its results."""
  names = dict(zip(body.jaxpr.invars, eqn.invars, strict=True))
  names |= dict(zip(body.jaxpr.outvars, eqn.outvars, strict=True))

  def rename(atoms: Sequence[Any]) -> list[Any]:
    return [atom if isinstance(atom, core.Literal) else names.get(atom, atom) for atom in atoms]

  return [e.replace(invars=rename(e.invars), outvars=rename(e.outvars)) for e in body.jaxpr.eqns]
