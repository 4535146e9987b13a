"""Dense networks as people run them: one image or many, whole training steps, and bfloat16."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import networks
from benchmarks.cases import Case

RATE, MOMENTUM = 0.01, 0.9


@dataclasses.dataclass(frozen=True)
class Workload:
  """Inference, or a step of SGD with momentum on the mean square of the outputs."""

  network: networks.Network
  batch: int
  size: int
  dtype: str = "float32"
  trains: bool = False

  @property
  def name(self) -> str:
    suffix = "_bf16" * (self.dtype == "bfloat16")
    return f"{self.network.name}{'_step' * self.trains}_b{self.batch}{suffix}"


WORKLOADS = (
  Workload(networks.resnet18, 1, 224),
  Workload(networks.resnet18, 16, 224),
  Workload(networks.resnet18, 16, 224, "bfloat16"),
  Workload(networks.resnet14, 96, 32, trains=True),
  Workload(networks.resnet14, 96, 32, "bfloat16", trains=True),
  Workload(networks.unet, 4, 128, trains=True),
)


def case_of(workload: Workload) -> Case:
  shape = (workload.batch, workload.size, workload.size, 3)
  arrays = workload.network.init(), np.random.default_rng(0).normal(size=shape)
  params, images = jax.tree.map(lambda v: jnp.asarray(v, workload.dtype), arrays)
  # An activation that rounds to the other side of a ReLU's kink changes its whole gradient.
  tolerance = {"float32": (1e-4, 2e-2), "bfloat16": (3e-2, 0.1)}[workload.dtype][workload.trains]
  if not workload.trains:
    return Case(workload.name, "network", workload.network.apply, (params, images), tolerance)

  def step(params: Any, velocity: Any, images: jax.Array) -> Any:
    def loss(params: Any) -> jax.Array:
      return jnp.mean(workload.network.apply(params, images).astype(np.float32) ** 2)

    value, gradients = jax.value_and_grad(loss)(params)
    velocity = jax.tree.map(lambda v, g: MOMENTUM * v + g, velocity, gradients)
    return value, jax.tree.map(lambda p, v: p - RATE * v, params, velocity), velocity

  args = (params, jax.tree.map(jnp.zeros_like, params), images)
  return Case(workload.name, "network", step, args, tolerance)


def summary_of_step(results: list[np.ndarray]) -> list[np.ndarray]:
  """The loss, and all the velocities as one vector: a small gradient alone is mostly rounding."""
  loss, *rest = results
  return [loss, np.concatenate([v.ravel() for v in rest[len(rest) // 2 :]])]
