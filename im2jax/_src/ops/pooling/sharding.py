"""Runs a pool on each device's shards, with the schedules of a single device."""

from collections.abc import Mapping
import dataclasses
import functools

import jax
from jax import lax

from im2jax._src.jax_compat.lax_pooling import identity_of
from im2jax._src.ops.pooling import schedules
from im2jax._src.ops.pooling.planning import CATALOG
from im2jax._src.ops.pooling.problem import Problem
from im2jax._src.options import Strategy
from im2jax._src.planning import planner
from im2jax._src.windows import gathers, halos
from im2jax._src.windows.dtypes import accumulator_of
from im2jax._src.windows.geometry import Axis, Windows
from im2jax._src.windows.halos import Cut, Shards
from im2jax._src.windows.labels import Labels


def labels_of(problem: Problem, strategy: Strategy) -> Labels:
  run = functools.partial(_run, problem, strategy)
  return Labels.one_to_one(problem.windows.input_shape, len(problem.dtypes) + 1, run)


def pool(problem: Problem, strategy: Strategy, *operands: jax.Array) -> jax.Array:
  """Plans and runs a pool on the arrays as given, with no halo exchange."""
  return schedules.run(problem, planner.choose(CATALOG, problem, strategy).schedule, *operands)


def _run(
  problem: Problem, strategy: Strategy, shards: Mapping[str, Shards], *operands: jax.Array
) -> jax.Array:
  (*sources, x), axes, scatters = operands, problem.windows.axes, problem.operation == "scatter"
  cuts = {int(i): Cut.of_outputs(axes[int(i)], cut) for i, cut in shards.items()}
  if sources and problem.ignores_padding:
    cuts = {i: cut.with_padding_apart() for i, cut in cuts.items()}
  x = halos.fetch(x, cuts, identity_of(problem.reducer, x.dtype))
  if scatters:
    sources = [sources[0].astype(accumulator_of(problem.dtypes[0]))]  # Halos are added to it.
    for i, cut in cuts.items():
      sources = [cut.shards.fill_beyond(sources[0], i, axes[i].output)]
  else:
    sources = [halos.fetch(source, cuts) for source in sources]

  def run(own: Mapping[int, Axis]) -> jax.Array:
    windows = Windows(tuple(own.get(i, axis) for i, axis in enumerate(axes)))
    dtypes = tuple(v.dtype for v in (*sources, x))
    part = dataclasses.replace(problem, windows=windows, dtypes=dtypes)
    blocks = zip((*sources, x), part.operand_shapes, strict=True)
    y = pool(part, strategy, *(lax.slice(v, [0] * v.ndim, shape) for v, shape in blocks))
    sides = [Axis(n, 1, high=full - n) for n, full in zip(y.shape, x.shape, strict=True)]
    return gathers.pad(y, sides, 0) if scatters else y

  y = halos.with_own_axes(cuts, run)
  return halos.add_back(y, cuts).astype(problem.dtypes[0]) if scatters else y
