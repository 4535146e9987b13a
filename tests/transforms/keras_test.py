"""Keras 3 under the switch, and what `rewrite` must refuse of it."""

import contextlib
from unittest import mock

from absl.testing import absltest, parameterized
import chex
import keras
import numpy as np

import im2jax
from im2jax._src.conv import planning

X = np.random.default_rng(0).normal(size=(4, 6, 6, 4)).astype(np.float32)
Y = X.mean((1, 2))


def make_model(*layers):
  keras.utils.set_random_seed(0)
  layers = layers or (keras.layers.DepthwiseConv2D(3), keras.layers.BatchNormalization())
  model = keras.Sequential([keras.Input(X.shape[1:]), *layers, keras.layers.GlobalAvgPool2D()])
  model.compile("sgd", "mse")
  return model


def fit(model):
  return model.fit(X, Y, epochs=2, shuffle=False, verbose=0).history, model.get_weights()


def evaluate(model):
  return model.evaluate(X, Y, verbose=0)


def predict(model):
  return model.predict(X, verbose=0)


class KerasTest(parameterized.TestCase):
  def test_the_switch_reaches_each_loop_also_after_it_has_run(self):
    def results(block):
      model, seen = make_model(), []
      predict(model)
      for loop in (predict, fit, evaluate):
        with block(), mock.patch.object(planning, "choose", wraps=planning.choose) as choose:
          seen.append(loop(model))
        self.assertEqual(choose.called, block is im2jax.enabled)
      return seen

    chex.assert_trees_all_close(results(im2jax.enabled), results(contextlib.nullcontext), atol=1e-5)

  @parameterized.named_parameters(
    ("fit", lambda model, transform: transform(model.fit)(X, Y, verbose=0)),
    ("evaluate", lambda model, transform: transform(model.evaluate)(X, Y, verbose=0)),
    ("predict", lambda model, transform: transform(model.predict)(X, verbose=0)),
    ("train_on_batch", lambda model, transform: transform(model.train_on_batch)(X, Y)),
    ("test_on_batch", lambda model, transform: transform(model.test_on_batch)(X, Y)),
    ("predict_on_batch", lambda model, transform: transform(model.predict_on_batch)(X)),
    ("training", lambda model, transform: transform(model)(X, training=True)),
    ("closure", lambda model, transform: transform(lambda: predict(model))()),
  )
  def test_what_would_leave_tracers_is_refused_and_harms_nothing(self, call):
    model = make_model()
    weights = model.get_weights()
    for transform in (im2jax.rewrite, im2jax.explain):
      with self.assertRaisesRegex(ValueError, r"im2jax\.enable"):
        call(model, transform)
    chex.assert_trees_all_equal(model.get_weights(), weights)
    self.assertTrue(np.isfinite(model.train_on_batch(X, Y)))

  def test_inference_and_stateless_training_can_be_rewritten(self):
    model = make_model()
    np.testing.assert_allclose(im2jax.rewrite(model)(X), model(X), atol=1e-5)
    self.assertLen(im2jax.explain(model)(X), 1)
    state = [
      [v.value for v in vs] for vs in (model.trainable_variables, model.non_trainable_variables)
    ]
    results = [
      f(*state, X, training=True)
      for f in (im2jax.rewrite(model.stateless_call), model.stateless_call)
    ]
    chex.assert_trees_all_close(*results, atol=1e-5)

  def test_a_layer_that_rewrites_itself_trains(self):
    class Rewritten(keras.layers.DepthwiseConv2D):
      def call(self, x):
        return im2jax.rewrite(super().call)(x)

    results = [
      fit(make_model(layer(3, depthwise_initializer="ones")))
      for layer in (Rewritten, keras.layers.DepthwiseConv2D)
    ]
    chex.assert_trees_all_close(*results, atol=1e-5)

  def test_a_layer_that_is_built_inside_gets_real_weights(self):
    layer = keras.layers.Conv2D(2, 3)
    y = im2jax.rewrite(layer)(X)
    np.testing.assert_allclose(y, layer(X), atol=1e-5)


if __name__ == "__main__":
  absltest.main()
