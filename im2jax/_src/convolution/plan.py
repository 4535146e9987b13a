"""The outcome of planning a convolution."""

import dataclasses

from im2jax._src.convolution.schedules.schedule import Schedule


@dataclasses.dataclass(frozen=True)
class Plan:
  """A schedule, and why it was chosen."""

  schedule: Schedule
  reason: str
