"""What padding holds: `pad_mode` and `pad_value`."""

import cmath
from collections.abc import Sequence
import contextlib
import dataclasses
import functools
from typing import Any, TypeAlias

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.api import dtypes
from im2jax._src.api.arguments import Caller, is_sequence
from im2jax._src.api.padding import FLAX_MODES, Padding
from im2jax._src.windows.geometry import Axis
from im2jax._src.windows.sizes import is_static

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
  """`pad_value` as a scalar of `dtype`, or None if no axis holds it."""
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
  """Pads the `spatial` axes of `x` as `jnp.pad` does, and returns the axes that are left.

  They keep their crops. With no `value` they also keep constant padding, which is free later.
  """
  rest, config = left_over(axes, modes, value is not None), [(0, 0, 0)] * x.ndim
  for i, axis, after, mode in zip(spatial, axes, rest, modes, strict=True):
    sides = (axis.low - after.low, axis.high - after.high)
    if mode == "constant":
      config[i] = (*sides, 0)
    elif sides != (0, 0):
      x = _extend(caller, x, i, sides, mode)
  if all(sides == (0, 0, 0) for sides in config):
    return x, rest
  if not isinstance(value, jax.core.Tracer):
    x = lax.pad(x, value, config)
  else:
    # lax.pad cannot differentiate by its value alone, so the value comes in by selection.
    inside = lax.pad(jnp.ones(x.shape, bool), False, config)
    x = jnp.where(inside, lax.pad(x, jnp.zeros((), x.dtype), config), value)
  return x, rest


def left_over(
  axes: Sequence[Axis], modes: Sequence[str], has_value: bool = False
) -> tuple[Axis, ...]:
  """The axes of the array that `pad` returns."""

  def padded(axis: Axis) -> Axis:
    low, high = jax.core.max_dim(axis.low, 0), jax.core.max_dim(axis.high, 0)
    size = axis.size + low + high
    return dataclasses.replace(axis, size=size, low=axis.low - low, high=axis.high - high)

  pairs = zip(axes, modes, strict=True)
  return tuple(padded(axis) if has_value or mode != "constant" else axis for axis, mode in pairs)


def unpad(
  caller: Caller, y: jax.Array, spatial: Sequence[int], axes: Sequence[Axis], modes: Sequence[str]
) -> jax.Array:
  """The adjoint of `pad`: adds the padding to the pixels that it was copied from."""
  shape = [*y.shape]
  for i, axis in zip(spatial, axes, strict=True):
    shape[i] = axis.size
  image = jax.typeof(y).update(shape=tuple(shape))
  return jax.linear_transpose(lambda x: pad(caller, x, spatial, axes, modes)[0], image)(y)[0]


def _extend(
  caller: Caller, x: jax.Array, axis: int, sides: tuple[int, int], mode: Any
) -> jax.Array:
  if x.shape[axis] == 0:
    raise caller.value_error(f'pad_mode="{mode}" cannot extend the empty axis of shape {x.shape}.')
  size, (low, high) = x.shape[axis], sides
  part = functools.partial(lax.slice_in_dim, x, axis=axis)

  def repeated(position: int, count: int) -> jax.Array:
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return lax.broadcast_in_dim(part(position, position + 1), shape, range(x.ndim))

  # Not jnp.pad, which slices every axis and so fails on a sharded batch.
  try:
    skip = int(mode == "reflect")
    if mode == "edge":
      before, after = repeated(0, low), repeated(size - 1, high)
    elif max(low, high) > size - skip:  # The padding repeats the image more than once.
      if not is_static(size, low, high):
        raise jax.errors.InconclusiveDimensionOperation("the padding exceeds the image")
      return jnp.take(x, np.pad(np.arange(size, dtype=np.int32), sides, mode), axis, mode="clip")
    elif mode == "wrap":
      before, after = part(size - low, size), part(0, high)
    else:
      ends = part(skip, skip + low), part(size - skip - high, size - skip)
      before, after = (lax.rev(end, [axis]) for end in ends)
    return lax.concatenate([v for v in (before, x, after) if v.shape[axis] != 0], axis)
  except jax.errors.InconclusiveDimensionOperation:
    raise caller.value_error(
      f'pad_mode="{mode}" cannot pad the symbolic shape {x.shape} by {sides}. Give padding as '
      "numbers, and the sizes lower bounds above them."
    ) from None


def _scalar(caller: Caller, value: Any, dtype: np.dtype) -> jax.Array | np.ndarray:
  """`value` as a scalar of `dtype`: NumPy's, unless it is traced."""
  # A plain number does not pass through an array, which would keep only 32 of its bits.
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
