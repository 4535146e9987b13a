"""A complex convolution as a real one with twice the channels and twice the features.

It keeps all four real products. Three would do, but their difference cancels small parts.
"""

import dataclasses
import math
from typing import ClassVar

import jax
from jax import lax
import jax.numpy as jnp

from im2jax._src.ops.convolution.numerics import Numerics
from im2jax._src.ops.convolution.problem import Problem
from im2jax._src.ops.convolution.schedules.schedule import Split
from im2jax._src.planning import work
from im2jax._src.planning.work import Work
from im2jax._src.windows.sizes import Size


@dataclasses.dataclass(frozen=True)
class RealParts(Split):
  name: ClassVar[str] = "real parts"
  reason: ClassVar[str] = "real products are faster than complex ones"

  @staticmethod
  def subproblems(problem: Problem) -> list[Problem] | None:
    geometry, numerics = problem.geometry, problem.numerics
    if not jnp.issubdtype(numerics.operand, jnp.complexfloating):
      return None
    real = jnp.finfo(numerics.result).dtype
    return [
      dataclasses.replace(
        problem,
        geometry=dataclasses.replace(
          geometry, channels=2 * geometry.channels, features=2 * geometry.features
        ),
        numerics=Numerics.of(real, real, numerics.precision, problem.target.platform),
      )
    ]

  def workspace(self, problem: Problem) -> Size:
    """The real kernel is twice as large, and its schedule may copy it."""
    kernel = math.prod(problem.geometry.operand_shapes[1]) * problem.numerics.result.itemsize
    return super().workspace(problem) + problem.oversized(4 * kernel)

  def work(self, problem: Problem) -> Work:
    yield from super().work(problem)
    x, w = map(math.prod, problem.geometry.operand_shapes)
    for size in (8 * x, 16 * w, problem.result_bytes):
      yield from work.passes(size)
    yield work.movement("interleaved parts of images", x + math.prod(problem.geometry.result_shape))
    yield work.movement("interleaved parts of weights", w)

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    (inner,) = self.subproblems(problem) or [problem]
    lhs, rhs, out = problem.geometry.layout
    x, w = x.astype(problem.numerics.result), w.astype(problem.numerics.result)
    to_real, to_imaginary = _paired(w.real, -w.imag, rhs[1]), _paired(w.imag, w.real, rhs[1])
    x, w = _paired(x.real, x.imag, lhs[1]), _paired(to_real, to_imaginary, rhs[0])
    y = self.parts[0].run(inner, x, w)
    return lax.complex(*(lax.slice_in_dim(y, i, None, 2, out[1]) for i in (0, 1)))


def _paired(even: jax.Array, odd: jax.Array, axis: int) -> jax.Array:
  """Interleaves two arrays, which keeps each group, and each shard, in one piece."""
  return lax.collapse(jnp.stack([even, odd], axis + 1), axis, axis + 2)
