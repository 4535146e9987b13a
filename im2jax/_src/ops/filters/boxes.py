"""Filters over a box, as im2jax's pools."""

from collections.abc import Sequence
import functools
import math

import jax

from im2jax._src.ops.family import Context
from im2jax._src.ops.filters import headroom
from im2jax._src.ops.filters.footprint import Footprint, Views
from im2jax._src.ops.filters.primitives import Core
from im2jax._src.ops.pooling.primitives import BY_NAME
from im2jax._src.options import Options
from im2jax._src.windows.geometry import Axis, Windows
from im2jax._src.windows.sorting import from_keys, to_keys


def pool(x: jax.Array, reducer: str, window: Sequence[int]) -> jax.Array:
  return BY_NAME[reducer].bind(
    x,
    windows=Windows(tuple(map(Axis, x.shape, window))),
    reducer=reducer,
    ignores_padding=reducer != "sum",
    options=Options(),
    context=Context(),
  )


def _total(views: Views, box: Footprint) -> jax.Array:
  return pool(views.padded, "sum", box.window)


TOTAL = Core("sum", "pool", _total)


def mean(factor: float) -> Core:
  """A box mean. Values are divided by `factor` before they are summed, to avoid overflow."""
  return Core("mean", "pool", _mean, (factor,))


def extreme(reducer: str) -> Core:
  return Core(reducer, "pool", _extreme, (reducer,))


def _mean(views: Views, box: Footprint, factor: float) -> jax.Array:
  sums = pool(views.padded / factor, "sum", box.window)
  return headroom.rescaled(sums, factor, math.prod(box.window))


def _extreme(views: Views, box: Footprint, reducer: str) -> jax.Array:
  """Pools integer keys, because comparing floats would flush denormals to zero. NaNs propagate."""
  pooled = functools.partial(pool, reducer=reducer, window=box.window)
  exact = jax.custom_jvp(lambda x: from_keys(pooled(to_keys(x, reducer == "max")), x.dtype))
  exact.defjvp(lambda primals, tangents: (exact(*primals), jax.jvp(pooled, primals, tangents)[1]))
  return exact(views.padded)
