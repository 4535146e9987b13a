"""Turns layers, networks and patch extractions into JAX functions with their arguments."""

from collections.abc import Callable, Mapping
import dataclasses
import functools
import math
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from benchmarks.layers import ENSEMBLE, SCAN_STEPS, Layer
from benchmarks.networks import Network

_TOLERANCES = {"float64": 1e-11, "bfloat16": 2e-2, "int8": 0.0, "int32": 0.0}


@dataclasses.dataclass(frozen=True)
class Case:
  """A function written with lax. `others` are other ways to compute the same, by name."""

  name: str
  kind: str
  fn: Callable[..., Any]
  args: tuple[Any, ...]
  tolerance: float
  others: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)

  def in_double_precision(self) -> list[np.ndarray]:
    with jax.enable_x64(True):
      args = jax.tree.map(lambda v: np.asarray(v, np.result_type(v.dtype, np.float64)), self.args)
      return jax.device_get(jax.tree.leaves(jax.jit(self.fn)(*args)))


def convolution_of(layer: Layer) -> Callable[[jax.Array, jax.Array], jax.Array]:
  rank = len(layer.window)
  spatial = "DHW"[-rank:]
  image, kernel = ("NC{}", "OI{}") if layer.channels_first else ("N{}C", "{}IO")
  sides, steps = layer.padding, (layer.stride,) * rank
  if layer.transposed:
    sides = tuple(size - 1 - side for size, side in zip(layer.window, sides, strict=True))
  return functools.partial(
    lax.conv_general_dilated,
    window_strides=(layer.down,) * rank if layer.transposed else steps,
    padding=[(side, side) for side in sides],
    lhs_dilation=steps if layer.transposed else None,
    rhs_dilation=(layer.dilation,) * rank,
    dimension_numbers=tuple(text.format(spatial) for text in (image, kernel, image)),
    feature_group_count=layer.groups,
    preferred_element_type=np.int32 if layer.dtype == "int8" else None,
  )


def layer_case(layer: Layer) -> Case:
  conv = convolution_of(layer)

  def loss(x: jax.Array, w: jax.Array) -> jax.Array:
    if layer.mode == "scan":
      y, _ = lax.scan(lambda h, _: (jnp.tanh(conv(h, w)), None), x, length=SCAN_STEPS)
    else:
      y = conv(x, w)
    return jnp.sum(y**2).real

  per_example = jax.vmap(jax.grad(lambda x, w: loss(x[None], w), 1), (0, None))
  fn = {"forward": conv, "per_example": per_example}.get(layer.mode, jax.grad(loss, (0, 1)))
  x = _random(layer.shape, layer.dtype, 1.0)
  w = _random(layer.kernel_shape, layer.dtype, math.prod(layer.kernel_shape[:-1]) ** -0.5)
  if layer.channels_first:
    x, w = np.moveaxis(x, -1, 1).copy(), np.moveaxis(w, (-1, -2), (0, 1)).copy()
  others = {}
  if layer.mode == "ensemble":
    fn, others = jax.vmap(conv), {"lax.map": lambda *pairs: lax.map(lambda p: conv(*p), pairs)}
    x, w = (np.stack([(i + 1) * v for i in range(ENSEMBLE)]) for v in (x, w))
  return Case(layer.name, layer.kind, fn, (x, w), _TOLERANCES.get(layer.dtype, 1e-4), others)


def network_case(network: Network, gradient: bool) -> Case:
  images = _random((4, 224, 224, 3), "float32", 1.0)
  args = (network.init(), np.moveaxis(images, -1, 1).copy() if network.channels_first else images)
  if not gradient:
    return Case(network.name, "network", network.apply, args, 1e-4)
  fn = jax.grad(lambda params, x: jnp.sum(network.apply(params, x) ** 2))
  # An activation that rounds to the other side of a ReLU's kink changes its whole gradient.
  return Case(f"{network.name}_grad", "network", fn, args, 2e-2)


def patch_cases() -> list[Case]:
  table = {
    "patches_3x3": ((8, 32, 56, 56), (3, 3), 1, "SAME", "NCHW"),
    "patches_3x3_rgb": ((8, 3, 128, 128), (3, 3), 1, "SAME", "NCHW"),
    "patches_3x3_nhwc": ((8, 56, 56, 32), (3, 3), 1, "SAME", "NHWC"),
    "patches_5x5_nhwc": ((4, 64, 64, 8), (5, 5), 1, "VALID", "NHWC"),
    "patches_7x7_s2": ((4, 3, 224, 224), (7, 7), 2, "SAME", "NCHW"),
    "patches_8x8_gray": ((1, 256, 256, 1), (8, 8), 1, "VALID", "NHWC"),
    "patches_16x16_s16": ((8, 224, 224, 3), (16, 16), 16, "VALID", "NHWC"),
    "frames_512": ((4, 2**19, 1), (512,), 1024, "VALID", "NWC"),
  }
  return [_patch_case(name, *row) for name, row in table.items()]


def _patch_case(
  name: str, shape: tuple[int, ...], window: tuple[int, ...], stride: int, padding: str, layout: str
) -> Case:
  def with_lax(x: jax.Array) -> jax.Array:
    numbers = (layout, layout.replace("N", "O").replace("C", "I"), layout)
    return lax.conv_general_dilated_patches(
      x, window, (stride,) * len(window), padding, None, None, numbers
    )

  return Case(name, "patches", with_lax, (_random(shape, "float32", 1.0),), 0.0)


def depth_case(layers: int) -> Case:
  """Small depthwise layers in a row, which show how compile time grows."""

  def model(x: jax.Array, kernels: list[jax.Array]) -> jax.Array:
    for w in kernels:
      numbers = ("NHWC", "HWIO", "NHWC")
      x = jnp.tanh(lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, numbers, 16))
    return x

  args = (
    _random((1, 16, 16, 16), "float32", 1.0),
    [*_random((layers, 3, 3, 1, 16), "float32", 0.33)],
  )
  return Case(f"depthwise_x{layers}", "depth", model, args, 1e-3)


def _random(shape: tuple[int, ...], dtype: str, scale: float) -> np.ndarray:
  rng = np.random.default_rng(shape)
  if dtype.startswith("int"):
    return rng.integers(-128, 128, shape).astype(dtype)
  values = rng.normal(0, scale, shape)
  if dtype.startswith("complex"):
    values = values + 1j * rng.normal(0, scale, shape)
  return values.astype(jnp.dtype(dtype))
