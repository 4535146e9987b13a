"""One axis of a filter over a box, as one of im2jax's pools."""

import functools

import jax

from im2jax._src.ops import boundaries
from im2jax._src.ops.family import Context
from im2jax._src.ops.pooling.primitives import BY_NAME
from im2jax._src.options import Options
from im2jax._src.windows.geometry import Axis, Windows


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def pool_along(
  x: jax.Array, reducer: str, at: int, sides: tuple[int, int], mode: str, fill: jax.Array
) -> jax.Array:
  if x.size == 0:
    return x
  axis = Axis(x.shape[at], 1 + sum(sides), 1, 1, *sides)
  x, (axis,) = boundaries.pad(x, [at], [axis], [mode], fill if mode == "constant" else None)
  windows = Windows(tuple(axis if i == at else Axis(size, 1) for i, size in enumerate(x.shape)))
  return BY_NAME[reducer].bind(
    x,
    windows=windows,
    reducer=reducer,
    ignores_padding=reducer != "sum",
    options=Options(),
    context=Context(),
  )
