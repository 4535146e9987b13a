"""Where a program will run."""

import dataclasses

import jax

from im2jax._src import machine
from im2jax._src.machine import Machine


@dataclasses.dataclass(frozen=True)
class Target:
  """A platform and its devices.

  Attributes:
    platform: `"cpu"`, `"cuda"`, `"rocm"`, `"tpu"`, or the name that a plugin has.
    devices: how many devices XLA may spread one operation over.
    is_compiling: whether the expanded program goes straight to the compiler, and so need not be
      differentiable. It is False for `decompose`, whose result users may differentiate.
    is_exported: whether the program leaves this process through `jax.export`.
    assumed: a machine to plan for, in place of this one.
  """

  platform: str
  devices: int = 1
  is_compiling: bool = dataclasses.field(default=True, compare=False)
  is_exported: bool = False
  assumed: Machine | None = None

  @property
  def machine(self) -> Machine:
    """The CPU to plan for.

    Exports and runs with several processes get the default one: an export may run anywhere, and
    all processes must choose the same schedules even if their machines differ.
    """
    is_portable = self.is_exported or jax.process_count() > 1
    return self.assumed or (Machine() if is_portable else machine.here())

  @property
  def takes_fusion_hints(self) -> bool:
    # Shardings do not propagate reliably through the calls that guide fusion.
    return self.platform == "cpu" and self.devices == 1
