"""Grey morphology with a structure: the extreme of each window, after adding a height to each tap.

On integers no sum wraps before the result does, not even between the two steps of an opening.
"""

from collections.abc import Sequence
import dataclasses
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.ndimage import dtypes, filtering, selection
from im2jax._src.ndimage.filtering import Core, Footprint, Views
from im2jax._src.windows.dtypes import library_of

# Rounding cannot put the true extreme this far from the float estimate, and floats hold integer
# differences up to this size exactly.
_NEAR = 2.0**20


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Morphology:
  """An erosion or a dilation.

  Attributes:
    heights: the value added under each tap, in the type to compute in.
    low_digits: if that type may round integers, the heights' whole parts as wrapping integers.
    fractions: the heights' fractional parts.
  """

  footprint: Footprint = dataclasses.field(metadata=dict(static=True))
  is_max: bool = dataclasses.field(metadata=dict(static=True))
  heights: Any
  low_digits: Any = None
  fractions: Any = None

  @property
  def name(self) -> str:
    return "dilation" if self.is_max else "erosion"


def step_on_integers(
  footprint: Footprint, is_max: bool, structure: Any, real: np.dtype, keeps_fraction: bool
) -> Morphology:
  """A `Morphology` for an integer image. As in SciPy, only the first height keeps its fraction."""
  xp, sign = library_of(structure), 1 if is_max else -1
  heights = sign * structure.astype(real if xp is jnp else np.float64)
  fractions = xp.where(np.arange(len(heights)) == 0, dtypes.fraction_of(heights), 0)
  if not keeps_fraction:  # Only its sign matters then, and 0.5 is exact in a float.
    fractions = xp.sign(fractions) / 2
  low_digits = sign * dtypes.wrapped(structure, np.dtype(f"int{8 * real.itemsize}"))
  heights = xp.trunc(heights) + fractions
  return Morphology(footprint, is_max, heights.astype(real), low_digits, fractions.astype(real))


def simplified(
  steps: Sequence[Morphology], image: np.dtype, result: np.dtype
) -> Sequence[Morphology]:
  """Drops `low_digits` from steps on integers, if one type holds every relevant sum exactly."""
  real, heights = steps[0].heights.dtype, [step.heights for step in steps]
  is_known = all(isinstance(h, np.ndarray) for h in heights)
  # Traced heights may be large. That matters only with two steps, where they can cancel; with one,
  # the result would not fit anyway.
  largest = max(abs(h).max() for h in heights) if is_known else 0 if len(steps) == 1 else np.inf
  is_whole = is_known and not any(step.fractions.any() for step in steps)
  if is_whole and largest < 2**13 and image.itemsize == 1:  # The fastest.
    return [Morphology(s.footprint, s.is_max, s.heights.astype(np.int16)) for s in steps]
  is_narrow = all(t.itemsize < real.itemsize for t in (image, result) if dtypes.is_whole(t))
  if is_narrow and largest < _NEAR:
    return [Morphology(s.footprint, s.is_max, s.heights) for s in steps]
  return steps


def apply(
  x: jax.Array, fill: jax.Array, steps: Sequence[Morphology], result: np.dtype
) -> jax.Array:
  """Runs the steps in turn. It gives floats or wide integers, to be converted to `result`."""
  if steps[0].low_digits is not None:
    return _with_low_digits(x, fill, steps, result)
  y, dtype = x, steps[0].heights.dtype
  for step in steps:
    y = jnp.trunc(y) if dtypes.is_whole(x.dtype) else y.astype(x.dtype)
    core = Core(step.name, "taps", selection.extreme_of, (step.is_max,))
    y = filtering.apply(core, step.footprint, y.astype(dtype), fill.astype(dtype), step.heights)
  return y


def _with_low_digits(
  x: jax.Array, fill: jax.Array, steps: Sequence[Morphology], result: np.dtype
) -> jax.Array:
  real, wide = steps[0].heights.dtype, steps[0].low_digits.dtype
  image, fills = ((v.astype(real), v.astype(wide)) for v in (x, fill))

  def part(index: int, step: Morphology) -> jax.Array:
    core = Core(step.name, "taps", _exact_extreme, (index,))
    return filtering.apply(core, step.footprint, image, fills, step, dtype=(real, wide)[index])

  for step in steps[:-1]:
    image = jnp.trunc(part(0, step)), part(1, step)
  return part(int(dtypes.is_whole(result)), steps[-1])


def _exact_extreme(
  image: tuple[Views, Views], _: Footprint, index: int, step: Morphology
) -> jax.Array:
  """The extreme of each window, as floats if `index` is 0, or as wrapping integers if it is 1.

  `image` holds both forms. The floats give the extreme roughly, and the integers' low digits decide
  among the taps that are close to it.
  """
  (floats, digits), taps = image, step.footprint.taps
  combine, worst = (lax.max, -np.inf) if step.is_max else (lax.min, np.inf)
  guess = jnp.trunc(floats.reduce(taps, combine, lambda view, k: view + step.heights[k]))
  base = dtypes.wrapped(guess, digits.padded.dtype)

  def past_guess(view: Any, low: Any, k: Any, guess: jax.Array, base: jax.Array) -> jax.Array:
    distance = (low + step.low_digits[k] - base).astype(guess.dtype) + step.fractions[k]
    return jnp.where(abs(view + step.heights[k] - guess) < _NEAR, distance, worst)

  rest = floats.reduce(taps, combine, past_guess, guess, base, beside=(digits, taps))
  rest = jnp.where(jnp.isfinite(guess), rest, 0)
  return dtypes.truncated(base, rest, guess + rest) if index else guess + rest
