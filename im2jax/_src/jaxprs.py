"""Tracing, walking and editing jaxprs. What differs between JAX's versions stays in here."""

from collections.abc import Callable, Iterator, Mapping, Sequence
import dataclasses
import os
import site
import sysconfig
from typing import Any, TypeVar
import weakref

import jax
from jax.extend import core, linear_util, source_info_util
import jax.numpy as jnp

from im2jax._src.geometry import Axis, Geometry

T = TypeVar("T")
Callers = tuple[core.JaxprEqn, ...]
"""The equations that enclose another, innermost first."""

_JAXPR_TYPES = (core.Jaxpr, core.ClosedJaxpr)  # One class from JAX 0.11 on.

# Rules that JAX traces only when it differentiates. Each returns `(jaxpr, ...)`.
_LAZY_JAXPRS = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "fun_jaxpr_thunk")

# Primitives that hold code which substitution cannot edit.
_OPAQUE = {
  "call_exported": "an exported function",
  "call_hi_primitive": "a hijax primitive (is jax_remat3, jax_custom_vjp3 or jax_custom_jvp3 on?)",
  "custom_partitioning": "a custom_partitioning rule",
  "custom_vmap_call": "a custom_vmap rule",
  "linear_call": "a linear_call transpose",
  "pallas_call": "a Pallas kernel",
}

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LIBRARY_FOLDERS = tuple(
  os.path.join(folder, "")
  for folder in (_PACKAGE, *jax.__path__, sysconfig.get_path("stdlib"), *site.getsitepackages())
)


def geometry_of(
  lhs_shape: Sequence[Any], rhs_shape: Sequence[Any], params: Mapping[str, Any]
) -> Geometry:
  """The geometry of lax's convolution primitive, from its operands' shapes and its parameters."""
  layout = params["dimension_numbers"]
  images, _, *sizes = (lhs_shape[axis] for axis in layout.lhs_spec)
  features, channels, *window = (rhs_shape[axis] for axis in layout.rhs_spec)
  batch_groups = params["batch_group_count"]
  groups = params["feature_group_count"] * batch_groups
  axes = tuple(
    Axis(
      size=sizes[i],
      window=window[i],
      stride=int(params["window_strides"][i]),
      dilation=int(params["rhs_dilation"][i]),
      low=params["padding"][i][0],
      high=params["padding"][i][1],
      input_dilation=int(params["lhs_dilation"][i]),
    )
    for i in range(len(sizes))
  )
  return Geometry(
    axes=axes,
    batch=images // batch_groups,
    channels=channels,
    features=features // groups,
    groups=groups,
    groups_split_batch=batch_groups != 1,
    layout=layout,
  )


@dataclasses.dataclass(frozen=True)
class Traced:
  """A traced call: the jaxpr of its arrays, and the rest of its result."""

  jaxpr: core.ClosedJaxpr
  rebuild: Callable[[Sequence[jax.Array]], Any]


def split_leaves(
  leaves: Sequence[Any], types: Any
) -> tuple[list[Any], Callable[[Sequence[Any]], list[Any]]]:
  """The leaves of the given types, and a function that puts others in their places."""
  slots = [i for i, leaf in enumerate(leaves) if isinstance(leaf, types)]
  rest = [None if isinstance(leaf, types) else leaf for leaf in leaves]

  def refill(values: Sequence[Any]) -> list[Any]:
    filled = dict(zip(slots, values, strict=True))
    return [filled.get(i, leaf) for i, leaf in enumerate(rest)]

  return [leaves[i] for i in slots], refill


def trace(call: Callable[[], Any]) -> Traced:
  """Traces a closure, so that its arguments need not be arrays and keep their identity."""
  rebuilders = []

  def arrays_of_result() -> list[jax.Array]:
    leaves, tree = jax.tree.flatten(call())
    arrays, refill = split_leaves(leaves, jax.Array)
    rebuilders.append(lambda values: jax.tree.unflatten(tree, refill([*map(_as_array, values)])))
    return arrays

  jaxpr = jax.make_jaxpr(arrays_of_result)()
  return Traced(jaxpr, *rebuilders)


def _as_array(value: Any) -> Any:
  """A jaxpr gives its constant results back as Python or NumPy values."""
  keep = isinstance(value, jax.Array) or jax.typeof(value).dtype == jax.dtypes.float0
  return value if keep else jnp.asarray(value)


