"""What a schedule is."""

import dataclasses
import functools
from typing import ClassVar, Protocol

import jax

from im2jax._src.ops.convolution.problem import Problem
from im2jax._src.planning.work import Work
from im2jax._src.windows.sizes import Size, surely_above


class Schedule(Protocol):
  """One way to compute a convolution: a frozen dataclass, whose fields are its settings.

  Settings hold for any size, so a choice that was measured on a sample carries over. Each class
  also has `candidates(problem)`, which lists the settings that give different programs. A
  `Split` has no such method: the planner chooses a schedule for each of its parts.
  """

  name: ClassVar[str]
  reason: ClassVar[str]  # What `explain` says when it is the cheapest.

  def supports(self, problem: Problem) -> bool:
    """Whether it gives the right numbers within the limits, however slowly."""

  def workspace(self, problem: Problem) -> Size:
    """The bytes of its largest column buffer. This plus `3 * data_bytes` bounds its temporaries."""

  def work(self, problem: Problem) -> Work:
    """The terms of its cost on a CPU, for sizes that are known."""

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    """The convolution of `x` and `w`, in the result's type or the accumulator's."""


@dataclasses.dataclass(frozen=True)
class Split:
  """A schedule that hands simpler problems to others.

  Attributes:
    parts: the schedule of each of `subproblems(problem)`.
  """

  parts: tuple[Schedule, ...]

  @staticmethod
  def subproblems(problem: Problem) -> list[Problem] | None:
    """The simpler problems, or None if this way to split does not apply."""
    raise NotImplementedError

  def supports(self, problem: Problem) -> bool:
    problems = self.subproblems(problem)
    return (
      problems is not None
      and len(problems) == len(self.parts)
      and all(part.supports(p) for part, p in zip(self.parts, problems, strict=True))
      and not surely_above(self.workspace(problem), problem.max_column_bytes)
    )

  def workspace(self, problem: Problem) -> Size:
    problems = self.subproblems(problem) or ()
    sizes = (part.workspace(p) for part, p in zip(self.parts, problems, strict=True))
    return functools.reduce(jax.core.max_dim, sizes, 0)

  def work(self, problem: Problem) -> Work:
    for part, inner in zip(self.parts, self.subproblems(problem) or (), strict=True):
      yield from part.work(inner)
