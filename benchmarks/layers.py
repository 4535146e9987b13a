"""The layers that the benchmark measures: a fixed table, a random sweep and ladders of sizes."""

from collections.abc import Iterator
import dataclasses
import math
from typing import Literal

import numpy as np


@dataclasses.dataclass(frozen=True)
class Layer:
  """One convolution, and what is done with it.

  Attributes:
    shape: `(batch, *spatial, channels)`, whatever the layout.
    mode: `"train"` is the gradient of `sum(y**2)` for input and kernel; `"scan"` is that through
      `SCAN_STEPS` applications with a tanh after each, in a loop; `"per_example"` is the kernel's
      gradient for each image.
  """

  name: str
  kind: str
  shape: tuple[int, ...]
  features: int
  window: tuple[int, ...]
  stride: int = 1
  dilation: int = 1
  groups: int = 1
  transposed: bool = False
  channels_first: bool = False
  dtype: str = "float32"
  mode: Literal["forward", "train", "scan", "per_example"] = "forward"

  @property
  def padding(self) -> tuple[int, ...]:
    """On both sides of each axis. A transposed layer crops by as much."""
    if self.transposed:
      return tuple((size - self.stride) // 2 for size in self.window)
    return tuple(self.dilation * (size - 1) // 2 for size in self.window)

  @property
  def kernel_shape(self) -> tuple[int, ...]:
    return (*self.window, self.shape[-1] // self.groups, self.features)


SCAN_STEPS = 8


LAYERS = (
  Layer("resnet_stem", "dense", (8, 224, 224, 3), 64, (7, 7), stride=2),
  Layer("resnet_3x3_56", "dense", (8, 56, 56, 64), 64, (3, 3)),
  Layer("resnet_3x3_14_nchw", "dense", (8, 14, 14, 256), 256, (3, 3), channels_first=True),
  Layer("resnet_3x3_56_single", "dense", (1, 56, 56, 64), 64, (3, 3)),
  Layer("resnet_1x1", "dense", (8, 28, 28, 512), 128, (1, 1)),
  Layer("deeplab_dilated", "dense", (2, 33, 33, 256), 256, (3, 3), dilation=6),
  Layer("whisper_1d", "dense", (2, 3000, 384), 384, (3,), stride=2),
  Layer("unet_3d", "dense", (1, 32, 32, 32, 32), 32, (3, 3, 3)),
  Layer("resnet_3x3_28_train", "dense", (8, 28, 28, 128), 128, (3, 3), mode="train"),
  Layer("resnet_3x3_s2_train", "dense", (8, 56, 56, 64), 128, (3, 3), stride=2, mode="train"),
  Layer("mobilenet_3x3", "depthwise", (8, 56, 56, 144), 144, (3, 3), groups=144),
  Layer("mobilenet_3x3_s2", "depthwise", (8, 56, 56, 144), 144, (3, 3), groups=144, stride=2),
  Layer(
    "mobilenet_3x3_nchw",
    "depthwise",
    (8, 28, 28, 192),
    192,
    (3, 3),
    groups=192,
    channels_first=True,
  ),
  Layer("convnext_7x7", "depthwise", (8, 28, 28, 192), 192, (7, 7), groups=192),
  Layer("conformer_1d", "depthwise", (8, 512, 256), 256, (31,), groups=256),
  Layer("stencil_5x5", "depthwise", (1, 1024, 1024, 1), 1, (5, 5)),
  Layer(
    "mobilenet_3x3_train", "depthwise", (8, 28, 28, 192), 192, (3, 3), groups=192, mode="train"
  ),
  Layer("resnext_3x3", "grouped", (8, 28, 28, 256), 256, (3, 3), groups=32),
  Layer("resnext_3x3_train", "grouped", (4, 28, 28, 128), 128, (3, 3), groups=32, mode="train"),
  Layer("dcgan_4x4", "transposed", (8, 16, 16, 256), 128, (4, 4), stride=2, transposed=True),
  Layer("vocoder_1d", "transposed", (1, 256, 256), 128, (16,), stride=8, transposed=True),
  Layer("unet_up_3d", "transposed", (1, 16, 16, 16, 64), 32, (2, 2, 2), stride=2, transposed=True),
  Layer("int8_3x3", "integer", (8, 28, 28, 128), 128, (3, 3), dtype="int8"),
  Layer("int8_depthwise", "integer", (4, 56, 56, 144), 144, (3, 3), groups=144, dtype="int8"),
  Layer("int32_3x3", "integer", (2, 28, 28, 64), 64, (3, 3), dtype="int32"),
  Layer("conv_rnn_scan", "composed", (8, 16, 16, 32), 32, (3, 3), mode="scan"),
  Layer("per_example_grads", "composed", (32, 16, 16, 32), 64, (3, 3), mode="per_example"),
)


def sweep(count: int, seed: int) -> Iterator[Layer]:
  """Random layers, with the sizes, layouts and types that the table lacks."""
  rng = np.random.default_rng(seed)

  def pick(*choices):
    return choices[rng.integers(len(choices))]

  while count:
    kind = pick("dense", "dense", "depthwise", "grouped", "transposed")
    rank = pick(1, 2, 2, 2, 3)
    sizes = {1: (127, 1009, 16000), 2: (7, 13, 29, 47, 64, 113, 251), 3: (7, 12, 23)}[rank]
    windows = {1: (3, 9, 31, 127, 513), 2: (1, 2, 3, 3, 3, 5, 7), 3: (1, 2, 3, 3)}[rank]
    channels, features = (pick(1, 2, 3, 5, 12, 17, 32, 61, 96, 257) for _ in range(2))
    groups, stride = 1, pick(2, 2, 3, 4) if kind == "transposed" else pick(1, 1, 1, 2)
    if kind == "depthwise":
      groups, features = channels, channels * pick(1, 1, 1, 2)
      windows += (13, 31) if rank == 2 else ()
    elif kind == "grouped":
      groups = pick(2, 3, 8, 32)
      channels, features = (groups * pick(2, 4, 7, 16, 48) for _ in range(2))
    window = max(pick(*windows), stride if kind == "transposed" else 1)
    layer = Layer(
      name="",
      kind=kind,
      shape=(pick(1, 1, 3, 8, 64), *(pick(*sizes) for _ in range(rank)), channels),
      features=features,
      window=(window,) * rank,
      stride=stride,
      dilation=pick(1, 1, 1, 2) if stride == 1 else 1,
      groups=groups,
      transposed=kind == "transposed",
      channels_first=pick(False, False, True),
      dtype=pick(*["float32"] * 6, "float64", "bfloat16", "complex64"),
      mode=pick("forward", "forward", "train"),
    )
    pixels = math.prod(layer.shape[:-1])
    # Large enough to time, and small enough for lax to finish.
    work = pixels * window**rank * max(channels // groups, 8) * max(features, 8)
    outputs = pixels * features * (stride**rank if layer.transposed else 1)
    if 2e7 < work < 1e9 and max(pixels * channels, outputs) < 6e6:
      count -= 1
      yield dataclasses.replace(layer, name=_describe(layer))


def ladders() -> Iterator[Layer]:
  """Layers that differ in one size, to show any cliff where one schedule hands over to another."""
  steps = [
    Layer("", "channels", (4, 64, 64, c), 32, (3, 3)) for c in (1, 2, 3, 4, 7, 8, 15, 16, 32)
  ]
  steps += [Layer("", "features", (4, 64, 64, 32), f, (3, 3)) for f in (1, 2, 3, 4, 7, 8, 16, 32)]
  steps += [
    Layer("", "group width", (4, 28, 28, 192), 192, (3, 3), groups=192 // width)
    for width in (1, 2, 3, 4, 6, 8, 12, 16, 32, 96)
  ]
  steps += [
    Layer("", "window", (2, 32, 32, 64), 64, (k, k), groups=64)
    for k in (3, 5, 7, 9, 11, 13, 21, 31)
  ]
  steps += [Layer("", "filter", (1, 65536, 1), 1, (k,)) for k in (15, 63, 65, 127, 129, 511, 2047)]
  for layer in steps:
    yield dataclasses.replace(layer, name=_describe(layer))


def _describe(layer: Layer) -> str:
  parts = [
    "x".join(map(str, layer.shape)),
    f"f{layer.features} k{layer.window[0]}",
    f"{'up' if layer.transposed else 's'}{layer.stride}" * (layer.stride > 1),
    f"d{layer.dilation}" * (layer.dilation > 1),
    f"g{layer.groups}" * (layer.groups > 1),
    "first" * layer.channels_first,
    layer.dtype * (layer.dtype != "float32"),
    layer.mode * (layer.mode != "forward"),
  ]
  return " ".join(filter(None, parts))
