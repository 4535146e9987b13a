"""Evaluates a channels-first network with its images stored channels-last.

Each layer transposes its images to channels-last and back. XLA cancels two such transposes only if
nothing stands between them. So the norms, activations and residuals between layers run on the
transposed images too, and an image is transposed back only for an operation that is not known here.
"""

from collections.abc import Callable, Sequence
import dataclasses
import itertools
import math
from typing import Any, NamedTuple
import weakref

import jax
from jax import lax
from jax.extend import core

from im2jax._src.jax_compat import jaxprs
from im2jax._src.passes.interpreter import ELEMENTWISE, interpret
from im2jax._src.windows import symbolic
from im2jax._src.windows.dtypes import wide_enough_for
from im2jax._src.windows.sizes import moved_last

_REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min"}
# By primitive: the parameter that names axes, and the parameters with one entry per axis.
_AXES = dict(concatenate="dimension", split="axis", rev="dimensions")
_AXES |= dict.fromkeys(_REDUCTIONS, "axes")
_PER_AXIS = dict(pad=("padding_config",), slice=("start_indices", "limit_indices", "strides"))


class _Stored(NamedTuple):
  """A value that is stored as `array` with its `axis` moved last, or unchanged if that is None."""

  array: Any
  axis: int | None = None

  def with_last(self, axis: int | None) -> Any:
    array = self.array
    if axis == self.axis or not getattr(array, "ndim", 0):
      return array
    if self.axis is not None:
      array = symbolic.move_axis(array, array.ndim - 1, self.axis)
    return array if axis is None else symbolic.move_axis(array, axis, array.ndim - 1)


@dataclasses.dataclass(frozen=True)
class ChannelsLast:
  """The interpreter. `channel_axis(eqn)` is the result axis that a layer stores last, or None."""

  channel_axis: Callable[[core.JaxprEqn], int | None]
  _bodies: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = dataclasses.field(
    default_factory=weakref.WeakKeyDictionary
  )

  def evaluate(self, closed: Any, *args: Any) -> list[Any]:
    if not self.changes(closed):
      return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *args)
    return [value.with_last(None) for value in self._walk(closed, [*map(_Stored, args)])]

  def apply(self, closed: Any) -> Any:
    if not self.changes(closed):
      return closed
    return jax.make_jaxpr(lambda *args: self.evaluate(closed, *args))(*closed.in_avals)

  def changes(self, closed: Any) -> bool:
    return any(
      self.channel_axis(eqn) is not None
      or (jaxprs.is_plain_call(eqn) and self.changes(eqn.params["jaxpr"]))
      for eqn in closed.jaxpr.eqns
    )

  def _walk(self, closed: Any, args: Sequence[_Stored]) -> list[_Stored]:
    inputs = [*map(_Stored, closed.consts), *args]
    return interpret(closed.jaxpr, inputs, self._apply, lambda atom: _Stored(atom.val))

  def _apply(self, eqn: Any, operands: Sequence[_Stored]) -> list[_Stored]:
    is_plain = _has_plain_arrays(eqn)
    with jaxprs.in_context_of(eqn):
      if is_plain and (moved := self._moved(eqn, operands)) is not None:
        return moved
      results = [*map(_Stored, jaxprs.bind(eqn, [v.with_last(None) for v in operands]))]
      if is_plain and (axis := self.channel_axis(eqn)) is not None:
        return [_Stored(results[0].with_last(axis), axis)]
      return results

  def _moved(self, eqn: Any, operands: Sequence[_Stored]) -> list[_Stored] | None:
    """Runs an equation on its operands in their stored layout, or returns None if it cannot."""
    name, is_moved = eqn.primitive.name, any(value.axis is not None for value in operands)
    if jaxprs.is_plain_call(eqn) and (is_moved or self.changes(eqn.params["jaxpr"])):
      body, axes = self._body(eqn, "jaxpr", operands)
      results = jaxprs.bind(eqn, [value.array for value in operands], jaxpr=body)
      return [*map(_Stored, results, axes)]
    if not is_moved:
      return None
    if name == "custom_jvp_call" and not (eqn.params["num_consts"] or eqn.params["symbolic_zeros"]):
      return self._with_custom_jvp(eqn, operands)
    if name in ("reshape", "squeeze", "broadcast_in_dim", "transpose"):
      return _reshaped(eqn, operands[0])
    return _along_axes(eqn, operands) if name in {*ELEMENTWISE, *_AXES, *_PER_AXIS} else None

  def _body(self, eqn: Any, param: str, operands: Sequence[_Stored]) -> tuple[Any, list[Any]]:
    """Returns a call's jaxpr for these operands' layouts, and the axis each result stores last.

    The jaxpr is cached, because JAX's own caches are keyed by its identity.
    """
    closed, axes = eqn.params[param], tuple(value.axis for value in operands)
    bodies = self._bodies.setdefault(closed, {})
    result_axes: list[int | None] = []

    def body(*arrays: Any) -> list[Any]:
      results = self._walk(closed, [*map(_Stored, arrays, axes)])
      result_axes.extend(value.axis for value in results)
      return [value.array for value in results]

    if axes not in bodies:
      types = [
        t if axis is None else t.update(shape=moved_last(t.shape, axis))
        for t, axis in zip(closed.in_avals, axes, strict=True)
      ]
      with wide_enough_for(*types, *closed.out_avals):
        bodies[axes] = jax.make_jaxpr(body)(*types), result_axes
    return bodies[axes]

  def _with_custom_jvp(self, eqn: Any, operands: Sequence[_Stored]) -> list[_Stored]:
    """Runs a `custom_jvp` call, such as `relu`, in the stored layout.

    Its derivative rule is traced for the original layout, and then converted in the same way.
    """
    (body, result_axes), axes = self._body(eqn, "call_jaxpr", operands), [v.axis for v in operands]
    moved = jax.custom_jvp(lambda *arrays: jax.core.eval_jaxpr(body.jaxpr, body.consts, *arrays))

    @moved.defjvp
    def _(primals: Any, tangents: Any) -> Any:
      types = jaxprs.operand_types(eqn)
      rule = jax.make_jaxpr(lambda p, t: jax.jvp(lambda *v: jaxprs.bind(eqn, v), p, t))
      closed = rule(types, [t.to_tangent_aval() for t in types])
      results = self._walk(closed, [*map(_Stored, (*primals, *tangents), axes * 2)])
      arrays = [*map(_Stored.with_last, results, result_axes * 2)]
      return arrays[: len(result_axes)], arrays[len(result_axes) :]

    return [*map(_Stored, moved(*(value.array for value in operands)), result_axes)]


