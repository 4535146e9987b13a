"""What the machine is, and the least time that it needs for a computation."""

import dataclasses
import importlib.metadata
import importlib.util
import os

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing
from benchmarks.cases import Case
from benchmarks.layers import SCAN_STEPS, Layer
import im2jax
from im2jax._src import target


@dataclasses.dataclass(frozen=True)
class Machine:
  description: str
  flops_per_second: float
  bytes_per_second: float

  @property
  def summary(self) -> str:
    return (
      f"{self.description}. Matrix multiply: {self.flops_per_second / 1e9:.0f} GFLOP/s. "
      f"Copy: {self.bytes_per_second / 1e9:.0f} GB/s."
    )

  def limit_seconds(self, case: Case, layer: Layer) -> float:
    """The longer of a layer's arithmetic and of moving its arguments and results once."""
    flops = sum(record.flops for record in im2jax.explain(case.fn)(*case.args))
    arrays = jax.tree.leaves((case.args, jax.eval_shape(case.fn, *case.args)))
    moved = sum(array.size * array.dtype.itemsize for array in arrays)
    repeats = SCAN_STEPS if layer.mode == "scan" else 1
    return max(repeats * flops / self.flops_per_second, moved / self.bytes_per_second)


def measure() -> Machine:
  """Times a float32 matrix multiply and a copy that is larger than a core's cache."""
  matrix, vector = np.ones((1536, 1536), np.float32), np.ones(2**22, np.float32)
  contenders = {
    "multiply": timing.compiled(jnp.matmul, matrix, matrix),
    "copy": timing.compiled(jnp.negative, vector),
  }
  seconds = timing.median_seconds(contenders, rounds=9)
  return Machine(
    describe(), 2 * len(matrix) ** 3 / seconds["multiply"], 2 * vector.nbytes / seconds["copy"]
  )


def processor() -> str:
  return f"{target.processor()}, {os.cpu_count()} cores"


def describe() -> str:
  device = processor() if jax.default_backend() == "cpu" else jax.devices()[0].device_kind
  names = filter(importlib.util.find_spec, ("jax", "torch", "onnxruntime"))
  return ", ".join([device, *(f"{name} {importlib.metadata.version(name)}" for name in names)])
