"""Repeated maxima of bools, which are all that binary morphology needs."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.ops.filters import flooding, order, primitives
from im2jax._src.ops.filters.footprint import Footprint
from im2jax._src.windows.sizes import surely_within

# More steps than this are worth checking, after each, whether the image still changes.
_MAX_UNCHECKED = 32


def spread(
  x: jax.Array, mask: jax.Array | None, border: jax.Array, footprint: Footprint, iterations: int
) -> tuple[jax.Array, Any]:
  """Dilates `x` within `mask`, `iterations` times, or until nothing changes if that is 0.

  It also returns whether that never happens, because the images go round in a cycle.
  """

  def step(x: jax.Array) -> jax.Array:
    y = x & bool(footprint.taps)
    if footprint.taps and x.ndim:
      operands = x.astype(np.uint8), border.astype(np.uint8)
      y = primitives.apply(order.extreme(is_max=True), footprint, *operands) != 0
    return y if mask is None else jnp.where(mask, y, x)

  if 0 < iterations <= _MAX_UNCHECKED:
    return step(x) if iterations == 1 else lax.fori_loop(
      0, iterations, lambda _, x: step(x), x
    ), False
  only_grows = x.ndim and tuple(low for low, _ in footprint.sides) in footprint.taps
  if only_grows and (not iterations or surely_within(x.size, iterations)):
    return x | flooding.flood(step(x), jnp.ones_like(x) if mask is None else mask, footprint), False
  x, done, period = _until_it_repeats(step, x, iterations)
  if not iterations:
    return x, period > 1
  return lax.fori_loop(0, (iterations - done) % period, lambda _, x: step(x), x), False


def _until_it_repeats(step: Callable[[jax.Array], jax.Array], x: jax.Array, limit: int) -> Any:
  """Repeats `step` until an image comes again, by Brent's method, or `limit` times if not 0.

  Returns the image, the number of steps, and the number since it was last seen.
  """

  def goes_on(state: Any) -> jax.Array:
    x, done, marked, _ = state
    return jnp.any(x != marked) & (done != limit)

  def advance(state: Any) -> Any:
    x, done, marked, since = state
    moves_mark = done & (done - 1) == 0
    return step(x), done + 1, jnp.where(moves_mark, x, marked), jnp.where(moves_mark, 0, since) + 1

  one = np.int32(1)
  x, done, _, since = lax.while_loop(goes_on, advance, (step(x), one, x, one))
  return x, done, since
