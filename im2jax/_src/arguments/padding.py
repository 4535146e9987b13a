"""Turns each form of the `padding` argument into a (low, high) pair for each axis."""

from collections.abc import Mapping, Sequence
import dataclasses
from typing import Any, TypeAlias

import jax

from im2jax._src.arguments.caller import Caller, PerAxis, is_sequence
from im2jax._src.windows.geometry import Axis
from im2jax._src.windows.sizes import MAX_INDEX, Size, ceil_div, dilated, surely_above

Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]

FLAX_MODES = {"CIRCULAR": "wrap", "REFLECT": "reflect"}
"""Flax's names for padding, which stand for an amount and a mode."""

_Sides: TypeAlias = Sequence[tuple[Size, Size]]


def sliding_axes(
  caller: Caller,
  sizes: Sequence[Size],
  window: Sequence[Size],
  strides: PerAxis,
  dilation: PerAxis,
  padding: Padding,
  has_modes: bool = True,
) -> tuple[Axis, ...]:
  """The axes of a convolution, a pool or `im2col`. `has_modes` allows the names in `FLAX_MODES`."""
  axes = _unpadded_axes(caller, sizes, window, strides, dilation)
  needed = [
    axis.read(ceil_div(axis.size, axis.stride) - 1, axis.window - 1) + 1 - axis.size
    for axis in axes
  ]
  spans = [dilated(axis.window, axis.dilation) - 1 for axis in axes]
  named: dict[str, _Sides] = {
    "CAUSAL": [(span, 0) for span in spans],
    "FULL": [(span, span) for span in spans],
  }
  if has_modes:  # Unlike "SAME", these take no account of the stride.
    named |= dict.fromkeys(FLAX_MODES, tuple((span // 2, (span + 1) // 2) for span in spans))
  sides = _sides(caller, padding, same=needed, others=named)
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
  """The axes of the forward convolution, with a flipped kernel, that equals a transposed one."""
  axes = _unpadded_axes(caller, sizes, window, strides, dilation)
  whole = [axis.read(axis.size - 1, axis.window - 1) + 1 for axis in axes]
  strided = [axis.size * axis.stride for axis in axes]
  excess = [a - b for a, b in zip(whole, strided, strict=True)]
  sides = _sides(caller, padding, same=excess, others={"CAUSAL": [(0, n) for n in excess]})
  extra = caller.on_space("output_padding", output_padding, len(axes), neutral=0)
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
    # An empty axis has no outputs, although the formula would give it `window - stride`.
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


def _unpadded_axes(
  caller: Caller, sizes: Sequence[Size], window: Sequence[Size], strides: PerAxis, dilation: PerAxis
) -> list[Axis]:
  steps = caller.on_space("strides", strides, len(sizes))
  gaps = caller.per_axis("dilation", dilation, len(sizes))
  return [Axis(*fields) for fields in zip(sizes, window, steps, gaps, strict=True)]


def _sides(
  caller: Caller, padding: Any, same: Sequence[Size], others: Mapping[str, _Sides]
) -> _Sides:
  """The (low, high) pair of each axis. `same` has the totals that `"SAME"` splits."""
  if isinstance(padding, str):
    name, names = padding.upper(), ("VALID", "SAME", "SAME_LOWER", *others)
    if name not in names:
      listed = ", ".join(f'"{name}"' for name in names)
      raise caller.value_error(f"padding must be numbers or one of {listed}, got {padding!r}.")
    if name in others:
      return others[name]
    totals = [0 if name == "VALID" else jax.core.max_dim(total, 0) for total in same]
    lows = [(total + (name == "SAME_LOWER")) // 2 for total in totals]
    return [(low, total - low) for low, total in zip(lows, totals, strict=True)]
  if not same and not is_sequence(padding) and caller.integer("padding", padding) != 0:
    raise caller.no_space_error("padding", padding)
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
