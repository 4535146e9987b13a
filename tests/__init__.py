"""Sets up every test, under pytest or absltest, before JAX starts its backend."""

import gc
import os
import tempfile

# Four virtual devices, and less compile time at the cost of run time.
os.environ["XLA_FLAGS"] = " ".join(
  [
    "--xla_force_host_platform_device_count=4",
    "--xla_backend_optimization_level=0",
    os.environ.get("XLA_FLAGS", ""),
  ]
)

# Tracing makes many small objects, and JAX does work of its own at each collection.
gc.set_threshold(100_000)

os.environ["KERAS_BACKEND"] = "jax"

_store = tempfile.TemporaryDirectory(prefix="im2jax-tests-")
os.environ["IM2JAX_CACHE_DIR"] = _store.name
