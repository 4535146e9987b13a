"""What the conformance tests share."""

import importlib

import numpy as np

STRATEGIES = ("full", "im2col")


def require(module):
  """Imports an oracle. Tests call this as they run, so a missing one fails only its own tests."""
  try:
    return importlib.import_module(module)
  except ImportError as error:
    raise AssertionError(
      f"The conformance tests need {module} ({error}). Run: pip install -e '.[test,conformance]'"
    ) from error


def draw(rng, shape, dtype):
  """Integers of the type's whole range, or floats so small and whole that sums are exact."""
  if np.issubdtype(dtype, np.integer):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
  return rng.integers(-8, 9, shape).astype(dtype)


def assert_same(actual, expected, message=""):
  """The same shape, type and values."""
  np.testing.assert_array_equal(np.asarray(actual), expected, err_msg=message, strict=True)


def output_sizes(sizes, window, strides, dilations):
  return tuple(
    (size - (k - 1) * d - 1) // s + 1
    for size, k, s, d in zip(sizes, window, strides, dilations, strict=True)
  )
