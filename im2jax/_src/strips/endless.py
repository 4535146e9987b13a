"""The step for an input whose length is not known, from a trace at an example of a length."""

from collections.abc import Sequence
from fractions import Fraction
import functools
import itertools
import math
import re
from typing import Any, NoReturn

import jax
from jax import lax
from jax.extend import core
import numpy as np

from im2jax._src.jax_compat import jaxprs
from im2jax._src.strips import values
from im2jax._src.strips.follower import Follower
from im2jax._src.strips.step import State, Step, Sweep
from im2jax._src.strips.values import Origin, Walked, Whole
from im2jax._src.windows.sizes import ceil_div


class NeedsWholeAxis(Exception):
  """Why a function cannot run on chunks, as a sentence."""


class Endless:
  """The plan for chunks of `sizes` positions. `example` is that for another length, if this is a real one.

  Attributes:
    axes, sizes, delays, lengths: for each output its axis, the positions that a step gives, by
      how many they lag, and how many there are in all.
  """

  def __init__(
    self, traced: jaxprs.Traced, axes: Sequence[int], sizes: Sequence[int], example: Any = None
  ):
    closed, self.rebuild = traced.jaxpr, traced.rebuild
    self._widened = functools.partial(jaxprs.wide_enough_throughout, closed)
    length = closed.in_avals[0].shape[axes[0]]
    self.follower = Follower(length, True, delays=example.follower.delays if example else ())
    self._inputs = [
      Walked(
        t,
        compute=None,
        axis=axis,
        rate=Fraction(size, sizes[0]),
        delay=0,
        is_stored=True,
        reach=(0, 0),
      )
      for t, axis, size in zip(closed.in_avals, axes, sizes, strict=True)
    ]
    with self._widened():
      self._results = results = self.follower.follow(closed, self._inputs)
    graph = values.behind([*results, *self._inputs])
    self._refuse_wholes(graph)
    self.stride = values.stride_of(graph)
    if sizes[0] % self.stride:
      below = sizes[0] // self.stride * self.stride
      raise NeedsWholeAxis(
        f"the function has a total stride of {self.stride}, which does not divide a chunk of {sizes[0]}. "
        f"Use a multiple of it, such as {f'{below} or ' * bool(below)}{below + self.stride}."
      )
    # All outputs lag by the same time.
    lag = max(max(self.follower.certain_delay(y), y.ready) / y.rate for y in results)
    unit = Fraction(
      math.lcm(*(y.rate.denominator for y in results)),
      math.gcd(*(y.rate.numerator for y in results)),
    )
    self.delays = [int(math.ceil(lag / unit) * unit * y.rate) for y in results]
    self.axes, self.lengths = [y.axis for y in results], [y.length for y in results]
    self.sweep = Sweep(values.walked_among(graph), sizes[0])
    self.sizes = [*map(self.sweep.size, results)]
    self.settling_steps = 2 + ceil_div(2 * math.ceil(lag), sizes[0])
    first, last = values.reach_of(results)
    self.receptive_field = math.inf if first == -math.inf else math.floor(last - first) + 1
    self._wholes = [value for value in graph if isinstance(value, Whole)]
    types = [
      x.aval.update(shape=x.shape(size)) for x, size in zip(self._inputs, sizes, strict=True)
    ]
    jax.make_jaxpr(lambda *chunk: self._run(None, chunk)[1])(*types)
    state = jax.eval_shape(lambda: self.sweep.start(self.sweep.distances(0)))
    self._step = jax.make_jaxpr(self.advance)(state, types)

  def advance(self, state: State, chunk: Sequence[jax.Array]) -> tuple[State, list[jax.Array]]:
    with self._widened():
      step, results = self._run(state, [*map(_underivable, chunk)])
      return step.next_state(), results

  def trimmed(self, results: Sequence[Any], steps: int, lengths: Sequence[int] = ()) -> list[Any]:
    """The results of a step, which is the last of `steps`, without what lies outside the outputs."""
    kept = []
    for i, (y, axis, size) in enumerate(zip(results, self.axes, self.sizes, strict=True)):
      first = (steps - 1) * size - self.delays[i]
      start, stop = (
        min(max(0, n - first), size) for n in (0, lengths[i] if lengths else first + size)
      )
      kept.append(
        y if stop - start == size else lax.slice_in_dim(y, min(start, stop), stop, axis=axis)
      )
    return kept

  def check_same_step(self, other: "Endless") -> None:
    """Refuses a function whose step at this length is not its step at the other."""
    for ours, theirs in itertools.zip_longest(self._step.eqns, other._step.eqns):
      is_same = (
        ours and theirs and _description(ours, self._step) == _description(theirs, other._step)
      )
      if not (
        is_same
        and all(map(_are_equal, _constants(ours, self._step), _constants(theirs, other._step)))
      ):
        raise NeedsWholeAxis(f"{Origin(ours or theirs)} depends on the length of the axis.")

  def _run(self, state: State | None, chunk: Sequence[Any]) -> tuple[Step, list[jax.Array]]:
    arrays: dict[Any, Any] = dict(zip(self._inputs, chunk, strict=True))
    with self._widened():
      values.evaluate(self._wholes, arrays)
      step = Step(self.sweep, state, arrays)
      spans = zip(self._results, self.delays, self.sizes, strict=True)
      return step, [
        step.masked(y, -d, step.read(y, -d, n), 0) if d else step.read(y, 0, n) for y, d, n in spans
      ]

  def _refuse_wholes(self, graph: Sequence[Any]) -> None:
    for value in (*graph, *self.follower.effects):
      if isinstance(value, Whole) and (value.fold or value.origin in self.follower.gathered):
        raise NeedsWholeAxis(f"{value.origin} needs the whole axis.")
    for effect in self.follower.effects:
      raise NeedsWholeAxis(f"{effect.origin} has an effect, which would happen in every step.")
    if not self._results or len(values.walked_among(self._results)) != len(self._results):
      raise NeedsWholeAxis("each array that the function returns must depend on the input.")
    if any(y.outer != 1 for y in self._results):
      raise NeedsWholeAxis("the function returns its axis merged with one before it.")


@jax.custom_jvp
def _underivable(x: jax.Array) -> jax.Array:
  return x


@_underivable.defjvp
def _refuse_derivative(*_: Any) -> NoReturn:
  raise TypeError("stream: a step has no derivative. Differentiate im2jax.tiled(fn) instead.")


def _description(eqn: core.JaxprEqn, closed: core.ClosedJaxpr) -> Any:
  # A traced window function has a random identity.
  params = re.sub(r"UUID\('[^']*'\)| at 0x\w+", "", str(eqn.params))
  return eqn.primitive, params, [atom.aval for atom in (*eqn.invars, *eqn.outvars)]


def _constants(eqn: core.JaxprEqn, closed: core.ClosedJaxpr) -> list[Any]:
  held = jaxprs.constant_operands(eqn, closed)
  return [getattr(atom, "val", array) for atom, array in zip(eqn.invars, held, strict=True)]


def _are_equal(a: Any, b: Any) -> bool:
  return a is b or np.asarray(a).tobytes() == np.asarray(b).tobytes()
