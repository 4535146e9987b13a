"""The outcome of planning an operation."""

import dataclasses

from im2jax._src.tuning.task import Candidate


@dataclasses.dataclass(frozen=True)
class Plan:
  """A schedule, why it was chosen and, if it was measured, its time beside XLA's."""

  schedule: Candidate
  reason: str
  milliseconds: float | None = None
  xla_milliseconds: float | None = None
