"""Image networks, written with `lax.conv_general_dilated` and nothing of im2jax.

They run channels-last with HWIO kernels, or channels-first with OIHW kernels. Dense layers' weights
are `[inputs, outputs]`.
"""

from collections.abc import Callable, Mapping, Sequence
import dataclasses
import functools
import math
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Operations:
  """What the networks are made of, in JAX. A subclass gives the same in PyTorch."""

  weights: Callable[[str, tuple[int, ...]], Any]
  """Gives the parameter of a name and a shape."""

  channels_first: bool = False

  relu = staticmethod(jax.nn.relu)
  relu6 = staticmethod(jax.nn.relu6)
  gelu = staticmethod(jax.nn.gelu)

  def convolve(self, x: Any, kernel: Any, stride: int, side: int, groups: int) -> Any:
    return lax.conv_general_dilated(
      x, kernel, (stride,) * 2, [(side, side)] * 2, None, None, self.layout, groups
    )

  def max_pool(self, x: Any, size: int = 3) -> Any:
    def on_space(value: Any, other: Any) -> list[Any]:
      return [value if axis - x.ndim in self.space else other for axis in range(x.ndim)]

    window, strides, sides = on_space(size, 1), on_space(2, 1), on_space((size % 2,) * 2, (0, 0))
    return lax.reduce_window(x, -np.inf, lax.max, window, strides, sides)

  def rescale(self, x: Any, scale: Any, bias: Any, mean: Any, variance: Any) -> Any:
    mean, variance = lax.stop_gradient((mean, variance))
    scale = scale * lax.rsqrt(variance + 1e-5)
    return (x - self.spread(x, mean)) * self.spread(x, scale) + self.spread(x, bias)

  def normalize(self, x: Any, scale: Any, bias: Any) -> Any:
    """A batch norm in training, with statistics in float32."""
    y = jax.nn.standardize(x.astype(np.float32), (0, *self.space), epsilon=1e-5)
    return (y * self.spread(x, scale) + self.spread(x, bias)).astype(x.dtype)

  def upsample(self, x: Any, kernel: Any, skipped: Any) -> Any:
    """A 2x2 transposed convolution, joined with a skip connection."""
    y = lax.conv_transpose(x, kernel, (2, 2), "VALID", None, self.layout)
    return jnp.concatenate([y, skipped], self.channel_axis(x))

  def standardize(self, x: Any, scale: Any, bias: Any) -> Any:
    y = jax.nn.standardize(x, self.channel_axis(x), epsilon=1e-6)
    return y * self.spread(x, scale) + self.spread(x, bias)

  @property
  def layout(self) -> tuple[str, str, str]:
    return ("NCHW", "OIHW", "NCHW") if self.channels_first else ("NHWC", "HWIO", "NHWC")

  @property
  def space(self) -> tuple[int, int]:
    return (-2, -1) if self.channels_first else (-3, -2)

  def channel_axis(self, x: Any) -> int:
    return -3 if self.channels_first and x.ndim > 2 else -1

  def width(self, x: Any) -> int:
    return int(x.shape[self.channel_axis(x)])

  def spread(self, x: Any, vector: Any) -> Any:
    """One value for each channel, ready to broadcast against `x`."""
    return vector if self.channel_axis(x) == -1 else vector[:, None, None]

  def conv(
    self, name: str, x: Any, features: int, window: int = 1, stride: int = 1, groups: int = 1
  ) -> Any:
    kernel = self.weights(f"{name}.weight", (window, window, self.width(x) // groups, features))
    with jax.named_scope(name):
      return self.convolve(x, kernel, stride, 0 if window == stride else window // 2, groups)

  def vectors(self, name: str, x: Any, *parts: str) -> list[Any]:
    return [self.weights(f"{name}.{part}", (self.width(x),)) for part in parts]

  def batch_norm(self, name: str, x: Any) -> Any:
    return self.rescale(x, *self.vectors(name, x, "weight", "bias", "running_mean", "running_var"))

  def layer_norm(self, name: str, x: Any) -> Any:
    return self.standardize(x, *self.vectors(name, x, "weight", "bias"))

  def per_channel(self, name: str, x: Any, part: str) -> Any:
    return self.spread(x, *self.vectors(name, x, part))

  def biased(self, name: str, x: Any) -> Any:
    return x + self.per_channel(name, x, "bias")

  def classify(self, x: Any) -> Any:
    return self.biased("fc", x @ self.weights("fc.weight", (x.shape[-1], 1000)))


@dataclasses.dataclass(frozen=True)
class Network:
  name: str
  forward: Callable[[Operations, Any], Any]
  channels_first: bool = False

  def apply(self, params: Mapping[str, jax.Array], images: jax.Array) -> jax.Array:
    return self.forward(Operations(lambda name, shape: params[name], self.channels_first), images)

  def in_pytorch_layout(self) -> "Network":
    return Network(f"{self.name}_nchw", self.forward, channels_first=True)

  def init(self, seed: int = 0) -> dict[str, jax.Array]:
    """Seeded parameters, scaled so that activations neither die out nor blow up."""
    shapes = {}

    def record(name: str, shape: tuple[int, ...]) -> jax.Array:
      shapes[name] = shape
      return jnp.zeros(shape)

    jax.eval_shape(lambda: self.forward(Operations(record), jnp.zeros((1, 32, 32, 3))))
    rng = np.random.default_rng(seed)

    def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
      if len(shape) == 1:
        return rng.uniform(-0.1, 0.1, shape) + name.endswith(("weight", "running_var"))
      values = rng.normal(0, math.sqrt(1.5 / math.prod(shape[:-1])), shape)
      return values.transpose(3, 2, 0, 1) if self.channels_first and len(shape) == 4 else values

    return {name: jax.device_put(np.float32(draw(name, shape))) for name, shape in shapes.items()}


def _mobilenet_v2(ops: Operations, x: Any) -> Any:
  def layer(name: str, x: Any, *sizes: int) -> Any:
    return ops.batch_norm(f"{name}.bn", ops.conv(name, x, *sizes))

  x = ops.relu6(layer("stem", x, 32, 3, 2))
  stages = zip(
    (16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1), (1, 2, 2, 2, 1, 2, 1), strict=True
  )
  for stage, (features, blocks, stride) in enumerate(stages):
    for block in range(blocks):
      name = f"blocks.{stage}.{block}"
      y = ops.relu6(layer(f"{name}.expand", x, 6 * ops.width(x))) if stage else x
      width = ops.width(y)
      y = ops.relu6(layer(f"{name}.depthwise", y, width, 3, 1 if block else stride, width))
      y = layer(f"{name}.project", y, features)
      x = x + y if block else y
  return ops.classify(ops.relu6(layer("head", x, 1280)).mean(ops.space))


def _convnext_atto(ops: Operations, x: Any) -> Any:
  def layer(name: str, x: Any, *sizes: int) -> Any:
    return ops.biased(name, ops.conv(name, x, *sizes))

  x = ops.layer_norm("stem.norm", layer("stem", x, 40, 4, 4))
  for stage, (width, blocks) in enumerate(zip((40, 80, 160, 320), (2, 2, 6, 2), strict=True)):
    if stage:
      x = layer(f"down.{stage}", ops.layer_norm(f"down.{stage}.norm", x), width, 2, 2)
    for block in range(blocks):
      name = f"blocks.{stage}.{block}"
      y = ops.layer_norm(f"{name}.norm", layer(f"{name}.depthwise", x, width, 7, 1, width))
      y = layer(f"{name}.project", ops.gelu(layer(f"{name}.expand", y, 4 * width)), width)
      x = x + y * ops.per_channel(name, y, "gamma")
  return ops.classify(ops.layer_norm("norm", x.mean(ops.space)))


def _resnet(blocks: Sequence[int], has_bottlenecks: bool, ops: Operations, x: Any) -> Any:
  """Its parameters have the names that timm gives them."""

  def layer(conv: str, norm: str, x: Any, *sizes: int) -> Any:
    return ops.batch_norm(norm, ops.conv(conv, x, *sizes))

  x = ops.max_pool(ops.relu(layer("conv1", "bn1", x, 64, 7, 2)))
  for stage, (width, count) in enumerate(zip((64, 128, 256, 512), blocks, strict=True), 1):
    for block in range(count):
      name, stride, y = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1, x
      wide = (width, 3, stride)
      layers = [(width,), wide, (4 * width,)] if has_bottlenecks else [wide, (width, 3)]
      for i, sizes in enumerate(layers, 1):
        y = layer(f"{name}.conv{i}", f"{name}.bn{i}", ops.relu(y) if i > 1 else y, *sizes)
      if ops.width(x) != ops.width(y):
        x = layer(f"{name}.downsample.0", f"{name}.downsample.1", x, ops.width(y), 1, stride)
      x = ops.relu(x + y)
  return ops.classify(x.mean(ops.space))


def _plain(ops: Operations, x: Any) -> Any:
  for stage, width in enumerate((32, 64, 128)):
    x = ops.max_pool(ops.relu(ops.biased(f"conv{stage}", ops.conv(f"conv{stage}", x, width, 3))), 2)
  return ops.classify(x.mean(ops.space))


def _normed(ops: Operations, name: str, x: Any, *sizes: int) -> Any:
  y = ops.conv(name, x, *sizes)
  return ops.normalize(y, *ops.vectors(f"{name}.bn", y, "weight", "bias"))


def _resnet14(ops: Operations, x: Any) -> Any:
  """For 32x32 images, as it is trained."""
  x = ops.relu(_normed(ops, "stem", x, 16, 3))
  for stage, width in enumerate((16, 32, 64)):
    for block in range(2):
      name, stride = f"blocks.{stage}.{block}", 2 if stage and not block else 1
      y = ops.relu(_normed(ops, f"{name}.first", x, width, 3, stride))
      y = _normed(ops, f"{name}.second", y, width, 3)
      x = ops.relu(y + (_normed(ops, f"{name}.skip", x, width, 1, 2) if stride > 1 else x))
  return ops.classify(x.mean(ops.space))


def _unet(ops: Operations, x: Any) -> Any:
  def level(x: Any, width: int) -> Any:
    x = twice(f"down.{width}", x, width)
    if width == 64:
      return x
    kernel = ops.weights(f"up.{width}.weight", (2, 2, 2 * width, width))
    return twice(
      f"mix.{width}", ops.upsample(level(ops.max_pool(x, 2), 2 * width), kernel, x), width
    )

  def twice(name: str, x: Any, width: int) -> Any:
    for i in range(2):
      x = ops.relu(_normed(ops, f"{name}.{i}", x, width, 3))
    return x

  return ops.biased("head", ops.conv("head", level(x, 16), 2))


resnet14 = Network("resnet14", _resnet14)
unet = Network("unet", _unet)
plain = Network("plain_cnn", _plain)
mobilenet_v2 = Network("mobilenet_v2", _mobilenet_v2)
convnext_atto = Network("convnext_atto", _convnext_atto)
resnet18 = Network("resnet18", functools.partial(_resnet, (2, 2, 2, 2), False))
resnet50 = Network("resnet50", functools.partial(_resnet, (3, 4, 6, 3), True))
NETWORKS = tuple(
  variant
  for network in (mobilenet_v2, convnext_atto, resnet18)
  for variant in (network, network.in_pytorch_layout())
)
