"""Pools against PyTorch, over seeded random arguments, and against ONNX's node cases."""

import functools

from absl.testing import absltest, parameterized
import jax
import numpy as np

import im2jax
from tests.support.conformance import assert_same, draw, onnx_cases, onnx_keywords, require


def random_call(seed):
  rng = np.random.default_rng(seed)
  rank = int(rng.integers(1, 4))
  window, strides = (rng.integers(1, 5, rank).tolist() for _ in range(2))
  padding = [int(rng.integers(k // 2 + 1)) for k in window]
  x = draw(rng, (2, 3, *(2 * k + rng.integers(4) for k in window)), np.float32)
  return x, dict(window=window, strides=strides, padding=padding), bool(rng.integers(2))


def with_gradient(pool, x):
  """The results of one of ours, and the gradient of the first one's sum of squares."""
  gradient = jax.grad(lambda x: (jax.tree.leaves(pool(x))[0] ** 2).sum())
  return jax.jit(lambda x: (*jax.tree.leaves(pool(x)), gradient(x)))(x)


class TorchTest(parameterized.TestCase):
  def reference(self, name, x, *args, **keywords):
    torch = require("torch")
    x = torch.tensor(x, requires_grad=True)
    results = getattr(torch.nn.functional, f"{name}{x.ndim - 2}d")(x, *args, **keywords)
    results = results if isinstance(results, tuple) else (results,)
    gradient = torch.autograd.grad(results[0].square().sum(), x)
    return [v.detach().numpy() for v in (*results, *gradient)]

  @parameterized.parameters(range(24))
  def test_max_pool_and_unpool(self, seed):
    x, sliding, ceil_mode = random_call(seed)
    layout = "NC" + "DHW"[2 - x.ndim :]
    keywords = dict(dilation=1 + seed % 2, ceil_mode=ceil_mode, return_indices=True)
    ours = with_gradient(
      functools.partial(im2jax.max_pool, **sliding, **keywords, layout=layout), x
    )
    y, indices, gradient = self.reference("max_pool", x, *sliding.values(), **keywords)
    for actual, expected in zip(ours, (y, np.int32(indices), gradient), strict=True):
      assert_same(actual, expected)
    torch = require("torch")
    flat = (torch.tensor(v).flatten(2) for v in (y, indices))
    planes = (
      torch.zeros(x.shape).flatten(2).scatter(2, *reversed([*flat]))
    )  # Its unpool refuses some sizes.
    assert_same(
      im2jax.max_unpool(*ours[:2], x.shape[2:], layout=layout), planes.reshape(x.shape).numpy()
    )

  def test_max_unpool2d(self):
    x = draw(np.random.default_rng(0), (2, 3, 7, 6), np.float32)
    y, indices = im2jax.max_pool(x, 2, strides=2, layout="NCHW", return_indices=True)
    places = require("torch").tensor(np.int64(indices))
    expected = self.reference("max_unpool", np.asarray(y), places, 2, output_size=(7, 6))
    unpool = functools.partial(
      im2jax.max_unpool, indices=indices, spatial_shape=(7, 6), layout="NCHW"
    )
    for pair in zip(with_gradient(unpool, y), expected, strict=True):
      assert_same(*pair)

  @parameterized.parameters(range(24))
  def test_avg_pool(self, seed):
    x, sliding, ceil_mode = random_call(seed)
    layout, counts = "NC" + "DHW"[2 - x.ndim :], seed % 2 == 0
    pool = functools.partial(
      im2jax.avg_pool, **sliding, ceil_mode=ceil_mode, count_padding=counts, layout=layout
    )
    expected = self.reference("avg_pool", x, *sliding.values(), ceil_mode, counts)
    for pair in zip(with_gradient(pool, x), expected, strict=True):
      np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-5, strict=True)


class OnnxTest(parameterized.TestCase):
  @parameterized.parameters(("MaxPool", 15), ("AveragePool", 15), ("MaxUnpool", 2))
  def test_node_cases(self, operator, at_least):
    cases = onnx_cases(operator)
    self.assertGreaterEqual(len(cases), at_least)
    for case in cases:
      with self.subTest(case.name):
        ((inputs, expected),) = case.data_sets
        keywords = onnx_keywords(case.model.graph.node[0], expected[0].ndim - 2)
        actual = getattr(self, operator)(*inputs, outputs=len(expected), **keywords)
        for pair in zip(actual, expected, strict=True):
          np.testing.assert_allclose(*pair, rtol=case.rtol, atol=1e-6)

  def MaxPool(self, x, outputs, kernel_shape, storage_order=0, **keywords):
    y, indices = im2jax.max_pool(x, kernel_shape, **keywords, return_indices=True)
    if storage_order:  # Column-major.
      indices = np.ravel_multi_index(np.unravel_index(indices, x.shape[2:]), x.shape[2:], order="F")
    return (y, indices)[:outputs]

  def AveragePool(self, x, outputs, kernel_shape, count_include_pad=0, **keywords):
    if count_include_pad and "padding" not in keywords and keywords.pop("ceil_mode", 0):
      # With no `pads`, ONNX counts what `ceil_mode` adds as padding. PyTorch never does.
      extents = (np.array(kernel_shape) - 1) * keywords.get("dilation", 1) + 1
      keywords["padding"] = [(0, n) for n in (extents - x.shape[2:]) % keywords["strides"]]
    return [im2jax.avg_pool(x, kernel_shape, **keywords, count_padding=count_include_pad)]

  def MaxUnpool(self, y, indices, shape=None, *, outputs, kernel_shape, strides, layout):
    sizes = (np.array(y.shape[2:]) - 1) * strides + kernel_shape if shape is None else shape[2:]
    return [im2jax.max_unpool(y, indices, sizes, layout=layout)]


if __name__ == "__main__":
  absltest.main()
