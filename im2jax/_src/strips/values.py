"""The values of a function that runs in strips: those that are walked, and those that are whole."""

from collections.abc import Callable, Iterable, Sequence
import dataclasses
from fractions import Fraction
import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core

from im2jax._src.jax_compat import jaxprs, sources

ANY_TIME = -(2**40)
"""The delay of what does not wait for the input, such as an `iota`."""

_numbers = itertools.count()


class Unsupported(Exception):
  """An equation mixes the whole axis, or has no rule."""


@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
  """One use of an equation. `callers` has the source information of those that call it."""

  eqn: core.JaxprEqn
  callers: tuple[Any, ...] = ()

  @functools.cached_property
  def located(self) -> core.JaxprEqn:
    """The equation, with the user's line and the name scopes of its callers."""
    return self.eqn.replace(source_info=sources.joined(self.eqn.source_info, *self.callers))

  def bind(self, operands: Sequence[Any], **changed: Any) -> list[Any]:
    with jaxprs.in_context_of(self.located):
      return jaxprs.bind(self.eqn, operands, **changed)

  def __str__(self) -> str:
    return f"{self.eqn.primitive.name} at {sources.source_of(self.eqn.source_info, *self.callers)}"


class Fold(NamedTuple):
  """How a pass makes a whole value: `add(step, total)` at each step, from `start` in `dtype`."""

  start: Any
  dtype: Any
  add: Callable[[Any, jax.Array], jax.Array]


@dataclasses.dataclass(eq=False)
class Value:
  """`number` orders values after their operands. `level` counts the passes that must come first."""

  aval: Any
  operands: Sequence[Any] = ()
  origin: Any = None
  number: int = dataclasses.field(init=False, default_factory=_numbers.__next__)
  level: int = dataclasses.field(init=False)

  def __post_init__(self) -> None:
    after_pass = getattr(self, "fold", None) is not None
    self.level = max((value.level for value in self.operands), default=0) + after_pass

  @property
  def bytes(self) -> int:
    return self.aval.size * self.aval.dtype.itemsize


@dataclasses.dataclass(eq=False, kw_only=True)
class Whole(Value):
  """A given `array`, the total of a `fold`, or else result `index` of its origin."""

  array: Any = None
  fold: Fold | None = None
  index: int = 0


@dataclasses.dataclass(eq=False, kw_only=True)
class Walked(Value):
  """A value that exists a strip at a time. Positions outside its length hold garbage.

  Step `i` advances it by `rate` times the input's strip, and knows its positions up to
  `(i + 1) * rate * strip - delay`.

  Attributes:
    compute: maps `(step, start, size)` to that range of positions, counted from `i * rate * strip`.
    ready: none of its positions is known before that many have gone by, whatever its delay. A
      reflected edge has to wait like this.
    outer: the size of an axis that a reshape has merged in before the walked one.
    is_stored: whether each step computes the next strip, and a line buffer keeps what is read
      later. Otherwise each reader computes the range that it needs.
    reach: the first and last input position that position 0 depends on.
    stride: the least strip of the input for which `compute` works.
    segments: the pieces that it is made of, if it is a view.
    channel_axis: an axis that its line buffer stores last, as the convolution that reads it does.
    whole: the value that it reads from, if it is nothing more than that.
  """

  compute: Any
  axis: int
  rate: Fraction
  delay: int
  ready: int = 0
  outer: int = 1
  is_stored: bool = False
  reach: tuple[Any, Any] = (math.inf, -math.inf)
  stride: int = 1
  segments: Sequence[Any] = ()
  channel_axis: int = -1
  whole: Whole | None = None

  @property
  def length(self) -> int:
    return self.aval.shape[self.axis] // self.outer

  @property
  def waits(self) -> bool:
    return waits_for_input(self.delay)

  @property
  def lag(self) -> int:
    """The least delay at which it can be read from its first position on."""
    return max(self.delay, self.ready)

  def shape(self, size: int) -> tuple[int, ...]:
    return replaced(self.aval.shape, self.axis, self.outer * size)

  def cut(self, strip: jax.Array, start: int, size: int) -> jax.Array:
    return self.along(lambda axis, x: lax.slice_in_dim(x, start, start + size, 1, axis), strip)

  def along(self, fn: Callable[..., jax.Array], *strips: jax.Array) -> jax.Array:
    """`fn(axis, *strips)`, where `axis` holds nothing but positions."""
    if self.outer == 1:
      return fn(self.axis, *strips)
    before, after = self.aval.shape[: self.axis], self.aval.shape[self.axis + 1 :]
    y = fn(self.axis + 1, *(x.reshape(*before, self.outer, -1, *after) for x in strips))
    return lax.collapse(y, self.axis, self.axis + 2)


def waits_for_input(delay: int) -> bool:
  """False for `ANY_TIME`, also after pads and crops have shifted it."""
  return delay > ANY_TIME // 2


def given(array: Any) -> Whole:
  return Whole(jax.typeof(array), array=array)


def walked_among(values: Iterable[Value]) -> list[Walked]:
  return [value for value in values if isinstance(value, Walked)]


def reach_of(values: Iterable[Value], before: Any = 0, after: Any = 0) -> tuple[Any, Any]:
  """The input positions that any of `values` depends on, and `before` and `after` more."""
  firsts, lasts = zip((math.inf, -math.inf), *(v.reach for v in walked_among(values)), strict=True)
  return min(firsts) - before, max(lasts) + after


def behind(roots: Iterable[Value], stops: Callable[[Any], bool] = lambda _: False) -> list[Any]:
  """`roots` and the values that they need, in order, but not the operands of one that `stops`."""
  found, waiting = set(), [*roots]
  while waiting:
    if (value := waiting.pop()) not in found:
      found.add(value)
      waiting += () if stops(value) else value.operands
  return sorted(found, key=lambda value: value.number)


def evaluate(wholes: Iterable[Whole], arrays: dict[Value, Any]) -> None:
  """Adds the arrays of whole values that need no pass."""
  results: dict[Origin, list[Any]] = {}
  for value in wholes:
    if value.origin is None:
      arrays[value] = value.array
      continue
    if value.origin not in results:
      operands = value.operands[: len(value.origin.eqn.invars)]  # Any other is an earlier effect.
      results[value.origin] = value.origin.bind([arrays[operand] for operand in operands])
    arrays[value] = results[value.origin][value.index] if value.aval else None


def stride_of(values: Iterable[Value]) -> int:
  return math.lcm(*(n for v in walked_among(values) for n in (v.stride, v.rate.denominator)))


def replaced(items: Sequence[Any], at: int, item: Any) -> tuple[Any, ...]:
  return (*items[:at], item, *items[at + 1 :])
