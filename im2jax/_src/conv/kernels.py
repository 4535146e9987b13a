"""Checks a kernel against its input, and brings it into the form that lax's convolution takes."""

from collections.abc import Sequence
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from im2jax._src.arguments.caller import Caller
from im2jax._src.arguments.layouts import Layout, bare_hint, batch_hint, kernel_layout_of
from im2jax._src.windows.geometry import channels_last
from im2jax._src.windows.sizes import Size


@dataclasses.dataclass(frozen=True)
class Kernel:
  array: jax.Array
  spec: Sequence[int]  # The positions of the features, the channels and the spatial axes.
  groups: Size

  @property
  def features(self) -> Size:
    return self.array.shape[self.spec[0]]

  @property
  def window(self) -> list[Size]:
    return [self.array.shape[axis] for axis in self.spec[2:]]


def dense(
  caller: Caller, x: jax.Array, image: Layout, w: jax.Array, text: Any, groups: Any
) -> Kernel:
  """Checks `conv`'s kernel, whose I axis has the size of one group's channels."""
  groups = _groups(caller, x, image, groups)
  usual = {"Flax": f"{image.letters}IO", "PyTorch": f"OI{image.letters}"}
  layout = kernel_layout_of(caller, w, _or_default(text, image, usual), "OI", x, image)
  _check_channels(caller, x, image, w, layout, "I", groups, usual)
  kernel = Kernel(w, layout.spec, groups)
  if kernel.features % groups != 0:
    raise caller.value_error(
      f"groups={groups} does not divide the {kernel.features} output features of {caller['w']} "
      f"({layout.describe(w)})."
    )
  return kernel


def depthwise(caller: Caller, x: jax.Array, image: Layout, w: jax.Array, text: Any) -> Kernel:
  """Converts a depthwise kernel (axes C and optionally M, or else I and O) to a grouped one."""
  channels, letters = x.shape[image.spec[1]], image.letters
  if isinstance(text, str) and {"I", "O"} <= set(text.upper()):
    w, text = _with_multiplier(caller, x, image, w, text), letters + "CM"
  if text is None:
    if w.ndim not in (x.ndim - 1, x.ndim):
      raise caller.value_error(
        f"{caller['x']} has {len(letters)} spatial axes ({image.describe(x)}), so {caller['w']} "
        f"needs {x.ndim - 1} axes, or {x.ndim} with a multiplier, but has shape {w.shape}."
        f"{batch_hint(caller, w.ndim > x.ndim and not image.lacks)}"
      )
    named = "CM" if w.ndim == x.ndim else "C"
    text = letters + named if image.channels_last else named + letters
  named = "CM" if isinstance(text, str) and "M" in text.upper() else "C"
  layout = kernel_layout_of(caller, w, text, named, x, image)
  usual = {"channels-last": letters + named, "channels-first": named + letters}
  usual |= {"Flax": f"{letters}IO", "PyTorch": f"OI{letters}"} if named == "CM" else {}
  _check_channels(caller, x, image, w, layout, "C", 1, usual)
  w = w.transpose(*layout.spec[len(named) :], *layout.spec[: len(named)])
  rank = len(letters)
  features = channels * (w.shape[-1] if named == "CM" else 1)
  # lax needs at least one group, so an input without channels gets one empty group.
  groups, per_group = (1, 0) if channels == 0 else (channels, 1)
  w = w.reshape(*w.shape[:rank], per_group, features)
  return Kernel(w, channels_last(rank).rhs_spec, groups)


