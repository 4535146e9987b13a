"""Seeded sharded programs, and what their compiled forms send."""

import dataclasses
import functools
import math
import re

import chex
import jax
from jax import lax
import jax.numpy as jnp
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
import numpy as np

import im2jax
from tests.support.meshes import COLLECTIVE, collectives, make_mesh, place

MODES = ("wrap", "reflect", "symmetric", "edge")


@dataclasses.dataclass(frozen=True)
class Program:
  """`ours` and `theirs` take operands of `shapes`, sharded as `specs` on a mesh of `mesh`."""

  ours: object
  theirs: object
  shapes: tuple
  specs: tuple
  mesh: dict
  about: str = ""

  def operands(self):
    rng = np.random.default_rng(0)
    return [rng.integers(-4, 5, shape).astype(np.float32) for shape in self.shapes]


def with_gradients(fn):
  def both(*operands):
    y, pullback = jax.vjp(fn, *operands)
    return y, *pullback(y)

  return both


def sent(compiled):
  """How many elements a device receives."""
  return sum(size for _, size in collectives(compiled))


def kinds(compiled):
  return {kind for kind, _ in collectives(compiled)}


def compile_on_mesh(program, fn, axis_type=AxisType.Auto):
  with jax.set_mesh(mesh := make_mesh(axis_type, **program.mesh)):
    operands = place(mesh, program.operands(), program.specs)
    return jax.jit(fn).lower(*operands).compile(), operands


def assert_right(program, axis_type=AxisType.Auto, transform=with_gradients):
  """Against lax on one device. Returns our compiled program."""
  compiled, operands = compile_on_mesh(program, transform(program.ours), axis_type)
  expected = jax.jit(transform(program.theirs))(*program.operands())
  chex.assert_trees_all_equal(jax.device_get(compiled(*operands)), expected)
  loops = re.findall(r"body=(%[\w.]+)", compiled.as_text())
  for computation in compiled.as_text().split("\n\n"):
    assert computation.split()[:1] not in [[name] for name in loops] or not COLLECTIVE.search(
      computation
    )
  return compiled


def assert_sends_little(program, axis_type=AxisType.Auto):
  """Sharded as lax's, with at most twice its traffic."""
  ours = assert_right(program, axis_type)
  theirs, _ = compile_on_mesh(program, with_gradients(program.theirs), axis_type)
  # Where the devices do not divide the result, lax may gather the input and repeat all the work.
  is_replicated = theirs.output_shardings[0].is_fully_replicated and kinds(theirs) == {"all-gather"}
  about = (program.about, collectives(ours), collectives(theirs))
  assert is_replicated or sent(ours) <= 2 * sent(theirs), about
  ndim = theirs.out_info[0].ndim
  actual, expected = ours.output_shardings[0], theirs.output_shardings[0]
  assert actual.is_equivalent_to(expected, ndim), (program.about, actual, expected)


def convolution(shape, window, spec, mesh=None, features=4, groups=1, w_spec=(), **keywords):
  rank = len(shape) - 2
  keywords = {"window_strides": (1,) * rank, "padding": "SAME", **keywords}
  image, kernel = f"N{'DHW'[-rank:]}C", f"{'DHW'[-rank:]}IO"
  fn = functools.partial(
    lax.conv_general_dilated,
    dimension_numbers=(image, kernel, image),
    feature_group_count=groups,
    **keywords,
  )
  shapes = (shape, (*window, shape[-1] // groups, features))
  ours = im2jax.rewrite(fn, strategy="im2col")
  about = f"{shapes} {spec} {mesh} {groups} {keywords}"
  return Program(ours, fn, shapes, (P(*spec), P(*w_spec)), mesh or dict(a=4), about)


def pool(shape, window, strides, padding, spec, mesh=None, reducer=lax.max):
  def fn(x):
    return lax.reduce_window(
      x, -np.inf if reducer is lax.max else 0.0, reducer, window, strides, padding
    )

  about = f"{shape} {window} {strides} {padding} {spec} {mesh} {reducer}"
  return Program(
    im2jax.rewrite(fn, strategy="im2col"), fn, (shape,), (P(*spec),), mesh or dict(a=4), about
  )


def bounded(shape, window, modes, spec, mesh=None, strides=1, padding=None):
  """A direct call with a `pad_mode`, beside lax's convolution of what `jnp.pad` gives."""
  sides = padding or [((size - 1) // 2, size // 2) for size in window]
  plain = convolution(
    shape, window, spec, mesh, padding="VALID", window_strides=(strides,) * len(window)
  )

  def theirs(x, w):
    for i, (pair, mode) in enumerate(zip(sides, modes, strict=True), 1):
      x = jnp.pad(x, [pair if i == j else (0, 0) for j in range(x.ndim)], mode)
    return plain.theirs(x, w)

  ours = functools.partial(im2jax.conv, strides=strides, padding=sides, pad_mode=modes)
  return dataclasses.replace(
    plain, ours=ours, theirs=theirs, about=f"{plain.about} {modes} {sides}"
  )


def random_program(seed):
  rng = np.random.default_rng(seed)

  def pick(*choices):
    return choices[rng.integers(len(choices))]

  rank, mesh = pick(1, 2, 2, 3), pick(dict(a=4), dict(a=2, b=2), dict(a=2, b=2))
  spec = [None] * (rank + 2)
  for name in rng.permutation([*mesh]):
    at = pick(*range(1, rank + 1), *range(1, rank + 1), 0, rank + 1)
    spec[at] = (*(spec[at] or ()), str(name))
  shape = (4, *(4 * pick(1, 2, 3, 6) for _ in range(rank)), 4)
  window = tuple(pick(1, 2, 3, 3, 4, 7 if rank < 3 else 2) for _ in range(rank))
  strides = tuple(pick(1, 1, 2, 3) for _ in range(rank))
  padding = [(pick(0, n // 2, n - 1), pick(n // 2, n - 1, n + 1)) for n in window]
  kind = pick("convolution", "convolution", "transposed", "pool", "bounded")
  if kind == "pool":
    steps = (1, *window, 1), (1, *strides, 1), [(0, 0), *padding, (0, 0)]
    program = pool(shape, *steps, spec, mesh, pick(lax.max, lax.add))
  elif kind == "bounded":
    modes = tuple(pick("constant", *MODES) for _ in range(rank))
    program = bounded(shape, window, modes, spec, mesh, pick(1, 1, 2), padding)
  else:
    steps = dict(window_strides=strides, rhs_dilation=(pick(1, 1, 2),) * rank, padding=padding)
    if kind == "transposed":
      steps |= dict(lhs_dilation=(pick(2, 3),) * rank, window_strides=(pick(1, 1, 2),) * rank)
    program = convolution(shape, window, spec, mesh, pick(4, 8), pick(1, 1, 2, 4), **steps)
  result = jax.eval_shape(program.theirs, *program.operands())
  return program if math.prod(result.shape) else random_program(seed + 10**6)
