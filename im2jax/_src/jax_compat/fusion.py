"""Steers how XLA:CPU fuses operations. Results do not depend on the hints."""

from collections.abc import Callable, Sequence
import importlib
import math

import jax
from jax import lax
import jax.numpy as jnp

from im2jax._src.target import Target
from im2jax._src.windows.sizes import surely_above, without_ones

try:
  _set_metadata = importlib.import_module("jax.experimental.xla_metadata").set_xla_metadata
except (ImportError, AttributeError):  # It is experimental, and only speed needs it.
  _set_metadata = None

# A pass that reads fewer bytes than this is over before many threads have started.
_MIN_PARALLEL_BYTES = 2**22
# JAX 0.10 uses all threads above one operation per byte. Later versions add threads gradually.
_MIN_OPERATIONS = 0 if jax.__version_info__ < (0, 11) else 384

MAX_SORTED = 81 if jax.__version_info__ < (0, 11) else 73
"""The most values whose sorting network XLA:CPU keeps in one pass, and compiles in a second."""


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
  closed = jax.make_jaxpr(compute)()

  def unfused(*operands: jax.Array) -> jax.Array:
    shaped = (
      x.reshape(v.aval.shape) for x, v in zip(operands, closed.jaxpr.constvars, strict=True)
    )
    (result,) = jax.core.eval_jaxpr(closed.jaxpr, [*shaped])
    return result if keeps_ones else _without_ones(result)

  result = jax.jit(unfused)(*map(_without_ones, closed.consts))
  return _set_metadata(result, inlineable="false").reshape(closed.out_avals[0].shape)


def apart_from_crops(x: jax.Array) -> jax.Array:
  """`x`, for XLA's convolution or pool to read. Unlike the hints, this decides results.

  Older XLA may add a negative `lax.pad` to the window's padding, and then reads the pixels that
  were cropped (openxla/xla#48715). It does so only in its simplifier's first sweep, and the no-op
  here takes that sweep to remove. A barrier would also keep positive pads from being merged.
  """
  if jax.__version_info__ >= (0, 12, 2):
    return x
  return lax.pad(x[None], jnp.zeros((), x.dtype), [(0, 0, 1), *[(0, 0, 0)] * x.ndim])[0]


def _without_ones(x: jax.Array) -> jax.Array:
  return x.reshape(without_ones(x.shape))


def on_all_cores(terms: Sequence[jax.Array], target: Target) -> list[jax.Array]:
  """Returns `terms`, with no-ops added so that XLA:CPU runs their fused pass on all its threads.

  XLA gives a fusion with few operations for each byte about the square root of the cores, and it
  counts the bytes of every view, though they come from the cache.
  """
  first, *others = terms
  size = first.dtype.itemsize
  is_capped = target.takes_fusion_hints and target.is_compiling and target.machine.cores > 2
  if is_capped and surely_above(math.prod(first.shape) * size * len(terms), _MIN_PARALLEL_BYTES):
    first = _unchanged(first, max(size * (len(terms) + 3) - len(terms), _MIN_OPERATIONS))
  return [first, *others]


def _unchanged(x: jax.Array, operations: int) -> jax.Array:
  """Returns `x` after about `operations` no-ops, which XLA counts as work and LLVM removes."""
  if jnp.iscomplexobj(x):
    return lax.complex(_unchanged(x.real, operations), x.imag)
  if x.dtype in (jnp.float32, jnp.float64):
    for _ in range(operations):
      x = lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(x.dtype).nmant)
  elif jnp.issubdtype(x.dtype, jnp.integer):
    one = lax.full_like(x, 1)
    for _ in range(0, operations, 2):
      x = lax.bitwise_xor(lax.bitwise_xor(x, one), one)
  return x
