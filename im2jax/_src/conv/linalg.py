"""Builds a function for one of linalg's named convolutions, from its name."""

from collections.abc import Mapping
import dataclasses
from typing import Any, Protocol, Unpack

import jax
from jax.typing import ArrayLike

from im2jax._src.arguments import dtypes
from im2jax._src.arguments.caller import Caller, PerAxis
from im2jax._src.conv.request import Request, convolve
from im2jax._src.options import OptionKeywords
from im2jax._src.windows.dtypes import accumulator_of
from im2jax._src.windows.sizes import surely_above


class Operation(Protocol):
  def __call__(
    self,
    input: ArrayLike,
    filter: ArrayLike,
    init: ArrayLike | None = None,
    *,
    strides: PerAxis = 1,
    dilations: PerAxis = 1,
    **options: Unpack[OptionKeywords],
  ) -> jax.Array: ...


class QuantizedOperation(Protocol):
  def __call__(
    self,
    input: ArrayLike,
    filter: ArrayLike,
    input_zp: ArrayLike,
    filter_zp: ArrayLike,
    init: ArrayLike | None = None,
    *,
    strides: PerAxis = 1,
    dilations: PerAxis = 1,
    **options: Unpack[OptionKeywords],
  ) -> jax.Array: ...


def operation(name: str) -> Operation:
  def function(
    input: ArrayLike,
    filter: ArrayLike,
    init: ArrayLike | None = None,
    *,
    strides: PerAxis = 1,
    dilations: PerAxis = 1,
    **options: Unpack[OptionKeywords],
  ) -> jax.Array:
    return _run(name, input, filter, init, options, strides=strides, dilation=dilations)

  return _named(function, name)


def quantized_operation(name: str) -> QuantizedOperation:
  def function(
    input: ArrayLike,
    filter: ArrayLike,
    input_zp: ArrayLike,
    filter_zp: ArrayLike,
    init: ArrayLike | None = None,
    *,
    strides: PerAxis = 1,
    dilations: PerAxis = 1,
    **options: Unpack[OptionKeywords],
  ) -> jax.Array:
    zeros = dict(x_zero_point=input_zp, w_zero_point=filter_zp)
    return _run(name, input, filter, init, options, strides=strides, dilation=dilations, **zeros)

  return _named(function, name)


_ARGUMENT_NAMES = {
  "x": "input",
  "w": "filter",
  "dilation": "dilations",
  "x_zero_point": "input_zp",
  "w_zero_point": "filter_zp",
}


@dataclasses.dataclass(frozen=True)
class _Axes:
  """An operation's axes, in the letters of its name."""

  input: str
  filter: str
  result: str

  @classmethod
  def of(cls, name: str) -> "_Axes":
    _, rank, *layouts = name.removeprefix("depthwise_").removesuffix("_q").split("_")
    if not layouts:
      return cls(*["dhw"[-int(rank[0]) :]] * 3)
    input, filter = layouts
    result = input.replace("c", "f") if "f" in filter else input + "m" * ("m" in filter)
    return cls(input, filter, result)


def _named(function: Any, name: str) -> Any:
  axes = _Axes.of(name)
  shapes = [f"[{', '.join(letters.upper())}]" for letters in dataclasses.astuple(axes)]
  zero_points = "`input_zp` and `filter_zp` are subtracted first. " if name.endswith("_q") else ""
  function.__name__ = function.__qualname__ = name
  function.__module__ = "im2jax.linalg"
  function.__doc__ = (
    f"MLIR's `linalg.{name}`: input {shapes[0]} and filter {shapes[1]} give {shapes[2]}.\n\n"
    f"There is no padding. {zero_points}The result is added to `init`, if given, and has its "
    "type.\n"
    "`strides` and `dilations` are an int or one for each spatial axis. `**options` are\n"
    "`strategy`, `max_column_bytes`, `fast_math` and `onednn`."
  )
  return function


def _run(
  name: str, input: Any, filter: Any, init: Any, options: Mapping[str, Any], **keywords: Any
) -> jax.Array:
  caller, axes = Caller(f"linalg.{name}", _ARGUMENT_NAMES), _Axes.of(name)
  x, w = _operand(caller, "x", input, axes.input), _operand(caller, "w", filter, axes.filter)
  sizes = dict(zip(axes.filter, w.shape, strict=True))
  for letter, size in zip(axes.input, x.shape, strict=True):
    if letter in "gc" and size != sizes[letter]:
      raise caller.value_error(
        f"input has {size} {'groups' if letter == 'g' else 'channels'} (shape {x.shape}, layout "
        f"{axes.input.upper()}) but filter expects {sizes[letter]} (shape {w.shape}, layout "
        f"{axes.filter.upper()})."
      )
  if any(size == 0 for letter, size in sizes.items() if letter in "dhw"):
    raise caller.value_error(f"filter has an empty window (shape {w.shape}).")
  if init is not None:
    init = _operand(caller, "init", init, axes.result)
    dtypes.check_holds(caller, "init", init.dtype, {"x": x, "w": w})
    keywords["preferred_element_type"] = accumulator_of(init.dtype)

  layout, kernel_layout = axes.input, axes.filter
  if "c" not in layout:
    x, w, layout, kernel_layout = (
      x[None, ..., None],
      w[..., None, None],
      f"n{layout}c",
      f"{layout}cf",
    )
  groups = sizes.get("g", 1)
  if groups == 0:  # lax needs at least one group, so use one empty group.
    groups, w = 1, jax.lax.slice_in_dim(w, 0, 0, axis=kernel_layout.index("c"))
  if "g" in layout:
    x, layout = _merge_groups(x, layout, "c")
    w, kernel_layout = _merge_groups(w, kernel_layout, "f")
  depthwise = "f" not in kernel_layout
  request = Request(
    convention="depthwise" if depthwise else "dense",
    options=options,
    groups=groups,
    layout=layout,
    kernel_layout=kernel_layout if depthwise else kernel_layout.replace("c", "i").replace("f", "o"),
    **keywords,
  )
  y = convolve(caller, x, w, request)
  sizes |= {letter: size for letter, size in zip(layout, y.shape, strict=True) if letter != "c"}
  y = y.reshape([sizes[letter] for letter in axes.result])
  if init is None:
    return y
  whole = y.shape
  # In MLIR the shape of `init` sets the loop bounds, so the outputs past it are dropped.
  for axis, letter in enumerate(axes.result):
    if letter in "dhw" and surely_above(y.shape[axis], init.shape[axis]):
      y = jax.lax.slice_in_dim(y, 0, init.shape[axis], axis=axis)
  if init.shape != y.shape:
    raise caller.value_error(f"init has shape {init.shape} but the result has shape {whole}.")
  return (y + init.astype(y.dtype)).astype(init.dtype)


def _operand(caller: Caller, argument: str, value: Any, letters: str) -> jax.Array:
  array = caller.array(argument, value)
  if array.ndim != len(letters):
    raise caller.value_error(
      f"{caller[argument]} needs the {len(letters)} axes {letters.upper()}, got shape "
      f"{array.shape}."
    )
  return array


def _merge_groups(array: jax.Array, letters: str, into: str) -> tuple[jax.Array, str]:
  """Makes the group axis the major part of the axis `into`."""
  merged = letters.replace("g", "")
  array = array.transpose([letters.index(letter) for letter in merged.replace(into, "g" + into)])
  axis = merged.index(into)
  return jax.lax.collapse(array, axis, axis + 2), merged
