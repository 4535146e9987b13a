"""Where a program will run."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Target:
  """A platform and its devices.

  Attributes:
    platform: `"cpu"`, `"cuda"`, `"rocm"`, `"tpu"`, or the name that a plugin has.
    devices: how many devices XLA may spread one operation over.
  """

  platform: str
  devices: int = 1
