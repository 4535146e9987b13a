"""What the tests of neural-network libraries share."""

import functools
import importlib
import unittest

from absl.testing import parameterized
import chex
import jax
import numpy as np


def import_nnx():
  """NNX imports JAX's private names, so the newest JAX may be ahead of the newest Flax."""
  try:
    return importlib.import_module("flax.nnx")
  except ImportError as error:
    if not (error.name or "").startswith("jax."):
      raise
    raise unittest.SkipTest(f"This Flax does not work with this JAX: {error}") from error


assert_close = functools.partial(chex.assert_trees_all_close, rtol=1e-5, atol=1e-5)
X = np.random.default_rng(0).normal(size=(2, 4, 4, 2)).astype(np.float32)


def random_like(shapes):
  """Faster than compiling a framework's initializers."""
  rng = np.random.default_rng(0)

  def fill(leaf):
    if not hasattr(leaf, "shape"):
      return leaf
    return rng.uniform(-0.5, 0.5, leaf.shape).astype(leaf.dtype)

  return jax.tree.map(fill, shapes)


class FrameworkTestCase(parameterized.TestCase):
  def run_without_convolutions(self, f, *args):
    lowered = jax.jit(f).lower(*args)
    self.assertNotIn("stablehlo.convolution", lowered.as_text())
    return lowered.compile()(*args)
