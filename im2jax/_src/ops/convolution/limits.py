"""The sizes that im2jax refuses, checked when a function is called or traced."""

import math

from im2jax._src.ops.convolution.column_matrix import Tiling
from im2jax._src.ops.convolution.columns import Columns
from im2jax._src.ops.convolution.problem import Problem
from im2jax._src.ops.convolution.schedules.full import Full
from im2jax._src.options import Strategy
from im2jax._src.windows.indices import check_count, check_indices, check_steps
from im2jax._src.windows.sizes import surely_above


def check(problem: Problem, strategy: Strategy) -> None:
  geometry, numerics = problem.geometry, problem.numerics
  check_steps(geometry)
  # The kernel gradient of an empty result has an empty window, and is zero.
  if 0 in geometry.window_shape and not geometry.is_kernel_gradient:
    raise ValueError(
      f"im2jax: the kernel has an empty window (shape {geometry.operand_shapes[1]})."
    )
  # A kernel gradient's channels are the images of the convolution that it belongs to.
  exchanged = problem.exchanged()
  is_gradient = geometry.is_kernel_gradient and Tiling().can_gather(exchanged)
  indexed = exchanged.geometry if is_gradient else geometry
  check_indices(indexed, indexed.batch)
  if problem.max_column_bytes < numerics.column.itemsize:
    raise ValueError(
      f"im2jax: max_column_bytes={problem.max_column_bytes} is less than one {numerics.column} "
      "element. Raise it; the default is 2**30."
    )
  if strategy != "full":
    return
  columns = Columns(geometry)
  size = Full().workspace(problem)
  if surely_above(size, problem.max_column_bytes):
    raise ValueError(
      f'im2jax: strategy="full" needs a column tensor of {size} bytes ({size / 2**20:,.1f} MiB, '
      f"shape {columns.shape}, {numerics.column}), but max_column_bytes is "
      f'{problem.max_column_bytes}. Use strategy="im2col", which tiles, or raise max_column_bytes.'
    )
  for count in (math.prod(columns.plane_shape), *columns.shape[1:]):
    check_count('elements per image with strategy="full"', count)
