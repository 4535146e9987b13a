"""Sets up every test, under pytest or absltest, before JAX starts its backend."""

import gc
import importlib.metadata
import os
import tempfile

# Settings that change what the libraries do. The tests set those that they need themselves.
_SETTINGS = (
  *("DNNL_", "ENABLE_PJRT_", "FLAX_", "GLIBC_TUNABLES", "IM2JAX_", "JAX_", "KERAS_", "MALLOC_"),
  *("MPL", "NPROC", "ONEDNN_", "PJRT_", "PYTHONOPTIMIZE", "PYTHONWARNINGS", "TQDM_", "XLA_"),
)
_folder = tempfile.TemporaryDirectory(prefix="im2jax-tests-")

if "IM2JAX_TESTS" not in os.environ:  # A child process keeps what its test gave it.
  for _name in [name for name in os.environ if name.startswith(_SETTINGS)]:
    if _name != "JAX_PLATFORMS":  # That one chooses the device to test on.
      del os.environ[_name]
  if os.environ.setdefault("JAX_PLATFORMS", "cpu") in ("", "cpu"):
    # Four virtual devices, and less compile time at the cost of run time.
    _flags = "--xla_force_host_platform_device_count=4"
    if "OPTIMIZED" not in os.environ:
      _flags += " --xla_backend_optimization_level=0"
      if importlib.metadata.version("jaxlib").startswith("0.10."):  # Later ones lack the flag.
        _flags += " --xla_cpu_use_fusion_emitters=false"
    os.environ.update(JAX_PLATFORMS="cpu", XLA_FLAGS=_flags)
  else:  # Workers share the device, whose products would by default round float32 to fewer bits.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", JAX_DEFAULT_MATMUL_PRECISION="highest")
  os.environ.update(
    IM2JAX_TESTS="1",
    JAX_TRACEBACK_IN_LOCATIONS_LIMIT="0",  # Lowering is quicker without them.
    KERAS_BACKEND="jax",
    KERAS_HOME=_folder.name,  # In place of the user's keras.json.
  )
os.environ["IM2JAX_CACHE_DIR"] = _folder.name

# Tracing makes many small objects, and JAX does work of its own at each collection.
gc.set_threshold(100_000)
