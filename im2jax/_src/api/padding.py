"""Turns the forms of `padding` into the two sides of each axis, and applies `pad_mode`."""

from collections.abc import Callable, Sequence
import dataclasses
import functools
from typing import Any, TypeAlias

import jax
from jax import lax
import jax.numpy as jnp

from im2jax._src.api.arguments import Caller, PerAxis, is_sequence
from im2jax._src.windows.geometry import Axis
from im2jax._src.windows.sizes import MAX_INDEX, Size, ceil_div, dilated, surely_above

Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]

PAD_MODES = ("constant", "reflect", "edge", "wrap")
_NAMES = ("VALID", "SAME", "SAME_LOWER", "CAUSAL")
_MODES_ELSEWHERE = {"CIRCULAR": "wrap", "REFLECT": "reflect"}  # Flax's names for padding.
_TAKE_PAD_MODE = ("conv", "depthwise_conv", "im2col")


def sliding_axes(
  caller: Caller,
  sizes: Sequence[Size],
  window: Sequence[Size],
  strides: PerAxis,
  dilation: PerAxis,
  padding: Padding,
) -> tuple[Axis, ...]:
  """The axes of a convolution or of patches."""
  axes = _unpadded_axes(caller, sizes, window, strides, dilation)
  needed = [
    axis.read(ceil_div(axis.size, axis.stride) - 1, axis.window - 1) + 1 - axis.size
    for axis in axes
  ]
  spans = [dilated(axis.window, axis.dilation) - 1 for axis in axes]
  sides = _sides(caller, padding, same=needed, causal=[(span, 0) for span in spans])
  axes = [
    dataclasses.replace(a, low=low, high=high) for a, (low, high) in zip(axes, sides, strict=True)
  ]
  if any(surely_above(0, axis.padded) for axis in axes):
    raise caller.value_error(
      f"{caller.show('padding', padding)} crops more than the spatial sizes {tuple(sizes)} have."
    )
  if any(surely_above(a.padded, jax.core.max_dim(a.size, MAX_INDEX)) for a in axes):
    raise caller.value_error(
      f"{caller.show('padding', padding)} gives the spatial sizes {tuple(a.padded for a in axes)}, "
      "past the limit of 2**31 - 1, set by 32-bit indices."
    )
  return tuple(axes)


def transposed_axes(
  caller: Caller,
  sizes: Sequence[Size],
  window: Sequence[Size],
  strides: PerAxis,
  dilation: PerAxis,
  padding: Padding,
  output_padding: PerAxis,
  output_shape: PerAxis | None,
) -> tuple[Axis, ...]:
  """The axes of the convolution over the reversed kernel that a transposed one equals."""
  axes = _unpadded_axes(caller, sizes, window, strides, dilation)
  whole = [axis.read(axis.size - 1, axis.window - 1) + 1 for axis in axes]
  strided = [axis.size * axis.stride for axis in axes]
  excess = [a - b for a, b in zip(whole, strided, strict=True)]
  sides = _sides(caller, padding, same=excess, causal=[(0, total) for total in excess])
  extra = caller.per_axis("output_padding", output_padding, len(axes), minimum=0)
  if output_shape is not None:
    if any(n != 0 for n in extra):
      raise caller.value_error(
        f"output_padding={output_padding!r} and output_shape={output_shape!r} both set the far "
        "side of the result. Pass only one of them."
      )
    outputs = caller.per_axis("output_shape", output_shape, len(axes), minimum=0)
  else:
    cropped = [size - low - high for size, (low, high) in zip(whole, sides, strict=True)]
    if isinstance(padding, str) and padding.upper() != "VALID":
      cropped = strided
    # An empty axis scatters nothing, where the formula would give it a window less a stride.
    outputs = tuple(
      more + (0 if axis.size == 0 else size)
      for axis, size, more in zip(axes, cropped, extra, strict=True)
    )
  if any(surely_above(0, size) for size in outputs):
    raise caller.value_error(
      f"{caller.show('padding', padding)} crops more than the result's sizes {tuple(whole)} have."
    )
  return tuple(
    Axis(
      axis.size,
      axis.window,
      dilation=axis.dilation,
      low=dilated(axis.window, axis.dilation) - 1 - low,
      input_dilation=axis.stride,
    ).with_output(output)
    for axis, (low, _), output in zip(axes, sides, outputs, strict=True)
  )


