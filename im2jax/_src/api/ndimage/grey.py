"""Grey morphology."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

from im2jax._src.api.ndimage import picks
from im2jax._src.api.ndimage.arguments import Filter
from im2jax._src.api.ndimage.dtypes import convert
from im2jax._src.api.ndimage.interface import Integers, Modes, Output, Values, documented
from im2jax._src.api.ndimage.precision import keeps_digits
from im2jax._src.api.ndimage.window import Window


@keeps_digits
@documented()
def grey_erosion(
  input: Values,
  size: Integers | None = None,
  footprint: Values | None = None,
  structure: Values | None = None,
  output: Output = None,
  mode: Modes = "reflect",
  cval: ArrayLike = 0.0,
  origin: Integers = 0,
  *,
  axes: Integers | None = None,
) -> jax.Array:
  """The least value of each window, after subtracting `structure`."""
  window = Window(size, footprint, structure, mode, cval, origin, axes)
  return picks.extremes(Filter("grey_erosion"), input, output, window, "min")


@keeps_digits
@documented()
def grey_dilation(
  input: Values,
  size: Integers | None = None,
  footprint: Values | None = None,
  structure: Values | None = None,
  output: Output = None,
  mode: Modes = "reflect",
  cval: ArrayLike = 0.0,
  origin: Integers = 0,
  *,
  axes: Integers | None = None,
) -> jax.Array:
  """The greatest value of each reversed window, after adding `structure`."""
  window = Window(size, footprint, structure, mode, cval, origin, axes)
  return picks.extremes(Filter("grey_dilation"), input, output, window, "dilate")


@keeps_digits
@documented()
def grey_opening(
  input: Values,
  size: Integers | None = None,
  footprint: Values | None = None,
  structure: Values | None = None,
  output: Output = None,
  mode: Modes = "reflect",
  cval: ArrayLike = 0.0,
  origin: Integers = 0,
  *,
  axes: Integers | None = None,
) -> jax.Array:
  """An erosion, and then a dilation."""
  window = Window(size, footprint, structure, mode, cval, origin, axes)
  return picks.extremes(Filter("grey_opening"), input, output, window, "min", "dilate")


@keeps_digits
@documented()
def grey_closing(
  input: Values,
  size: Integers | None = None,
  footprint: Values | None = None,
  structure: Values | None = None,
  output: Output = None,
  mode: Modes = "reflect",
  cval: ArrayLike = 0.0,
  origin: Integers = 0,
  *,
  axes: Integers | None = None,
) -> jax.Array:
  """A dilation, and then an erosion."""
  window = Window(size, footprint, structure, mode, cval, origin, axes)
  return picks.extremes(Filter("grey_closing"), input, output, window, "dilate", "min")


@keeps_digits
@documented()
def white_tophat(
  input: Values,
  size: Integers | None = None,
  footprint: Values | None = None,
  structure: Values | None = None,
  output: Output = None,
  mode: Modes = "reflect",
  cval: ArrayLike = 0.0,
  origin: Integers = 0,
  *,
  axes: Integers | None = None,
) -> jax.Array:
  """The input less its opening: the bright details that are smaller than the window."""
  call = Filter("white_tophat")
  window = Window(size, footprint, structure, mode, cval, origin, axes)
  opened = picks.extremes(call, input, output, window, "min", "dilate")
  return _difference(call.values("input", input), opened, opened.dtype)


@keeps_digits
@documented()
def black_tophat(
  input: Values,
  size: Integers | None = None,
  footprint: Values | None = None,
  structure: Values | None = None,
  output: Output = None,
  mode: Modes = "reflect",
  cval: ArrayLike = 0.0,
  origin: Integers = 0,
  *,
  axes: Integers | None = None,
) -> jax.Array:
  """The closing less the input: the dark details that are smaller than the window."""
  call = Filter("black_tophat")
  window = Window(size, footprint, structure, mode, cval, origin, axes)
  closed = picks.extremes(call, input, output, window, "dilate", "min")
  return _difference(closed, call.values("input", input), closed.dtype)


@keeps_digits
@documented()
def morphological_gradient(
  input: Values,
  size: Integers | None = None,
  footprint: Values | None = None,
  structure: Values | None = None,
  output: Output = None,
  mode: Modes = "reflect",
  cval: ArrayLike = 0.0,
  origin: Integers = 0,
  *,
  axes: Integers | None = None,
) -> jax.Array:
  """The dilation less the erosion, which is large on edges."""
  call = Filter("morphological_gradient")
  window = Window(size, footprint, structure, mode, cval, origin, axes)
  high, low = (picks.extremes(call, input, output, window, step) for step in ("dilate", "min"))
  return _difference(high, low, high.dtype)


@keeps_digits
@documented()
def morphological_laplace(
  input: Values,
  size: Integers | None = None,
  footprint: Values | None = None,
  structure: Values | None = None,
  output: Output = None,
  mode: Modes = "reflect",
  cval: ArrayLike = 0.0,
  origin: Integers = 0,
  *,
  axes: Integers | None = None,
) -> jax.Array:
  """The dilation plus the erosion, less twice the input."""
  call = Filter("morphological_laplace")
  window = Window(size, footprint, structure, mode, cval, origin, axes)
  high, low = (picks.extremes(call, input, output, window, step) for step in ("dilate", "min"))
  if high.dtype == np.bool_:
    raise call.type_error("the result may be negative, so it cannot be bool. Set output.")
  x = convert(call.values("input", input), high.dtype)
  return high + low - x - x


def _difference(these: jax.Array, those: jax.Array, dtype: np.dtype) -> jax.Array:
  subtract = jnp.logical_xor if dtype == np.bool_ else jnp.subtract
  return subtract(convert(these, dtype), convert(those, dtype))
