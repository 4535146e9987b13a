"""Seeded random networks on whole numbers, for `tiled` and `stream`."""

import dataclasses
import functools

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

import im2jax

_MAX_SIZE = 4


@dataclasses.dataclass
class Program:
  """`apply(weights, x)` takes any length along `axis`. Values stay small, so sums are exact."""

  seed: int
  is_streamed: bool = False

  def __post_init__(self):
    rng = np.random.default_rng(self.seed)
    self.rank, self.is_last = int(rng.choice([1, 1, 2, 2, 3])), bool(rng.integers(2))
    self.space = [*range(2 - self.is_last, 2 - self.is_last + self.rank)]
    self.axis, self.channel = int(rng.choice(self.space)), self.rank + 1 if self.is_last else 1
    self.weights = np.float32(rng.integers(-2, 3, 400))
    kinds = LOCAL if self.is_streamed else (*LOCAL, *GLOBAL)
    self.layers = [convolution, *(kinds[i] for i in rng.integers(len(kinds), size=4))]
    rng.shuffle(self.layers)

  def input(self, length):
    shape = [
      length if i == self.axis else 2 if i in (0, self.channel) else _MAX_SIZE
      for i in range(self.rank + 2)
    ]
    return np.float32(np.random.default_rng(length).integers(-3, 4, shape))

  def apply(self, weights, x):
    draw = Draw(self, weights, np.random.default_rng([self.seed, 1]))
    for layer in self.layers:
      # Halves keep the derivative of a clip away from its ties.
      x = jnp.clip(layer(draw, x), -20.5, 20.5)
    return x

  def __str__(self):
    return f"{self.seed}: {[layer.__name__ for layer in self.layers]}, axis {self.axis}"


