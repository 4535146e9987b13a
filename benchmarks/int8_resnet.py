"""ResNet-18 in int8, from end to end: the recipe of docs/quantization.md.

Kernels are int8 with a scale for each feature. Activations are int8 with one scale each. Those
that follow a ReLU have the zero point -128, so that clipping to int8 is the ReLU.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import im2jax

RELU_ZERO = -128


def blocks() -> Iterator[tuple[str, int]]:
  """The name and the stride of each residual block."""
  for stage, block in np.ndindex(4, 2):
    yield f"layer{stage + 1}.{block}", 2 if stage and not block else 1


def folded(params: Mapping[str, Any], conv: str) -> tuple[np.ndarray, np.ndarray]:
  """The HWIO kernel and the bias of a convolution with its batch norm."""
  norm = conv.replace("conv", "bn").replace("downsample.0", "downsample.1")
  scale = params[f"{norm}.weight"] / np.sqrt(params[f"{norm}.running_var"] + 1e-5)
  bias = params[f"{norm}.bias"] - params[f"{norm}.running_mean"] * scale
  return np.asarray(params[f"{conv}.weight"] * scale), np.asarray(bias)


def fixed_point(scale: Any) -> tuple[np.ndarray, np.ndarray]:
  """The multiplier and the shift of `tosa.rescale`."""
  fraction, exponent = np.frexp(np.maximum(np.float64(scale), 2.0**-31))
  return np.int32(fraction * 2**31), np.int8(31 - exponent)


def quantize(params: Mapping[str, Any], images: np.ndarray) -> dict[str, Any]:
  """Runs the float network on `images`, and sets each scale by the largest value that it sees."""
  model: dict[str, Any] = {}

  def layer(name: str, x: Any, x_scale: float, stride: int = 1) -> tuple[Any, Callable]:
    """The float result, and a function that finishes the layer once its output's scale is known."""
    w, bias = folded(params, name)
    w_scale = np.maximum(abs(w).max((0, 1, 2)) / 127, abs(bias) / x_scale / 2**30 + 1e-30)

    def finish(y_scale: float) -> None:
      integers = np.int8(np.rint(w / w_scale)), np.int32(np.rint(bias / (x_scale * w_scale)))
      model[name] = (*integers, *fixed_point(x_scale * w_scale / y_scale))

    return im2jax.conv(x, w, bias, strides=stride, padding=len(w) // 2, strategy="auto"), finish

  def activate(y: Any, *finishers: Callable) -> tuple[Any, float]:
    y_scale = float(y.max()) / 255
    for finish in finishers:
      finish(y_scale)
    return jax.nn.relu(y), y_scale

  model["input"] = np.float32(abs(images).max() / 127)
  x, scale = activate(*layer("conv1", images, model["input"], 2))
  x = im2jax.max_pool(x, 3, strides=2, padding=1)
  for name, stride in blocks():
    y, finish = layer(f"{name}.conv2", *activate(*layer(f"{name}.conv1", x, scale, stride)))
    if stride > 1:
      x, finish_skip = layer(f"{name}.downsample.0", x, scale, stride)
      x, scale = activate(x + y, finish, finish_skip)
    else:
      before, (x, scale) = scale, activate(x + y, finish)
      model[f"{name}.skip"] = fixed_point(before / scale)
  return model | {"fc": (scale * params["fc.weight"], params["fc.bias"])}


def apply(model: Mapping[str, Any], images: jax.Array, **options: Any) -> jax.Array:
  """The logits. Only the images and the last layer are floats."""

  def layer(name: str, x: jax.Array, stride: int = 1, zero: int = RELU_ZERO) -> jax.Array:
    w, bias, multiplier, shift = model[name]
    y = im2jax.conv(x, w, bias, strides=stride, padding=len(w) // 2, x_zero_point=zero, **options)
    return im2jax.tosa.rescale(y, multiplier, shift, out_dtype=np.int32)

  def relu(y: jax.Array) -> jax.Array:
    return (y.clip(0, 255) + RELU_ZERO).astype(np.int8)

  x = jnp.rint(images / model["input"]).clip(-127, 127).astype(np.int8)
  x = im2jax.max_pool(relu(layer("conv1", x, 2, zero=0)), 3, strides=2, padding=1)
  for name, stride in blocks():
    y = layer(f"{name}.conv2", relu(layer(f"{name}.conv1", x, stride)))
    if stride > 1:
      skip = layer(f"{name}.downsample.0", x, stride)
    else:
      skip = im2jax.tosa.rescale(x, *model[f"{name}.skip"], RELU_ZERO, out_dtype=np.int32)
    x = relu(y + skip)
  weight, bias = model["fc"]
  return (x.mean((1, 2)) - RELU_ZERO) @ weight + bias
