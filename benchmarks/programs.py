"""Whole training programs, as people write them: loops, volumes, generators and sequences.

Each is written once, on `Operations`, and runs in JAX or in PyTorch. Images are channels-last.
"""

from collections.abc import Callable, Mapping, Sequence
import dataclasses
import math
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

Weights = Callable[..., Any]
"""Gives the parameter of a name and a shape."""


class Operations:
  """In JAX. A subclass gives the same in PyTorch."""

  relu, silu, tanh, exp = map(staticmethod, (jax.nn.relu, jax.nn.silu, jnp.tanh, jnp.exp))
  concatenate, softmax = map(staticmethod, (jnp.concatenate, jax.nn.softmax))
  checkpoint, grad = map(staticmethod, (jax.checkpoint, jax.grad))

  def conv(self, x: Any, kernel: Any, stride: int = 1, side: int | None = None) -> Any:
    window, space = kernel.shape[:-2], "DHW"[5 - x.ndim :]
    padding = [(n // 2 if side is None else side,) * 2 for n in window]
    layout, groups = (f"N{space}C", f"{space}IO", f"N{space}C"), x.shape[-1] // kernel.shape[-2]
    return lax.conv_general_dilated(
      x, kernel, [stride] * len(window), padding, None, None, layout, groups
    )

  def doubled(self, x: Any, kernel: Any) -> Any:
    """A transposed convolution with a stride of 2."""
    return lax.conv_transpose(x, kernel, [2] * (x.ndim - 2), "SAME")

  def group_norm(self, x: Any, groups: int) -> Any:
    return jax.nn.standardize(x.reshape(len(x), -1, groups, x.shape[-1] // groups), (1, 3)).reshape(
      x.shape
    )

  def scan(self, step: Callable[..., Any], carry: Any, rows: Sequence[Any]) -> Any:
    return lax.scan(lambda carry, row: step(carry, *row), carry, rows)


def _residual_blocks(ops: Operations, w: Weights, x: Any) -> Any:
  def block(x: Any, first: Any, second: Any) -> Any:
    return x + ops.conv(ops.relu(ops.conv(x, first)), second) / 4, None

  return ops.scan(ops.checkpoint(block), x, [w(name, 3, 3, 32, 32, layers=6) for name in "ab"])[0]


def _policy(ops: Operations, w: Weights, x: Any) -> Any:
  x = ops.relu(ops.conv(ops.relu(ops.conv(x, w("first", 3, 3, 4, 16))), w("second", 3, 3, 16, 32)))
  return ops.relu(x.reshape(len(x), -1) @ w("hidden", 3200, 128)) @ w("head", 128, 7)


def _automaton(ops: Operations, w: Weights, x: Any) -> Any:
  def step(x: Any, rate: Any) -> Any:
    seen = ops.relu(ops.conv(ops.conv(x, w("perceive", 3, 3, 1, 48)), w("hidden", 1, 1, 48, 96)))
    return x + 0.1 * rate * ops.conv(seen, w("update", 1, 1, 96, 16)), None

  return ops.scan(step, x, [w("rates", 1, layers=12)])[0]


def _volume_unet(ops: Operations, w: Weights, x: Any) -> Any:
  def block(name: str, x: Any, width: int, stride: int = 1) -> Any:
    y = ops.conv(x, w(name, 3, 3, 3, x.shape[-1], width), stride)
    return ops.relu(ops.group_norm(y, width))

  skipped = block("b", block("a", x, 8), 8)
  up = ops.doubled(block("d", block("c", skipped, 16, 2), 16), w("up", 2, 2, 2, 16, 8))
  return ops.conv(block("e", ops.concatenate([up, skipped], -1), 8), w("head", 1, 1, 1, 8, 2))


def _dcgan(ops: Operations, w: Weights, x: Any) -> Any:
  x = (x @ w("seed", 64, 4 * 4 * 128)).reshape(-1, 4, 4, 128)
  for width in (64, 32, 3):
    x = ops.doubled(ops.relu(x), w(f"up{width}", 4, 4, x.shape[-1], width))
  for width in (32, 64, 128):
    x = ops.relu(
      ops.conv(ops.tanh(x) if width == 32 else x, w(f"down{width}", 4, 4, x.shape[-1], width), 2, 1)
    )
  return x.reshape(len(x), -1) @ w("score", 4 * 4 * 128, 1)


def _mamba(ops: Operations, w: Weights, x: Any) -> Any:
  def step(state: Any, decay: Any, new: Any) -> Any:
    return (decay * state + new,) * 2

  for i in range(2):
    y = ops.conv(x @ w(f"in{i}", 64, 256), w(f"conv{i}", 4, 1, 256), 1, 3)[:, :-3]
    rows = [v.swapaxes(0, 1) for v in (ops.exp(-(y**2)), ops.silu(y))]
    states = ops.scan(step, 0 * y[:, 0], rows)[1].swapaxes(0, 1)
    x = x + (states * ops.silu(x @ w(f"gate{i}", 64, 256))) @ w(f"out{i}", 256, 64) / 8
  return x


def _diffusion_unet(ops: Operations, w: Weights, x: Any) -> Any:
  def layer(name: str, x: Any, width: int, stride: int = 1) -> Any:
    return ops.conv(ops.silu(ops.group_norm(x, 8)), w(name, 3, 3, x.shape[-1], width), stride)

  def block(name: str, x: Any) -> Any:
    return x + layer(f"{name}2", layer(f"{name}1", x, x.shape[-1]), x.shape[-1])

  skipped = block("top", ops.conv(x, w("stem", 3, 3, 3, 64)))
  low = block("low", layer("down", skipped, 128, 2))
  q, k, v = (low.reshape(len(x), -1, 128) @ w(name, 128, 128) for name in "qkv")
  low = low + (ops.softmax(q @ k.swapaxes(1, 2) / 11, -1) @ v).reshape(low.shape)
  y = ops.concatenate([ops.doubled(low, w("up", 2, 2, 128, 64)), skipped], -1)
  return layer("head", block("last", layer("mix", y, 64)), 3)


@dataclasses.dataclass(frozen=True)
class Program:
  """The gradient of a model's mean square. With `minibatches`, a loop of SGD steps, as in PPO."""

  name: str
  model: Callable[[Operations, Weights, Any], Any]
  shape: tuple[int, ...]
  minibatches: int = 0

  def arguments(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
    rng, params = np.random.default_rng(0), {}

    def drawn(name: str, *shape: int, layers: int = 0) -> np.ndarray:
      values = rng.normal(0, math.prod(shape[:-1]) ** -0.5, (layers, *shape)[not layers :])
      return params.setdefault(name, np.float32(values))

    x = np.float32(rng.normal(size=(self.minibatches or 1, *self.shape)))
    jax.eval_shape(lambda x: self.model(Operations(), drawn, x), x[0])
    return params, x

  def run(self, ops: Operations, params: Mapping[str, Any], batches: Any) -> Any:
    def gradient(params: Mapping[str, Any], x: Any) -> Any:
      return ops.grad(lambda p: (self.model(ops, lambda name, *_, **__: p[name], x) ** 2).mean())(
        params
      )

    def step(params: Mapping[str, Any], x: Any) -> Any:
      return {name: params[name] - 0.01 * g for name, g in gradient(params, x).items()}, None

    return (
      ops.scan(step, params, [batches])[0] if self.minibatches else gradient(params, batches[0])
    )


PROGRAMS = (
  Program("residual_scan", _residual_blocks, (8, 16, 16, 32)),
  Program("ppo_loop", _policy, (64, 10, 10, 4), minibatches=8),
  Program("cellular_automaton", _automaton, (4, 32, 32, 16)),
  Program("volume_unet", _volume_unet, (1, 32, 32, 32, 1)),
  Program("dcgan", _dcgan, (32, 64)),
  Program("mamba", _mamba, (8, 256, 64)),
  Program("diffusion_unet", _diffusion_unet, (8, 32, 32, 3)),
)
