"""`rewrite` on real Flax Linen and Equinox models."""

import functools

from absl.testing import absltest
import equinox as eqx
from flax import linen
import jax
from jax import lax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets

import im2jax
from tests.support.frameworks import FrameworkTestCase, X, assert_close, random_like
from tests.support.transforms import rewrite


class LinenNet(linen.Module):
  convolve: object = None

  @linen.compact
  def __call__(self, x, *, train):
    conv = functools.partial(linen.Conv, conv_general_dilated=self.convolve)
    x = conv(4, (2, 2), padding="CIRCULAR")(x)
    x = linen.BatchNorm(use_running_average=not train, momentum=0.5)(x)
    return conv(4, (3, 3), strides=2, feature_group_count=4)(linen.relu(x))


class LinenTest(FrameworkTestCase):
  def test_training_step_by_rewrite_and_by_hook(self):
    init = functools.partial(LinenNet().init, train=True)
    variables = random_like(jax.eval_shape(init, jax.random.key(0), X))

    def step(apply, variables):
      def loss(variables):
        y, updates = apply(variables, X, train=True, mutable=["batch_stats"])
        return (y**2).mean(), updates

      return jax.value_and_grad(loss, has_aux=True)(variables)

    expected = jax.jit(functools.partial(step, LinenNet().apply))(variables)
    for apply in (rewrite(LinenNet().apply), LinenNet(im2jax.conv_general_dilated).apply):
      assert_close(
        self.run_without_convolutions(functools.partial(step, apply), variables), expected
      )


class EquinoxTest(FrameworkTestCase):
  def test_module_with_state_and_functions_as_leaves(self):
    def build(key):
      return eqx.nn.Sequential(
        [
          eqx.nn.Conv2d(4, 4, 2, groups=2, key=key),
          eqx.nn.BatchNorm(4, "batch", mode="ema"),
          eqx.nn.Lambda(jax.nn.relu),
          eqx.nn.ConvTranspose2d(4, 1, 2, stride=2, key=key),
        ]
      )

    model, state = eqx.filter_eval_shape(eqx.nn.make_with_state(build), jax.random.key(0))
    model, state = random_like((model, state))

    def step(wrap, x):
      def loss(model):
        y, new_state = jax.vmap(wrap(model), (0, None), (0, None), "batch")(x, state)
        return (y**2).mean(), new_state

      return eqx.filter_value_and_grad(loss, has_aux=True)(model)

    expected = jax.jit(functools.partial(step, lambda model: model))(X)
    assert_close(self.run_without_convolutions(functools.partial(step, rewrite), X), expected)

  def test_module_as_argument_and_result(self):
    model = eqx.nn.Sequential([eqx.nn.Conv1d(4, 1, 2, key=jax.random.key(0)), eqx.nn.Lambda(abs)])
    same, y = rewrite(eqx.filter_jit(lambda model, x: (model, model(x))))(model, X[0, 0])
    self.assertTrue(eqx.tree_equal(same, model))
    assert_close(y, model(X[0, 0]))
    self.assertLen(im2jax.explain(lambda model, x: model(x))(model, X[0, 0]), 1)


class Separable(linen.Module):
  @linen.compact
  def __call__(self, x):
    x = jnp.tanh(linen.Conv(8, (3, 3), strides=2)(x))
    x = jnp.tanh(linen.Conv(8, (1, 1))(linen.Conv(8, (3, 3), feature_group_count=8)(x)))
    return linen.Dense(10)(x.reshape(len(x), -1))


class TrainingTest(FrameworkTestCase):
  def test_digits_follow_the_loss_curve_of_lax(self):
    images, labels = datasets.load_digits(return_X_y=True)
    images = (images[:1280] / 16).astype(np.float32).reshape(40, 32, 8, 8, 1)
    batches = images, labels[:1280].astype(np.int32).reshape(40, 32)
    model, optimizer = Separable(), optax.sgd(0.05, momentum=0.9)

    def loss(params, x, y):
      return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), y).mean()

    def step(carry, batch):
      params, state = carry
      value, gradient = jax.value_and_grad(loss)(params, *batch)
      updates, state = optimizer.update(gradient, state)
      return (optax.apply_updates(params, updates), state), value

    def train(params, batches):
      return lax.scan(step, (params, optimizer.init(params)), batches)[1]

    params = random_like(jax.eval_shape(model.init, jax.random.key(0), images[0]))
    losses = self.run_without_convolutions(rewrite(train), params, batches)
    np.testing.assert_allclose(losses, jax.jit(train)(params, batches), rtol=1e-4)
    self.assertLess(losses[-5:].mean(), losses[0] / 4)


if __name__ == "__main__":
  absltest.main()
