"""MobileNetV2 as Equinox's users write it: its `Conv2d` on one image, under `vmap`."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax

from benchmarks import networks


class _Operations(networks.Operations):
  def convolve(self, x: Any, kernel: Any, stride: int, side: int, groups: int) -> Any:
    sizes = (len(x), len(kernel), kernel.shape[2:], stride, side)
    layer = eqx.filter_eval_shape(
      eqx.nn.Conv2d, *sizes, groups=groups, use_bias=False, key=jax.random.key(0)
    )
    return eqx.tree_at(lambda layer: layer.weight, layer, kernel)(x)


class _Network(networks.Network):
  def apply(self, params: Mapping[str, jax.Array], images: jax.Array) -> jax.Array:
    operations = _Operations(lambda name, shape: params[name], channels_first=True)
    return jax.vmap(lambda image: self.forward(operations, image))(images)


mobilenet_v2 = _Network("mobilenet_v2_equinox", networks.mobilenet_v2.forward, channels_first=True)
