"""The weights of `jax.image.resize` for one axis, as a band: only each output's own window.

Positions are 64-bit integers, so they are exact at any length. Pixel `j` lies at
`(2j + 1) * output`, and output `i` at `(2i + 1) * size`. With aligned corners they lie at
`2j * (output - 1)` and `2i * (size - 1)`.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
from jax.image import ResizeMethod
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat.isolation import isolated
from im2jax._src.windows.dtypes import library_of
from im2jax._src.windows.sizes import ceil_div

jax_resize = jax.image.resize
"""Looked up once, because users may assign ours to that name."""

MAX_TABLE = 2**22
"""A band with more entries than this is computed while the program runs, a tile at a time."""

_RADII = dict(LINEAR=1, CUBIC=2, CUBIC_PYTORCH=2, LANCZOS3=3, LANCZOS5=5)


class Band(NamedTuple):
  """Tables of shape `[taps, rows]`.

  A row with fewer taps repeats its first source, and splits that weight evenly among the repeats,
  because a weight of 0 would turn an infinity into a NaN.
  """

  sources: np.ndarray
  weights: np.ndarray


@dataclasses.dataclass(frozen=True)
class Resizing:
  """One axis from `size` to `output`, or the transpose of that.

  Each row of its result is a weighted sum of `taps` neighbouring sources. The methods take
  NumPy's arrays or JAX's.

  Attributes:
    aligns_corners: whether the outer pixels' centres stay in place. Both sizes are then above 1.
    is_uniform: with the method `AREA`, whether all the pixels that an output touches count alike.
  """

  size: int
  output: int
  method: ResizeMethod
  antialias: bool
  is_transposed: bool = False
  aligns_corners: bool = False
  is_uniform: bool = False

  @property
  def rows(self) -> int:
    return self.size if self.is_transposed else self.output

  @property
  def sources(self) -> int:
    return self.output if self.is_transposed else self.size

  @property
  def taps(self) -> int:
    return min(ceil_div(self._reach, self.rows - self.aligns_corners), self.sources)

  @property
  def fits_table(self) -> bool:
    return self.taps * self.rows <= MAX_TABLE

  @property
  def radius(self) -> int:
    """How far the kernel reaches, in pixels or, where antialiasing widens it, in outputs."""
    return _RADII.get(self.method.name, 0)

  @property
  def picks_evenly(self) -> bool:
    """Whether `"nearest"` picks as exact arithmetic would. JAX's float32 may not."""
    exact = (2 * np.arange(self.output) + 1) * self.size // (2 * self.output)
    return np.array_equal(_picked(self)[0][0], exact)

  def transposed(self) -> "Resizing":
    return dataclasses.replace(self, is_transposed=not self.is_transposed)

  def first_source(self, rows: Any) -> Any:
    start = self._place(rows, self.sources) - self._reach - self._place(0, self.rows)
    first = start // (2 * (self.rows - self.aligns_corners)) + 1
    return first.clip(0, self.sources - self.taps)

  def weights(self, rows: Any, sources: Any, dtype: Any) -> Any:
    """The weight of each source in each row, before each output's weights are normalised."""
    outputs, pixels = (sources, rows) if self.is_transposed else (rows, sources)
    offset = self._place(pixels, self.output) - self._place(outputs, self.size)
    if self.method == ResizeMethod.AREA:
      overlap = (self._reach - abs(offset)).clip(0, 2 * min(self.size, self.output))
      return (overlap > 0 if self.is_uniform else overlap).astype(dtype)
    name = "CUBIC" if self.antialias and "CUBIC" in self.method.name else self.method.name

    def at(offset: Any) -> Any:
      return _kernel(name, abs(offset).astype(dtype) / float(self._width))

    if name != "CUBIC_PYTORCH":
      return at(offset)
    # CUBIC_PYTORCH repeats the edge pixels. The other methods drop the taps beyond the edge.
    step = 2 * (self.output - self.aligns_corners)
    before, after = (sum(at(offset + side * n * step) for n in (1, 2)) for side in (-1, 1))
    return (
      at(offset)
      + before * (pixels == 0).astype(dtype)
      + after * (pixels == self.size - 1).astype(dtype)
    )

  def _place(self, index: Any, other_size: int) -> Any:
    return 2 * index * (other_size - 1) if self.aligns_corners else (2 * index + 1) * other_size

  @property
  def _width(self) -> int:
    """The distance, in integer positions, that is one unit of the kernel's argument."""
    return 2 * (
      (max(self.size, self.output) if self.antialias else self.output) - self.aligns_corners
    )

  @property
  def _reach(self) -> int:
    """The distance at and beyond which a weight is 0."""
    if self.method in (ResizeMethod.AREA, ResizeMethod.NEAREST):
      return self.size + self.output
    return _RADII[self.method.name] * self._width


@functools.lru_cache(maxsize=32)
def band_of(resizing: Resizing) -> Band:
  sources, weights = (_picked if resizing.method == ResizeMethod.NEAREST else _weighted)(resizing)
  order = np.argsort(weights == 0, 0, kind="stable")[: np.count_nonzero(weights, 0).max()]
  sources, weights = (np.take_along_axis(table, order, 0) for table in (sources, weights))
  shares = weights == 0
  shares[0] = True
  sources = np.where(shares, sources[0], sources).astype(np.uint32)
  return Band(sources, np.where(shares, weights[0] / shares.sum(0), weights))


def _weighted(resizing: Resizing) -> tuple[np.ndarray, np.ndarray]:
  def unscaled(resizing: Resizing) -> tuple[np.ndarray, np.ndarray]:
    rows = np.arange(resizing.rows)
    sources = resizing.first_source(rows) + np.arange(resizing.taps)[:, None]
    return sources, resizing.weights(rows, sources, np.float64)

  sources, weights = unscaled(resizing)
  if resizing.is_transposed:
    return sources, weights / unscaled(resizing.transposed())[1].sum(0)[sources]
  return sources, weights / weights.sum(0)


def _picked(resizing: Resizing) -> tuple[np.ndarray, np.ndarray]:
  """The sources and weights of `"nearest"`, from JAX's resize: they depend on how XLA rounds."""
  size, output = resizing.size, resizing.output
  pick = jax.jit(lambda: jax_resize(jnp.arange(size), (output,), "nearest"))
  pixels = np.asarray(isolated(pick).result())
  if not resizing.is_transposed:
    return pixels[None], np.ones((1, output))
  ends = np.searchsorted(pixels, np.arange(size + 1))
  outputs = ends[:-1] + np.arange(np.diff(ends).max())[:, None]
  return outputs.clip(max=output - 1), 1.0 * (outputs < ends[1:])


def _kernel(name: str, distance: Any) -> Any:
  radius, xp = _RADII[name], library_of(distance)
  if name == "LINEAR":
    weights = 1 - distance
  elif name.startswith("LANCZOS"):
    weights = xp.sinc(distance) * xp.sinc(distance / radius)
    weights = xp.where(distance <= 1e-3, 1, xp.where(distance == xp.floor(distance), 0, weights))
  else:  # Keys's cubic, with the slope `a` at a distance of 1.
    a = -0.5 if name == "CUBIC" else -0.75
    near = (distance - 1) * ((a + 2) * distance**2 - distance - 1)
    weights = xp.where(distance < 1, near, a * (distance - 1) * (distance - 2) ** 2)
  return xp.where(distance < radius, weights, 0)
