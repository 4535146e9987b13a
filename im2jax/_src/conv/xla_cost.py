"""Which of XLA:CPU's kernels gets a convolution, and the terms of its cost."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np

from im2jax._src.conv.layouts import moves
from im2jax._src.conv.problem import Numerics, Problem
from im2jax._src.planning import work
from im2jax._src.planning.terms import XLA_KERNELS
from im2jax._src.planning.work import LANES, Term, Work
from im2jax._src.windows.dtypes import is_integer
from im2jax._src.windows.geometry import Axis, channels_last
from im2jax._src.windows.sizes import NARROW_LAYER, known_or, surely_above, surely_within

# Before this JAX version, YNNPACK's convolution gets one thread per this many features of a group.
_NEWER, _FEATURES_PER_THREAD = (0, 12, 2), 64

# The naive loop's terms are fitted channels-last. Other layouts take this many times as long: the
# geometric mean of a dozen random layers on a Zen 3. Only `explain` uses it, and no choice does.
_STRIDED_LOOP = 2.5


@dataclasses.dataclass(frozen=True)
class InLoop:
  """Prices lax's convolution inside a loop, where XLA:CPU transposes nothing for its libraries."""

  def work(self, problem: Problem) -> Work:
    geometry = problem.geometry
    if geometry.layout == channels_last(len(geometry.axes)) or _is_product(problem):
      return work_of(problem, problem)
    group = problem.with_geometry(dataclasses.replace(geometry, groups=1))
    terms = (Term(*term) for term in _kernel_work(group, "naive loop"))
    return (term._replace(amount=term.amount * geometry.groups * _STRIDED_LOOP) for term in terms)


def work_of(problem: Problem, inner: Problem) -> Work:
  """The work of XLA's convolution. `inner` is the problem that XLA gets, on prepared operands."""
  geometry, dtype = problem.geometry, inner.numerics.operand
  yield from moves(problem, "gn*c" if geometry.groups_split_batch else "n*gc", "*cgf", "n*gf")
  if inner.geometry.input_shape[-len(geometry.axes) :] != geometry.input_shape:
    yield from work.copy(problem.padded_bytes)
  repeats = 1
  if dtype.kind == "c":  # XLA makes three real convolutions of it.
    yield from work.copy(problem.data_bytes / 6, 8)
    yield work.UNROLLED, 40
    real, repeats = jnp.finfo(dtype).dtype, 3
    inner = dataclasses.replace(inner, numerics=Numerics.of(real, real, None, "cpu"))
  elif problem.numerics.operand != problem.numerics.column:
    yield from work.copy(2 * problem.data_bytes)
  terms = work.on_at_most(threads_of(inner), _kernel_work(inner, _kernel_of(inner)))
  for name, amount, threads in (Term(*term) for term in terms):
    yield Term(name, repeats * amount, threads)


def threads_of(problem: Problem) -> float:
  """How many threads XLA's kernel can use."""
  machine = problem.target.machine
  if machine.jax_version < _NEWER and reaches_ynnpack(problem):
    return max(1, known_or(problem.geometry.features, 1) / _FEATURES_PER_THREAD)
  return 1 if _kernel_of(problem) == "Eigen scatter" else machine.cores


def reaches_ynnpack(problem: Problem) -> bool:
  """Whether XLA:CPU gives a layer to YNNPACK, its best kernel."""
  geometry, numerics = problem.geometry, problem.numerics
  has_type = numerics.operand in (np.float32, np.float64, jnp.bfloat16) or (
    (numerics.operand, numerics.result) == (np.int8, np.int32)
    and all(axis.dilation == 1 for axis in geometry.axes)
    and geometry.layout == channels_last(2)  # XLA widens int8 before it would transpose.
  )
  is_narrow = all(
    surely_within(geometry.groups * n, NARROW_LAYER) for n in (geometry.channels, geometry.features)
  )
  return (
    has_type
    and len(geometry.axes) == 2
    and not (geometry.is_transposed or is_narrow or any(map(outgrows_input, geometry.axes)))
  )


def _kernel_of(problem: Problem) -> str:
  """Which of XLA:CPU's kernels gets a layer."""
  geometry = problem.geometry
  may_swap = geometry.groups == 1 or geometry.groups_split_batch
  if may_swap and geometry.taps > math.prod(geometry.input_shape):
    return "swapped loop"  # It slides the input over the kernel, backwards, which no library does.
  if geometry.groups != 1 and geometry.groups_split_batch and geometry.batch > 1:
    return "naive loop"  # Only a depthwise kernel's gradient avoids a block-diagonal operand.
  if reaches_ynnpack(problem):
    return "YNNPACK" if geometry.groups == 1 else "grouped YNNPACK"
  if work.kind_of(problem.numerics.operand)[0] not in ("float32", "complex64"):
    return "naive loop"
  is_dilated = any(axis.dilation > 1 for axis in geometry.axes)
  if len(geometry.axes) > 2:
    return "Eigen volumes"
  is_plain = geometry.groups == 1 and not is_dilated and all(a.stride == 1 for a in geometry.axes)
  if geometry.channels == geometry.features == 1 and not (is_dilated or geometry.is_transposed):
    # A product of a matrix and a vector. Without groups it reads whole lines of a window.
    return "Eigen lines" if geometry.groups == 1 else "Eigen scalars"
  if geometry.is_transposed and is_plain:
    return "Eigen scatter"
  return "Eigen scalars" if is_dilated or geometry.is_transposed else "Eigen patches"


