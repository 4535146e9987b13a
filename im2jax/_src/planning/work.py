"""How schedules state their work to the cost model, and the work of steps that many share.

A term is an amount of one of the units in `terms.py`. `coefficients.json` has the seconds per unit.
"""

from collections.abc import Callable, Iterable, Iterator
import math
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from im2jax._src.planning.plan import Problem

LANES = 8
"""XLA:CPU's vectors hold this many 32-bit numbers."""

UNROLLED = "unrolled terms"
"""The one term that stands for compile time, and is not fitted."""

BUFFERS = "bytes of buffers"
"""The temporary arrays, which XLA allocates as one block in each call."""

# XLA:CPU gives a loop a second thread from about this size on.
_THREAD_BYTES = 2**19
# The size of a core's own cache, and of its share of the last-level cache.
_NEAR_BYTES, _FAR_BYTES = 2**20, 2**24
_MAPPED_BYTES = 2**25

INSTRUCTION_SHARES = {
  "avx512": {
    **dict.fromkeys(("YNNPACK's multiply-adds, float32", "YNNPACK: multiply-adds, float32"), 0.6),
    **dict.fromkeys(("YNNPACK: multiply-adds, float64", "oneDNN: blocked multiply-adds"), 0.6),
    **dict.fromkeys(("Eigen's multiply-adds, float32", "Eigen: multiply-adds, float32"), 0.6),
  },
  "vnni": dict.fromkeys(("YNNPACK's multiply-adds, int8", "YNNPACK: multiply-adds, int8"), 0.4),
}
"""For each of `Machine.instructions`, the terms that it speeds up, and the factor on their cost.

They are priors: a class of instructions that has timings gets coefficients of its own, which undo
any error here. They are measured over estimated times on an AMD Zen 5 with JAX 0.10.2, for layers
that are mostly a library's multiply-adds, relative to the rest.
"""

_BFLOAT16_SHARE = 0.5
"""A native bfloat16 multiply-add's time, over a float32's. Its instruction does two at once."""


class Term(NamedTuple):
  """An amount of work. `threads` maps the core count to the number of threads that share it."""

  name: str
  amount: float
  threads: Callable[[float], float] = lambda cores: 1


Work: TypeAlias = Iterator[Term | tuple[str, float]]
"""A plain name and amount is work on one thread."""


def arithmetic(name: str, amount: float) -> Term:
  """Work that XLA:CPU spreads over all the cores."""
  return Term(name, amount, lambda cores: cores)


def movement(name: str, amount: float) -> Term:
  """Gathers, pads and copies, which get fewer threads."""
  return Term(name, amount, lambda cores: math.ceil(math.sqrt(cores)))


def unshared(name: str, amount: float) -> Term:
  """The part of some parallel work that is too small to split among threads.

  Another term already counts it as `amount / cores`, so this one adds the rest of `amount`.
  """
  return Term(name, amount, lambda cores: cores / (cores - 1) if cores > 1 else math.inf)


def on_at_most(limit: float, work: Iterable[Term | tuple[str, float]]) -> Work:
  """Work that runs as if there were no more than `limit` cores."""
  for name, amount, threads in (Term(*term) for term in work):
    yield Term(name, amount, lambda cores, threads=threads: threads(min(cores, limit)))  # type: ignore[misc]


def passes(size: float, count: float = 1) -> Work:
  """`count` loops over memory, each of which writes `size` bytes for a later one to read."""
  yield "passes", count
  yield unshared("unshared bytes", count * min(size, _THREAD_BYTES))
  yield movement("bytes past the cache", count * size * uncached(size))
  yield BUFFERS, size if count else 0


def call(problem: Problem, buffer_bytes: float) -> Work:
  """The work of any call. glibc maps a large block afresh in each call, page by page."""
  yield "calls", 1
  yield movement("bytes of data", problem.data_bytes)
  yield "bytes of data past the cache", max(0, problem.data_bytes - _FAR_BYTES)
  for size in (problem.result_bytes, buffer_bytes):
    yield "bytes freshly mapped", size * (size >= _MAPPED_BYTES)


