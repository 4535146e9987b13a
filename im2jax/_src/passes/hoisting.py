"""Splits a jaxpr into what depends only on its constants, to be computed once, and the rest.

Such a value is a `Constant`, which records how to compute it. Equal computations share one object,
even across jaxprs, so that each is computed and stored only once.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
import dataclasses
import functools
from typing import Any, TypeAlias

import jax
from jax.extend import core
import numpy as np

from im2jax._src.jax_compat import jaxprs
from im2jax._src.jax_compat.inner import within
from im2jax._src.passes.interpreter import interpret

Expand: TypeAlias = Callable[[core.JaxprEqn, Sequence[bool]], core.ClosedJaxpr | None]
"""`(eqn, which operands are constant)` to a jaxpr to evaluate in its place, if any."""

# A slice of at most this many elements is read in place rather than stored as a separate array.
_SMALL_SLICE = 2**12
# A value that is cheap to compute, such as a tiled vector or a mask, often has the arguments' size,
# and would be stored again for each shape. So it is stored only if it has at most `_SMALL_TABLE`
# elements, or `_MAX_GROWTH` times those that it is made from.
_SMALL_TABLE, _MAX_GROWTH = 2**14, 4
_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "slice")
_COSTLY = ("fft", "sort", "scan", "while")

_placeholder_p = core.Primitive("im2jax_placeholder")
_placeholder_p.def_abstract_eval(lambda aval: aval)


@dataclasses.dataclass(frozen=True, eq=False)
class _Step:
  """An equation on constants and scalars. `number` counts the steps in the order they were met."""

  eqn: Any
  operands: Sequence[Any]
  number: int


@dataclasses.dataclass(frozen=True, eq=False)
class Constant:
  """An `array`, or result `index` of a `step`.

  Attributes:
    source_size: the number of elements that it is made from, or its own if that is fewer.
    is_view: whether to compute it where it is used, rather than store it.
  """

  aval: Any
  source_size: int
  array: Any = None
  step: _Step | None = None
  index: int = 0
  is_view: bool = False


class Hoister:
  """Remembers the constants of all the jaxprs that it has split.

  `copy_of` gives a private copy of an array that a jaxpr holds, and the same one each time.
  """

  def __init__(self, copy_of: Callable[[Any], jax.Array]):
    self._copy_of = copy_of
    self._given: dict[int, Constant] = {}
    self._derived: dict[Any, list[Constant]] = {}

  def split(self, closed: Any, expand: Expand) -> tuple[list[Constant], Callable[..., list[Any]]]:
    """The constants that `closed` reads, and `run(their arrays, arguments)` for the rest of it."""
    needs: dict[Constant, Any] = {}

    def rest(*args: Any) -> list[Any]:
      with core.take_current_trace() as outermost:
        pass

      def stored(constant: Constant) -> Any:
        if constant not in needs:
          with core.set_current_trace(outermost):  # Also from inside a call.
            needs[constant] = _placeholder_p.bind(aval=constant.aval)
        return needs[constant]

      def array_of(value: Any) -> Any:
        return _evaluate([value], lambda constant: constant.is_view, stored)[0]

      results = [*map(array_of, self._walk(closed, args, _Mode(expand, array_of)))]
      needs.update(dict.fromkeys(needs))  # No tracer may outlive its trace.
      return results

    remainder = jax.make_jaxpr(rest)(*closed.in_avals)

    def run(prepared: Sequence[jax.Array], args: Sequence[Any]) -> list[Any]:
      unused = iter(prepared)

      def apply(eqn: Any, operands: Sequence[Any]) -> list[Any]:
        return [next(unused)] if eqn.primitive is _placeholder_p else _bind(eqn, operands)

      return interpret(remainder.jaxpr, [*remainder.consts, *args], apply)

    return [*needs], run

  def _walk(self, closed: Any, args: Sequence[Any], mode: "_Mode") -> list[Any]:
    def apply(eqn: Any, operands: Sequence[Any]) -> Sequence[Any]:
      known = [*map(_is_known, operands)]
      if all(known) and _can_hoist(eqn):
        return self._derive(eqn, operands, mode.is_schedule)
      if any(known) and jaxprs.is_plain_call(eqn):
        return self._call(eqn, operands, mode)
      if body := mode.expand(eqn, known):
        return self._walk(body, operands, dataclasses.replace(mode, is_schedule=True))
      return _bind(eqn, [*map(mode.array_of, operands)])

    def literal(atom: Any) -> Any:
      return self._give(atom.val) if np.ndim(atom.val) else _Scalar(atom.val)

    return interpret(closed.jaxpr, [*map(self._give, closed.consts), *args], apply, literal)

  def _call(self, eqn: Any, operands: Sequence[Any], mode: "_Mode") -> list[Any]:
    """Evaluates a `jit` equation without inlining it, because some of our calls prevent fusion."""
    known: list[Any] = []

    def body() -> list[Any]:
      results = self._walk(eqn.params["jaxpr"], operands, mode)
      known.extend(value if _is_known(value) else None for value in results)
      return [value for value in results if not _is_known(value)]

    with eqn.ctx.manager:
      computed = iter(jax.jit(body)())
    return [value or next(computed) for value in known]

  def _give(self, array: Any) -> Any:
    if isinstance(array, jax.Ref):  # It is there to be changed.
      return array
    copy = self._copy_of(array)
    return self._given.setdefault(id(copy), Constant(jax.typeof(array), copy.size, copy))

  def _derive(self, eqn: Any, operands: Sequence[Any], is_schedule: bool) -> list[Constant]:
    recipe = (eqn.primitive, _key_of(eqn.params), eqn.ctx, is_schedule, *operands)
    if recipe not in self._derived:
      step, results = _Step(eqn, operands, len(self._derived)), []
      sizes = [v.source_size for v in {*operands} if isinstance(v, Constant)]
      source_size = (
        sum(sizes) if eqn.primitive.name in ("concatenate", "stack") else max([1, *sizes])
      )
      is_worth_storing = is_schedule or _is_costly(eqn)
      for i, aval in enumerate(v.aval for v in eqn.outvars):
        size = getattr(aval, "size", 1)
        made_from = size if is_worth_storing else min(size, source_size)
        is_view = _is_free(step, size) or size > max(_SMALL_TABLE, _MAX_GROWTH * made_from)
        results.append(Constant(aval, made_from, None, step, i, is_view))
      self._derived[recipe] = results
    return self._derived[recipe]


def compute(wanted: Sequence[Constant]) -> list[jax.Array]:
  """Returns the arrays of the `wanted` constants, computed by one compiled program."""
  derived = [constant for constant in wanted if constant.step]
  steps = _steps_to(derived, _is_derived)
  operands = (v for step in steps for v in step.operands)
  given = [*{v: None for v in operands if isinstance(v, Constant) and not v.step}]

  def derive(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    return _evaluate(derived, _is_derived, dict(zip(given, arrays, strict=True)).__getitem__)

  # It runs once, so optimizing hundreds of small loops takes longer than it saves.
  is_cheap = not any(_is_costly(step.eqn) for step in steps)
  program = jax.jit(
    derive, compiler_options={"xla_backend_optimization_level": 0} if is_cheap else {}
  )
  computed = iter(program([constant.array for constant in given]) if derived else ())
  return [next(computed) if constant.step else constant.array for constant in wanted]


@dataclasses.dataclass(frozen=True)
class _Mode:
  """How to walk a jaxpr. `is_schedule` says that it came from `expand`."""

  expand: Expand
  array_of: Callable[[Any], Any]
  is_schedule: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class _Scalar:
  """A literal, compared by type and bits. `==` would equate 0.0 with -0.0 and with integer 0."""

  value: Any

  def __hash__(self) -> int:
    return hash(self.identity)

  def __eq__(self, other: object) -> bool:
    return isinstance(other, _Scalar) and self.identity == other.identity

  @functools.cached_property
  def identity(self) -> Any:
    return jax.typeof(self.value), np.asarray(self.value).tobytes()


def _is_known(value: Any) -> bool:
  return isinstance(value, Constant | _Scalar)


def _is_derived(constant: Constant) -> bool:
  return constant.step is not None


def _steps_to(values: Iterable[Any], is_computed: Callable[[Constant], bool]) -> list[_Step]:
  """The steps behind `values`, in order, as far back as constants are `is_computed`."""
  steps, waiting = set(), [*values]
  while waiting:
    value = waiting.pop()
    if (
      isinstance(value, Constant) and value.step and value.step not in steps and is_computed(value)
    ):
      steps.add(value.step)
      waiting += value.step.operands
  return sorted(steps, key=lambda step: step.number)


def _evaluate(
  values: Sequence[Any], is_computed: Callable[[Constant], bool], stored: Callable[[Constant], Any]
) -> list[Any]:
  """The arrays of `values`. A constant comes from its step if `is_computed`, or else `stored`."""
  results: dict[Any, list[Any]] = {}

  def array_of(value: Any) -> Any:
    if not isinstance(value, Constant):
      return value.value if isinstance(value, _Scalar) else value
    return results[value.step][value.index] if is_computed(value) else stored(value)

  for step in _steps_to(values, is_computed):
    results[step] = _bind(step.eqn, [*map(array_of, step.operands)])
  return [*map(array_of, values)]


def _can_hoist(eqn: Any) -> bool:
  avals = (atom.aval for atom in (*eqn.invars, *eqn.outvars))
  is_on_mesh = any(hasattr(t, "sharding") and not t.sharding.mesh.empty for t in avals)
  # `lax.rng_uniform` has a hidden state, but declares no effect.
  draws = any(inner.primitive.name == "rng_uniform" for inner in within(eqn))
  return not (eqn.effects or is_on_mesh or draws)


def _key_of(params: Mapping[str, Any]) -> Any:
  try:
    return frozenset((name, _Scalar(v) if type(v) is float else v) for name, v in params.items())
  except TypeError:  # An equation with unhashable parameters equals only itself.
    return id(params)


def _is_costly(eqn: Any) -> bool:
  def multiplies(inner: Any) -> bool:
    if inner.primitive.name == "dot_general":
      return bool(inner.params["dimension_numbers"][0][0])
    return "feature_group_count" in inner.params

  return any(inner.primitive.name in _COSTLY or multiplies(inner) for inner in within(eqn))


def _is_free(step: _Step, size: int) -> bool:
  """Whether XLA does a step at no cost, in the pass that reads its result of `size` elements."""
  name = step.eqn.primitive.name
  if name in _RESHAPES and getattr(step.operands[0], "is_view", False):
    return True
  is_broadcast = name == "broadcast_in_dim" and size > step.eqn.invars[0].aval.size
  return is_broadcast or name == "iota" or (name == "slice" and size <= _SMALL_SLICE)


def _bind(eqn: Any, operands: Sequence[Any]) -> list[Any]:
  with jaxprs.in_context_of(eqn):
    return jaxprs.bind(eqn, operands)
