"""Checks the weights of a filter, and finds their zeros and their antisymmetry."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from im2jax._src.api.ndimage import sums
from im2jax._src.api.ndimage.arguments import Filter
from im2jax._src.api.ndimage.window import Window

# SciPy treats a weight of at most this magnitude as zero.
_MIN_WEIGHT = np.finfo(np.float64).eps


def along(
  call: Filter, x: jax.Array, w: Any, output: Any, line: Window, is_odd: bool = False
) -> jax.Array:
  """Correlates along one axis. As in SciPy, taps with a weight of zero are read too."""
  return correlate(call, x, w, output, line, skips_zeros=False, is_odd=is_odd)


def correlate(
  call: Filter,
  x: jax.Array,
  w: Any,
  output: Any,
  window: Window,
  skips_zeros: bool = True,
  is_odd: bool = False,
) -> jax.Array:
  """Correlates `x` with `w`. For traced weights, `is_odd` says that flipping them negates them."""
  window, is_known = window.on(call, x), isinstance(w, np.ndarray | np.generic)
  dtype = call.result_type(output, x, jnp.iscomplexobj(x) or jnp.iscomplexobj(w))
  mask = ~(abs(w + 0.0) <= _MIN_WEIGHT) if is_known and skips_zeros else np.ones(w.shape, bool)
  footprint, cval = window.taps(call, x, np.asarray(mask), "weights"), cval_of(call, x, window)
  if x.size == 0 or not mask.any():
    return jnp.zeros_like(x, dtype)
  if not is_known:
    return sums.correlate(x, w.ravel(), cval, footprint, dtype, window.axes if is_odd else ())
  odd_axes = _odd_axes(w.reshape(footprint.window))
  return sums.correlate(x, w.ravel()[mask.ravel()], cval, footprint, dtype, odd_axes)


def cval_of(call: Filter, x: jax.Array, window: Window) -> Any:
  """The checked `cval` in constant mode, and 0 in the other modes."""
  value = call.scalar("cval", window.cval)
  if jnp.iscomplexobj(value) and not jnp.iscomplexobj(x):
    raise call.value_error("Cannot provide a complex-valued cval when the input is real.")
  return value if call.mode(window.mode) == "constant" else 0


def _odd_axes(w: np.ndarray) -> Sequence[int]:
  """The axes along which flipping `w` negates it: one axis, else all longer than 1, else none."""
  long = [i for i, size in enumerate(w.shape) if size > 1]
  choices = [*((i,) for i in long), tuple(long)]
  return next((axes for axes in choices if np.array_equal(np.flip(w, axes), -(w + 0.0))), ())