@dataclasses.dataclass
class Draw:
  program: Program
  weights: jax.Array
  rng: np.random.Generator

  def __getattr__(self, name):
    return getattr(self.program, name)

  def pick(self, *choices):
    return choices[self.rng.integers(len(choices))]

  def array(self, *shape):
    return self.weights[self.rng.integers(400, size=shape)]

  def on_axis(self, value, other, axes=None):
    return [value if i == self.axis else other for i in axes or range(self.rank + 2)]

  def vector(self, values, axis):
    return jnp.expand_dims(values, [i for i in range(self.rank + 2) if i != axis])

  def conv(self, x, window, stride=1, sides=None, holes=1, dilation=1, groups=1):
    letters = "DHW"[: self.rank]
    image = f"N{letters}C" if self.is_last else f"NC{letters}"
    across = self.pick(1, 3)
    kernel = self.array(
      *self.on_axis(window, across, self.space), x.shape[self.channel] // groups, 2
    )
    extent = (window - 1) * dilation
    padding = self.on_axis(
      sides or (extent // 2, extent - extent // 2), (across // 2,) * 2, self.space
    )
    steps = (self.on_axis(n, 1, self.space) for n in (stride, holes, dilation))
    return lax.conv_general_dilated(
      x, kernel, next(steps), padding, *steps, (image, f"{letters}IO", image), groups
    )


def convolution(d, x):
  sides = d.pick(None, (d.pick(0, 1, 4), d.pick(1, 2, 5)), (-1, 5))
  window, dilation = d.pick((1, 1), (2, 1), (3, 1), (4, 1), (2, 3), (3, 5))
  if sides and sum(sides) < (window - 1) * dilation:
    sides = None
  return d.conv(x, window, d.pick(1, 1, 2, 3), sides, 1, dilation, d.pick(1, 2))


def transposed(d, x):
  return d.conv(x, d.pick(1, 2, 4), d.pick(1, 1, 2), (d.pick(1, 3), 3), d.pick(2, 3))


def direct(d, x):
  layout = f"N{'DHW'[: d.rank]}C" if d.is_last else f"NC{'DHW'[: d.rank]}"
  kernel, mode = d.array(*[3] * d.rank, 2, 2), d.pick("edge", "reflect", "symmetric")
  return im2jax.conv(
    x, kernel, padding=1, layout=layout, kernel_layout=f"{'DHW'[: d.rank]}IO", pad_mode=mode
  )


def pool(d, x):
  start, reducer = d.pick((-np.inf, lax.max), (np.inf, lax.min), (0.0, lax.add))
  window, stride, sides = d.pick((2, 2, (0, 1)), (3, 1, (1, 1)), (3, 2, (1, 1)), (2, 1, (1, 0)))
  return lax.reduce_window(
    x, start, reducer, d.on_axis(window, 1), d.on_axis(stride, 1), d.on_axis(sides, (0, 0))
  )


def average(d, x):
  def total(x):
    return lax.reduce_window(
      x, 0.0, lax.add, d.on_axis(2, 1), d.on_axis(1, 1), d.on_axis((1, 1), (0, 0))
    )

  return 2 * total(x) / total(jnp.ones_like(x))


def median(d, x):
  mode, origin = d.pick("reflect", "nearest", "constant", "mirror"), d.pick(-1, 0, 1)
  name = d.pick("median_filter", "maximum_filter")
  return getattr(im2jax.ndimage, name)(x, 3, mode=mode, cval=2, origin=origin, axes=[d.axis])


def activation(d, x):
  inner = d.pick(jax.nn.relu, jax.checkpoint(jnp.square), jax.jit(jnp.abs), jax.nn.relu6)
  return inner(x + d.vector(d.array(2), d.channel))


def dense(d, x):
  x = jnp.moveaxis(x, d.channel, -1)
  y = d.pick(lambda w: x @ w, lambda w: (x.reshape(-1, 2) @ w).reshape(x.shape))(d.array(2, 2))
  return jnp.moveaxis(y - y.max(-1, keepdims=True) + x.sum(-1, keepdims=True), -1, d.channel)


def gate(d, x):
  first, second = jnp.split(x, 2, d.channel)
  return jnp.concatenate(
    [
      first * jnp.sign(second),
      d.conv(first, 3)[tuple(slice(1) if i == d.channel else slice(None) for i in range(x.ndim))],
    ],
    d.channel,
  )


def unet(d, x):
  y = d.conv(d.conv(x, 3, 2, (1, 1)), 3)
  y = d.pick(lambda: jnp.repeat(y, 2, d.axis), lambda: d.conv(y, 2, 1, (1, 1), 2))()
  return x + lax.slice_in_dim(y, 0, x.shape[d.axis], axis=d.axis)


def shuffle(d, x):
  y = jnp.moveaxis(jnp.concatenate([x, -2 * x], d.channel), (d.axis, d.channel), (-2, -1))
  y = y.reshape(*y.shape[:-2], -1, 2)
  return jnp.moveaxis(y, (-2, -1), (d.axis, d.channel))


def unshuffle(d, x):
  x = jnp.pad(x, d.on_axis((0, x.shape[d.axis] % 2), (0, 0)))
  return x.reshape(*x.shape[: d.axis], -1, 2, *x.shape[d.axis + 1 :]).sum(d.axis + 1)


def pad(d, x):
  sides, mode = (d.pick(0, 1, 3), d.pick(0, 2)), d.pick("constant", "edge", "reflect", "symmetric")
  value = dict(constant_values=d.pick(0, 3)) if mode == "constant" else {}
  return jnp.pad(x, d.on_axis(sides, (0, 0)), mode, **value)


def crop(d, x):
  x = d.conv(x, 2, sides=(2, 2))
  return x[
    tuple(d.on_axis(slice(d.pick(0, 1), d.pick(None, -1, -2), d.pick(1, 1, 2)), slice(None)))
  ]


def resize(d, x):
  shape = [n * (2 if i == d.axis else 1) for i, n in enumerate(x.shape)]
  # JAX's own linear resize spreads a NaN over the whole axis.
  function, method = d.pick(
    (jax.image.resize, "nearest"), (im2jax.resize, "nearest"), (im2jax.resize, "linear")
  )
  return function(4 * x, shape, method)


def cumulative(d, x):
  return d.pick(jnp.cumsum, lax.cummax)(x, axis=d.axis)


def recurrence(d, x):
  weight = d.array()

  def step(carry, row):
    carry = jnp.clip(weight * carry + row, -4.5, 4.5)
    return carry, carry - row

  rows = jnp.moveaxis(x, d.axis, 0)
  return jnp.moveaxis(lax.scan(step, jnp.ones(rows.shape[1:]), rows)[1], 0, d.axis)


def positions(d, x):
  return x + d.vector(jnp.arange(x.shape[d.axis]) % 3, d.axis) * d.vector(d.array(2), d.channel)


def layers(d, x):
  def layer(x, scale):
    return jnp.clip(x + scale * d.conv(x, 3), -6.5, 6.5), None

  return lax.scan(layer, x, d.array(2))[0]


def statistic(d, x):
  axes = d.pick(d.axis, d.space, (d.axis, d.channel))
  return x - jnp.clip(d.pick(jnp.sum, jnp.max, jnp.min)(x, axes, keepdims=True), -7.5, 7.5)


def gram(d, x):
  rows = jnp.moveaxis(x, d.channel, -1).reshape(x.shape[0], -1, 2)
  sums = jnp.clip(jnp.einsum("npc,npf->ncf", rows, rows), -2.5, 2.5).sum((0, 1))
  return x + d.vector(sums, d.channel)


def table(d, x):
  return x + d.vector(np.float32(np.arange(x.shape[d.axis]) ** 2 % 5), d.axis)


def mixing(d, x):
  choices = (
    jnp.flip,
    jnp.sort,
    functools.partial(jnp.roll, shift=1),
    functools.partial(lax.cumsum, reverse=True),
  )
  return d.pick(*choices)(x, axis=d.axis)


LOCAL = (
  *(convolution, convolution, transposed, direct, pool, average, median, activation, dense, gate),
  *(unet, shuffle, unshuffle, pad, crop, resize, cumulative, recurrence, positions, layers),
)
GLOBAL = (statistic, statistic, gram, table, mixing)


def runs_in_strips(fn, *args):
  """Whether `fn` loops, with every convolution inside a loop."""
  eqns = jax.make_jaxpr(fn)(*args).eqns
  while [eqn.primitive.name for eqn in eqns] == ["custom_jvp_call"]:
    eqns = eqns[0].params["call_jaxpr"].eqns
  names = [eqn.primitive.name for eqn in eqns]
  return "scan" in names and not any("conv" in name.replace("convert", "") for name in names)


def assert_tiled_matches(seed, length, strip, with_gradients=False):
  program = Program(seed)
  x, about = program.input(length), f"{program}, length {length}, strip {strip}"
  tiled = im2jax.tiled(program.apply, in_axes=(None, program.axis), strip=strip, max_bytes=2**30)
  whole = im2jax.rewrite(program.apply)
  spoiled = x.copy()
  spoiled.flat[seed % x.size] = np.nan

  def both(fn):
    def loss(weights, x):
      y = fn(weights, x)
      return (y * (np.arange(y.size) % 3 - 1).reshape(y.shape)).sum()

    if with_gradients:
      return jax.jit(jax.value_and_grad(loss, (0, 1)))(program.weights, x)
    compiled = jax.jit(fn)
    return [compiled(program.weights, v) for v in (x, spoiled)]

  # Ties share a gradient in thirds and the like, which rounds.
  for actual, expected in zip(*map(jax.tree.leaves, (both(tiled), both(whole))), strict=True):
    rounding = 1e-5 * abs(expected).max() if with_gradients else 0
    np.testing.assert_allclose(actual, expected, 0, rounding, err_msg=about, strict=True)
  return runs_in_strips(tiled, program.weights, x)


def assert_stream_matches(seed, lengths):
  program = Program(seed, is_streamed=True)
  make = functools.partial(im2jax.stream, program.apply, program.weights, axis=program.axis)
  stride = make(chunk=program.input(2**4 * 3**5))._plan.stride
  live = make(chunk=program.input(stride * (1 + seed % 3)))
  for length in lengths:
    x = program.input(length)
    x.flat[seed % x.size] = np.nan if length % 2 else 0
    cuts = np.sort(np.random.default_rng(length).integers(length + 1, size=3))
    actual = np.concatenate([*live(np.split(x, cuts, program.axis))], program.axis)
    expected = jax.jit(im2jax.rewrite(program.apply))(program.weights, x)
    np.testing.assert_array_equal(actual, expected, f"{program}, length {length}", strict=True)
