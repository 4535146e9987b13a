"""Runs a convolution on each device's shards, with the schedules of a single device."""

from collections.abc import Mapping, Sequence
import dataclasses
import functools
from typing import Any

import jax
from jax import lax

from im2jax._src import boundaries
from im2jax._src.conv import planning
from im2jax._src.conv.problem import Problem
from im2jax._src.options import Strategy
from im2jax._src.sharding import halos
from im2jax._src.sharding.halos import Cut, Shards
from im2jax._src.sharding.labels import Labels
from im2jax._src.windows.geometry import Axis, in_layout


def labels_of(problem: Problem, strategy: Strategy, modes: Sequence[str]) -> Labels:
  """Labels a convolution's axes for sharding.

  A spatial axis of the input is sharded like the result's. Where the window is longer than the
  result, as in a kernel gradient, it is sharded like the kernel's.
  """
  geometry = problem.geometry
  sizes = dict(n=geometry.batch, g=geometry.groups, c=geometry.channels, f=geometry.features)
  pixels, taps, outputs, whole = [], [], [], list[str]()
  for i, axis in enumerate(geometry.axes):
    taps.append((f"taps {i}",))
    outputs.append((f"outputs {i}",))
    sizes |= {f"taps {i}": axis.window, f"outputs {i}": axis.output}
    cut, kept = (taps, outputs) if axis.window > axis.output else (outputs, taps)
    pixels.append(cut[-1])
    whole += kept[-1]

  def grouped(label: str) -> tuple[str, ...]:
    return tuple(name for name in ("g", label) if sizes[name] != 1) or (label,)

  images = (grouped("n"), ("c",)) if geometry.groups_split_batch else (("n",), grouped("c"))
  arrays = (*images, *pixels), (grouped("f"), ("c",), *taps), (("n",), grouped("f"), *outputs)
  laid_out = [in_layout(*pair) for pair in zip(arrays, geometry.layout, strict=True)]
  whole += [label for label in "ncf" if sizes[label] == 1]
  return Labels(laid_out, sizes, whole, functools.partial(_run, problem, strategy, modes))


def convolve(
  problem: Problem, strategy: Strategy, modes: Sequence[str], x: jax.Array, w: jax.Array
) -> jax.Array:
  """Plans and runs a convolution, ignoring shards. `modes` is empty if all padding is zeros."""
  geometry = problem.geometry
  x, w = (operand.astype(problem.numerics.operand) for operand in (x, w))
  if modes:
    x, axes = boundaries.pad(x, geometry.layout.lhs_spec[2:], geometry.axes, modes)
    problem = problem.with_geometry(dataclasses.replace(geometry, axes=axes))
  return planning.choose(problem, strategy).schedule.run(problem, x, w)


def _run(
  problem: Problem,
  strategy: Strategy,
  modes: Sequence[str],
  shards: Mapping[str, Shards],
  x: jax.Array,
  w: jax.Array,
) -> jax.Array:
  geometry, numerics = problem.geometry, problem.numerics
  (lhs, rhs, _), modes = geometry.layout, [*modes] or ["constant"] * len(geometry.axes)
  x, w = (operand.astype(numerics.operand) for operand in (x, w))
  counts = dict(n="batch", g="groups", c="channels", f="features")
  local: dict[str, Any] = {
    name: shards[label].block(getattr(geometry, name))
    for label, name in counts.items()
    if label in shards
  }
  if "c" in shards:
    x, w = (
      shards["c"].fill_beyond(v, at, geometry.channels) for v, at in ((x, lhs[1]), (w, rhs[1]))
    )
  cuts = {}
  for i, axis in enumerate(geometry.axes):
    for label, cut in ((f"outputs {i}", Cut.of_outputs), (f"taps {i}", Cut.of_taps)):
      if label in shards:
        cuts[lhs[2 + i]], modes[i] = cut(axis, shards[label], modes[i]), "constant"
  x = halos.fetch(x, cuts)
  summed = [n for label, s in shards.items() if label == "c" or "taps" in label for n in s.names]
  dtype = numerics.accumulator if summed else numerics.result  # Round only after the `psum`.

  def run(own: Mapping[int, Axis]) -> jax.Array:
    axes = tuple(own.get(at, axis) for at, axis in zip(lhs[2:], geometry.axes, strict=True))
    part = dataclasses.replace(geometry, axes=axes, **local)
    part = dataclasses.replace(part, groups_split_batch=part.groups_split_batch and part.groups > 1)
    operands = zip((x, w), part.operand_shapes, strict=True)
    inner = dataclasses.replace(
      problem, geometry=part, numerics=dataclasses.replace(numerics, result=dtype)
    )
    y = convolve(inner, strategy, modes, *(lax.slice(v, [0] * v.ndim, s) for v, s in operands))
    return y.astype(dtype)

  y = halos.with_own_axes(cuts, run)
  return (lax.psum(y, tuple(summed)) if summed else y).astype(numerics.result)