def _has_plain_arrays(eqn: Any) -> bool:
  """Whether `eqn` has no effects, and only arrays that are neither on a mesh nor float0.

  Any other equation keeps the layout that the caller wrote.
  """
  types = (atom.aval for atom in (*eqn.invars, *eqn.outvars))
  return not eqn.effects and all(
    isinstance(t, jax.core.ShapedArray) and t.sharding.mesh.empty and t.dtype != jax.dtypes.float0
    for t in types
  )


def _along_axes(eqn: Any, operands: Sequence[_Stored]) -> list[_Stored] | None:
  """Runs an equation whose operands share their axes, with its parameters renumbered."""
  name, params = eqn.primitive.name, {}
  shapes = [t.shape for t in jaxprs.operand_types(eqn)]
  whole = jaxprs.result_type(eqn).shape if name in ELEMENTWISE else None
  # A vector that is broadcast must not decide the layout of an image.
  axes = (v.axis for v, shape in zip(operands, shapes, strict=True) if whole in (None, shape))
  if (axis := next((axis for axis in axes if axis is not None), None)) is None:
    return None
  order = moved_last(range(max(map(len, shapes))), axis)
  for key in _PER_AXIS.get(name, ()):
    params[key] = eqn.params[key] and moved_last(eqn.params[key], axis)
  if key := _AXES.get(name, ""):
    given = eqn.params[key]
    is_one = not isinstance(given, Sequence)
    params[key] = order.index(given) if is_one else tuple(sorted(map(order.index, given)))
  results = jaxprs.bind(eqn, [value.with_last(axis) for value in operands], **params)
  reduced = eqn.params["axes"] if name in _REDUCTIONS else ()
  axis = None if axis in reduced else axis - sum(other < axis for other in reduced)
  return [_stored(result, axis) for result in results]


def _reshaped(eqn: Any, x: _Stored) -> list[_Stored] | None:
  """Runs a reshape or a transpose in the stored layout, or returns None if it cannot.

  It can if the channels remain a single axis and the other axes keep their order.
  """
  name, params, axis = eqn.primitive.name, eqn.params, x.axis or 0
  before, after = jaxprs.operand_types(eqn)[0].shape, jaxprs.result_type(eqn).shape
  if name == "transpose":
    *others, _ = moved_last(params["permutation"], moved := params["permutation"].index(axis))
    return [_stored(x.array, moved)] if others == sorted(others) else None
  if math.prod(before) != math.prod(after) or (name == "reshape" and params["dimensions"]):
    return None
  if any(a > b for a, b in itertools.pairwise(params.get("broadcast_dimensions", ()))):
    return None
  for moved, size in enumerate(after):
    if size == before[axis] and math.prod(after[:moved]) == math.prod(before[:axis]):
      return [_stored(lax.reshape(x.array, moved_last(after, moved)), moved)]
  return None


def _stored(array: Any, axis: int | None) -> _Stored:
  return _Stored(array, None if axis == array.ndim - 1 else axis)
