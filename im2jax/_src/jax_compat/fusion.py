"""Keeps XLA:CPU from fusing operations. It is only a hint: results do not depend on it."""

from collections.abc import Callable
import importlib

import jax

from im2jax._src.target import Target
from im2jax._src.windows.sizes import without_ones

try:
  _set_metadata = importlib.import_module("jax.experimental.xla_metadata").set_xla_metadata
except (ImportError, AttributeError):  # It is experimental, and only speed needs it.
  _set_metadata = None


def unfused(
  compute: Callable[[], jax.Array], target: Target, keeps_ones: bool = False
) -> jax.Array:
  """`compute()`, which XLA:CPU may not fuse with what comes before or after it.

  A fusion loops over the shape of its last operation. So a gather that is fused with the reshape
  before a matrix product copies scalars in place of vectors, three times slower, and a fused
  transpose makes its neighbour's reads strided. A call that stays a call prevents that, which
  `lax.optimization_barrier` does only in newer JAX. Axes of size 1 stay outside the call, unless
  `keeps_ones`.
  """
  if _set_metadata is None or not target.takes_fusion_hints:
    return compute()
  shapes = []

  def unfused() -> jax.Array:
    result = compute()
    shapes.append(result.shape)
    return result if keeps_ones else result.reshape(without_ones(result.shape))

  return _set_metadata(jax.jit(unfused)(), inlineable="false").reshape(shapes[0])
