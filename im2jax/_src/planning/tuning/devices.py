"""The device to measure on, and what tells it from others."""

# joblib needs these, and they cannot be imported once the main thread has ended.
import concurrent.futures.process
import concurrent.futures.thread  # noqa: F401
import functools
from typing import Any

import archspec.cpu
import jax
import jaxlib


def obstacle(platform: str) -> str | None:
  """Why nothing can be measured for a platform, if so."""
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
  """Measurements carry over between machines with the same description."""
  name, cores = device.device_kind, getattr(device, "core_count", None)
  if device.platform == "cpu":
    import joblib  # Only now, because importing it sets environment variables.

    name, cores = f"{archspec.cpu.brand_string()} ({archspec.cpu.host().name})", joblib.cpu_count()
  return {"device": name, "cores": cores, "jaxlib": jaxlib.__version__}
