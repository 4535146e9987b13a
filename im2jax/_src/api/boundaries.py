"""Checks and applies `pad_mode` and `pad_value`, which say what values the padding has."""

import cmath
from collections.abc import Sequence
import contextlib
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from im2jax._src.api import dtypes
from im2jax._src.api.arguments import Caller, is_sequence
from im2jax._src.api.padding import FLAX_MODES, Padding
from im2jax._src.ops import boundaries
from im2jax._src.windows.geometry import Axis

PadMode: TypeAlias = str | Sequence[str]

_MODES = ("constant", "reflect", "symmetric", "edge", "wrap")
_ELSEWHERE = {
  "zeros": "constant",
  "fill": "constant",
  "replicate": "edge",
  "nearest": "edge",
  "circular": "wrap",
  "mirror": "reflect",
  "symm": "symmetric",
}


def modes_of(caller: Caller, pad_mode: Any, padding: Padding, rank: int) -> tuple[str, ...]:
  """One of `jnp.pad`'s modes for each spatial axis."""
  given = [*pad_mode] if is_sequence(pad_mode) else [pad_mode]
  for mode in given:
    if isinstance(mode, str) and mode in _ELSEWHERE:
      raise caller.value_error(f'pad_mode="{mode}" is called "{_ELSEWHERE[mode]}" here.')
    caller.choice("pad_mode", mode, _MODES)
  if is_sequence(pad_mode) and len(given) != rank:
    raise caller.value_error(
      f"pad_mode has {len(given)} entries ({pad_mode!r}) but there are {rank} spatial axes. Give "
      "one mode, or one for each spatial axis."
    )
  if implied := isinstance(padding, str) and FLAX_MODES.get(padding.upper()):
    if {*given} not in ({"constant"}, {implied}):
      raise caller.value_error(
        f'padding={padding!r} means pad_mode="{implied}", but pad_mode is {pad_mode!r}. Leave '
        "pad_mode out, or give padding as numbers."
      )
    return (implied,) * rank
  return tuple(map(str, given if is_sequence(pad_mode) else given * rank))


def value_of(caller: Caller, pad_value: Any, modes: Sequence[str], dtype: np.dtype) -> Any:
  """`pad_value` as a scalar of `dtype`, or None if no spatial axis has constant padding."""
  value = _scalar(caller, pad_value, dtype)
  if not modes or "constant" in modes:
    return value
  if not isinstance(value, np.ndarray) or value != 0:
    raise caller.value_error(
      f'pad_value={pad_value!r} is for pad_mode="constant", not "{modes[0]}". Pass only one.'
    )
  return None


def pad(
  caller: Caller,
  x: jax.Array,
  spatial: Sequence[int],
  axes: Sequence[Axis],
  modes: Sequence[str],
  value: Any = None,
) -> tuple[jax.Array, tuple[Axis, ...]]:
  """`ops.boundaries.pad`, with errors that name the caller."""
  for i, axis, mode in zip(spatial, axes, modes, strict=True):
    pads = any(jax.core.max_dim(side, 0) != 0 for side in (axis.low, axis.high))
    if mode != "constant" and x.shape[i] == 0 and pads:
      raise caller.value_error(
        f'pad_mode="{mode}" cannot extend the empty axis of shape {x.shape}.'
      )
  try:
    return boundaries.pad(x, spatial, axes, modes, value)
  except jax.errors.InconclusiveDimensionOperation:
    mode = next(mode for mode in (*modes, "") if mode != "constant")
    raise caller.value_error(
      f'pad_mode="{mode}" cannot pad the symbolic shape {x.shape} by '
      f"{[(axis.low, axis.high) for axis in axes]}. Give padding as numbers, and constrain each "
      "symbolic size to exceed its padding, as in 'h >= 8'."
    ) from None


def unpad(
  caller: Caller, y: jax.Array, spatial: Sequence[int], axes: Sequence[Axis], modes: Sequence[str]
) -> jax.Array:
  """The adjoint of `pad`: adds the padding to the pixels that it was copied from."""
  shape = [*y.shape]
  for i, axis in zip(spatial, axes, strict=True):
    shape[i] = axis.size
  image = jax.typeof(y).update(shape=tuple(shape))
  return jax.linear_transpose(lambda x: pad(caller, x, spatial, axes, modes)[0], image)(y)[0]


def _scalar(caller: Caller, value: Any, dtype: np.dtype) -> jax.Array | np.ndarray:
  """`value` as a scalar of `dtype`: a NumPy array, or a JAX array if it is traced."""
  # A Python number is not converted to a JAX array, which would keep only 32 of its bits.
  value = value[()] if isinstance(value, np.ndarray) else value
  if not isinstance(value, int | float | complex | np.integer):
    array = caller.array("pad_value", value)
    if array.shape != ():
      raise caller.value_error(f"pad_value must be a scalar, got shape {array.shape}.")
    if isinstance(value, jax.core.Tracer):
      dtypes.check_holds(caller, "the type of x", dtype, {"pad_value": array})
      return array.astype(dtype)
  given = np.asarray(value)
  if given.dtype == dtype:
    return given
  number = given.item()
  number = number.real if number.imag == 0 else number
  with contextlib.suppress(OverflowError, TypeError, ValueError), np.errstate(all="ignore"):
    converted = np.asarray(number, dtype)
    kept = converted.item()
    # Rounding is fine, but not overflow, nor an infinity that the type turns into NaN.
    rounded = jnp.issubdtype(dtype, jnp.inexact) and cmath.isfinite(kept) and cmath.isfinite(number)
    if kept == number or rounded or (cmath.isnan(kept) and cmath.isnan(number)):
      return converted
  raise caller.value_error(f"pad_value={value!r} is not a value of x's type, {dtype}.")
