"""Flax NNX modules keep their parameters and get their updates."""

import collections
import pickle

from absl.testing import absltest, parameterized
import chex
import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax

import im2jax
from tests.support.frameworks import FrameworkTestCase, X, assert_close, import_nnx, random_like
from tests.support.transforms import rewrite

nnx = import_nnx()
Pair = collections.namedtuple("Pair", "first second")


def nnx_conv():
  return nnx.Conv(2, 2, (2, 2), kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))


class Counter(nnx.Module):
  def __init__(self):
    self.n = nnx.Variable(jnp.zeros((), int))


class NnxNet(nnx.Module):
  def __init__(self, rate=0.0):
    rngs = nnx.Rngs(0)
    init = lambda key, shape, dtype: jnp.asarray(random_like(np.zeros(shape, dtype)))  # noqa: E731
    self.conv = nnx.Conv(2, 3, (2, 2), kernel_init=init, rngs=rngs)
    self.norm = nnx.BatchNorm(3, momentum=0.5, rngs=rngs)
    self.dropout = nnx.Dropout(rate, rngs=rngs)

  def __call__(self, x):
    return self.dropout(self.norm(self.conv(x)))


def nnx_loss(model, x):
  return (model(x) ** 3).mean()


JITTED_LOSS, JITTED_GRADIENT = nnx.jit(nnx_loss), nnx.jit(nnx.grad(nnx_loss))


def numbers(model):
  return nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngKey)))


def nnx_step(model, optimizer, x):
  loss, gradients = nnx.value_and_grad(nnx_loss)(model, x)
  optimizer.update(model, gradients)
  return loss


def nnx_by_hand(model, x):
  """As the error message advises."""
  graphdef, state = nnx.split(model)

  @rewrite
  def pure(state, x):
    model = nnx.merge(graphdef, state, copy=True)
    return nnx_loss(model, x), nnx.state(model)

  loss, state = pure(state, x)
  nnx.update(model, state)
  return loss


class NnxTest(FrameworkTestCase):
  def test_inference_with_a_module_that_jit_closes_over(self):
    model = NnxNet(0.5)
    model.eval()
    expected = jax.jit(lambda x: model(x))(X)
    for f in (rewrite(model), rewrite(lambda x: model(x))):
      assert_close(self.run_without_convolutions(f, X), expected)

  @parameterized.named_parameters(
    ("eager", lambda model, x: (rewrite(model)(x) ** 3).mean(), JITTED_LOSS),
    ("jit_inside", rewrite(JITTED_LOSS), JITTED_LOSS),
    (
      "nested",
      nnx.jit(lambda m, x: rewrite(lambda d: nnx_loss(d[0], x))({0: m, "": m})),
      JITTED_LOSS,
    ),
    ("grad_outside", nnx.jit(nnx.grad(rewrite(nnx_loss))), JITTED_GRADIENT),
    ("by_hand", nnx.jit(nnx.grad(nnx_by_hand)), JITTED_GRADIENT),
  )
  def test_keeps_every_update(self, our_step, their_step):
    ours, theirs = NnxNet(0.5), NnxNet(0.5)
    for _ in range(2):
      assert_close(our_step(ours, X), their_step(theirs, X))
      assert_close(numbers(ours), numbers(theirs))
    self.assertTrue(np.all(np.asarray(ours.norm.mean[...]) != 0))

  def test_training_step_with_an_optimizer(self):
    results = []
    for step in (nnx_step, rewrite(nnx_step)):
      model = NnxNet()
      optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.5), wrt=nnx.Param)
      results.append((nnx.jit(step)(model, optimizer, X), numbers(model), numbers(optimizer)))
    assert_close(*results)
    self.assertNotIn("stablehlo.convolution", nnx.jit(step).lower(model, optimizer, X).as_text())

  @parameterized.named_parameters(
    ("closure", lambda model: rewrite(lambda x: model(x))(X), "as an argument"),
    ("method", lambda model: rewrite(model.dropout.__call__)(X), "as an argument"),
    ("grad", lambda model: rewrite(lambda: nnx.grad(nnx_loss)(model, X))(), "as an argument"),
    ("closed_over_by_jit", lambda model: jax.jit(rewrite(model))(X), "as an argument"),
    ("mode", lambda model: rewrite(NnxNet.eval)(model), "attributes"),
    ("new", lambda model: rewrite(setattr)(model, "extra", nnx.Param(X)), "attributes"),
  )
  def test_update_that_cannot_work_is_refused_and_harms_nothing(self, call, advice):
    model = NnxNet(0.5)
    with self.assertRaisesRegex(ValueError, advice):
      call(model)
    chex.assert_trees_all_equal(numbers(model), numbers(NnxNet(0.5)))

  def test_explain_leaves_the_model_as_it_was(self):
    model = NnxNet(0.5)
    self.assertLen(im2jax.explain(nnx_loss)(model, X), 1)
    chex.assert_trees_all_equal(numbers(model), numbers(NnxNet(0.5)))


