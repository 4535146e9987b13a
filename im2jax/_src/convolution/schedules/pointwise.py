"""One matrix product, for an input that is its own column matrix."""

from collections.abc import Iterator
import dataclasses
from typing import ClassVar, Self

import jax

from im2jax._src.convolution.problem import Problem
from im2jax._src.convolution.schedules.tiles import Tiles
from im2jax._src.windows.sizes import Size


@dataclasses.dataclass(frozen=True)
class Pointwise:
  """Multiplies the input itself.

  Attributes:
    batches_groups: whether the groups form one batched product, or a loop of plain ones.
  """

  name: ClassVar[str] = "pointwise"
  batches_groups: bool = False

  @classmethod
  def candidates(cls, problem: Problem) -> Iterator[Self]:
    yield cls()
    if problem.geometry.groups != 1:
      yield cls(batches_groups=True)

  def supports(self, problem: Problem) -> bool:
    return problem.geometry.reads_each_pixel_once and Tiles().supports(problem)

  def workspace(self, problem: Problem) -> Size:
    return 0

  def run(self, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    return Tiles(batches_groups=self.batches_groups).run(problem, x, w)
