"""What a schedule is."""

from collections.abc import Sequence
import functools
from typing import ClassVar, Protocol

import jax

from im2jax._src.convolution.problem import Problem
from im2jax._src.windows.sizes import Size

MAX_UNROLLED = 80
"""The most terms that a schedule writes out, at about 5 ms of compile time each."""


class Schedule(Protocol):
  """One way to compute a convolution: a frozen dataclass, whose fields are its settings.

  Settings hold for any size, so a choice that was measured on a sample carries over. Each class
  also has `candidates(problem)`, which lists the settings that give different programs. One
  that splits a problem has `subproblems(problem)` instead, and their schedules as `parts`.
  """

  name: ClassVar[str]

  def supports(self, problem: Problem) -> bool:
    """Whether it gives the right numbers within the limits, however slowly."""

  def workspace(self, problem: Problem) -> Size:
    """The bytes of its largest column buffer."""

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    """The result, in its own type or the accumulator's."""


def supports_all(parts: Sequence[Schedule], problems: Sequence[Problem] | None) -> bool:
  return (
    problems is not None
    and len(parts) == len(problems)
    and all(part.supports(problem) for part, problem in zip(parts, problems, strict=True))
  )


def largest_workspace(parts: Sequence[Schedule], problems: Sequence[Problem] | None) -> Size:
  sizes = (part.workspace(problem) for part, problem in zip(parts, problems or (), strict=True))
  return functools.reduce(jax.core.max_dim, sizes, 0)
