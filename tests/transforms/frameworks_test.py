"""`rewrite` on real Flax Linen, Flax NNX and Equinox models."""

import functools

from absl.testing import absltest, parameterized
import chex
import equinox as eqx
from flax import linen, nnx
import jax
from jax import lax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets

import im2jax

rewrite = functools.partial(im2jax.rewrite, strategy="im2col")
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