def copy(size: float, count: float = 1) -> Work:
  """`count` padded, sliced or converted copies of `size` bytes."""
  yield from passes(size, count)
  yield movement("copied bytes", count * size)


def transpose(elements: float, block: int, run: int, itemsize: int, count: float = 1) -> Work:
  """The work of `count` transposes of an array.

  Elements move only within blocks of `block` elements, and in contiguous runs of `run` elements.
  """
  yield from passes(elements * itemsize, count)
  yield movement("moved bytes", count * elements * itemsize)
  yield movement("moved runs", count * elements / run)
  yield movement("runs moved far", count * elements / run * uncached(block * itemsize))


def spilled(size: float) -> float:
  """As `uncached`, for a core's own cache."""
  return min(1, size / _NEAR_BYTES)


def uncached(size: float) -> float:
  """The share of an array of `size` bytes that has left the cache when it is read again."""
  return min(1, size / _FAR_BYTES)


def products(dtype: np.dtype, count: float, m: int, k: int, n: int, form: str = "plain") -> Work:
  """`count` products of an `[m, k]` and a `[k, n]` matrix."""
  kind, scale = kind_of(dtype)
  sums, left, right = count * m * n, count * m * k, count * k * n
  if 1 in (m, n):
    yield f"vector multiply-adds, {'complex' if dtype.kind == 'c' else 'real'}", sums * k
    yield "vector multiply-adds, int8", sums * k * (kind == "int8")
    yield "vector bytes", sums * k * dtype.itemsize
    return
  # YNNPACK gets these forms of float32, bfloat16 and int8 products. Eigen gets all others.
  is_plain = form in ("plain", "transposed right", "batched") and kind in ("float32", "int8")
  library = "YNNPACK's" if is_plain else "Eigen's"
  if dtype == jnp.bfloat16:  # Eigen widens bfloat16 to float32.
    dtype, scale = (dtype, _BFLOAT16_SHARE) if is_plain else (np.dtype(np.float32), 1)
  kind = "int32" if kind == "int8" and not is_plain else kind
  size, idle = dtype.itemsize, -n % (2 * LANES)
  yield arithmetic(f"{library} multiply-adds, {kind}", scale * sums * k)
  yield unshared(f"{library} unshared multiply-adds", count * min(m * k * n, 2**21))
  yield arithmetic(f"{library} rows", count * m)
  yield arithmetic(f"{library} ragged results", sums * (n % LANES > 0))
  yield arithmetic(f"{library} left elements", left)
  if form != "transposed right":
    yield f"{library} right bytes", right * size
  yield arithmetic(f"{library} results", sums)
  if is_plain:
    yield "YNNPACK's idle right bytes", count * k * idle * size
    yield unshared("YNNPACK's multiply-adds of few results", sums * k * (m * n < 2**12))
    yield arithmetic("YNNPACK's right bytes past the cache", right * size * uncached(k * n * size))
    if form == "transposed right":
      yield arithmetic("YNNPACK's transposed right bytes", right * size)
      yield arithmetic("YNNPACK's transposed multiply-adds", sums * k)
    else:
      yield arithmetic("YNNPACK's spilled multiply-adds", sums * k * spilled(k * n * size))
  else:
    yield arithmetic("Eigen's idle lanes", left * idle * size)
  if form.startswith("batched"):
    yield "batched products", count
    yield arithmetic("batched operand bytes", (left + right) * size)
    yield arithmetic("batched idle lanes", left * idle * size)
    yield arithmetic("batched results", sums)
  elif form == "plane":
    yield arithmetic("bytes multiplied into planes", right * size)


def kind_of(dtype: np.dtype) -> tuple[str, float]:
  """The measured type that is most like `dtype`, and how many times as slow `dtype` is."""
  if dtype.kind == "c":
    return "complex64", dtype.itemsize / 8
  if dtype.kind in "iu":
    return ("int8", 1) if dtype.itemsize == 1 else ("int32", max(1, dtype.itemsize / 4) ** 2)
  return "float64" if dtype.itemsize == 8 else "float32", 1
