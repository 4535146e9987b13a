"""Random convolutions and pools. Most resemble layers of real networks, and the rest do not."""

import dataclasses
import math
from typing import Any

import jax
from jax import lax
import numpy as np

from benchmarks.cases import convolution_of
from benchmarks.layers import Layer
from im2jax._src.conv.primitives import Convolution
from im2jax._src.family import Context
from im2jax._src.options import Options
from im2jax._src.pool.problem import Problem as Pool
from im2jax._src.target import Target
from im2jax._src.windows.geometry import Axis, Windows

_KINDS = dict(dense=8, pointwise=5, depthwise=11, grouped=7, transposed=8, narrow=7, signal=8)
_KINDS |= dict(network=18, rational=2, unusual=20, pool=6)
_NETWORK_TYPES = dict(float32=8, bfloat16=1, int8=1)
_TYPES = dict(float32=58, bfloat16=8, float16=1, int8=13, int32=5, float64=9, complex64=6)
_PARTS = dict(forward=50, input_gradient=22, kernel_gradient=28)
_MAX_ELEMENTS = 1.2e7


class _Dice:
  def __init__(self, *seed: int):
    self._rng = np.random.default_rng(seed)

  def pick(self, *choices: Any) -> Any:
    return choices[self._rng.integers(len(choices))]

  def weighted(self, weights: dict[str, int]) -> str:
    return self.pick(*(name for name, count in weights.items() for _ in range(count)))

  def between(self, low: float, high: float) -> int:
    """A log-uniform integer from `low` to `high`."""
    return int(math.exp(self._rng.uniform(math.log(low), math.log(high + 1))))

  def width(self, low: int, high: int) -> int:
    """A number of channels, more often than not a round one."""
    width = self.between(low, high)
    return self.pick(width, width, *[width // 8 * 8 or width] * 2, 2 ** round(math.log2(width)))


def problem(seed: int, index: int, only: str = "") -> Any:
  """A random problem, with any option that the schedule called `only` needs turned on."""
  dice = _Dice(seed, index)
  kind = "rational" if only.startswith("polyphase") else dice.weighted(_KINDS)
  dtype = dice.weighted(_NETWORK_TYPES if kind == "network" else _TYPES)
  part = "forward" if dtype.startswith("int") else dice.weighted(_PARTS)
  draw = dict(network=_network_layer, rational=_resampler, unusual=_unusual).get(kind, _layer)
  while not (drawn := _pool(dice) if kind == "pool" else draw(dice, kind, dtype)):
    pass
  fast_math = dice.pick(False, False, True) or only.startswith(("fft", "winograd"))
  onednn = dice.pick(*[False] * 4, True) or only == "onednn"
  options = Options("auto", fast_math=fast_math, onednn=onednn)
  return drawn if isinstance(drawn, Pool) else convolution(drawn, part, options)


def convolution(layer: Layer, part: str, options: Options) -> Any:
  """The problem that lax makes of a layer, or of one of its gradients."""
  x, w = layer.shape, layer.kernel_shape
  if layer.channels_first:
    x, w = (x[0], x[-1], *x[1:-1]), (w[-1], w[-2], *w[:-2])
  conv = convolution_of(layer)
  fn = {
    "forward": conv,
    "input_gradient": lambda x, w: jax.vjp(lambda x: conv(x, w), x)[1](conv(x, w)),
    "kernel_gradient": lambda x, w: jax.vjp(lambda w: conv(x, w), w)[1](conv(x, w)),
  }[part]
  with jax.enable_x64(layer.dtype == "float64"):
    jaxpr = jax.make_jaxpr(fn)(*(jax.ShapeDtypeStruct(shape, layer.dtype) for shape in (x, w)))
    eqn = [eqn for eqn in jaxpr.eqns if eqn.primitive is lax.conv_general_dilated_p][-1]
    found = Convolution.of([atom.aval for atom in eqn.invars], eqn.params)
  return found.problem(options, Context(), Target("cpu"))


def _layer(dice: _Dice, kind: str, dtype: str) -> Layer | None:
  """A random layer, or None if it is too small to time or too large for XLA's slowest kernel."""
  rank = dice.pick(1, 1, 2, 2, 2, 2, 2, 3)
  size = dice.between(*{1: (32, 30000), 2: (4, 256), 3: (4, 48)}[rank])
  size = dice.pick(*[size] * 40, 1, 2)
  windows = {
    1: (2, 3, 3, 4, 5, 7, 9, 15, 31, 127, 400),
    2: (2, 3, 3, 3, 3, 3, 4, 5, 7),
    3: (2, 3, 3),
  }
  window, groups = dice.pick(*windows[rank]), 1
  channels = dice.width(6, 640)
  features = dice.pick(channels, channels, 2 * channels, dice.width(5, 640), dice.width(5, 640))
  if kind == "signal":
    size = dice.between(*{1: (2000, 2e6), 2: (48, 1500), 3: (16, 128)}[rank])
    window = dice.between(3, {1: 5000, 2: 70, 3: 9}[rank])
    channels, features = dice.pick(1, 1, 1, 2, 3), dice.pick(1, 1, 1, 2, 3, 8)
  elif kind == "narrow" or (kind == "transposed" and dice.pick(False, False, True)):
    few, some = dice.pick(1, 1, 2, 3, 3, 4), dice.between(2, 20)
    channels, features = dice.pick((channels, few), (few, features), (some, dice.between(2, 20)))
  if kind == "depthwise" or (kind == "transposed" and dice.between(1, 100) == 1):
    groups = channels = dice.pick(channels, channels, channels, dice.between(2, 16))
    features = groups * dice.pick(*[1] * 8, 2, 2, 4, dice.between(3, 64))
    window = dice.pick(*[window] * 6, 13, 31) if rank == 2 else window
  elif kind == "grouped":
    groups, channels = dice.pick(2, 2, 3, 4, 8, 16, 32), dice.width(2, 96)
    channels, features = groups * channels, groups * dice.pick(channels, dice.width(1, 96))
  if kind == "pointwise" or (kind in ("narrow", "grouped") and dice.pick(True, *[False] * 5)):
    window = 1
  stride = dice.pick(*[1] * 8, 2, 2, 2, max(2, window // 8), window, window + 2)
  if kind == "transposed":
    stride = dice.pick(2, 2, 2, 2, 3, 4, 8 if rank == 1 else 2)
    window = dice.pick(window, window, stride, 2 * stride if rank < 3 else 3)
  layer = Layer(
    name="",
    kind=kind,
    shape=(dice.pick(1, dice.between(1, 16), dice.between(2, 128)), *[size] * rank, channels),
    features=features,
    window=(window,) * rank,
    stride=stride,
    dilation=dice.pick(*[1] * 8, 2, 2, 4) if stride == 1 else 1,
    groups=groups,
    transposed=kind == "transposed",
    channels_first=dice.pick(False, False, False, True, True),
    dtype=dtype,
    pad=None if kind == "transposed" else dice.pick(*[None] * 9, 0, 0, 0, window - 1, 2 * window),
  )
  if rank == 2 and window > 3 and dice.pick(True, *[False] * 11):
    layer = dataclasses.replace(layer, window=dice.pick((1, window), (window, 1)))
  is_fast_in_xla = groups == 1 and kind in ("dense", "pointwise") and dtype == "float32"
  most = 2.5e9 if is_fast_in_xla else 3e8 if dtype.startswith("int") else 6e8
  most /= max(1, stride**rank / 8)  # XLA multiplies the holes of the input's gradient.
  return layer if 1e6 < layer.work < most and layer.elements < _MAX_ELEMENTS else None


def _network_layer(dice: _Dice, kind: str, dtype: str) -> Layer | None:
  """A first layer, a 3x3 one of a ResNet or a U-Net, or a 1x1 one into or out of a bottleneck."""
  few, size = dice.width(16, 512), dice.between(7, 224)
  many, first_window = (
    few * dice.pick(2, 4, 4, 6),
    dice.pick((3, 1), (3, 2), (5, 2), (7, 2), (4, 4)),
  )
  channels, features, window, stride = dice.pick(
    (dice.pick(1, 3, 3, dice.between(2, 20)), dice.width(16, 96), *first_window),
    *((few, few, 3, 1), (few, few, 3, 1), (few, 2 * few, 3, 2)),
    *((many, few, 1, 1), (few, many, 1, 1)),
  )
  shape, is_first = (dice.between(1, 64), size, size, channels), dice.pick(False, True)
  layer = Layer(
    "", kind, shape, features, (window,) * 2, stride, channels_first=is_first, dtype=dtype
  )
  return layer if 1e7 < layer.work < 1e9 and layer.elements < _MAX_ELEMENTS else None


def _unusual(dice: _Dice, kind: str, dtype: str) -> Layer | None:
  """A layer whose sizes are drawn independently, to reach cases that no network has."""
  rank, groups = dice.pick(1, 2, 2, 3), dice.pick(1, 1, 1, dice.between(2, 64))
  sizes = [dice.between(*{1: (16, 1e5), 2: (6, 300), 3: (5, 40)}[rank]) for _ in range(rank)]
  window = [dice.pick(1, 2, 3, 3, 5, dice.between(2, 2000 ** (1 / rank)))] * rank
  if dice.pick(*[False] * 11, True):  # A correlation at a few lags.
    window = [max(1, size - dice.between(1, 8)) for size in sizes]
  channels, features = (groups * dice.between(1, dice.pick(4, 32, 256)) for _ in range(2))
  stride = dice.pick(1, 1, 1, 2, 2, 3, 4)
  layer = Layer(
    name="",
    kind=kind,
    shape=(dice.between(1, 64), *sizes, channels),
    features=features,
    window=tuple(window),
    stride=stride,
    dilation=dice.pick(*[1] * 5, 2, 3) if stride == 1 else 1,
    groups=groups,
    transposed=stride > 1 and dice.pick(False, False, True),
    channels_first=dice.pick(False, True),
    dtype=dtype,
    pad=dice.pick(None, None, 0, 0, min(window) - 1),
  )
  return layer if 2e6 < layer.work < 4e8 and layer.elements < _MAX_ELEMENTS / 2 else None


def _resampler(dice: _Dice, kind: str, dtype: str) -> Layer | None:
  rank = dice.pick(1, 1, 1, 2)
  up, down = (dice.between(2, 200 if rank == 1 else 8) for _ in range(2))
  channels, groups = dice.pick((1, 1), (1, 1), (1, dice.between(2, 16)), (dice.width(2, 48), 1))
  size = dice.between(*{1: (500, 3e5), 2: (16, 300)}[rank])
  window = (dice.between(2, 24 if rank == 1 else 4) * max(up, down),) * rank
  shape = (dice.between(1, 4), *[size] * rank, groups * channels)
  layer = Layer(
    "", kind, shape, shape[-1], window, up, groups=groups, transposed=True, dtype=dtype, down=down
  )
  return layer if 1e6 < layer.work / up**rank < 2e8 and layer.elements < _MAX_ELEMENTS else None


def _pool(dice: _Dice) -> Pool | None:
  rank = dice.pick(1, 2, 2, 2, 3)
  size = dice.between(*{1: (64, 1e6), 2: (7, 700), 3: (8, 64)}[rank])
  window = dice.pick(2, 2, 3, 3, 3, 5, dice.between(4, {1: 2000, 2: 40, 3: 7}[rank]), size)
  side = dice.pick(0, (window - 1) // 2) if window != size else 0
  axis = Axis(size, window, dice.pick(1, 1, 2, 2, window), low=side, high=side)
  reducer, operation = dice.pick(*[("max", "reduce"), ("sum", "reduce"), ("max", "scatter")] * 2)
  if reducer == "sum" and axis.output and dice.pick(False, False, True):
    axis = axis.transposed()  # A sum's gradient. lax's own pads first.
    axis = dice.pick(axis, Axis(axis.padded, window))
  batch, channels = Axis(dice.between(1, 16), 1), Axis(dice.pick(1, *[dice.width(2, 256)] * 4), 1)
  axes = dice.pick((batch, *[axis] * rank, channels), (batch, channels, *[axis] * rank))
  dtype = np.dtype(dice.pick(*["float32"] * 4, "bfloat16"))
  dtypes = (dtype,) * (1 if operation == "reduce" else 2)
  pool = Pool(operation, reducer, Windows(axes), dtypes, Target("cpu"))
  return pool if 2e4 < pool.data_bytes < 4 * _MAX_ELEMENTS and 0 < pool.reads < 1e8 else None
