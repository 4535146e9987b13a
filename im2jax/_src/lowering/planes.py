"""Contracts the channels first, into one plane per tap and feature, then adds the planes, shifted.

It is im2col's mirror image: it expands the features by the window in place of the channels, so it
suits convolutions with far fewer features than channels.
"""

from collections.abc import Sequence

import jax

from im2jax._src.lowering import blocks, windows
from im2jax._src.lowering.layouts import arrange_input, arrange_kernel, merged, restore_result
from im2jax._src.lowering.problem import Problem


def convolve(problem: Problem, block: Sequence[int], x: jax.Array, w: jax.Array) -> jax.Array:
  """`block` is how many taps of each axis have their planes at one time."""
  geometry, rank = problem.geometry, len(problem.geometry.axes)
  x = merged(arrange_input(x, problem, "gn*c"), 1, rank + 1, 1)
  w = arrange_kernel(w, problem, "*gfc")

  def terms(block: blocks.Block) -> list[jax.Array]:
    weights = merged(block.weights(w), rank, 1, 1, 1)
    planes = problem.unfused(lambda: problem.numerics.einsum("kgfc,gmc->gkfm", weights, x))
    planes = planes.reshape(*planes.shape[:3], geometry.batch, *geometry.input_shape)
    reach = block.reach(windows.pad(planes, geometry.axes, 4), 4)
    return [block.view(reach, 4, tap)[:, k] for k, tap in enumerate(block.taps())]

  y = problem.unfused(lambda: blocks.sum_blocks(terms, geometry.axes, block, like=x))
  return restore_result(y, problem, "gfn*")
