"""Places arrays on the virtual devices, and finds what they send each other."""

import math
import re
import unittest

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

COLLECTIVE = re.compile(
  r"= (.*) (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)
BATCH = P("data")
DATA_PARALLEL = (BATCH, P())


def devices(count):
  """Skips the test if there are fewer, as on a single GPU."""
  if jax.device_count() < count:
    raise unittest.SkipTest(f"It needs {count} devices.")
  return jax.devices()[:count]


def make_mesh(axis_type, **sizes):
  sizes = sizes or dict(data=4)
  devices(math.prod(sizes.values()))
  return jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types=(axis_type,) * len(sizes))


def place(mesh, operands, specs=DATA_PARALLEL):
  return [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(operands, specs, strict=True)]


def collectives(compiled):
  """The kind of each collective and the number of elements in its result."""
  return [
    (kind, sum(math.prod(map(int, re.findall(r"\d+", s))) for s in re.findall(r"\[.*?\]", types)))
    for types, kind in COLLECTIVE.findall(compiled.as_text())
  ]
