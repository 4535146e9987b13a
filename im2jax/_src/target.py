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

  @property
  def takes_fusion_hints(self) -> bool:
    # Shardings do not propagate reliably through the calls that guide fusion.
    return self.platform == "cpu" and self.devices == 1
