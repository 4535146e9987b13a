"""`tiled` and `stream` on models as their frameworks write them."""

import warnings

from absl.testing import absltest
import equinox as eqx
from flax import linen
import jax
from jax import lax
import jax.numpy as jnp
import keras
import numpy as np
import pytest

from benchmarks import vocoder
import im2jax
from tests.support.frameworks import import_nnx
from tests.support.strip_programs import runs_in_strips

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
IMAGES = np.float32(RNG.normal(size=(2, 36, 8, 3)))


class FlaxUNet(linen.Module):
  @linen.compact
  def __call__(self, x):
    x = linen.gelu(linen.GroupNorm(2)(linen.Conv(8, (3, 3), padding="REFLECT")(x)))
    y = linen.LayerNorm()(linen.Conv(8, (3, 3), 2)(linen.avg_pool(x, (2, 2), (2, 2))))
    y = linen.ConvTranspose(8, (3, 3), (2, 2))(y)
    y = jax.image.resize(
      y * linen.sigmoid(linen.Dense(8)(y.mean((1, 2), keepdims=True))), x.shape, "bilinear"
    )
    return linen.Conv(2, (3, 3))(jnp.concatenate([x, y], -1))


class EquinoxUNet(eqx.Module):
  layers: list

  def __init__(self, key):
    self.layers = [
      eqx.nn.Conv2d(3, 8, 3, padding=1, padding_mode="REPLICATE", key=key),
      eqx.nn.GroupNorm(2, 8),
      eqx.nn.MaxPool2d(2, 2),
      eqx.nn.ConvTranspose2d(8, 8, 4, 2, padding=1, key=key),
    ]

  def __call__(self, x):
    conv, norm, pool, up = self.layers
    x = jax.nn.silu(norm(conv(x)))
    return x + up(pool(x))


class Mamba(linen.Module):
  def setup(self):
    self.expand, self.select, self.norm = linen.Dense(16), linen.Dense(9), linen.RMSNorm()
    self.conv = linen.Conv(8, 4, padding="CAUSAL", feature_group_count=8)

  def __call__(self, x):
    x, gate = jnp.split(self.expand(self.norm(x)), 2, -1)
    x = jax.nn.silu(self.conv(x))
    dt, b, c = jnp.split(self.select(x), [1, 5], -1)
    decay = jnp.exp(-jnp.einsum("btx,n->tbxn", jax.nn.softplus(dt), jnp.arange(1.0, 5)))

    def step(state, inputs):
      state = inputs[0] * state + inputs[1]
      return state, state

    _, states = lax.scan(
      step, jnp.zeros((len(x), 8, 4)), (decay, jnp.einsum("btd,btn->tbdn", x, b))
    )
    return jnp.einsum("tbdn,btn->btd", states, c) * jax.nn.silu(gate)


class ModelsTest(absltest.TestCase):
  def assert_tiles(self, model, *args, in_axes):
    with warnings.catch_warnings():
      warnings.filterwarnings("error", "tiled")
      tiled = im2jax.tiled(model, in_axes=in_axes, strip=8, max_bytes=0)
      self.assertTrue(runs_in_strips(lambda: tiled(*args)))
      np.testing.assert_allclose(
        jax.jit(lambda: tiled(*args))(), jax.jit(lambda: model(*args))(), 1e-4, 1e-5
      )
    return tiled

  def assert_streams(self, model, *constants, x, size, axis):
    live = im2jax.stream(model, *constants, chunk=np.take(x, range(size), axis), axis=axis)
    expected = jax.jit(lambda x: model(*constants, x))(x)
    np.testing.assert_allclose(np.concatenate([*live([x])], axis), expected, 1e-4, 1e-5)
    return live

  def test_flax(self):
    params = jax.jit(FlaxUNet().init)(jax.random.key(0), IMAGES)
    self.assert_tiles(FlaxUNet().apply, params, IMAGES, in_axes=(None, 1))

  def test_equinox(self):
    model = EquinoxUNet(jax.random.key(0))
    tiled = self.assert_tiles(model, IMAGES[0].transpose(2, 0, 1), in_axes=1)
    self.assertEqual([*map(id, jax.tree.leaves(tiled))], [*map(id, jax.tree.leaves(model))])

  def test_keras(self):
    layers, inputs = keras.layers, keras.Input((None, None, 3))
    x = layers.BatchNormalization()(layers.Conv2D(8, 3, padding="same", activation="relu")(inputs))
    y = layers.SeparableConv2D(8, 3, padding="same")(layers.MaxPooling2D()(x))
    ups = layers.UpSampling2D()(y), layers.Conv2DTranspose(4, 3, 2, padding="same")(y)
    model = keras.Model(inputs, layers.Dense(2)(layers.Concatenate()([x, *ups])))
    self.assert_tiles(model, IMAGES, in_axes=1)
    self.assert_streams(model, x=IMAGES, size=4, axis=1)

  def test_mamba(self):
    params = jax.jit(Mamba().init)(jax.random.key(0), x := IMAGES[:, :, 0])
    self.assert_tiles(Mamba().apply, params, x, in_axes=(None, 1))
    self.assertEqual(self.assert_streams(Mamba().apply, params, x=x, size=5, axis=1).delay, 0)

  def test_nnx_updates_come_back(self):
    nnx = import_nnx()
    norms = [nnx.BatchNorm(3, rngs=nnx.Rngs(0)) for _ in "ab"]
    np.testing.assert_allclose(
      im2jax.tiled(norms[0], in_axes=1, strip=8)(IMAGES), norms[1](IMAGES), 0, 1e-5
    )
    np.testing.assert_allclose(norms[0].var[...], norms[1].var[...], 1e-6)

  def test_vocoder(self):
    params, x = vocoder.init(), np.float32(RNG.normal(size=(1, vocoder.CHANNELS, 19)))
    self.assert_tiles(vocoder.apply, params, x, in_axes=(None, 2))
    self.assert_streams(vocoder.apply, params, x=x, size=4, axis=2)


if __name__ == "__main__":
  absltest.main()
