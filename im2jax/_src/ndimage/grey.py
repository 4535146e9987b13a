"""Grey morphology."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

from im2jax._src.ndimage import order
from im2jax._src.ndimage.arguments import (
  FilterCall,
  Integers,
  Modes,
  Output,
  Values,
  Window,
  documented,
)
from im2jax._src.ndimage.dtypes import convert, keeps_digits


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
  return order.extremes(FilterCall("grey_erosion"), input, output, window, "min")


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
  return order.extremes(FilterCall("grey_dilation"), input, output, window, "dilate")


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
  return order.extremes(FilterCall("grey_opening"), input, output, window, "min", "dilate")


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
  return order.extremes(FilterCall("grey_closing"), input, output, window, "dilate", "min")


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
  call = FilterCall("white_tophat")
  window = Window(size, footprint, structure, mode, cval, origin, axes)
  opened = order.extremes(call, input, output, window, "min", "dilate")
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
  call = FilterCall("black_tophat")
  window = Window(size, footprint, structure, mode, cval, origin, axes)
  closed = order.extremes(call, input, output, window, "dilate", "min")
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
  call = FilterCall("morphological_gradient")
  window = Window(size, footprint, structure, mode, cval, origin, axes)
  high, low = (order.extremes(call, input, output, window, step) for step in ("dilate", "min"))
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
  call = FilterCall("morphological_laplace")
  window = Window(size, footprint, structure, mode, cval, origin, axes)
  high, low = (order.extremes(call, input, output, window, step) for step in ("dilate", "min"))
  if high.dtype == np.bool_:
    raise call.type_error("the result may be negative, so it cannot be bool. Set output.")
  x = convert(call.values("input", input), high.dtype)
  return high + low - x - x


def _difference(these: jax.Array, those: jax.Array, dtype: np.dtype) -> jax.Array:
  subtract = jnp.logical_xor if dtype == np.bool_ else jnp.subtract
  return subtract(convert(these, dtype), convert(those, dtype))
