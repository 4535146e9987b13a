"""A pytest plugin that runs the installed SciPy's own tests with im2jax's filters in its place."""

import functools
import inspect

import jax
import numpy as np
import pytest
import scipy.ndimage

import im2jax
from tests.support.filters import OURS

jax.config.update("jax_enable_x64", True)

_WORDING = "It compares an error's wording. tests/ndimage checks the same refusal."
SKIPPED = {
  "test_filter_invalid_axes": _WORDING,
  "test_filter_invalid_footprint_ndim": _WORDING,
  "test_filter_tuple_length_mismatch": _WORDING,
  "test_distance_transform_edt02": "It passes arrays to write the results into.",
  "test_affine_transform_output_shape": "It takes the shape from an array to write into.",
  "test_white_tophat03": "SciPy's opening of bools by a bool structure is no opening.",
  "test_gaussian_filter_float16": "SciPy refuses float16, and im2jax takes it.",
}
"""The start of a test's name, and why it cannot hold for im2jax."""


def _writable(value):
  return np.array(value) if isinstance(value, jax.Array) else value


def _with_numpy_arrays(ours):
  """JAX cannot write into `output`, so this copies the result there."""

  @functools.wraps(ours)
  def call(*args, **kwargs):
    bound = inspect.signature(ours).bind(*args, **kwargs)
    output = bound.arguments.get("output")
    if not isinstance(output, np.ndarray):
      return jax.tree.map(_writable, ours(*args, **kwargs))
    bound.arguments["output"] = output.dtype.newbyteorder("=")
    output[...] = ours(*bound.args, **bound.kwargs)
    return output

  return call


for _name in OURS:
  _replacement = _with_numpy_arrays(getattr(im2jax.ndimage, _name))
  _original = getattr(scipy.ndimage, _name)
  _table = scipy._lib._array_api.xp_capabilities_table  # Its marks look each function up here.
  _table[_replacement] = _table[_original]
  setattr(scipy.ndimage, _name, _replacement)


def pytest_addoption(parser):
  parser.addoption("--every", type=int, default=1, help="Keeps one test in so many.")


def pytest_collection_modifyitems(config, items):
  """Keeps the tests that name one of our functions."""

  def is_about_ours(item):
    text = inspect.getsource(item.function) + repr(getattr(item, "callspec", ""))
    return any(f"ndimage.{name}(" in text or f"function {name} " in text for name in OURS)

  items[:] = [*filter(is_about_ours, items)][:: config.getoption("every")]
  for item in items:
    for start, reason in SKIPPED.items():
      if item.name.startswith(start):
        item.add_marker(pytest.mark.skip(reason))
