"""Random layers, with the sizes, layouts and types that the tables lack."""

from collections.abc import Iterator
import dataclasses

import numpy as np

from benchmarks.layers import Layer, describe

_KINDS = ("dense", "dense", "narrow", "signal", "depthwise", "grouped", "transposed")
_SIZES = {1: (127, 1009, 16000), 2: (1, 7, 13, 29, 47, 64, 113, 251), 3: (7, 12, 23)}
_WINDOWS = {1: (2, 3, 9, 31, 127, 513), 2: (1, 2, 3, 3, 3, 4, 5, 7), 3: (1, 2, 3, 3)}
_SIGNAL_SIZES = {1: (4096, 48000, 1_000_000), 2: (64, 251, 512, 1000), 3: (23, 64)}
_SIGNAL_WINDOWS = {1: (5, 16, 63, 257, 1025, 4001), 2: (3, 5, 8, 15, 31, 61), 3: (3, 5, 9)}
_TYPES = (*["float32"] * 8, "float64", "bfloat16", "complex64", "int8", "int8", "int32")


def sweep(count: int, seed: int) -> Iterator[Layer]:
  """`count` convolutions, each forward and, unless it takes integers, with its gradients."""
  rng = np.random.default_rng(seed)
  for _ in range(count):
    kind = _KINDS[rng.integers(len(_KINDS))]
    while not _is_measurable(layer := _draw(rng, kind)):
      pass
    for mode in ("forward",) if layer.dtype.startswith("int") else ("forward", "train"):
      layer = dataclasses.replace(layer, mode=mode)
      yield dataclasses.replace(layer, name=describe(layer))


def _draw(rng: np.random.Generator, kind: str) -> Layer:
  def pick(*choices):
    return choices[rng.integers(len(choices))]

  rank = pick(1, 1, 2, 2, 2, 3)
  sizes, windows = _SIZES[rank], _WINDOWS[rank]
  groups, (channels, features) = 1, (pick(3, 5, 12, 17, 32, 61, 96, 257) for _ in range(2))
  if kind == "signal":
    sizes, windows = _SIGNAL_SIZES[rank], _SIGNAL_WINDOWS[rank]
    channels, features = pick(1, 1, 1, 2, 3), pick(1, 1, 2, 3, 8)
  elif kind == "narrow" or (kind == "transposed" and pick(False, False, True)):
    channels, features = pick((channels, pick(1, 2, 3)), (pick(1, 2, 3), features))
  elif kind == "depthwise":
    groups, features = channels, channels * pick(1, 1, 1, 2)
    windows += (13, 31) if rank == 2 else ()
  elif kind == "grouped":
    groups = pick(2, 3, 8, 32)
    channels, features = (groups * pick(2, 4, 7, 16, 48) for _ in range(2))
  window = pick(*windows)
  if kind == "transposed":
    stride = pick(2, 2, 3, 4)
  else:
    stride = pick(1, 1, 1, 1, 2, 2, max(2, window // 8), window, window + 2)
  return Layer(
    name="",
    kind=kind,
    shape=(pick(1, 1, 3, 8, 64), *(pick(*sizes) for _ in range(rank)), channels),
    features=features,
    window=(window,) * rank,
    stride=stride,
    dilation=pick(1, 1, 1, 2) if stride == 1 else 1,
    groups=groups,
    transposed=kind == "transposed",
    channels_first=pick(False, True),
    dtype=pick(*_TYPES),
    pad=None if kind == "transposed" else pick(None, None, None, 0, window - 1, 2 * window),
  )


def _is_measurable(layer: Layer) -> bool:
  """Large enough to time, and small enough for lax to finish."""
  return 1e7 < layer.work < 6e8 and layer.elements < 6e6
