"""Gives the tests four virtual devices, and trades run time for compile time."""

import os

os.environ["XLA_FLAGS"] = " ".join(
  [
    "--xla_force_host_platform_device_count=4",
    "--xla_backend_optimization_level=0",
    os.environ.get("XLA_FLAGS", ""),
  ]
)
