"""Finds and edits the jaxprs that an equation holds."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.extend import core, linear_util

# Rules that JAX traces only when it differentiates. Each returns `(jaxpr, ...)`.
_LAZY_JAXPRS = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "fun_jaxpr_thunk")


def inner_jaxprs(eqn: core.JaxprEqn) -> Iterator[Any]:
  return core.jaxprs_in_params(eqn.params["_prim"].params if is_remat3(eqn) else eqn.params)


def within(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
  """`eqn`, and every equation that it calls."""
  yield eqn
  for jaxpr in inner_jaxprs(eqn):
    for inner in jaxpr.eqns:
      yield from within(inner)


def is_remat3(eqn: core.JaxprEqn) -> bool:
  """With `jax_remat3` on, `jax.checkpoint` keeps its jaxpr in an object among the parameters."""
  return type(eqn.params.get("_prim")).__name__ == "RematTraced"


def with_inner_edited(
  eqn: core.JaxprEqn,
  edit: Callable[[Any], Any],
  edit_rule: Callable[[Any], Any],
  call_backward: Callable[[Callable[[], Any]], Any],
) -> core.JaxprEqn:
  """`eqn` with each of its jaxprs edited, or `eqn` itself if none changes.

  `edit_rule` gets the jaxpr of a derivative rule, once JAX traces it. A `custom_vjp`'s backward
  rule stays a Python function, and `call_backward` runs it.
  """

  def edited(value: Any) -> Any:
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
      return edit(value)
    if isinstance(value, tuple | list) and not identical(items := [*map(edited, value)], value):
      return getattr(value, "_make", type(value))(items)
    return value

  def with_first_edited(call: Callable[[], Any]) -> tuple[Any, ...]:
    jaxpr, *rest = call()
    return (edit_rule(jaxpr), *rest)

  params = {name: edited(value) for name, value in eqn.params.items()}
  for name in params.keys() & _LAZY_JAXPRS:
    params[name] = _wrap_rule(params[name], with_first_edited)
  if "bwd" in params and "fwd_jaxpr_thunk" in params:
    params["bwd"] = _wrap_rule(params["bwd"], call_backward)
  if is_remat3(eqn):
    remat = params["_prim"]
    if (body := edit(remat.params["jaxpr"])) is not remat.params["jaxpr"]:
      params["_prim"] = type(remat)(**{**remat.params, "jaxpr": body})
  return (
    eqn if identical([*params.values()], [*eqn.params.values()]) else eqn.replace(params=params)
  )


def identical(these: Sequence[Any], those: Sequence[Any]) -> bool:
  return list(map(id, these)) == list(map(id, those))


def _wrap_rule(rule: Any, around: Callable[[Callable[[], Any]], Any]) -> Any:
  if not isinstance(rule, linear_util.WrappedFun):
    return lambda *args: around(lambda: rule(*args))
  return linear_util.wrap_init(
    lambda *args: around(lambda: rule.call_wrapped(*args)), debug_info=rule.debug_info
  )
