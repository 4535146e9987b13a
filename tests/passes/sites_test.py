"""Which operations count as part of a network: those whose images meet a dense layer."""

import functools

from absl.testing import absltest, parameterized
import jax
from jax import lax
import numpy as np

import im2jax
from tests.support.cases import make_case
from tests.support.programs import equations

_DEPTHWISE = make_case((8, 8), 3, groups=4, channels=1, features=1, padding=1)
_DENSE = make_case((8, 8), 1, channels=4, features=4)
X, W = _DEPTHWISE.operands()
V = _DENSE.operands()[1]


def depthwise(x):
  return _DEPTHWISE.lax()(x, W)


def dense(x):
  return _DENSE.lax()(x, V)


def in_network(fn, *args):
  """For each depthwise layer."""
  found = equations(jax.make_jaxpr(im2jax.rewrite(fn))(*args))
  return [e.params["context"].in_network for e in found if "depthwise" in e.primitive.name]


def in_loop(layer):
  return lambda x: lax.fori_loop(0, 2, lambda _, x: layer(x), x)


class NetworksTest(parameterized.TestCase):
  @parameterized.parameters(
    lambda f: f, jax.jit, jax.checkpoint, in_loop, lambda f: jax.jit(lambda x: jax.jit(f)(x) + 1)
  )
  def test_calls_make_no_difference(self, wrap):
    ours, theirs = wrap(depthwise), wrap(dense)
    self.assertEqual(in_network(lambda x: ours(jax.nn.relu(theirs(x))), X), [True])
    self.assertEqual(in_network(lambda x: theirs(x + ours(ours(x))), X), [True, True])
    self.assertEqual(in_network(lambda x: ours(ours(x)), X), [False, False])

  @parameterized.parameters(lambda f: f, jax.jit)
  def test_a_layer_on_other_images_is_no_neighbour(self, wrap):
    shared = wrap(depthwise)
    self.assertEqual(
      in_network(lambda x, y: (shared(dense(x)), shared(y)), X, X + 1), [True, False]
    )

  @parameterized.parameters(lambda f: f, jax.jit, jax.checkpoint)
  def test_layers_of_one_size_are_a_network_but_a_layer_and_its_gradients_are_not(self, wrap):
    layer = wrap(_DENSE.lax())

    def found(depth, transform):
      def loss(x, w):
        return (functools.reduce(layer, [w] * depth, x) ** 2).sum()

      program = jax.make_jaxpr(im2jax.rewrite(transform(loss)))(X, V)
      return {e.params["context"].in_network for e in equations(program) if "context" in e.params}

    for transform in (lambda f: f, lambda f: jax.value_and_grad(f, (0, 1))):
      self.assertEqual([found(depth, transform) for depth in (1, 2, 4)], [{False}, {True}, {True}])

  def test_gradients_keep_it(self):
    fn = jax.grad(lambda x, w: (dense(_DEPTHWISE.lax()(x, w)) ** 2).sum(), (0, 1))
    found = equations(jax.make_jaxpr(im2jax.rewrite(fn))(X, W))
    grouped = [
      e for e in found if 4 in (e.params.get(f"{n}_group_count") for n in ("feature", "batch"))
    ]
    self.assertEqual([e.params["context"].in_network for e in grouped], [True] * 3)


def pool(x):
  return lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


class FusionTest(parameterized.TestCase):
  @parameterized.parameters(
    ((dense,), [None]),
    ((dense, jax.nn.relu, dense), ["layer", "layer"]),
    ((dense, jax.nn.gelu, pool), ["pool", "layer"]),
    ((dense, dense, pool, dense), ["pool", "pool", "layer", "layer"]),
    ((dense, jax.nn.standardize, pool), ["pool", "layer"]),
    ((dense, lambda x: jax.nn.standardize(x, (1, 2)), pool), [None, None]),
    ((dense, lambda x: x - x.mean(), dense), [None, None]),
    ((dense, depthwise, pool), [None, None, None]),
  )
  def test_only_work_on_single_pixels_lies_between_what_xla_fuses(self, layers, expected):
    network = im2jax.rewrite(lambda x: functools.reduce(lambda x, layer: layer(x), layers, x))
    found = equations(jax.make_jaxpr(network)(X))
    self.assertEqual([e.params["context"].fusion for e in found if "context" in e.params], expected)

  def test_the_gradient_of_an_average_pool_stores_no_holes(self):
    def loss(x):
      return (lax.reduce_window(x, 0.0, lax.add, (1, 3, 2, 1), (1, 2, 2, 1), "SAME") ** 2).sum()

    np.testing.assert_array_equal(im2jax.rewrite(jax.grad(loss))(X), jax.grad(loss)(X))
    _, backward = im2jax.explain(jax.grad(loss))(X).pools
    self.assertEqual(backward.input_dilation, (1, 2, 2, 1))


if __name__ == "__main__":
  absltest.main()
