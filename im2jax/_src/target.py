"""Where a program will run: its platform, its devices, and what planning knows of the CPU."""

# joblib needs these, and they cannot be imported once the main thread has ended.
import concurrent.futures.process
import concurrent.futures.thread  # noqa: F401
import contextlib
import dataclasses
import functools
import os

import archspec.cpu
from archspec.cpu import detect
import jax


@dataclasses.dataclass(frozen=True)
class Machine:
  """A description of a CPU. The defaults describe the one that the cost model was fitted on.

  Attributes:
    cores: how many of XLA's threads can run at once.
    multiplies_bfloat16: whether it has bfloat16 instructions that were measured to speed up XLA.
    is_timed: whether the cost model has timings from its family of processors.
    instructions: which of `"avx512"`, `"vnni"` and `"neon"` it has, beyond AVX2 or in its place.
    jax_version: the version of the JAX that compiles the program.
  """

  cores: int = 2
  multiplies_bfloat16: bool = False
  is_timed: bool = True
  instructions: tuple[str, ...] = ()
  jax_version: tuple[int, ...] = jax.__version_info__[:3]


@functools.cache
def this_machine() -> Machine:
  features = detect.detected_info().features
  flags = {"avx512": {"avx512f"}, "vnni": {"avx512_vnni", "avx_vnni"}, "neon": {"asimd"}}
  return Machine(
    cores=_cores(),
    multiplies_bfloat16=bool({"avx512_bf16", "amx_bf16"} & features),
    is_timed=archspec.cpu.host().family.name == "x86_64",
    instructions=tuple(name for name in flags if flags[name] & features),
  )


def processor() -> str:
  """A name that identifies this processor: its brand name, or else its vendor and part number."""
  found = detect.detected_info()
  brand = archspec.cpu.brand_string() or f"{found.vendor} {found.cpu_part}".strip()
  return f"{brand} ({archspec.cpu.host().name})"


def allotted_cores() -> int:
  """The number of cores in the process's affinity, or fewer under a container's quota."""
  was_set = "KMP_INIT_AT_FORK" in os.environ
  import joblib  # It is slow to import, and sets that variable for the whole process.

  if not was_set:
    os.environ.pop("KMP_INIT_AT_FORK", None)
  return joblib.cpu_count()


def _cores() -> int:
  for name in ("PJRT_NPROC", "NPROC"):  # XLA sizes its pool by the first that is a number.
    with contextlib.suppress(KeyError, ValueError):
      return max(1, int(os.environ[name]))
  # Otherwise XLA starts a thread for each core in the affinity, but a quota lets fewer run at once.
  is_limited = (allotted := allotted_cores()) < (os.cpu_count() or 1)
  return (
    allotted if is_limited or not hasattr(os, "sched_getaffinity") else len(os.sched_getaffinity(0))
  )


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
    return self.assumed or (Machine() if is_portable else this_machine())

  @property
  def is_accelerator(self) -> bool:
    """Whether each step of a loop launches kernels, so that a few large steps are best."""
    return self.platform in ("cuda", "rocm", "tpu")

  @property
  def takes_fusion_hints(self) -> bool:
    # Shardings do not propagate reliably through the calls that guide fusion.
    return self.platform == "cpu" and self.devices == 1