class Substitution:
  """Replaces equations at any depth of a jaxpr.

  `replace` returns its argument, another equation, or a jaxpr to put inline. Results are
  remembered and unchanged jaxprs keep their identity, because JAX's compilation cache goes by it.
  `inspect` sees each derivative rule's jaxpr, which exists only once JAX differentiates.
  """

  def __init__(
    self,
    replace: Callable[[core.JaxprEqn], core.JaxprEqn | core.ClosedJaxpr],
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
      new = self._replace(self._edit_params(eqn))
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


def operand_types(eqn: core.JaxprEqn) -> list[Any]:
  return [atom.aval for atom in eqn.invars]


def trace_in_place_of(eqn: core.JaxprEqn, fn: Callable[..., jax.Array]) -> core.ClosedJaxpr:
  """Traces `fn` on the operands of `eqn`, for a `Substitution` to put inline."""

  def computed(*operands: jax.Array) -> jax.Array:
    result = fn(*operands)
    return result.copy() if any(result is operand for operand in operands) else result

  avals, bodies = operand_types(eqn), []

  def trace_body() -> None:
    bodies.append(jax.make_jaxpr(computed)(*avals))

  mesh = avals[0].sharding.mesh
  with eqn.ctx.manager:
    if not mesh.manual_axes:
      trace_body()
    else:  # Only in a real shard_map do operations cast their operands to the same varying axes.
      outer = mesh.update_axis_types(dict.fromkeys(mesh.manual_axes, jax.sharding.AxisType.Auto))
      with jax.sharding.use_abstract_mesh(outer):
        names = set(mesh.manual_axes)
        jax.eval_shape(jax.shard_map(trace_body, in_specs=(), out_specs=None, axis_names=names))
  return bodies[0]


def equations(jaxpr: Any, callers: Callers = ()) -> Iterator[tuple[core.JaxprEqn, Callers]]:
  """Every equation that a `Substitution` reaches without differentiating, in program order."""
  for eqn in jaxpr.eqns:
    yield eqn, callers
    if eqn.primitive.name != "pallas_call":
      for inner in core.jaxprs_in_params(eqn.params):
        yield from equations(inner, (eqn, *callers))


_hiding_places: weakref.WeakKeyDictionary[Any, tuple[str, ...]] = weakref.WeakKeyDictionary()


def hiding_places(jaxpr: Any) -> tuple[str, ...]:
  """The places in `jaxpr` where a convolution may be out of a `Substitution`'s reach."""
  if jaxpr not in _hiding_places:
    places = []
    for eqn in jaxpr.eqns:
      if eqn.primitive.name in _OPAQUE and _may_convolve(eqn):
        places.append(f"{_OPAQUE[eqn.primitive.name]} at {source_of(eqn)}")
      for inner in core.jaxprs_in_params(eqn.params):
        places.extend(hiding_places(inner))
    _hiding_places[jaxpr] = tuple(dict.fromkeys(places))
  return _hiding_places[jaxpr]


def _may_convolve(eqn: core.JaxprEqn) -> bool:
  if eqn.primitive.name == "call_exported":
    module = eqn.params["exported"].mlir_module()
    return "stablehlo.convolution" in module or "stablehlo.dynamic_conv" in module
  if eqn.primitive.name == "pallas_call":
    kernel = equations(eqn.params["jaxpr"])
    return any(inner.primitive is jax.lax.conv_general_dilated_p for inner, _ in kernel)
  return True


def source_of(eqn: core.JaxprEqn, callers: Callers = ()) -> str:
  """The innermost `file:line` of an equation outside installed libraries, if there is one."""
  # An equation's traceback ends where its trace began; those of its callers go on from there.
  infos = [*(e.source_info for e in (eqn, *callers)), source_info_util.current()]
  tracebacks: list[Any] = [info.traceback for info in infos]
  frames = [frame for traceback in tracebacks if traceback for frame in traceback.frames]
  for skipped in (_LIBRARY_FOLDERS + ("<frozen",), _LIBRARY_FOLDERS[:2]):
    for frame in frames:
      if not frame.file_name.startswith(skipped):
        return f"{frame.file_name}:{frame.line_num}"
  return "an unknown line"
