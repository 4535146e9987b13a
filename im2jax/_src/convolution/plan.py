"""The outcome of planning a convolution."""

import dataclasses

from im2jax._src.convolution.schedules.schedule import Schedule


@dataclasses.dataclass(frozen=True)
class Plan:
  """A schedule, why it was chosen and, if it was measured, its time beside XLA's."""

  schedule: Schedule
  reason: str
  milliseconds: float | None = None
  xla_milliseconds: float | None = None
