"""What every schedule is given beside its arrays."""

from collections.abc import Callable
import dataclasses

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from im2jax._src.geometry import Geometry
from im2jax._src.lowering.numerics import Numerics
from im2jax._src.sizes import without_ones


@dataclasses.dataclass(frozen=True)
class Problem:
  """One convolution to compute."""

  geometry: Geometry
  numerics: Numerics
  guides_fusion: bool = False

  def unfused(self, compute: Callable[[], jax.Array]) -> jax.Array:
    """`compute()`, which XLA:CPU may not fuse with what comes before or after it.

    A fusion loops over the shape of its last operation. So a gather that is fused with the reshape
    before a matrix product copies scalars in place of vectors, three times slower, and a fused
    transpose makes its neighbour's reads strided. `lax.optimization_barrier` is gone before XLA:CPU
    fuses, but a call that stays a call holds. It is only a hint: results do not depend on it.
    """
    if not self.guides_fusion:
      return compute()
    shapes = []

    def unfused() -> jax.Array:
      result = compute()
      shapes.append(result.shape)
      return result.reshape(without_ones(result.shape))

    return set_xla_metadata(jax.jit(unfused)(), inlineable="false").reshape(shapes[0])

  def sealed(self, run: Callable[[jax.Array, jax.Array], jax.Array]) -> Callable[..., jax.Array]:
    """`run`, unfused from the rest of the program.

    Otherwise XLA:CPU recomputes the input in each gather, and stores the broadcast operands of
    elementwise neighbours that it fuses with a matrix product.
    """
    return lambda x, w: self.unfused(lambda: run(x, w))
