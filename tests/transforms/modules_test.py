"""A rewritten module is a module, and no state is lost on the way through a trace."""

import dataclasses
import inspect
import pickle
import types

from absl.testing import absltest, parameterized
import chex
import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import im2jax
from tests.support.transforms import W, X, conv, rewrite

KEY = jax.random.key(0)


def equinox_conv():
  return eqx.tree_at(
    lambda layer: layer.weight, eqx.nn.Conv1d(2, 2, 3, use_bias=False, key=KEY), jnp.asarray(W)
  )


class EquinoxTest(parameterized.TestCase):
  @parameterized.parameters(lambda m: m, lambda m: eqx.nn.Sequential([m, eqx.nn.Lambda(abs)]))
  def test_gradients_reach_the_parameters(self, nest):
    gradient = eqx.filter_jit(eqx.filter_grad(lambda model: (model(X[0]) ** 2).sum()))
    ours, theirs = (
      jax.tree.leaves(gradient(nest(m))) for m in (rewrite(equinox_conv()), equinox_conv())
    )
    self.assertLen(ours, 1)
    chex.assert_trees_all_equal(ours, theirs)

  def test_has_the_attributes_of_the_module(self):
    layer = eqx.tree_at(lambda layer: layer.weight, rewrite(equinox_conv()), 2 * W)
    self.assertIsInstance(layer, eqx.Module)
    np.testing.assert_array_equal(layer(X[0]), 2 * equinox_conv()(X[0]))

  def test_other_methods_are_rewritten_unless_they_need_values(self):
    class Coder(eqx.Module):
      layer: eqx.Module

      def __call__(self, x):
        return x

      def encode(self, x):
        return self.layer(x)

      def norm(self):
        return float(jnp.abs(self.layer.weight).sum())

    model = rewrite(Coder(equinox_conv()))
    self.assertNotIn("stablehlo.convolution", jax.jit(model.encode).lower(X[0]).as_text())
    np.testing.assert_array_equal(model.encode(X[0]), equinox_conv()(X[0]))
    with self.assertWarnsRegex(im2jax.UnreachableConvolutionWarning, "cannot trace .*Coder.norm"):
      self.assertEqual(model.norm(), abs(W).sum())

  def test_a_stateful_layer_gets_its_state_in_a_sequential(self):
    model, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="ema")
    results = [
      jax.vmap(eqx.nn.Sequential([m]), (0, None), (0, None), "batch")(X, state)
      for m in (rewrite(model), model)
    ]
    chex.assert_trees_all_close(*results, atol=1e-6)

  def test_decorates_a_method_that_equinox_has_wrapped(self):
    class Model:
      w = W

      @rewrite
      @eqx.filter_jit
      def apply(self, x):
        return conv(x, self.w)

    np.testing.assert_array_equal(Model().apply(X), conv(X, W))


class AnyCallableTest(parameterized.TestCase):
  @parameterized.named_parameters(
    ("function", lambda: lambda x: conv(x, W), X),
    ("pytree", lambda: jax.tree_util.Partial(conv, w=jnp.asarray(W)), X),
    ("equinox", equinox_conv, X[0]),
  )
  def test_can_be_jitted_inspected_and_pickled(self, make, x):
    fn = make()
    for rewritten in (rewrite(fn), rewrite(fn, where=lambda record: True)):
      rewritten(x)
      self.assertEqual(*(list(inspect.signature(f).parameters) for f in (rewritten, fn)))
      for copy in (rewritten, pickle.loads(cloudpickle.dumps(rewritten))):
        self.assertNotIn("stablehlo.convolution", jax.jit(copy).lower(x).as_text())
        np.testing.assert_array_equal(jax.jit(copy)(x), fn(x))

  def test_a_pytree_keeps_its_leaves(self):
    fn = jax.tree_util.Partial(conv, w=jnp.asarray(W))
    gradients = [jax.tree.leaves(jax.grad(lambda f: f(X).sum())(f)) for f in (rewrite(fn), fn)]
    chex.assert_trees_all_equal(*gradients)

  @parameterized.named_parameters(
    ("namespace", lambda y: types.SimpleNamespace(y=y)),
    ("dataclass", dataclasses.make_dataclass("Result", ["y"], slots=True)),
    ("deep", lambda y: [types.SimpleNamespace(parts={"y": (y,)})]),
    ("closure", lambda y: lambda: y),
  )
  def test_a_result_that_is_no_pytree_is_refused(self, pack):
    with self.assertRaisesRegex(TypeError, "not a pytree"):
      rewrite(lambda x: pack(conv(x, W)))(X)

  def test_an_object_with_arrays_from_outside_passes_through(self):
    def fn(x):
      return rewrite(lambda box: box)(types.SimpleNamespace(x=x, w=jnp.asarray(W))).x

    np.testing.assert_array_equal(jax.jit(fn)(X), X)


if __name__ == "__main__":
  absltest.main()
