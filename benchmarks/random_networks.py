"""Seeded random whole networks, in which XLA fuses each layer with its neighbours."""

from collections.abc import Callable, Iterator
import dataclasses
import math
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from benchmarks.cases import Case

_SIZES = {1: (500, 2048, 16000), 2: (16, 28, 32, 64, 96, 128), 3: (12, 16, 32)}
_MULTIPLY_ADDS = (2e7, 8e8)


@dataclasses.dataclass
class RandomNetwork:
  """A stem, and two to four blocks: plain, residual or separable, each perhaps with a pool."""

  seed: tuple[int, ...]

  def __post_init__(self) -> None:
    pick = _picker(*self.seed, 0)
    self.rank, self.is_first = pick(1, 2, 2, 2, 2, 3), pick(False, False, True)
    self.dtype, self.trains = pick("float32", "float32", "bfloat16"), pick(False, False, True)
    self.loops, self.multiply_adds = pick(False, False, False, True), 0
    batch, channels, space = (
      pick(1, 1, 4, 8, 32),
      pick(1, 3, 3, 4),
      [pick(*_SIZES[self.rank])] * self.rank,
    )
    self.shape = (batch, channels, *space) if self.is_first else (batch, *space, channels)

  def forward(self, weights: Callable[[tuple[int, ...]], Any], x: Any) -> jax.Array:
    pick, letters = _picker(*self.seed, 1), "DHW"[-self.rank :]
    image, kernel = (
      (f"NC{letters}", f"OI{letters}") if self.is_first else (f"N{letters}C", f"{letters}IO")
    )
    channel, space = image.index("C"), [image.index(letter) for letter in letters]
    activation = pick(jax.nn.relu, jax.nn.relu, jax.nn.gelu, jax.nn.silu)
    # The network that people write first: each layer has an activation and a pool, and no norm.
    is_plain = pick(False, False, True)
    statistics = None if is_plain else pick(None, (channel,), (*space,), (0, *space))
    reducers = (lax.max, lax.max, lax.add, *[None] * (not is_plain))

    def layer(x: Any, features: int, window: int, stride: int = 1, groups: int = 1) -> Any:
      sizes = dict(O=features, I=x.shape[channel] // groups) | dict.fromkeys(letters, window)
      w, strides = weights(tuple(sizes[letter] for letter in kernel)), [stride] * self.rank
      y = lax.conv_general_dilated(
        x, w, strides, "SAME", None, None, (image, kernel, image), groups
      )
      self.multiply_adds += y.size * w.size // features
      if statistics:
        y = jax.nn.standardize(y.astype(np.float32), statistics).astype(y.dtype)
      return activation(y + lax.broadcast_in_dim(weights((features,)), y.shape, [channel]))

    x = layer(
      x, width := pick(8, 16, 32, 32, 64), *pick((3, 1), (3, 1), (3, 2), (5, 1), (7, 2), (4, 4))
    )
    for _ in range(pick(2, 3, 4)):
      if (reducer := pick(*reducers)) and x.shape[space[0]] > 3:
        window = pick(2, 2, 3)
        shapes = ([n if axis in space else 1 for axis in range(x.ndim)] for n in (window, 2))
        start = np.array(-np.inf if reducer is lax.max else 0, x.dtype)
        x = lax.reduce_window(x, start, reducer, *shapes, "SAME" if window == 3 else "VALID")
      match "plain" if is_plain else pick("plain", "residual", "separable"):
        case "plain":
          x = layer(x, width := min(256, width * pick(1, 2)), pick(3, 3, 3, 5), pick(1, 1, 2))
        case "residual":
          x = x + layer(layer(x, width, 3), width, 3)
        case "separable":
          wide = layer(x, width * pick(1, 4), 1)
          x = x + layer(
            layer(wide, wide.shape[channel], pick(3, 7), 1, wide.shape[channel]), width, 1
          )
    return x.mean(space) if pick(True, False) else x

  @property
  def name(self) -> str:
    flags = dict(
      first=self.is_first, bfloat16=self.dtype == "bfloat16", train=self.trains, scan=self.loops
    )
    return " ".join(
      [f"#{self.seed[1]}", "x".join(map(str, self.shape)), *(n for n in flags if flags[n])]
    )

  def case(self) -> Case:
    rng, params = np.random.default_rng(0), []

    def drawn(shape: tuple[int, ...]) -> np.ndarray:
      inputs = math.prod(shape[1:] if self.is_first else shape[:-1]) if len(shape) > 1 else 100
      params.append(rng.normal(0, inputs**-0.5, shape).astype(jnp.dtype(self.dtype)))
      return params[-1]

    def apply(params: list[jax.Array], x: jax.Array) -> jax.Array:
      unused = iter(params)
      return self.forward(lambda _: next(unused), x).astype(np.float32)

    def gradient(params: list[jax.Array], x: jax.Array) -> jax.Array:
      """As one vector: a small gradient alone is mostly rounding."""
      gradients = jax.grad(lambda params: jnp.mean(apply(params, x) ** 2))(params)
      return jnp.concatenate([g.ravel() for g in gradients])

    x = rng.normal(size=(2,) * self.loops + self.shape).astype(jnp.dtype(self.dtype))
    jax.eval_shape(lambda: self.forward(drawn, jnp.zeros(self.shape, self.dtype)))
    step = gradient if self.trains else apply
    fn = (lambda params, xs: lax.map(lambda x: step(params, x), xs)) if self.loops else step
    tolerance = {"float32": (1e-4, 2e-2), "bfloat16": (5e-2, 0.3)}[self.dtype][self.trains]
    return Case(self.name, "trained" if self.trains else "served", fn, (params, x), tolerance)


def networks(count: int, seed: int) -> Iterator[RandomNetwork]:
  """Those that are large enough to time, and small enough for lax to finish."""
  for index in range(100 * count):
    network = RandomNetwork((seed, index))
    jax.eval_shape(
      lambda n=network: n.forward(lambda s: jnp.zeros(s, n.dtype), jnp.zeros(n.shape, n.dtype))
    )
    if _MULTIPLY_ADDS[0] < network.multiply_adds * (1 + 2 * network.trains) < _MULTIPLY_ADDS[1]:
      count -= 1
      yield network
    if not count:
      return


def _picker(*seed: int) -> Callable[..., Any]:
  rng = np.random.default_rng(seed)
  return lambda *choices: choices[rng.integers(len(choices))]
