"""`im2jax.ndimage` on about a million pixels, beside SciPy, OpenCV and hand-written slices."""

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
  """`opencv` takes the module `cv2` and the image. `image` makes that from uniform noise."""

  name: str
  kind: str
  shape: tuple[int, ...]
  function: str
  keywords: dict[str, Any]
  opencv: Callable[[Any, np.ndarray], np.ndarray] | None = None
  image: Callable[[np.ndarray], np.ndarray] = lambda noise: noise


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
  yield Filter(
    "nanmedian_5x5", "nanmedian", IMAGE, "generic_filter", dict(size=5), image=_with_gaps
  )
  yield Filter("median_9x9", "large median", IMAGE, "median_filter", dict(size=9))
  yield Filter("mean_101", "weights", (3200, 3200), "uniform_filter", dict(size=101))
  for n in (1001, 4001):
    yield Filter(f"median_{n}", "long median", SIGNAL, "median_filter", dict(size=n))
  yield Filter(
    "median_51x51",
    "8-bit median",
    IMAGE,
    "median_filter",
    dict(size=51),
    lambda cv2, x: cv2.medianBlur(x, 51),
    lambda noise: np.uint8(255 * noise),
  )
  yield from (*_of_masks(), *_splines())


def _of_masks() -> Iterator[Filter]:
  of_blobs, distances = functools.partial(Filter, image=_blobs), "distance_transform_edt"
  disk = dict(structure=morphology.disk(3))
  yield of_blobs("opening_disk_7", "binary", IMAGE, "binary_opening", disk)
  yield of_blobs("fill_holes", "binary", IMAGE, "binary_fill_holes", {})
  yield Filter("fill_noise", "binary", IMAGE, "binary_fill_holes", {}, image=lambda x: x < 0.41)
  yield of_blobs("blobs_2d", "distances", IMAGE, distances, {})
  yield of_blobs("blobs_3d", "distances", VOLUME, distances, {})
  yield Filter("one_zero", "distances", IMAGE, distances, {}, image=lambda x: x > x.min())


def _splines() -> Iterator[Filter]:
  for shape in (IMAGE, VOLUME):
    places = np.indices(shape, np.float32)
    warp = places + 5 * np.sin(places[::-1] / 20)
    for function, keywords in dict(
      rotate=dict(angle=20, reshape=False),
      zoom=dict(zoom=1.1),
      map_coordinates=dict(coordinates=warp),
    ).items():
      yield Filter(f"{function}_{len(shape)}d", "splines", shape, function, keywords)


def _blobs(noise: np.ndarray) -> np.ndarray:
  return scipy.ndimage.gaussian_filter(noise, 8 if noise.ndim == 2 else 3) > 0.5


def _with_gaps(noise: np.ndarray) -> np.ndarray:
  return np.where(noise < 0.05, np.float32(np.nan), noise)


def contenders(case: Filter) -> dict[str, timing.Contender]:
  x, keywords = case.image(np.random.default_rng(0).random(case.shape, np.float32)), case.keywords
  keywords = keywords if x.dtype == bool else dict(keywords, mode="nearest")
  function, theirs = (getattr(module, case.function) for module in (im2jax.ndimage, scipy.ndimage))
  if case.kind == "nanmedian":
    function = functools.partial(function, function=jnp.nanmedian)
    theirs = functools.partial(scipy.ndimage.vectorized_filter, function=np.nanmedian)
  # Coordinates are an argument, so that XLA cannot do their work while it compiles.
  arrays = {name: value for name, value in keywords.items() if name == "coordinates"}
  ours = {"auto": timing.compiled(lambda x, arrays: function(x, **keywords | arrays), x, arrays)}
  if case.name in _FUNCTIONS:  # SciPy would call Python a million times.
    size, _, by_hand = _FUNCTIONS[case.name]
    return {"slices": timing.compiled(lambda x: by_hand(_slices(x, size)), x)} | ours
  found = {"scipy": timing.plain(lambda: theirs(x, **keywords))}
  found = {} if case.kind == "8-bit median" else found  # SciPy takes half a minute.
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
