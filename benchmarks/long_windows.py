"""Filters with long windows, beside `jax.scipy.signal.fftconvolve`."""

import dataclasses

import jax
from jax.scipy import signal
import numpy as np

from benchmarks import timing
import im2jax


@dataclasses.dataclass(frozen=True)
class Filter:
  """One window over `images` images of one channel each. For `"same"` its sizes are odd."""

  images: int
  shape: tuple[int, ...]
  window: tuple[int, ...]
  mode: str = "same"
  dtype: str = "float32"

  @property
  def name(self) -> str:
    sizes, window = ("x".join(map(str, s)) for s in ((self.images, *self.shape), self.window))
    return f"{sizes} k{window} {self.mode}{f' {self.dtype}' * (self.dtype != 'float32')}"


FILTERS = (
  Filter(1, (512, 512), (101, 101)),
  Filter(1, (16384,), (16384,), "full"),
  Filter(1, (1_000_000,), (4001,)),
  Filter(16, (48000,), (1025,), "valid"),
  Filter(3, (700, 900), (45, 45)),
  Filter(32, (64, 64), (31, 31)),
  Filter(1, (256, 256), (200, 200), "valid"),
  Filter(1, (64, 64, 64), (15, 15, 15)),
  Filter(2, (300, 420), (63, 63), "full", "complex64"),
  Filter(1, (100_000,), (2501,), "full", "float64"),
)


def contenders(case: Filter, options: dict[str, dict]) -> dict[str, timing.Contender]:
  """lax is left out: it takes minutes on some of these."""
  rng = np.random.default_rng(0)
  x, w = (rng.normal(size=s).astype(case.dtype) for s in ((case.images, *case.shape), case.window))

  def ours(keywords: dict) -> timing.Contender:
    layout = "N" + "DHW"[-len(case.shape) :]
    return timing.compiled(
      lambda x, w: im2jax.conv(x, jax.numpy.flip(w), padding=case.mode, layout=layout, **keywords),
      x,
      w,
    )

  theirs = timing.compiled(
    jax.vmap(lambda x, w: signal.fftconvolve(x, w, case.mode), (0, None)), x, w
  )
  return {"fftconvolve": theirs} | {name: ours(keywords) for name, keywords in options.items()}
