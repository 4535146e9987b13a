"""Reaches each use of a dependency. `make oldest` runs this with the lowest allowed versions."""

import importlib
import os
import tempfile
from unittest import mock

from absl.testing import absltest
import archspec.cpu
import jax
import numpy as np

import im2jax
from im2jax._src import target
from tests.support.cases import make_case


class DependenciesTest(absltest.TestCase):
  def test_tuning_finds_its_folder_counts_cores_and_shows_progress(self):
    case = make_case((64, 64), 3, channels=32, features=32)
    x, w = case.operands()
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, HOME=folder):
      for name in ("IM2JAX_CACHE_DIR", "XDG_CACHE_HOME"):
        os.environ.pop(name, None)
      # XLA's threads read the environment, so they must finish before it is restored.
      y = jax.jit(im2jax.rewrite(case.lax(), strategy="tuned"))(x, w).block_until_ready()
      self.assertNotEmpty(os.listdir(folder))
    np.testing.assert_array_equal(y, case.expected(x, w))

  def test_a_processor_without_a_brand_is_named_by_its_part(self):
    found = archspec.cpu.detect.partial_uarch(vendor="ARM", cpu_part="0xd40")
    with (
      mock.patch.object(archspec.cpu, "brand_string", lambda: None),
      mock.patch.object(archspec.cpu, "host", lambda: found),
      mock.patch.object(archspec.cpu.detect, "detected_info", lambda: found),
    ):
      self.assertStartsWith(target.processor(), "ARM 0xd40 (")

  def test_scipy_and_numpy_have_what_ndimage_needs(self):
    for name in im2jax.ndimage.__all__:
      self.assertEqual(getattr(im2jax.ndimage, name).__name__, name)
    np.testing.assert_array_equal(im2jax.ndimage.iterate_structure([1, 0, 1], 2), [1, 0, 1, 0, 1])
    np.testing.assert_allclose(im2jax.ndimage.shift([1.0, 2.0, 4.0], 1), [0, 1, 2], atol=1e-6)

  def test_a_tool_gets_its_rules_when_it_is_imported(self):
    jet, x = importlib.import_module("jax.experimental.jet"), np.float32([1, 2, 4])
    _, (slope,) = jet.jet(lambda x: im2jax.conv(x, np.ones(2, "f4"), layout="W"), (x,), ([x],))
    np.testing.assert_array_equal(slope, [3, 6])


if __name__ == "__main__":
  absltest.main()
