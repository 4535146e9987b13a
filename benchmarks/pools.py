"""The pools that the benchmark measures."""

from collections.abc import Iterator
import dataclasses
import itertools

import jax
from jax import lax
import numpy as np

from benchmarks.cases import Case


@dataclasses.dataclass(frozen=True)
class Pool:
  """`shape` is `(batch, *spatial, channels)`, whatever the layout."""

  shape: tuple[int, ...]
  window: int
  stride: int
  channels_first: bool
  is_max: bool
  gradient: bool

  @property
  def kind(self) -> str:
    return f"{'max' if self.is_max else 'average'}{' gradient' * self.gradient}"

  @property
  def name(self) -> str:
    sizes = "x".join(map(str, self.shape))
    return f"{self.kind} {sizes} k{self.window} s{self.stride}{' first' * self.channels_first}"

  @property
  def padding(self) -> int:
    return (self.window - 1) // 2


_GEOMETRIES = (
  ((4, 128, 128, 32), 2, 2),
  ((4, 112, 112, 64), 3, 2),
  ((4, 28, 28, 192), 3, 1),
  ((4, 20, 20, 256), 5, 1),
  ((1, 96, 96, 16), 15, 1),
  ((4, 4096, 64), 3, 2),
  ((2, 32, 32, 32, 16), 2, 2),
)


def pools() -> Iterator[Pool]:
  for is_max, gradient, geometry, first in itertools.product(
    (True, False), (False, True), _GEOMETRIES, (False, True)
  ):
    yield Pool(*geometry, first, is_max, gradient)


def pool_case(pool: Pool) -> Case:
  """A gradient is the pullback of the result, so it includes the forward pass."""
  rank = len(pool.shape) - 2

  def per_axis(value: object, other: object) -> tuple:
    return (
      (other, other, *[value] * rank) if pool.channels_first else (other, *[value] * rank, other)
    )

  sliding = (
    per_axis(pool.window, 1),
    per_axis(pool.stride, 1),
    per_axis((pool.padding,) * 2, (0, 0)),
  )

  def forward(x: jax.Array) -> jax.Array:
    if pool.is_max:
      return lax.reduce_window(x, -np.inf, lax.max, *sliding)
    return lax.reduce_window(x, 0.0, lax.add, *sliding) / pool.window**rank

  def gradient(x: jax.Array) -> jax.Array:
    y, pullback = jax.vjp(forward, x)
    return pullback(y)[0]

  x = np.maximum(np.random.default_rng(0).normal(size=pool.shape), 0).astype(np.float32)
  x = np.moveaxis(x, -1, 1).copy() if pool.channels_first else x
  return Case(pool.name, pool.kind, gradient if pool.gradient else forward, (x,), 1e-5)
