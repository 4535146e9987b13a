"""Lists the schedules of a pool, and the choices that the cost model cannot make."""

from collections.abc import Iterator, Sequence

import numpy as np

from im2jax._src.ops.pooling import schedules
from im2jax._src.ops.pooling.problem import Problem, is_pooled
from im2jax._src.ops.pooling.schedules import Schedule, Separable, Taps, Xla
from im2jax._src.planning.formats import Kinds
from im2jax._src.planning.plan import UNKNOWN_SHARDING, Catalog, Plan


def _candidates(problem: Problem, allows_xla: bool) -> list[Schedule]:
  return [Taps(), Separable(), Xla()] if allows_xla else [Taps(), Separable()]


def _rules(problem: Problem, allows_xla: bool, _ranking: Sequence[Plan]) -> Iterator[Plan]:
  if allows_xla and problem.target.platform != "cpu":
    yield Plan(Xla(), "accelerators have tuned kernels")
  elif allows_xla and problem.target.devices > 1:
    yield Plan(Xla(), UNKNOWN_SHARDING, is_final=True)
  elif allows_xla and _fuses_with_neighbours(problem):
    yield Plan(Xla(), "XLA fuses it with the convolution before it", is_final=True)


def _fuses_with_neighbours(problem: Problem) -> bool:
  """Whether XLA:CPU would fuse this pool with the layer before it.

  It then never stores the pool's input, which saves more than our schedules do on strided windows.
  """
  hardly_overlaps = all(axis.window < 2 * axis.stride for axis in problem.pooled)
  channels_last = not any(map(is_pooled, problem.with_channels_last().windows.axes[-1:]))
  is_fusible = problem.operation == "reduce" and problem.dtypes[0] == np.float32
  return problem.in_network and is_fusible and hardly_overlaps and channels_last


_KINDS: Kinds = {"taps": (Taps, {}), "separable": (Separable, {}), "xla": (Xla, {})}
CATALOG = Catalog("pool", _KINDS, Xla(), _candidates, _rules, schedules.run, Separable())