class Stack(nnx.Module):
  def __init__(self):
    self.layers = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 2))

  def __call__(self, x):
    step = nnx.remat(lambda x, layer: layer(x))
    return nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.layers)

  def twice(self, x):
    return self(self(x))


class Block(nnx.Module):
  def __init__(self, rngs):
    self.conv, self.norm = nnx.Conv(2, 2, (2, 2), rngs=rngs), nnx.BatchNorm(2, rngs=rngs)
    self.dropout = nnx.Dropout(0.5, rngs=rngs)

  def __call__(self, x):
    return self.dropout(self.norm(self.conv(x)))


class FreezeTest(FrameworkTestCase):
  def test_loops_and_checkpoints_of_a_model_without_updates(self):
    (model := Stack()).eval()
    once, twice = model(X), model.twice(X)
    ways = im2jax.freeze(model), im2jax.freeze(lambda m, x: m(x), model), im2jax.freeze(model.twice)
    model.train()
    assert_close([serve(X) for serve in ways], [once, once, twice])

  @parameterized.parameters(dict(deterministic=False), dict(use_running_average=False))
  def test_a_model_that_updates_itself_is_refused(self, **mode):
    for model in (Stack(), NnxNet(0.5)):
      model.eval()
      model.set_attributes(**mode)
      self.assertRaisesRegex(ValueError, r"freeze: .*model.eval\(\)", im2jax.freeze(model), X)


class ModuleTest(FrameworkTestCase):
  def test_other_methods_are_rewritten_and_keep_their_updates(self):
    ours, theirs = Stack(), Stack()
    assert_close(rewrite(ours).twice(X), theirs.twice(X))
    assert_close(numbers(ours), numbers(theirs))
    program = nnx.jit(lambda model: model.twice(X)).lower(rewrite(ours))
    self.assertNotIn("stablehlo.convolution", program.as_text())

  def test_trains_and_saves_inside_another_module(self):
    @nnx.jit
    def step(model, optimizer):
      optimizer.update(model, nnx.grad(lambda model: (model(X) ** 2).sum())(model))

    results = []
    for wrap in (rewrite, lambda layer: layer):
      model = nnx.Sequential(wrap(layer := nnx_conv()), abs)
      step(model, nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param))
      results.append((jax.tree.leaves(nnx.state(model)), layer.kernel[...]))
    chex.assert_trees_all_close(*results, rtol=1e-5)
    self.assertLen(results[0][0], 2)

  def test_can_be_jitted_and_pickled(self):
    layer = nnx_conv()
    for copy in (rewrite(layer), pickle.loads(cloudpickle.dumps(rewrite(layer)))):
      assert_close(self.run_without_convolutions(copy, X), layer(X))

  def test_follows_the_mode_of_the_module_and_gets_its_rngs(self):
    model = nnx.Sequential(rewrite(dropout := nnx.Dropout(0.5)))
    np.testing.assert_array_equal(model(X, rngs=nnx.Rngs(1)), dropout(X, rngs=nnx.Rngs(1)))
    model.eval()
    np.testing.assert_array_equal(model(X), X)

  @parameterized.named_parameters(
    ("bare", lambda m: m.n, lambda v: v),
    ("in_a_namedtuple", lambda m: Pair(m.n, None), lambda pair: pair.first),
    ("in_a_dict", lambda m: {"n": m.n}, lambda table: table["n"]),
  )
  def test_a_variable_beside_its_module_is_the_same_variable(self, pack, unpack):
    def count(model, packed):
      model.n[...] += 1
      unpack(packed)[...] += 10
      return unpack(packed)[...]

    model = Counter()
    self.assertEqual(rewrite(count)(model, pack(model)), 11)
    self.assertEqual(model.n[...], 11)

  def test_explain_and_decompose_take_a_module_that_updates_itself(self):
    norm = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    model = nnx.Sequential(nnx_conv(), norm)
    self.assertEmpty(im2jax.explain(norm)(X))
    for m in (model, rewrite(model), nnx.eval_shape(lambda: nnx.Sequential(nnx_conv()))):
      self.assertLen(im2jax.explain(m)(X), 1)
    self.assertNotIn("conv_general", str(im2jax.decompose(model)(X)))
    np.testing.assert_array_equal(norm.mean[...], 0)


if __name__ == "__main__":
  absltest.main()
