"""Audio rates beside `scipy.signal.upfirdn`, and `resize` beside JAX's and PyTorch's."""

from collections.abc import Iterator
import dataclasses
from typing import Any

import jax
from jax import lax
import numpy as np
from scipy import signal

from benchmarks import timing
import im2jax

RATES = ((160, 147), (147, 160), (80, 441), (37, 35), (3, 2), (2, 3))


def rate_contenders(up: int, down: int) -> dict[str, timing.Contender]:
  """Ten seconds of audio, with `resample_poly`'s filter. lax is left out: it takes seconds."""
  x = np.random.default_rng(0).random(441_000, np.float32)
  taps = np.float32(signal.firwin(20 * max(up, down) + 1, 1 / max(up, down)))

  def upfirdn(x: jax.Array, taps: jax.Array) -> jax.Array:
    operands, sides = (x[None, None], taps[None, None, ::-1]), [(len(taps) - 1,) * 2]
    return lax.conv_general_dilated(*operands, (down,), sides, (up,))[0, 0]

  return {
    "scipy": timing.plain(lambda: signal.upfirdn(taps, x, up, down)),
    "auto": timing.compiled(im2jax.rewrite(upfirdn), x, taps),
  }


@dataclasses.dataclass(frozen=True)
class Resize:
  """Square channels-last images, from `size` to `output` pixels a side."""

  images: int
  size: int
  output: int
  channels: int
  method: str
  gradient: bool = False

  @property
  def name(self) -> str:
    shape = f"{self.images}x{self.size}x{self.size}x{self.channels}"
    return f"{shape} to {self.output} {self.method}{' gradient' * self.gradient}"


def resizes() -> Iterator[Resize]:
  for case in (
    (1, 256, 512, 1, "cubic"),
    (1, 256, 224, 3, "linear"),
    (1, 256, 512, 3, "cubic"),
    (1, 512, 1024, 3, "linear"),
    (1, 1024, 700, 1, "lanczos3"),
    (1, 1024, 224, 3, "cubic"),
    (1, 2048, 1024, 3, "linear"),
    (1, 4096, 1024, 1, "linear"),
    (1, 512, 1024, 3, "nearest"),
    (8, 32, 64, 64, "linear"),
    (4, 128, 64, 32, "cubic"),
  ):
    yield from (Resize(*case), Resize(*case, gradient=True))
  yield Resize(1, 10240, 2560, 1, "linear")


def resize_contenders(case: Resize, has_torch: bool) -> dict[str, timing.Contender]:
  shapes = [(case.images, n, n, case.channels) for n in (case.size, case.output)]
  x = np.random.default_rng(0).random(shapes[case.gradient], np.float32)

  def contender(resize: Any) -> timing.Contender:
    def forward(x: jax.Array) -> jax.Array:
      return resize(x, shapes[1], case.method)

    def backward(y: jax.Array) -> jax.Array:
      return jax.linear_transpose(forward, jax.ShapeDtypeStruct(shapes[0], y.dtype))(y)[0]

    return timing.compiled(backward if case.gradient else forward, x)

  found = {"jax.image": contender(jax.image.resize), "auto": contender(im2jax.resize)}
  if has_torch and case.method != "lanczos3":
    from benchmarks import pytorch

    found["torch"] = pytorch.resize_contender(*shapes, case.method, x, case.gradient)
  return found
