"""The step for an input whose length is not known, from a trace at one length."""

from collections.abc import Sequence
import dataclasses
from fractions import Fraction
import functools
import itertools
import math
import re
from typing import Any, NoReturn, Self

import jax
from jax import lax
import numpy as np

from im2jax._src.jax_compat import jaxprs
from im2jax._src.strips import values
from im2jax._src.strips.follower import Follower
from im2jax._src.strips.step import State, Step, Sweep
from im2jax._src.strips.values import Origin, Walked, Whole
from im2jax._src.windows.dtypes import WIDE_TYPES
from im2jax._src.windows.sizes import MAX_INDEX


class NeedsWholeAxis(Exception):
  """Why a function cannot run on chunks, as a sentence."""


class Endless:
  """The plan for chunks of the given `types`, with the settings of the follower `like`.

  Attributes:
    outputs: the function's results. Each step gives `sizes` positions of them, `delays` late.
    ends: the distance of each mark, and of each output's end, after the last whole chunk.
  """

  def __init__(self, traced: jaxprs.Traced, types: Any, axes: Sequence[int], like: Follower):
    self._closed, self.rebuild = traced.jaxpr, traced.rebuild
    sizes = [t.shape[axis] for t, axis in zip(types, axes, strict=True)]
    lengths = [t.shape[axis] for t, axis in zip(self._closed.in_avals, axes, strict=True)]
    self.steps = min(n // size for n, size in zip(lengths, sizes, strict=True))
    self.follower = dataclasses.replace(like, length=lengths[0], given_delays=like.delays)
    fed: dict[str, Any] = dict(compute=None, delay=0, is_stored=True, reach=(0, 0))
    triples = zip(self._closed.in_avals, axes, sizes, strict=True)
    self._inputs = [Walked(t, axis=a, rate=Fraction(n, sizes[0]), **fed) for t, a, n in triples]
    with jaxprs.wide_enough_throughout(self._closed):
      self.outputs = self.follower.follow(self._closed, self._inputs)
    self._graph = values.behind([*self.outputs, *self._inputs, *self.follower.effects])
    self._refuse_wholes()
    self.stride = values.stride_of(self._graph)
    if sizes[0] % self.stride:
      below = sizes[0] // self.stride * self.stride
      raise NeedsWholeAxis(
        f"the function's total stride of {self.stride} does not divide a chunk of {sizes[0]}. "
        f"Use a multiple of it, such as {f'{below} or ' * bool(below)}{below + self.stride}."
      )
    self.sweep, self._types = Sweep(values.walked_among(self._graph), sizes[0]), types
    self.sizes = [*map(self.sweep.size, self.outputs)]
    # All outputs lag by the same part of a step.
    lags = [max(self.follower.certain_delay(y), y.ready) for y in self.outputs]
    parts = math.gcd(*self.sizes)
    self.lag = Fraction(math.ceil(max(map(Fraction, lags, self.sizes)) * parts), parts)
    self.delays = [int(self.lag * size) for size in self.sizes]
    jax.eval_shape(lambda chunk: self.advance(None, chunk), types)
    marks = *self.sweep.marks, *zip((y.length for y in self.outputs), self.sizes, strict=True)
    self.ends = np.array([position - self.steps * size for position, size in marks])

  @property
  def max_steps(self) -> int:
    """The function can surely be traced for this many chunks, with sizes that fit 32 bits."""
    sizes = (math.prod(value.shape(self.sweep.size(value))) for value in self.sweep.walked)
    return max(self.steps, MAX_INDEX // max(sizes))

  @property
  def receptive_field(self) -> float:
    first, last = values.reach_of(self.outputs)
    return math.floor(last - first) + 1 if math.isfinite(last - first) else math.inf

  def start(self, distances: np.ndarray) -> State:
    with jaxprs.wide_enough_throughout(self._closed):
      return jax.tree.map(_as_words, self.sweep.start(distances))

  def advance(self, state: State | None, chunk: Sequence[jax.Array]) -> tuple[Any, list[jax.Array]]:
    """One step, or without a state its rehearsal."""
    arrays: dict[Any, Any] = dict(zip(self._inputs, map(_underivable, chunk), strict=True))
    with jaxprs.wide_enough_throughout(self._closed):
      if state:
        types = jax.eval_shape(lambda: self.sweep.start(self.sweep.distances(0)))
        state = jax.tree.map(_from_words, state, types)
      values.evaluate((value for value in self._graph if isinstance(value, Whole)), arrays)
      step, results = Step(self.sweep, state, arrays), []
      for y, delay, size in zip(self.outputs, self.delays, self.sizes, strict=True):
        strip = step.read(y, -delay, size)
        results.append(step.masked(y, -delay, strip, 0) if delay else strip)
      return state and jax.tree.map(_as_words, step.next_state()), results

  def trimmed(self, results: Sequence[Any], step: int, has_ended: bool) -> list[Any] | None:
    """The results of a step without what lies outside the outputs. None if nothing is left."""
    kept = []
    for strip, y, delay, size in zip(results, self.outputs, self.delays, self.sizes, strict=True):
      first = step * size - delay
      stop = min(max(0, y.length - first), size) if has_ended else size
      start = min(max(0, -first), stop)
      kept.append(
        strip if stop - start == size else lax.slice_in_dim(strip, start, stop, 1, y.axis)
      )
    return kept if any(strip.size for strip in kept) else None

  def check_same_step(self, other: Self) -> None:
    """Refuses a function whose step at this length is not its step at the other."""
    if self.delays != other.delays:
      raise NeedsWholeAxis(f"{self.outputs[0].origin} depends on the length of the axis.")
    for ours, theirs in itertools.zip_longest(self.equations, other.equations):
      if not (ours and theirs and all(map(_are_equal, ours[1:], theirs[1:]))):
        raise NeedsWholeAxis(f"{Origin((ours or theirs)[0])} depends on the length of the axis.")

  @functools.cached_property
  def equations(self) -> list[tuple[Any, ...]]:
    """Each equation of a step, with all that decides its results."""
    state = jax.eval_shape(lambda: self.start(self.sweep.distances(0)))
    closed = jax.make_jaxpr(self.advance)(state, self._types)
    known = dict(zip(map(id, closed.jaxpr.constvars), closed.consts, strict=True))

    def described(eqn: Any) -> tuple[Any, ...]:
      types = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
      constants = (getattr(atom, "val", known.get(id(atom))) for atom in eqn.invars)
      return eqn, eqn.primitive, types, *eqn.params.values(), *constants

    return [*map(described, closed.eqns)]

  def _refuse_wholes(self) -> None:
    for value in self._graph:
      if isinstance(value, Whole) and value.fold:
        raise NeedsWholeAxis(f"{value.origin} needs the whole axis.")
      if value in self.follower.effects:
        raise NeedsWholeAxis(f"{value.origin} has an effect, which would happen in every step.")
    if not self.outputs or len(values.walked_among(self.outputs)) != len(self.outputs):
      raise NeedsWholeAxis("each array that the function returns must depend on the input.")
    if any(y.outer != 1 for y in self.outputs):
      raise NeedsWholeAxis("the function returns its axis merged with one before it.")


def _as_words(x: jax.Array) -> jax.Array:
  """Filters compute in 64 bits, which outside their block of code only fit in 32-bit words."""
  return x[..., None].view(np.uint32) if x.dtype in WIDE_TYPES else x


def _from_words(x: jax.Array, like: Any) -> jax.Array:
  return x.view(like.dtype)[..., 0] if like.dtype in WIDE_TYPES else x


@jax.custom_jvp
def _underivable(x: jax.Array) -> jax.Array:
  return x


@_underivable.defjvp
def _refuse_derivative(*_: Any) -> NoReturn:
  raise TypeError("stream: a step has no derivative. Differentiate im2jax.tiled(fn) instead.")


def _are_equal(a: Any, b: Any) -> bool:
  if a is b:
    return True
  if hasattr(a, "__array__") or isinstance(a, float):
    return np.asarray(a).tobytes() == np.asarray(b).tobytes()
  # Each trace has its own jaxprs and functions, with their own addresses and identities.
  return a == b or len({re.sub(r"UUID\('[^']*'\)| at 0x\w+", "", str(v)) for v in (a, b)}) == 1
