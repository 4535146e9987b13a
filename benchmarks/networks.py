"""Three image networks, written with `lax.conv_general_dilated` and nothing of im2jax.

Images are channels-last, kernels are HWIO, and dense layers' weights are `[inputs, outputs]`.
"""

from collections.abc import Callable, Mapping
import dataclasses
import math

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

Weights = Callable[[str, tuple[int, ...]], jax.Array]
"""Gives the parameter of a name and a shape."""


@dataclasses.dataclass(frozen=True)
class Network:
  name: str
  forward: Callable[[Weights, jax.Array], jax.Array]

  def apply(self, params: Mapping[str, jax.Array], images: jax.Array) -> jax.Array:
    """The logits of 1,000 classes."""
    return self.forward(lambda name, shape: params[name], images)

  def init(self, seed: int = 0) -> dict[str, jax.Array]:
    """Seeded parameters, scaled so that activations neither die out nor blow up."""
    shapes = {}

    def record(name: str, shape: tuple[int, ...]) -> jax.Array:
      shapes[name] = shape
      return jnp.zeros(shape)

    jax.eval_shape(lambda: self.forward(record, jnp.zeros((1, 32, 32, 3))))
    rng = np.random.default_rng(seed)

    def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
      if len(shape) > 1:
        return rng.normal(0, math.sqrt(1.5 / math.prod(shape[:-1])), shape)
      return rng.uniform(-0.1, 0.1, shape) + name.endswith(("weight", "running_var"))

    return {name: jax.device_put(np.float32(draw(name, shape))) for name, shape in shapes.items()}


def _conv(
  weights: Weights,
  name: str,
  x: jax.Array,
  features: int,
  window: int = 1,
  stride: int = 1,
  groups: int = 1,
) -> jax.Array:
  kernel = weights(f"{name}.weight", (window, window, x.shape[-1] // groups, features))
  side = 0 if window == stride else window // 2
  return lax.conv_general_dilated(
    x,
    kernel,
    (stride, stride),
    [(side, side)] * 2,
    dimension_numbers=("NHWC", "HWIO", "NHWC"),
    feature_group_count=groups,
  )


def _vector(weights: Weights, name: str, x: jax.Array) -> jax.Array:
  return weights(name, x.shape[-1:])


def _batch_norm(weights: Weights, name: str, x: jax.Array) -> jax.Array:
  scale, bias, mean, variance = (
    _vector(weights, f"{name}.{part}", x)
    for part in ("weight", "bias", "running_mean", "running_var")
  )
  return (x - mean) * (scale * lax.rsqrt(variance + 1e-5)) + bias


def _layer_norm(weights: Weights, name: str, x: jax.Array) -> jax.Array:
  x = jax.nn.standardize(x, epsilon=1e-6)
  return x * _vector(weights, f"{name}.weight", x) + _vector(weights, f"{name}.bias", x)


def _biased(weights: Weights, name: str, x: jax.Array) -> jax.Array:
  return x + _vector(weights, f"{name}.bias", x)


def _dense(weights: Weights, name: str, x: jax.Array, features: int) -> jax.Array:
  return _biased(weights, name, x @ weights(f"{name}.weight", (x.shape[-1], features)))


def _mobilenet_v2(weights: Weights, x: jax.Array) -> jax.Array:
  def layer(name: str, x: jax.Array, *sizes: int) -> jax.Array:
    return _batch_norm(weights, f"{name}.bn", _conv(weights, name, x, *sizes))

  x = jax.nn.relu6(layer("stem", x, 32, 3, 2))
  stages = zip(
    (16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1), (1, 2, 2, 2, 1, 2, 1), strict=True
  )
  for stage, (features, blocks, stride) in enumerate(stages):
    for block in range(blocks):
      name = f"blocks.{stage}.{block}"
      y = jax.nn.relu6(layer(f"{name}.expand", x, 6 * x.shape[-1])) if stage else x
      width = y.shape[-1]
      y = jax.nn.relu6(layer(f"{name}.depthwise", y, width, 3, 1 if block else stride, width))
      y = layer(f"{name}.project", y, features)
      x = x + y if block else y
  return _dense(weights, "fc", jax.nn.relu6(layer("head", x, 1280)).mean((1, 2)), 1000)


def _convnext_atto(weights: Weights, x: jax.Array) -> jax.Array:
  def layer(name: str, x: jax.Array, *sizes: int) -> jax.Array:
    return _biased(weights, name, _conv(weights, name, x, *sizes))

  x = _layer_norm(weights, "stem.norm", layer("stem", x, 40, 4, 4))
  for stage, (width, blocks) in enumerate(zip((40, 80, 160, 320), (2, 2, 6, 2), strict=True)):
    if stage:
      x = layer(f"down.{stage}", _layer_norm(weights, f"down.{stage}.norm", x), width, 2, 2)
    for block in range(blocks):
      name = f"blocks.{stage}.{block}"
      y = _layer_norm(weights, f"{name}.norm", layer(f"{name}.depthwise", x, width, 7, 1, width))
      y = layer(f"{name}.project", jax.nn.gelu(layer(f"{name}.expand", y, 4 * width)), width)
      x = x + y * _vector(weights, f"{name}.gamma", y)
  return _dense(weights, "fc", _layer_norm(weights, "norm", x.mean((1, 2))), 1000)


def _resnet18(weights: Weights, x: jax.Array) -> jax.Array:
  """Its parameters have the names that timm gives them."""

  def layer(conv: str, norm: str, x: jax.Array, *sizes: int) -> jax.Array:
    return _batch_norm(weights, norm, _conv(weights, conv, x, *sizes))

  x = jax.nn.relu(layer("conv1", "bn1", x, 64, 7, 2))
  pool = dict(window_dimensions=(1, 3, 3, 1), window_strides=(1, 2, 2, 1))
  x = lax.reduce_window(x, -np.inf, lax.max, padding=[(0, 0), (1, 1), (1, 1), (0, 0)], **pool)
  for stage, width in enumerate((64, 128, 256, 512), 1):
    for block in range(2):
      name, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
      y = jax.nn.relu(layer(f"{name}.conv1", f"{name}.bn1", x, width, 3, stride))
      y = layer(f"{name}.conv2", f"{name}.bn2", y, width, 3)
      if stride > 1:
        x = layer(f"{name}.downsample.0", f"{name}.downsample.1", x, width, 1, stride)
      x = jax.nn.relu(x + y)
  return _dense(weights, "fc", x.mean((1, 2)), 1000)


mobilenet_v2 = Network("mobilenet_v2", _mobilenet_v2)
convnext_atto = Network("convnext_atto", _convnext_atto)
resnet18 = Network("resnet18", _resnet18)
NETWORKS = (mobilenet_v2, convnext_atto, resnet18)
