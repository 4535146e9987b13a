"""The result of a convolution that has nothing to add up."""

import dataclasses
from typing import ClassVar

import jax
from jax import lax

from im2jax._src.ops.convolution.problem import Problem
from im2jax._src.windows.sizes import (
  Size,
)


@dataclasses.dataclass(frozen=True)
class Zeros:
  name: ClassVar[str] = "zeros"

  def supports(self, problem: Problem) -> bool:
    return problem.is_empty

  def workspace(self, problem: Problem) -> Size:
    return 0

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    return lax.full_like(x, 0, problem.numerics.result, problem.geometry.result_shape)
