"""Decides whether oneDNN may run here. A child process tries it first, so that a crash is harmless.

Run as a program, this file is that child.
"""

import contextlib
import functools
import json
import os
import re
import subprocess
import sys
import threading
from typing import Any
import warnings

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.conv.problem import Numerics
from im2jax._src.jax_compat import onednn
from im2jax._src.options import Options
from im2jax._src.planning.tuning import devices, store
from im2jax._src.target import Target
from im2jax._src.windows.geometry import Axis, channels_last

_VERSION = 2
_TIMEOUT_SECONDS = 120
# (axes, groups, channels, features). They cover each of oneDNN's kernels and each of its settings.
_CASES = (
  ((Axis(9, 3, 2, 1, 1, 0), Axis(11, 2, 1, 3, 0, 2)), 1, 19, 21),
  ((Axis(8, 3, 1, 1, 1, 1),) * 2, 1, 3, 32),
  ((Axis(12, 4, 3, 1, 2, 1),), 3, 5, 2),
  ((Axis(4, 2), Axis(5, 1), Axis(3, 3, 1, 1, 2, 0)), 2, 16, 16),
)

_lock = threading.Lock()
_answers: dict[Any, str | None] = {}
_FAILED, _ABSENT = "it failed its self-check", "this jaxlib has no oneDNN"
_UNFINISHED = "its self-check did not start, timed out or was killed"
_EMBEDDED = "its self-check needs a child process, but sys.executable is not set"


def obstacle(numerics: Numerics, target: Target, options: Options) -> str | None:
  """Why oneDNN cannot be used, whatever the convolution's sizes, or None if it can."""
  fault = functools.partial(_fault, may_write=options.strategy != "stored")
  if target.platform != "cpu":
    return "it runs only on CPUs"
  if target.is_exported or not target.is_compiling:
    return "it cannot be exported or decomposed"
  if target.devices > 1:
    return "XLA cannot partition it"
  if numerics.accumulator != np.float32 or not jnp.issubdtype(numerics.operand, jnp.floating):
    return "it is used only for floats of up to 32 bits"
  if why := fault("float32"):
    return why
  settings = jax.config.values
  caches = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
  if caches and fault("reloading"):
    return "this jaxlib could not load it from the persistent compilation cache"
  return None


def operand_types(numerics: Numerics, target: Target, options: Options) -> tuple[str, ...]:
  """The names of the types in which oneDNN may multiply."""
  if not options.onednn or obstacle(numerics, target, options):
    return ()
  is_narrow = numerics.operand == jnp.bfloat16 and target.machine.multiplies_bfloat16
  may_write = options.strategy != "stored"
  has_bfloat16 = is_narrow and not _fault("bfloat16", may_write)
  return ("float32", "bfloat16") if has_bfloat16 else ("float32",)


def _fault(check: str, may_write: bool) -> str | None:
  """Why a check failed, or None if it passed. The answer is cached in memory and on disk."""
  settings = {name: v for name, v in os.environ.items() if name.startswith(("ONEDNN_", "DNNL_"))}
  key = {"check": check, **settings, **devices.describe_hardware(devices.device_of("cpu"))}
  path = store.path_of(key, f"onednn-v{_VERSION}")
  with _lock:
    if path not in _answers:
      try:
        entry = json.loads(path.read_bytes())
        fault = None if entry["passed"] is True else _ABSENT if entry.get("absent") else _FAILED
      except (OSError, ValueError, LookupError, TypeError):
        fault = _run_child(check)
        entry = {"version": _VERSION, "key": key, "passed": not fault, "absent": fault == _ABSENT}
        if may_write and fault not in (_UNFINISHED, _EMBEDDED):  # Those may not happen again.
          with contextlib.suppress(OSError):  # The next process checks again.
            store.write(path, entry)
      if fault and check == "float32":
        warnings.warn(_warning(fault, path.parent), stacklevel=1)
      _answers[path] = fault
    return _answers[path]


def _warning(fault: str, folder: os.PathLike[str]) -> str:
  if fault != _FAILED:
    return f"im2jax: onednn=True uses other schedules, because {fault}."
  return (
    "im2jax: oneDNN failed its self-check with this jaxlib and processor, so onednn=True uses "
    f"other schedules. To see why, run: python -m {__name__} float32. To check again, delete "
    f"{folder}."
  )


def _run_child(check: str) -> str | None:
  """Runs a check in a child process. Returns its fault, or None if it passed."""
  if not sys.executable:  # Python is embedded in another program.
    return _EMBEDDED
  env = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
  env |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
  command = [sys.executable, "-P", "-c", f"import {__name__} as m; m._check({check!r})"]
  try:
    child = subprocess.run(command, env=env, capture_output=True, timeout=_TIMEOUT_SECONDS)
  except (OSError, subprocess.TimeoutExpired):
    return _UNFINISHED
  if b"started" not in child.stdout or child.returncode in (-2, -9, -15):
    return _UNFINISHED
  is_absent = re.search(rb"(UNIMPLEMENTED|NOT_FOUND): .*onednn", child.stderr or b"", re.IGNORECASE)
  return None if b"passed" in child.stdout else _ABSENT if is_absent else _FAILED


def _check(check: str) -> None:
  print("started", flush=True)
  rng = np.random.default_rng(0)
  # Whole numbers add up alike in any order. The large ones need more bits than a narrower type has.
  dtype, bound = (jnp.bfloat16, 100) if check == "bfloat16" else (np.float32, 5000)
  for axes, groups, channels, features in _CASES:
    x = rng.integers(-bound, bound, (2, *(a.size for a in axes), groups * channels)).astype(dtype)
    w = rng.integers(-3, 4, (*(a.window for a in axes), channels, groups * features)).astype(dtype)
    # A kernel that reads past the end of a pixel or a group would spread these NaNs.
    x.reshape(-1, groups, channels)[x[..., 0].size // 3, :: max(1, groups - 1), 0] = np.nan
    run = jax.jit(functools.partial(onednn.convolve, axes=axes, dtype=np.dtype(np.float32)))
    compiled = run.lower(x, w).compile()
    actual = (onednn.reloaded(compiled) if check == "reloading" else compiled)(x, w)
    expected = lax.conv_general_dilated(
      jnp.float32(x),
      jnp.float32(w),
      window_strides=[axis.stride for axis in axes],
      padding=[(axis.low, axis.high) for axis in axes],
      rhs_dilation=[axis.dilation for axis in axes],
      dimension_numbers=channels_last(len(axes)),
      feature_group_count=groups,
    )
    np.testing.assert_array_equal(actual, expected, strict=True)
  print("passed", flush=True)


if __name__ == "__main__":
  _check(sys.argv[1])