def transposed(
  caller: Caller, x: jax.Array, image: Layout, w: jax.Array, text: Any, groups: Any
) -> Kernel:
  """Converts `conv_transpose`'s kernel (O is one group's features) to lax's, flipped in space."""
  groups = _groups(caller, x, image, groups)
  usual = {"Flax": f"{image.letters}IO", "PyTorch": f"IO{image.letters}"}
  usual["Keras"] = f"{image.letters}OI"
  layout = kernel_layout_of(caller, w, _or_default(text, image, usual), "IO", x, image)
  _check_channels(caller, x, image, w, layout, "I", 1, usual)
  rank = len(image.letters)
  w = jnp.flip(w.transpose(*layout.spatial, *layout.spec[:2]), range(rank))
  *window, channels, features = w.shape
  w = w.reshape(*window, groups, channels // groups, features).swapaxes(rank, rank + 1)
  w = w.reshape(*window, channels // groups, groups * features)
  return Kernel(w, channels_last(rank).rhs_spec, groups)


def bare(caller: Caller, image: Layout, w: jax.Array, text: Any) -> tuple[jax.Array, str]:
  """For an image without a channel axis: returns `w` with I and O axes added, and its layout."""
  text = image.letters if text is None else text
  if not isinstance(text, str) or sorted(text.upper()) != sorted(image.letters):
    raise caller.value_error(
      f'layout {image.typed} has no channels, so kernel_layout must have just the axes "'
      f'{image.letters}", got {text!r}.'
    )
  if w.ndim != len(text):
    raise caller.value_error(
      f"layout {image.typed} has no channels, so {caller['w']} is a bare window with {len(text)} "
      f"axes, but it has shape {w.shape}."
    )
  return w[..., None, None], f"{text}IO"


def _with_multiplier(
  caller: Caller, x: jax.Array, image: Layout, w: jax.Array, text: str
) -> jax.Array:
  """Reshapes a kernel with I and O axes and one group per channel to `[*window, C, M]`."""
  layout, channels = kernel_layout_of(caller, w, text, "OI", x, image), x.shape[image.spec[1]]
  features, per_group, *window = (w.shape[axis] for axis in layout.spec)
  multiplier = 0 if channels == 0 else features // channels
  if per_group != 1 or multiplier * channels != features:
    raise caller.value_error(
      f"{caller['x']} has {channels} channels ({image.describe(x)}), so {caller['w']} needs an I "
      f"of 1 and an O that is a multiple of {channels}, but has {layout.describe(w)}."
    )
  return w.transpose(*layout.spatial, *layout.spec[:2]).reshape(*window, channels, multiplier)


def _or_default(text: Any, image: Layout, usual: dict[str, str]) -> Any:
  return usual["Flax" if image.channels_last else "PyTorch"] if text is None else text


def _groups(caller: Caller, x: jax.Array, image: Layout, groups: Any) -> Size:
  groups, channels = caller.integer("groups", groups, minimum=1), x.shape[image.spec[1]]
  if channels % groups != 0:
    raise caller.value_error(
      f"groups={groups} does not divide the {channels} channels of {caller['x']} "
      f"({image.describe(x)})."
    )
  return groups


def _check_channels(
  caller: Caller,
  x: jax.Array,
  image: Layout,
  w: jax.Array,
  layout: Layout,
  letter: str,
  groups: Size,
  usual: dict[str, str],
) -> None:
  """Checks that `groups` times the axis `letter` of `w` is the number of channels of `x`."""
  channels, expected = x.shape[image.spec[1]], w.shape[layout.text.index(letter)] * groups
  if channels == expected:
    return

  def fits(text: str) -> bool:
    if letter in text:
      return w.shape[text.index(letter)] * groups == channels
    # A dense kernel with a group per channel.
    return (
      w.shape[text.index("I")] == 1 and channels != 0 and w.shape[text.index("O")] % channels == 0
    )

  hints = [
    f'For {name} weights pass kernel_layout="{text}".' for name, text in usual.items() if fits(text)
  ]
  if not image.letters and not image.lacks and not hints:
    hints.append(bare_hint(2).strip().replace("its", "x's"))
  side, order, axis = ("first", "NC{}", 1) if image.channels_last else ("last", "N{}C", -1)
  moved = image.as_typed(order.format(image.letters))
  # Another layout has another default for the kernel, so the advice names both.
  hints += [
    f'If x is channels-{side}, pass layout="{moved}" and kernel_layout="{text}".'
    for text in (layout.text, *usual.values())
    if letter in text and w.shape[text.index(letter)] * groups == x.shape[axis]
  ]
  has_one_axis_more = letter == "C" and w.ndim == x.ndim and not image.lacks
  if has_one_axis_more and image.channels_last and w.shape[-1] == channels:
    hints.append(batch_hint(caller, True).strip())  # Read without an M axis, `w` would fit.
  per_group = expected // groups
  is_dense = letter == "I" and layout.text.index(letter) == layout.spec[1]
  if is_dense and per_group != 0 and channels % per_group == 0:
    hints.append(f"For a grouped convolution pass groups={channels // per_group}.")
  hint = f" {hints[0]}" if hints and caller["x"] == "x" else ""  # MLIR's ops have fixed layouts.
  grouping = "" if groups == 1 else f", groups={groups}"
  raise caller.value_error(
    f"{caller['x']} has {channels} channels ({image.describe(x)}) but {caller['w']} expects "
    f"{expected} ({layout.describe(w)}{grouping}).{hint}"
  )
