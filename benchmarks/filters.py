"""`im2jax.ndimage` on a million float32 pixels, beside SciPy, OpenCV and hand-written slices."""

from collections.abc import Callable, Iterator
import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.ndimage
from skimage import morphology

from benchmarks import timing
import im2jax

IMAGE, VOLUME, SIGNAL = (1024, 1024), (100, 100, 100), (1_000_000,)


@dataclasses.dataclass(frozen=True)
class Filter:
  """`opencv` takes the module `cv2` and the image."""

  name: str
  kind: str
  shape: tuple[int, ...]
  function: str
  keywords: dict[str, Any]
  opencv: Callable[[Any, np.ndarray], np.ndarray] | None = None


def filters() -> Iterator[Filter]:
  for n in (3, 5, 7, 21):
    opencv = (lambda cv2, x, n=n: cv2.medianBlur(x, n)) if n <= 5 else None  # Its limit for floats.
    kind = "small median" if n <= 7 else "large median"
    yield Filter(f"median_{n}x{n}", kind, IMAGE, "median_filter", dict(size=n), opencv)
  yield Filter("rank_5x5", "small median", IMAGE, "rank_filter", dict(rank=6, size=5))
  yield Filter("median_3x3x3", "small median", VOLUME, "median_filter", dict(size=3))
  yield Filter("median_31", "large median", SIGNAL, "median_filter", dict(size=31))
  disk = morphology.disk(6)
  for name, theirs in (("erosion", "erode"), ("dilation", "dilate")):

    def by_disk(cv2: Any, x: np.ndarray, theirs: str = theirs) -> np.ndarray:
      return getattr(cv2, theirs)(x, disk, borderType=cv2.BORDER_REPLICATE)

    yield Filter(
      f"{name}_disk_13", "morphology", IMAGE, f"grey_{name}", dict(footprint=disk), by_disk
    )
  for sigma in (1, 3, 8):

    def blur(cv2: Any, x: np.ndarray, sigma: int = sigma) -> np.ndarray:
      return cv2.GaussianBlur(x, (8 * sigma + 1,) * 2, sigma, borderType=cv2.BORDER_REPLICATE)

    yield Filter(f"gaussian_{sigma}", "weights", IMAGE, "gaussian_filter", dict(sigma=sigma), blur)
  star = ((np.indices((7, 7, 7)) != 3).sum(0) <= 1) * np.arange(1, 344).reshape(7, 7, 7) / 999
  yield Filter("star_19", "weights", VOLUME, "correlate", dict(weights=star))
  for name, (size, function, _) in _FUNCTIONS.items():
    yield Filter(name, "your own", IMAGE, "generic_filter", dict(function=function, size=size))


def contenders(case: Filter) -> dict[str, timing.Contender]:
  x, keywords = (
    np.random.default_rng(0).random(case.shape, np.float32),
    dict(case.keywords, mode="nearest"),
  )
  ours = {
    "auto": timing.compiled(
      functools.partial(getattr(im2jax.ndimage, case.function), **keywords), x
    )
  }
  if case.name in _FUNCTIONS:  # SciPy would call Python a million times.
    size, _, by_hand = _FUNCTIONS[case.name]
    return {"slices": timing.compiled(lambda x: by_hand(_slices(x, size)), x)} | ours
  found = {"scipy": timing.plain(lambda: getattr(scipy.ndimage, case.function)(x, **keywords))}
  if case.opencv:
    import cv2

    found["opencv"] = timing.plain(functools.partial(case.opencv, cv2, x))
  return found | ours


def _slices(x: Any, size: int) -> list[Any]:
  padded = jnp.pad(x, size // 2, "edge")
  return [padded[i : i + x.shape[0], j : j + x.shape[1]] for i, j in np.ndindex(size, size)]


_NEARNESS = np.float32(np.exp(-((np.indices((7, 7)) - 3) ** 2).sum(0) / 8).ravel())


def _bilateral(v: Any) -> Any:
  weights = _NEARNESS * jnp.exp(-10 * (v - v[24]) ** 2)
  return (weights * v).sum() / weights.sum()


def _bilateral_by_hand(views: list[Any]) -> Any:
  weights = [n * jnp.exp(-10 * (v - views[24]) ** 2) for n, v in zip(_NEARNESS, views, strict=True)]
  return sum(w * v for w, v in zip(weights, views, strict=True)) / sum(weights)


def _variance_by_hand(views: list[Any]) -> Any:
  mean = sum(views) / len(views)
  return sum((v - mean) ** 2 for v in views) / len(views)


def _stencil(v: Any) -> Any:
  return v[4] + 0.1 * (v[1] + v[3] + v[5] + v[7] - 4 * v[4]) * jnp.maximum(v[4], v[5]) - v[4] ** 3


# The window's size, the function of one window, and the same of a list of slices.
_FUNCTIONS = {
  "bilateral_7x7": (7, _bilateral, _bilateral_by_hand),
  "variance_5x5": (5, jnp.var, _variance_by_hand),
  "nonlinear_3x3": (3, _stencil, _stencil),
}
