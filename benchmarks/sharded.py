"""Layers whose first spatial axis is sharded over all the devices."""

from collections.abc import Iterator
import dataclasses

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from benchmarks import cases
from benchmarks.layers import Layer

_LAYERS = (
  Layer("depthwise_3x3", "depthwise", (1, 400, 360, 24), 24, (3, 3), groups=24),
  Layer("depthwise_1d", "depthwise", (2, 12288, 96), 96, (5,), groups=96),
  Layer("one_channel_3d", "one channel", (1, 64, 64, 64, 1), 1, (3, 3, 3)),
  Layer("dense_12", "dense", (2, 320, 320, 12), 12, (3, 3)),
  Layer("dense_64", "dense", (2, 96, 96, 64), 64, (3, 3)),
)


def layers() -> Iterator[Layer]:
  for layer in _LAYERS:
    yield layer
    yield dataclasses.replace(layer, name=f"{layer.name}_train", mode="train")


def case_of(layer: Layer) -> cases.Case:
  case = cases.layer_case(layer)
  mesh = jax.make_mesh((jax.device_count(),), ("rows",), (AxisType.Auto,))
  shardings = tuple(NamedSharding(mesh, s) for s in (PartitionSpec(None, "rows"), PartitionSpec()))
  return dataclasses.replace(case, args=jax.device_put(case.args, shardings))
