"""A channels-first network keeps its values and derivatives, and loses its transposes."""

import re

from absl.testing import absltest, parameterized
import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from benchmarks import networks
import im2jax

_SCALE = np.linspace(0.5, 1.5, 16, dtype=np.float32)[:, None, None]


@jax.custom_jvp
def _steep(x):
  return x


_steep.defjvps(lambda tangent, _, x: tangent * _SCALE * x)


def _pool(x, start, reducer):
  return lax.reduce_window(x, start, reducer, (1, 1, 3, 2), (1, 1, 2, 1), "SAME")


# Each takes and gives 16 channels. The batch and the height are 16 too, to hide no wrong axis.
_STEPS = dict(
  norm=lambda x: (x - x.mean((0, 2, 3), keepdims=True)) * _SCALE,
  layer_norm=lambda x: jax.nn.standardize(x, 1),
  gate=lambda x: x * jax.nn.sigmoid(x.max((2, 3)))[:, :, None, None],
  rows=lambda x: x + x.sum(0).sum(2)[:, :, None],
  residual=lambda x: x + jax.nn.relu(x),
  rule=_steep,
  call=jax.jit(lambda x: jnp.where(x > 0, x, 0.1 * x)),
  max_pool=lambda x: _pool(x, -np.inf, lax.max),
  sum_pool=lambda x: _pool(x, 0.0, lax.add) / 6,
  pad=lambda x: jnp.pad(x, [(0, 0), (2, 0), (1, 0), (0, 3)])[:, :16, ::2],
  split=lambda x: jnp.concatenate(jnp.split(x, [5], 1)[::-1], 1),
  join=lambda x: jnp.concatenate([x, jnp.ones(x.shape)], 3),
  flip=lambda x: x[::-1, :, :, ::-1] + x[:, ::-1],
  shuffle=lambda x: x.reshape(16, 4, 4, *x.shape[2:]).swapaxes(1, 2).reshape(x.shape),
  reshape=lambda x: jnp.sin(x.reshape(4, 4, 16, -1)[None]).reshape(x.shape),
  transpose=lambda x: (x.transpose(0, 2, 3, 1) @ np.eye(16)[::-1]).transpose(0, 3, 1, 2),
  swap=lambda x: x.swapaxes(0, 1) + x.swapaxes(2, 3).swapaxes(3, 2),
  unknown=lambda x: jnp.cumsum(x, 2) / 8,
  loop=lambda x: lax.fori_loop(0, 2, lambda _, x: jnp.tanh(x) * _SCALE, x),
)


def _assert_close(actual, expected):
  for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
    np.testing.assert_allclose(a, e, atol=1e-4 * abs(e).max(), strict=True)


def is_move(eqn):
  return eqn.primitive.name == "transpose" and eqn.params["permutation"] == (0, 2, 3, 1)


class ChannelsTest(parameterized.TestCase):
  @parameterized.parameters(range(4))
  def test_random_steps_between_layers(self, part):
    rng = np.random.default_rng(part)
    names = rng.permutation([*_STEPS][part::4])

    def model(x, w):
      results = []
      for name in names:
        results.append(_STEPS[name](lax.conv(x, w, (1, 1), "SAME")))
      return sum((lax.conv(y, w, (1, 1), "SAME") ** 2).mean() for y in results), results

    x, w = (np.float32(rng.normal(size=shape)) for shape in ((16, 16, 16, 3), (16, 16, 1, 1)))
    expected = jax.jit(jax.value_and_grad(model, (0, 1), has_aux=True))(x, w)
    moved = [e for e in jax.make_jaxpr(im2jax.rewrite(model))(x, w).eqns if is_move(e)]
    self.assertGreaterEqual(len(moved), 2 * len(names))  # The pass has run, after each layer.
    for fn in (
      jax.value_and_grad(im2jax.rewrite(model), (0, 1), has_aux=True),
      im2jax.rewrite(jax.value_and_grad(jax.jit(model), (0, 1), has_aux=True)),
    ):
      _assert_close(jax.jit(fn)(x, w), expected)

  @parameterized.parameters(1, 2)
  def test_a_resnet_transposes_no_image_after_its_first(self, batch):
    network = networks.resnet18.in_pytorch_layout()
    images = jax.ShapeDtypeStruct((batch, 3, 160, 192), np.float32)
    fn = jax.jit(im2jax.rewrite(network.apply))
    text = fn.lower(jax.eval_shape(network.init), images).compile().as_text()
    shapes = re.findall(r"f32\[([\d,]+)\]\S* transpose\(", text)
    self.assertLen([s for s in shapes if re.search(r"\b(160,192|80,96|40,48|20,24|10,12)\b", s)], 1)

  def test_an_eager_run_frees_its_activations(self):
    x, w, live = jnp.ones((1, 16, 5, 7)), jnp.ones((16, 16, 1, 1)), []

    def model(x, depth):
      for _ in range(depth):
        x = jnp.tanh(lax.conv(x, w, (1, 1), "SAME"))
      jax.debug.callback(lambda _: live.append(len(jax.live_arrays())), x)
      return x

    for depth in (2, 20):
      jax.block_until_ready(im2jax.rewrite(model)(x, depth))
      jax.effects_barrier()
    self.assertLessEqual(live[1], live[0] + 2)

  def test_a_call_is_moved_once_so_that_it_compiles_once(self):
    layer = jax.jit(lambda x, w: jax.nn.relu(lax.conv(x, w, (1, 1), "SAME")))
    fn = im2jax.rewrite(lambda x, w: layer(layer(x, w), w[:, :, :1]))
    x, w = jnp.ones((2, 16, 5, 4)), jnp.ones((16, 16, 3, 3))
    first = fn(x, w)
    again = jax.make_jaxpr(fn)(x, w), jax.make_jaxpr(lambda *v: fn(*v))(x, w)
    bodies = [[id(e.params["jaxpr"]) for e in p.eqns if "jaxpr" in e.params] for p in again]
    self.assertLen(bodies[0], 2)
    self.assertEqual(*bodies)
    _assert_close(first, layer(layer(x, w), w[:, :, :1]))


if __name__ == "__main__":
  absltest.main()
