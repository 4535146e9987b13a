"""What the conformance tests share."""

import importlib

import numpy as np

STRATEGIES = ("full", "im2col")
_ONNX_NAMES = {"dilations": "dilation", "group": "groups"}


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


def onnx_cases(operator):
  # Importing a module registers its cases. `collect_testcases` would build every operator's.
  require(f"onnx.backend.test.case.node.{operator.lower()}")
  cases = require("onnx.backend.test.case.node")._NodeTestCases
  return [case for case in cases if [n.op_type for n in case.model.graph.node] == [operator]]


def onnx_keywords(node, rank):
  """A node's attributes as ours. An unknown one is passed on, and so fails the test."""
  value_of = require("onnx.helper").get_attribute_value
  keywords = {_ONNX_NAMES.get(a.name, a.name): value_of(a) for a in node.attribute}
  if pads := keywords.pop("pads", None):
    keywords["padding"] = list(zip(pads[:rank], pads[rank:], strict=True))
  if (auto_pad := keywords.pop("auto_pad", b"NOTSET").decode()) != "NOTSET":
    keywords["padding"] = auto_pad.removesuffix("_UPPER")
  if "output_shape" in keywords:
    keywords.pop("output_padding", None)  # The shape already includes it.
  return keywords | dict(layout="NC" + "TDHW"[-rank:])