def pad_explicitly(
  caller: Caller,
  x: jax.Array,
  spatial: Sequence[int],
  axes: Sequence[Axis],
  mode: str,
  value: Any = 0,
) -> tuple[jax.Array, tuple[Axis, ...]]:
  """Pads the `spatial` axes of `x` as `jnp.pad` does. Returns it with axes that only crop."""
  widths = [(0, 0)] * x.ndim
  remaining = []
  for i, axis in zip(spatial, axes, strict=True):
    low, high = widths[i] = jax.core.max_dim(axis.low, 0), jax.core.max_dim(axis.high, 0)
    if mode != "constant" and axis.size == 0 and widths[i] != (0, 0):
      raise caller.value_error(
        f'pad_mode="{mode}" cannot extend the empty axis of shape {x.shape}.'
      )
    size = axis.size + low + high
    remaining.append(
      dataclasses.replace(axis, size=size, low=axis.low - low, high=axis.high - high)
    )
  if all(width == (0, 0) for width in widths):
    return x, tuple(axes)
  if mode == "constant":
    # lax.pad cannot differentiate by its value alone, so the value comes in by selection.
    config = [(low, high, 0) for low, high in widths]
    inside = lax.pad(jnp.ones(x.shape, bool), False, config)
    return jnp.where(inside, lax.pad(x, jnp.zeros((), x.dtype), config), value), tuple(remaining)
  # jnp.pad slices every axis, which fails on a sharded batch, so it sees only the spatial ones.
  sides = [widths[i] for i in sorted(spatial)]
  extend: Callable[..., jax.Array] = functools.partial(jnp.pad, pad_width=sides, mode=mode)
  for i in sorted(set(range(x.ndim)) - set(spatial)):
    extend = jax.vmap(extend, i, i)
  try:
    return extend(x), tuple(remaining)
  except jax.errors.InconclusiveDimensionOperation:
    raise caller.value_error(
      f'pad_mode="{mode}" cannot pad the symbolic shape {x.shape} by {sides}. Give padding as '
      "numbers, and the sizes lower bounds above them."
    ) from None


def _unpadded_axes(
  caller: Caller, sizes: Sequence[Size], window: Sequence[Size], strides: PerAxis, dilation: PerAxis
) -> list[Axis]:
  steps = caller.per_axis("strides", strides, len(sizes))
  gaps = caller.per_axis("dilation", dilation, len(sizes))
  return [Axis(*fields) for fields in zip(sizes, window, steps, gaps, strict=True)]


def _sides(
  caller: Caller, padding: Any, same: Sequence[Size], causal: Sequence[tuple[Size, Size]]
) -> Sequence[tuple[Size, Size]]:
  """The (low, high) pair of each axis. `same` has the totals that `"SAME"` splits."""
  if isinstance(padding, str):
    name = padding.upper()
    if name not in _NAMES:
      listed = ", ".join(f'"{name}"' for name in _NAMES)
      mode = _MODES_ELSEWHERE.get(name)
      hint = f' For that, pass padding="SAME" and pad_mode="{mode}".' if mode else ""
      raise caller.value_error(
        f"padding must be numbers or one of {listed}, got {padding!r}."
        + hint * (caller.function in _TAKE_PAD_MODE)
      )
    totals = [0 if name == "VALID" else jax.core.max_dim(total, 0) for total in same]
    lows = [(total + (name == "SAME_LOWER")) // 2 for total in totals]
    return (
      causal if name == "CAUSAL" else [(low, n - low) for low, n in zip(lows, totals, strict=True)]
    )
  items = padding if is_sequence(padding) else [padding] * len(same)
  pairs = [item if is_sequence(item) else (item, item) for item in items]
  if len(pairs) != len(same) or any(len(pair) != 2 for pair in pairs):
    raise caller.value_error(
      f"{caller['padding']}={padding!r} does not fit {len(same)} spatial axes. Give a name such as "
      '"SAME", one integer, or an integer or a (low, high) pair for each axis.'
    )
  return [
    (caller.integer("padding", low, whole=padding), caller.integer("padding", high, whole=padding))
    for low, high in pairs
  ]
