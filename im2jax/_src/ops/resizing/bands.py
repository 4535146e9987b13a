"""The weights of `jax.image.resize` for one axis, as a band: only each output's own window."""

from collections.abc import Callable
import dataclasses
import functools
import math
from typing import NamedTuple

import jax
from jax.image import ResizeMethod
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat.isolation import isolated

jax_resize = jax.image.resize
"""Looked up once, because users may assign ours to that name."""

_RADII = dict(LINEAR=1, AREA=1, CUBIC=2, CUBIC_PYTORCH=2, LANCZOS3=3, LANCZOS5=5)
# JAX gives zeros where the weights add up to less.
_MIN_TOTAL = 1000 * float(np.finfo(np.float32).eps)


class Band(NamedTuple):
  """`[taps, outputs]`. The taps that an output lacks share the pixel and the weight of its first.

  A weight of 0 would turn an infinity into a NaN.
  """

  pixels: np.ndarray
  weights: np.ndarray


@dataclasses.dataclass(frozen=True)
class Resizing:
  """One axis from `size` to `output`. JAX places its samples in the float type `positions`."""

  size: int
  output: int
  method: ResizeMethod
  antialias: bool
  positions: np.dtype
  is_transposed: bool = False

  @property
  def result_size(self) -> int:
    return self.size if self.is_transposed else self.output

  def transposed(self) -> "Resizing":
    return dataclasses.replace(self, is_transposed=not self.is_transposed)


@functools.lru_cache(maxsize=32)
def band_of(resizing: Resizing) -> Band:
  pixels, weights = _windows(resizing)
  outputs = np.broadcast_to(np.arange(resizing.output)[:, None], pixels.shape)
  rows, columns = (pixels, outputs) if resizing.is_transposed else (outputs, pixels)
  order = np.argsort(rows[weights != 0], kind="stable")
  rows, columns, weights = (array[weights != 0][order] for array in (rows, columns, weights))
  firsts = np.searchsorted(rows, np.arange(resizing.result_size))
  taps = np.arange(len(rows)) - firsts[rows]
  shape = (taps.max(initial=0) + 1, resizing.result_size)
  fallback = np.append(columns, columns.max(initial=0))[firsts]
  band = Band(np.broadcast_to(fallback, shape).astype(np.uint32), np.zeros(shape))
  band.pixels[taps, rows], band.weights[taps, rows] = columns, weights
  shares = band.pixels == band.pixels[0]
  band.weights[:] = np.where(shares, (band.weights * shares).sum(0) / shares.sum(0), band.weights)
  return band


def _windows(resizing: Resizing) -> tuple[np.ndarray, np.ndarray]:
  """Pixels and weights, as `[outputs, taps]`."""
  size, output, name = resizing.size, resizing.output, resizing.method.name
  if name == "NEAREST":
    pixels = _by_xla(lambda: jax_resize(jnp.arange(size), (output,), "nearest"), resizing)
    return pixels[:, None], np.ones((output, 1))
  if name == "CUBIC_PYTORCH" and resizing.antialias:
    name = "CUBIC"
  step, outputs = (
    1 / (output / size),
    functools.partial(jnp.arange, output, dtype=resizing.positions),
  )
  width = max(step, 1) if resizing.antialias or name == "AREA" else 1
  centres = _by_xla(lambda: (outputs() + 0.5) * step - 0.5, resizing).astype(float)[:, None]
  reach = math.ceil(_RADII[name] * width) + 1
  pixels = np.floor(centres).astype(int) + np.arange(-reach, reach + 2)
  if name == "AREA":
    starts = _by_xla(lambda: outputs() * step, resizing)[:, None]
    ends = starts + resizing.positions.type(step)
    weights = np.maximum(0, np.minimum(ends, pixels + 1) - np.maximum(starts, pixels))
  else:
    weights = _kernel(name, abs(centres - pixels) / width)
  if name != "CUBIC_PYTORCH":  # That one repeats the edges, and the others leave them out.
    weights *= (pixels >= 0) & (pixels < size) & (centres >= -0.5) & (centres <= size - 0.5)
  totals = weights.sum(1, keepdims=True)
  return pixels.clip(0, size - 1), weights / np.where(abs(totals) > _MIN_TOTAL, totals, np.inf)


def _by_xla(positions: Callable[[], jax.Array], resizing: Resizing) -> np.ndarray:
  """Positions must round as they do in JAX: one unit in the last place shows in a large image."""
  with jax.enable_x64(resizing.positions == np.float64):
    return np.asarray(isolated(lambda: jax.jit(positions)()).result())


def _kernel(name: str, distance: np.ndarray) -> np.ndarray:
  radius = _RADII[name]
  if name == "LINEAR":
    weights = 1 - distance
  elif name.startswith("LANCZOS"):
    weights = np.sinc(distance) * np.sinc(distance / radius) * (distance % 1 != 0)
    weights[distance <= 1e-3] = 1
  else:  # Keys's cubic, with the slope `a` at a distance of 1.
    a = -0.5 if name == "CUBIC" else -0.75
    near = (distance - 1) * ((a + 2) * distance**2 - distance - 1)
    weights = np.where(distance < 1, near, a * (distance - 1) * (distance - 2) ** 2)
  return weights * (distance < radius)