def _is_product(problem: Problem) -> bool:
  """Whether XLA runs a layer as a matrix product. Newer JAX uses the naive loop for some types."""
  geometry, is_newer = problem.geometry, problem.target.machine.jax_version >= _NEWER
  is_looped = problem.numerics.column == np.float64 or is_integer(problem.numerics.operand)
  if is_newer and is_looped and not reaches_ynnpack(problem):
    return False
  axes = geometry.axes
  return geometry.groups == 1 and all(a.window == a.stride == a.input_dilation == 1 for a in axes)


def _kernel_work(problem: Problem, kernel: str) -> Work:
  geometry, numerics = problem.geometry, problem.numerics
  if geometry.groups == 1 and reaches_ynnpack(problem):
    # JAX 0.10 stores all the columns, unless there is padding.
    size = geometry.rows * geometry.terms * numerics.column.itemsize
    yield "YNNPACK: bytes of columns", size * (geometry.padded_shape == geometry.input_shape)
  if _is_product(problem):
    is_widened = is_integer(numerics.operand) and not reaches_ynnpack(problem)
    shape = (geometry.rows, geometry.channels, geometry.features)
    yield from work.products(numerics.accumulator if is_widened else numerics.column, 1, *shape)
    yield work.arithmetic("XLA's 1x1 multiply-adds", math.prod(shape))
    return
  amounts = _amounts(problem, kernel)
  yield from (work.arithmetic(f"{kernel}: {name}", amounts[name]) for name in XLA_KERNELS[kernel])
  library = kernel.split()[0] if kernel.startswith("Eigen") else kernel
  weights = geometry.groups * geometry.terms * geometry.features
  if kernel.endswith("loop"):
    yield "XLA's loops: weights", geometry.groups * weights
    return
  if library != "grouped YNNPACK":
    kind, _ = work.kind_of(numerics.operand)
    yield work.arithmetic(f"{library}: multiply-adds, {kind}", amounts["multiply-adds"])
    yield work.unshared(f"{library}: unshared multiply-adds", min(amounts["multiply-adds"], 2**24))
  yield f"{kernel if kernel == 'Eigen volumes' else library}: calls", geometry.groups
  yield f"{library}: weights", weights
  if library == "YNNPACK":
    yield (
      "YNNPACK: weights past the cache",
      weights * work.uncached(weights * numerics.column.itemsize),
    )


def _amounts(problem: Problem, kernel: str) -> dict[str, float]:
  """The amount of each term that `XLA_KERNELS` can list, for this layer on `kernel`."""
  geometry, itemsize = problem.geometry, problem.numerics.column.itemsize
  rows, channels, features = geometry.groups * geometry.rows, geometry.channels, geometry.features
  holes = math.prod(axis.input_dilation for axis in geometry.axes)
  # The scatter multiplies first, and so meets no hole.
  pixels = rows * geometry.taps / (holes if kernel == "Eigen scatter" else 1)
  inputs = pixels * channels
  inside = math.prod(min(1, a.size * a.input_dilation / a.padded) for a in geometry.axes)
  is_plane = sum(size > 1 for size in geometry.window_shape) > 1
  swapped_taps = math.prod(
    a.size * min(1, a.window * a.dilation / a.output / a.stride) for a in geometry.axes
  )
  # XLA's naive loop skips the padding, and runs groups as one block-diagonal kernel.
  steps = inputs * features * inside * geometry.groups
  return {
    "rows": rows,
    "results": rows * features,
    "lines": pixels / (1, *geometry.window_shape)[-1],
    "pixels": pixels,
    "inputs": inputs,
    "multiply-adds": inputs * features,
    "idle lanes": inputs * (-features % (2 * LANES)) * (features > 1),
    "remainders": pixels * (channels % LANES),
    "padded inputs": inputs * (inside < 1),
    "padded inputs of planes": inputs * (inside < 1) * is_plane,
    "dilated inputs": inputs * (holes > 1 or any(axis.dilation > 1 for axis in geometry.axes)),
    "inputs of large kernels": inputs * work.spilled(geometry.terms * features * itemsize),
    "multiply-adds of short rows": inputs * features / (1, *geometry.output_shape)[-1],
    "features at pixels": pixels * features,
    "features past the cache": pixels * features * work.uncached(pixels * features * itemsize),
    # YNNPACK's kernels for a narrow last block take channels in twos, and those for int8 in fours.
    "odd pixels": pixels * (channels % 2) * (channels > 1 and 0 < features % 64 <= 32),
    "ragged pixels of int8": pixels * (channels > 1 and channels % 4 > 0 and itemsize == 1),
    "steps": steps / holes,
    "looped steps": steps / holes * (geometry.terms > 16),
    "padded steps": steps / holes * (inside < 1),
    "steps on holes": (steps - steps / holes) / channels,  # One test serves all channels.
    "swapped steps": geometry.groups * rows * channels * features * swapped_taps,
  }


def outgrows_input(axis: Axis) -> bool:
  return axis.input_dilation == 1 and any(
    surely_above(size, axis.size) for size in (axis.output, axis.window)
  )
