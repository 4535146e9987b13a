"""Compiles for GPUs that are not there, and reads the kernels from the optimized HLO."""

import dataclasses
import functools
import re

import jax
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding, SingleDeviceSharding

# Compute capability, cores, and shared memory in KiB.
_MODELS = {"T4": (7, 5, 40, 64), "H100": (9, 0, 132, 227)}
_DESCRIPTION = """
  platform_name: "CUDA" device_description_str: "GPU"
  dnn_version_info {{ major: 9 minor: 10 patch: 2 }}
  gpu_device_info {{
    cuda_compute_capability {{ major: {0} minor: {1} }} core_count: {2} fpus_per_core: 64
    shared_memory_per_block: 49152 shared_memory_per_block_optin: {3} shared_memory_per_core: {3}
    threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 1024
    block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
    thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
    registers_per_core_limit: 65536 registers_per_block_limit: 65536
    memory_bandwidth: 320000000000 l2_cache_size: 4194304 clock_rate_ghz: 1.59
    device_memory_size: 16000000000 dnn_version: "9.10.2"
    driver_version: "12.9.0" runtime_version: "12.9.0" compile_time_toolkit_version: "12.9.0"
  }}"""

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.\-]+) [^\n]*\{\n(.*?)^\}", re.DOTALL | re.MULTILINE)
_OPERATION = re.compile(r"= .*?[\]})] ([a-z][\w\-]*)\(")
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}


@functools.cache
def devices(model, count=1):
  *numbers, shared = _MODELS[model]
  config = _DESCRIPTION.format(*numbers, 1024 * shared)
  return topologies.get_topology_desc(
    "", "cuda", target_config=config, topology=f"1x1x{count}"
  ).devices


def placed(types, model, count=1):
  """The types, on one device. On several, the first is split along its first axis."""
  found = devices(model, count)
  mesh = Mesh(found, ("devices",), (AxisType.Auto,))

  def place(array, *spec):
    sharding = NamedSharding(mesh, jax.P(*spec)) if count > 1 else SingleDeviceSharding(*found)
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

  return place(types[0], "devices"), *jax.tree.map(place, types[1:])


@dataclasses.dataclass(frozen=True)
class Launches:
  """A loop whose length depends on the data counts as one step, and as one of the `open_loops`."""

  kernels: int = 0
  open_loops: int = 0

  def __add__(self, other):
    return Launches(self.kernels + other.kernels, self.open_loops + other.open_loops)


def launches(text):
  found = _COMPUTATION.findall(text)
  bodies = {name: body for _, name, body in found}

  @functools.cache
  def of_computation(name):
    return sum(map(of_line, bodies[name].strip().splitlines()), Launches())

  def of_line(line):
    operation = _OPERATION.search(line)[1]
    if operation in _FREE or operation.endswith("-done"):
      return Launches()
    if operation not in ("while", "conditional", "call"):
      return Launches(1)
    inner = [of_computation(name) for name in re.findall(r"%([\w.\-]+)", line) if name in bodies]
    if operation != "while":
      return max(inner, key=lambda branch: branch.kernels)
    if not (steps := re.search(r'known_trip_count":\{"n":"(\d+)"', line)):
      return sum(inner, Launches(0, 1))
    body = of_computation(re.search(r"body=%([\w.\-]+)", line)[1])
    return Launches(body.kernels * int(steps[1]), body.open_loops * int(steps[1]))

  return of_computation(next(name for is_entry, name, _ in found if is_entry))


def custom_calls(text):
  return sorted(re.findall(r'custom_call_target="([^"]+)"', text))
