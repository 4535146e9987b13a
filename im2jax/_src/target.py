"""Where a program will run."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Target:
  """A platform, and how many of its devices XLA may spread one operation over."""

  platform: str
  devices: int = 1
