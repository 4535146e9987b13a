"""int8 beside float32: ResNet-18 at batch 1, and its 3x3 layers."""

import functools

import jax
import numpy as np

from benchmarks import int8_resnet, networks, timing
import im2jax

WIDTHS = (64, 128, 256, 512)
TOLERANCE = 0.1  # That of 8 bits, through 20 layers.


def network_arguments() -> tuple[dict, np.ndarray]:
  return networks.resnet18.init(), np.float32(
    np.random.default_rng(0).normal(size=(1, 224, 224, 3))
  )


def network_contenders() -> dict[str, timing.Contender]:
  params, images = network_arguments()
  model = int8_resnet.quantize(params, images)
  apply = functools.partial(int8_resnet.apply, strategy="auto")
  return {
    "lax": timing.compiled(networks.resnet18.apply, params, images),
    "auto": timing.compiled(im2jax.rewrite(networks.resnet18.apply), params, images),
    "int8": timing.compiled(apply, model, images),
    "int8_constants": timing.compiled(functools.partial(apply, model), images),
  }


def layer_contenders(width: int) -> dict[str, timing.Contender]:
  """uint8 activations with a zero point, by an int8 kernel."""
  rng, size = np.random.default_rng(0), 56 * 64 // width
  x = rng.integers(0, 256, (1, size, size, width), np.uint8)
  w = rng.integers(-127, 128, (3, 3, width, width), np.int8)
  conv = functools.partial(im2jax.conv, padding=1, strategy="auto")
  int8 = functools.partial(conv, x_zero_point=3)
  return {
    "auto": timing.compiled(conv, np.float32(x) - 3, np.float32(w)),
    "int8": timing.compiled(int8, x, w),
    "int8_constants": timing.compiled(jax.tree_util.Partial(int8, w=w), x),
  }
