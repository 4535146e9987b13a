"""The device to measure on, and the description under which its measurements are stored."""

import functools
from typing import Any

import archspec.cpu
import jax
import jaxlib

from im2jax._src import target


def obstacle(platform: str) -> str | None:
  """Why nothing can be measured on a platform, or None if measuring is possible."""
  if jax.process_count() > 1:
    return "all processes must compile the same program"
  try:
    device_of(platform)
  except RuntimeError:
    return f"this machine has no {platform} device"
  return None


def device_of(platform: str) -> Any:
  """The default device if it is of this platform, or else the first that is."""
  devices, default = jax.local_devices(backend=platform), jax.default_device.value
  return default if default in devices else devices[0]


@functools.cache
def describe(device: Any) -> dict[str, Any]:
  """The device's part of a key in the store. Machines with equal descriptions share choices."""
  threads = {"device": target.processor(), "cores": target.this_machine().cores}
  return describe_hardware(device) | (threads if device.platform == "cpu" else {})


@functools.cache
def describe_hardware(device: Any) -> dict[str, Any]:
  """A description that ignores the size of XLA's thread pool. Earlier releases' keys use it."""
  name, cores = device.device_kind, getattr(device, "core_count", None)
  if device.platform == "cpu":
    name = f"{archspec.cpu.brand_string()} ({archspec.cpu.host().name})"
    cores = target.allotted_cores()
  return {"device": name, "cores": cores, "jaxlib": jaxlib.__version__}
