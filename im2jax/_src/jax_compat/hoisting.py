"""Evaluates a jaxpr, but leaves out all that depends only on its constants, to be computed once.

Such a value is a `Constant`, which records how to compute it. Equal computations share one object,
even across jaxprs, so that each is computed and stored only once.
"""

from collections.abc import Callable, Mapping, Sequence
import dataclasses
from typing import Any, TypeAlias

import jax
from jax.extend import core
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat import jaxprs

Expand: TypeAlias = Callable[[core.JaxprEqn, Sequence[bool]], core.ClosedJaxpr | None]
"""`(eqn, which operands are constant)` to a jaxpr to evaluate in its place, if any."""

# A slice of at most this many elements is read in place rather than stored as a separate array.
_SMALL = 2**12
_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "slice")


@dataclasses.dataclass(frozen=True, eq=False)
class Constant:
  """An `array`, or result `index` of `eqn` on `operands`, which are constants or scalars.

  Attributes:
    is_view: whether to compute it where it is used, rather than store it. That is free in XLA,
      and storing a broadcast would only cost memory.
  """

  aval: Any
  array: Any = None
  eqn: Any = None
  operands: Sequence[Any] = ()
  index: int = 0
  is_view: bool = False


class Hoister:
  """Remembers the constants of all the jaxprs that it has evaluated."""

  def __init__(self) -> None:
    self._constants: dict[Any, Constant] = {}

  def evaluate(
    self, closed: Any, args: Sequence[Any], expand: Expand, fetch: Callable[[Constant], Any]
  ) -> list[Any]:
    """The results of `closed`. `fetch` gives the array of each constant that they need."""

    def array_of(value: Any) -> Any:
      if not isinstance(value, Constant):
        return value
      if not value.is_view:
        return fetch(value)
      return _bind(value.eqn, [*map(array_of, value.operands)])[value.index]

    results = map(array_of, self._walk(closed, args, expand, array_of))
    return [value.value if isinstance(value, _Scalar) else value for value in results]

  def compute(self, wanted: Sequence[Constant]) -> list[jax.Array]:
    """Returns the arrays of the `wanted` constants, computed by one compiled program."""
    needed = set(wanted)
    for constant in reversed(self._constants.values()):
      if constant in needed:
        needed.update(v for v in constant.operands if isinstance(v, Constant))
    steps = [constant for constant in self._constants.values() if constant in needed]
    given = [constant for constant in steps if constant.eqn is None]
    derived = [constant for constant in wanted if constant.eqn is not None]

    def derive(arrays: Sequence[jax.Array]) -> list[jax.Array]:
      values = dict(zip(given, arrays, strict=True))
      for step in (step for step in steps if step.eqn is not None):
        operands = [values[v] if isinstance(v, Constant) else v for v in step.operands]
        values[step] = _bind(step.eqn, operands)[step.index]
      return [values[constant] for constant in derived]

    arrays = dict(zip(derived, jax.jit(derive)([c.array for c in given]), strict=True))
    arrays |= {c: jnp.array(c.array) for c in wanted if not isinstance(c.array, jax.Array | None)}
    return [arrays.get(constant, constant.array) for constant in wanted]

  def _walk(
    self, closed: Any, args: Sequence[Any], expand: Expand, array_of: Callable[[Any], Any]
  ) -> list[Any]:
    jaxpr = closed.jaxpr
    values = dict(zip(jaxpr.invars, args, strict=True))
    values |= zip(jaxpr.constvars, map(self._given, closed.consts), strict=True)

    def read(atom: Any) -> Any:
      if not isinstance(atom, core.Literal):
        return values[atom]
      return self._given(atom.val) if np.ndim(atom.val) else _Scalar(atom.val)

    for eqn in jaxpr.eqns:
      operands = [*map(read, eqn.invars)]
      known = [isinstance(value, Constant | _Scalar) for value in operands]
      if all(known) and not eqn.effects:
        results: Sequence[Any] = self._derived(eqn, operands)
      elif any(known) and jaxprs.is_plain_call(eqn):
        results = self._call(eqn, operands, expand, array_of)
      elif body := expand(eqn, known):
        results = self._walk(body, operands, expand, array_of)
      else:
        results = _bind(eqn, [*map(array_of, operands)])
      values |= zip(eqn.outvars, results, strict=True)
    return [*map(read, jaxpr.outvars)]

  def _call(
    self, eqn: Any, operands: Sequence[Any], expand: Expand, array_of: Callable[[Any], Any]
  ) -> list[Any]:
    """Evaluates a `jit` equation without inlining it, because some of our calls prevent fusion."""
    results: list[Any] = []

    def body() -> list[Any]:
      results.extend(self._walk(eqn.params["jaxpr"], operands, expand, array_of))
      return [value for value in results if not isinstance(value, Constant | _Scalar)]

    with eqn.ctx.manager:
      computed = iter(jax.jit(body)())
    return [v if isinstance(v, Constant | _Scalar) else next(computed) for v in results]

  def _given(self, array: Any) -> Constant:
    return self._constants.setdefault(id(array), Constant(jax.typeof(array), array))

  def _derived(self, eqn: Any, operands: Sequence[Any]) -> list[Constant]:
    recipe = (eqn.primitive, _key_of(eqn.params), *operands)
    return [
      self._constants.setdefault(
        (recipe, i), Constant(v.aval, None, eqn, operands, i, _is_view(eqn, operands))
      )
      for i, v in enumerate(eqn.outvars)
    ]


@dataclasses.dataclass(frozen=True, eq=False)
class _Scalar:
  """A literal, compared by type and bits. `==` would equate 0.0 with -0.0 and with integer 0."""

  value: Any

  def __hash__(self) -> int:
    return hash(np.asarray(self.value).tobytes())

  def __eq__(self, other: object) -> bool:
    return isinstance(other, _Scalar) and self.identity == other.identity

  @property
  def identity(self) -> Any:
    return jax.typeof(self.value), np.asarray(self.value).tobytes()


def _key_of(params: Mapping[str, Any]) -> Any:
  try:
    return frozenset(params.items())
  except TypeError:  # An equation with unhashable parameters equals only itself.
    return id(params)


def _is_view(eqn: Any, operands: Sequence[Any]) -> bool:
  name, sizes = (
    eqn.primitive.name,
    [getattr(v.aval, "size", 1) for v in (*eqn.invars, *eqn.outvars)],
  )
  if name in _RESHAPES and getattr(operands[0], "is_view", False):
    return True
  is_broadcast = name == "broadcast_in_dim" and sizes[-1] > sizes[0]
  return is_broadcast or name == "iota" or (name == "slice" and sizes[-1] <= _SMALL)


def _bind(eqn: Any, operands: Sequence[Any]) -> list[Any]:
  with jaxprs.in_context_of(eqn):
    return jaxprs.bind(eqn, [v.value if isinstance(v, _Scalar) else v for v in operands])
