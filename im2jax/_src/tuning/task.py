"""What the tuner is asked, and what it answers."""

from collections.abc import Callable, Collection, Mapping, Sequence
import dataclasses
from typing import Any, TypeAlias

import jax

Candidate: TypeAlias = Any
"""A frozen dataclass that `plain_data.to_data` can store."""


@dataclasses.dataclass(frozen=True)
class Sample:
  """An operation, or a smaller one like it, to run candidates on.

  Attributes:
    operands: their types.
    run: `(candidate, *operands)` to the result.
    share: its part of the operation's work.
  """

  operands: Sequence[jax.ShapeDtypeStruct]
  run: Callable[..., jax.Array]
  share: float = 1.0


@dataclasses.dataclass(frozen=True)
class Task:
  """One choice to make.

  Attributes:
    label: what the progress bar calls it.
    key: all that the choice depends on, beside the machine, as plain data.
    candidates: the default, then its rivals.
    baseline: XLA's way, if it has one. It is timed even if it is no candidate.
    sample: what they are timed on.
    probe: a far smaller sample, on which the risky ones run first.
    risky: those that may take hundreds of times as long as the default. A run cannot be stopped.
    max_temporary_bytes: a rival that needs more for the sample is dropped.
  """

  label: str
  key: Mapping[str, Any]
  candidates: Sequence[Candidate]
  baseline: Candidate
  sample: Sample
  probe: Sample
  risky: Collection[Candidate]
  max_temporary_bytes: int


@dataclasses.dataclass(frozen=True)
class Outcome:
  """The winner. Times are scaled up to the whole operation, and None where nothing was timed."""

  winner: Candidate
  milliseconds: float | None = None
  baseline_milliseconds: float | None = None


SYMBOLIC, TINY, HUGE = (
  "symbolic sizes cannot be measured",
  "it is too small to measure",
  "it is too large to measure",
)
"""Why an operation has no task."""
