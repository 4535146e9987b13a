"""A small separable network in Flax, quantized to int8 by qwix."""

from flax import linen
import jax
import numpy as np
import qwix

from benchmarks.cases import Case


class _Separable(linen.Module):
  @linen.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    x = linen.relu(linen.Conv(32, (3, 3), strides=2)(x))
    for features, stride in ((64, 1), (128, 2), (128, 1), (256, 2)):
      width = x.shape[-1]
      x = linen.relu(linen.Conv(width, (3, 3), strides=stride, feature_group_count=width)(x))
      x = linen.relu(linen.Conv(features, (1, 1))(x))
    return x.mean((1, 2))


def case() -> Case:
  rule = qwix.QuantizationRule(weight_qtype="int8", act_qtype="int8")
  model = qwix.quantize_model(_Separable(), qwix.PtqProvider([rule]))
  images = np.random.default_rng(0).normal(size=(4, 128, 128, 3)).astype(np.float32)
  params = jax.jit(model.init)(jax.random.key(0), images)
  # An activation that rounds to the next int8 differs by a part in 127.
  return Case("qwix_int8", "network", model.apply, (params, images), 1e-2)
