"""The layers that the benchmark measures."""

import dataclasses
import functools
import math
from typing import Any, Literal


@dataclasses.dataclass(frozen=True)
class Layer:
  """One convolution, and what is done with it.

  Attributes:
    shape: `(batch, *spatial, channels)`, whatever the layout.
    mode: `"train"` is the gradient of `sum(y**2)` for input and kernel; `"scan"` is that through
      `SCAN_STEPS` applications with a tanh after each, in a loop; `"per_example"` is the kernel's
      gradient for each image; `"ensemble"` maps over `ENSEMBLE` kernels, each with its own batch.
    pad: the padding, if not the usual one.
    down: a transposed layer keeps every so many outputs.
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
  mode: Literal["forward", "train", "scan", "per_example", "ensemble"] = "forward"
  pad: int | None = None
  down: int = 1

  @property
  def padding(self) -> tuple[int, ...]:
    """On both sides of each axis. A transposed layer crops by as much."""
    if self.pad is not None:
      return (self.pad,) * len(self.window)
    if self.transposed:
      return tuple(max(0, size - self.stride) // 2 for size in self.window)
    return tuple(self.dilation * (size - 1) // 2 for size in self.window)

  @property
  def kernel_shape(self) -> tuple[int, ...]:
    return (*self.window, self.shape[-1] // self.groups, self.features)

  @property
  def rows(self) -> int:
    """The pixels of the result, in all its images."""
    rows, *sizes, _ = self.shape
    for size, window, pad in zip(sizes, self.window, self.padding, strict=True):
      extent = (window - 1) * self.dilation + 1
      if self.transposed:
        rows *= max(0, (size - 1) * self.stride + extent - 2 * pad) // self.down
      else:
        rows *= max(0, (size + 2 * pad - extent) // self.stride + 1)
    return rows

  @property
  def work(self) -> int:
    """Multiply-adds, where fewer than 4 channels or features count as 4."""
    terms = math.prod(self.window) * max(self.shape[-1] // self.groups, 4)
    return self.rows * terms * max(self.features, 4)

  @property
  def elements(self) -> int:
    """The size of the largest array."""
    return max(math.prod(self.shape), math.prod(self.kernel_shape), self.rows * self.features)


SCAN_STEPS = 8
ENSEMBLE = 10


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


_first = functools.partial(Layer, channels_first=True)

# Kinds of layer on which a plain im2col loses, or gains far less than it could.
HARD_LAYERS = (
  _first("decimate_64", "signal", (1, 1_000_000, 1), 1, (1025,), stride=64),
  _first("decimate_16_f64", "signal", (1, 1_000_000, 1), 1, (257,), stride=16, dtype="float64"),
  _first("few_lags", "signal", (1, 256, 256, 1), 1, (254, 254), pad=0),
  _first("filter_bank", "signal", (1, 256, 256, 1), 2, (15, 15)),
  _first("audio_stem", "dense", (1, 48000, 1), 512, (10,), stride=5, pad=0),
  _first("audio_halving", "dense", (1, 599, 512), 512, (2,), stride=2),
  _first("audio_positions", "grouped", (1, 149, 768), 768, (128,), groups=16, pad=64),
  Layer("grouped_1x1", "grouped", (8, 64, 64, 512), 128, (1, 1), groups=2),
  Layer("generator_first", "dense", (64, 1, 1, 100), 512, (4, 4), pad=3),
  _first("upsample_to_one", "transposed", (4, 24, 24, 160), 1, (3, 3), 2, transposed=True, pad=2),
  Layer("int8_1d", "integer", (8, 2800, 64), 64, (3,), dtype="int8"),
  Layer("int8_growing", "integer", (8, 28, 28, 64), 64, (3, 3), pad=2, dtype="int8"),
  Layer("int8_narrow", "integer", (8, 56, 56, 16), 16, (3, 3), dtype="int8"),
  _first(
    "bfloat16_depthwise", "depthwise", (4, 56, 56, 128), 128, (3, 3), groups=128, dtype="bfloat16"
  ),
  Layer("ensemble_stems", "composed", (1, 1024, 32, 3), 64, (3, 3), mode="ensemble"),
  Layer("pointwise_narrow", "dense", (9, 164, 164, 7), 7, (1, 1)),
  Layer("pointwise_volume", "dense", (18, 18, 18, 18, 11), 11, (1, 1, 1)),
  _first("depthwise_first_large", "depthwise", (6, 103, 103, 36), 36, (3, 3), groups=36),
  Layer("few_features", "dense", (11, 78, 78, 20), 2, (5, 5)),
  Layer("wide_stem", "dense", (2, 120, 120, 3), 110, (3, 3), stride=2),
  _first("fold_as_layer", "dense", (8, 64, 64, 144), 16, (3, 3), pad=2),
  Layer("bfloat16_narrow", "dense", (256, 32, 32, 16), 16, (3, 3), dtype="bfloat16"),
  Layer("int8_one_channel", "integer", (8, 150, 150, 1), 2, (3, 3), dtype="int8", pad=0),
  Layer("strided_pointwise_volume", "dense", (8, 24, 24, 24, 3), 96, (1, 1, 1), 2, dtype="float64"),
  Layer("pointwise_sequence_train", "dense", (1, 5000, 48), 96, (1,), mode="train"),
  Layer("large_multiplier", "depthwise", (50, 20, 20, 3), 288, (2, 2), 2, groups=3, pad=1),
  Layer("transposed_long_depthwise", "transposed", (1, 60000, 3), 3, (31,), 2, 1, 3, True, pad=30),
  _first("full_correlation", "signal", (1, 30000, 1), 1, (30000,), pad=29999),
  Layer("int8_volume_stem", "integer", (50, 9, 9, 9, 1), 96, (3, 3, 3), 2, dtype="int8", pad=0),
  Layer("narrow_2x2", "dense", (1, 150, 150, 12), 12, (2, 2)),
  Layer("small_strided_padded", "dense", (50, 7, 7, 48), 96, (3, 3), 2, pad=2),
  Layer(
    "pointwise_with_holes",
    "transposed",
    (1, 9, 9, 9, 48),
    96,
    (1, 1, 1),
    2,
    transposed=True,
    dtype="float64",
  ),
  Layer(
    "grouped_patches",
    "grouped",
    (3, 333, 256),
    256,
    (160,),
    160,
    groups=16,
    dtype="bfloat16",
    pad=80,
  ),
  Layer("narrow_gradient", "dense", (64, 32, 32, 16), 16, (3, 3), mode="train"),
)


def _three(shape: tuple[int, ...], features: int, **keywords: Any) -> Layer:
  layer = Layer("", "3x3", shape, features, (3,) * (len(shape) - 2), **keywords)
  return dataclasses.replace(layer, name=describe(layer))


def three_by_threes() -> list[Layer]:
  """Dense layers of 48 to 256 channels, which are those that Winograd is for."""
  return [
    _three((4, 80, 80, 48), 48),
    _three((2, 100, 75, 64), 128),
    _three((3, 37, 45, 96), 160),
    _three((16, 32, 32, 128), 128, channels_first=True),
    _three((1, 120, 160, 128), 64),
    _three((8, 19, 19, 192), 192),
    _three((4, 40, 40, 256), 256),
    _three((1, 20, 24, 28, 64), 64),
    _three((8, 48, 48, 80), 80, mode="train"),
    _three((12, 24, 24, 160), 160, mode="train"),
  ]


def describe(layer: Layer) -> str:
  parts = [
    "x".join(map(str, layer.shape)),
    f"f{layer.features} k{layer.window[0]}",
    f"{'up' if layer.transposed else 's'}{layer.stride}" * (layer.stride > 1),
    f"d{layer.dilation}" * (layer.dilation > 1),
    f"g{layer.groups}" * (layer.groups > 1),
    f"p{layer.pad}" * (layer.pad is not None),
    "first" * layer.channels_first,
    layer.dtype * (layer.dtype != "float32"),
    layer.mode * (layer.mode != "forward"),
  ]
  return " ".join(filter(None, parts))
