"""Sampling and adaptive pools against PyTorch, ONNX's cases, and a long sweep against SciPy."""

import functools

from absl.testing import absltest, parameterized
import chex
import jax
import numpy as np
import scipy.ndimage

import im2jax
from tests.support import sampling
from tests.support.conformance import onnx_cases, onnx_keywords, require
from tests.support.sharding import with_gradients


def _assert_matches_torch(ours, theirs, *arrays):
  """The values, and the gradients of half their sum of squares."""
  torch = require("torch")
  tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
  y = theirs(*tensors)
  expected = [v.detach().numpy() for v in (y, *torch.autograd.grad(y, tensors, y.detach()))]
  actual = jax.jit(with_gradients(ours))(*arrays)
  chex.assert_trees_all_close([*actual], expected, rtol=1e-4, atol=2e-4)


def _images(rng, rank):
  return np.float32(rng.normal(size=(2, 3, *rng.choice([1, 2, 5, 9], rank)))), "NC" + "DHW"[-rank:]


class SamplingTest(parameterized.TestCase):
  @parameterized.product(
    mode=["nearest", "bilinear", "bicubic"],
    padding_mode=["zeros", "border", "reflection"],
    align_corners=[False, True],
  )
  def test_grid_sample(self, **keywords):
    rng = np.random.default_rng([*repr(keywords).encode()])
    for rank in (2,) if keywords["mode"] == "bicubic" else (2, 3):
      x, layout = _images(rng, rank)
      grid = np.float32(rng.uniform(-1.2, 1.2, (2, *[4] * rank, rank)))
      grid[0, 0] *= 7  # Far past the border, and on it.
      grid[1, 0] = rng.choice([-1, 1], grid[1, 0].shape)
      ours = functools.partial(im2jax.grid_sample, layout=layout, **keywords)
      theirs = functools.partial(require("torch").nn.functional.grid_sample, **keywords)
      _assert_matches_torch(ours, theirs, x, grid)

  @parameterized.product(reducer=["avg", "max"], seed=[*range(6)])
  def test_adaptive_pools(self, reducer, seed):
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    (x, layout), shape = _images(rng, rank), rng.choice([1, 3, 4, 7], rank).tolist()
    ours = getattr(im2jax, f"adaptive_{reducer}_pool")
    theirs = getattr(require("torch").nn.functional, f"adaptive_{reducer}_pool{rank}d")
    _assert_matches_torch(
      lambda x: ours(x, shape, layout=layout), lambda x: theirs(x, shape), x.round()
    )

  @parameterized.product(
    names=[("linear", "bilinear"), ("cubic-pytorch", "bicubic")], seed=[*range(5)]
  )
  def test_aligned_corners(self, names, seed):
    rng, interpolate = np.random.default_rng(seed), require("torch").nn.functional.interpolate
    (x, _), shape = _images(rng, 2), rng.choice([1, 3, 4, 14], 2).tolist()
    _assert_matches_torch(
      lambda x: im2jax.resize(x, (2, 3, *shape), names[0], False, align_corners=True),
      lambda x: interpolate(x, shape, mode=names[1], align_corners=True),
      x,
    )

  @parameterized.parameters(("GridSample", 15), ("DeformConv", 4))
  def test_onnx_cases(self, operator, at_least):
    self.assertGreaterEqual(len(cases := onnx_cases(operator)), at_least)
    for case in cases:
      ((x, *others), (expected,)), node = case.data_sets[0], case.model.graph.node[0]
      keywords = onnx_keywords(node, x.ndim - 2)
      keywords = {k: v.decode() if isinstance(v, bytes) else v for k, v in keywords.items()}
      if operator == "GridSample":
        actual = im2jax.grid_sample(x, *others, **keywords)
      else:
        keywords = {k: v for k, v in keywords.items() if k not in ("kernel_shape", "offset_group")}
        actual = im2jax.deform_conv(x, *others[:3], mask=[*others[3:], None][0], **keywords)
      np.testing.assert_allclose(actual, expected, case.rtol, 1e-4, err_msg=case.name)

  @parameterized.parameters(range(4, 16))
  def test_random_deformable_layers(self, seed):
    arrays, keywords = sampling.random_deformable(seed)
    read = functools.partial(scipy.ndimage.map_coordinates, order=1, mode="grid-constant")
    actual = im2jax.deform_conv(*arrays[:3], mask=arrays[3], **keywords)
    np.testing.assert_allclose(
      actual, sampling.deform_conv(np, read, *arrays, **keywords), atol=1e-5
    )

  @parameterized.parameters(*sampling.NAMES)
  def test_random_splines(self, name):
    for seed in range(32, 48):
      sampling.assert_matches_scipy(name, seed)


if __name__ == "__main__":
  absltest.main()
