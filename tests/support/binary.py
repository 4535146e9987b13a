"""Seeded random calls of SciPy's binary morphology and distances, and ours beside them."""

import inspect

import numpy as np
import scipy.ndimage

from im2jax import ndimage

NAMES = [name for name in ndimage.__all__ if name.startswith("binary")]


def blobs(shape, seed):
  return scipy.ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1) > 0


def assert_matches_scipy(name, seed):
  rng = np.random.default_rng([seed, *name.encode()])
  shape = rng.choice([1, 6, 13, 17], rng.choice([1, 2, 2, 3]))
  axes = None if rng.random() < 0.6 else tuple(rng.permutation(len(shape))[: rng.integers(1, 3)])
  window = rng.choice([1, 2, 3, 3, 4], len(axes or shape))
  if axes and not all(window % 2):  # SciPy mirrors the origins of such a window in this order.
    axes = tuple(sorted(axes))
  structure, other = rng.random((2, *window)) < 0.6
  origin = rng.integers(-(min(window) // 2), (min(window) + 1) // 2, len(window))
  iterations = rng.integers(0, 4)
  if not iterations or name.endswith(("propagation", "holes")):  # Or it might never stop.
    order = np.argsort(axes) if axes and len(axes) < len(shape) else slice(None)
    structure[tuple(window // 2 + origin[order])] = True
  origin = origin.tolist()
  keywords = dict(
    structure=structure if seed % 3 else None,
    structure1=structure,
    structure2=other & ~structure if seed % 2 else None,
    origin=origin if seed % 3 else 0,
    origin1=origin,
    iterations=iterations,
    mask=rng.random(shape) < 0.7 if rng.random() < 0.6 else None,
    border_value=rng.integers(2),
    brute_force=True,
    axes=axes,
  )
  taken = inspect.signature(getattr(scipy.ndimage, name)).parameters
  keywords = {key: value for key, value in keywords.items() if key in taken}
  x = blobs(shape, seed) * rng.choice([1, 3.5])
  results = (getattr(module, name)(x, **keywords) for module in (ndimage, scipy.ndimage))
  np.testing.assert_array_equal(*results, f"{name} of {shape} with {keywords}", strict=True)


def assert_distances_match(seed):
  rng = np.random.default_rng(seed)
  shape = rng.choice([1, 2, 9, 24], 1 + seed % 3)
  x = rng.random(shape) > rng.choice([0.003, 0.05, 0.5])
  x.flat[rng.integers(x.size)] = False
  sampling = rng.uniform(0.2, 3, x.ndim) if seed % 2 else np.ones(x.ndim)
  expected = scipy.ndimage.distance_transform_edt(x, sampling)
  distances, indices = ndimage.distance_transform_edt(x, sampling, return_indices=True)
  to_indices = np.linalg.norm((np.array(indices) - np.indices(x.shape)).T * sampling, axis=-1).T
  for actual in (distances, to_indices, ndimage.distance_transform_edt(x, sampling)):
    np.testing.assert_allclose(actual, expected, 1e-6)
  assert not x[tuple(indices)].any()
