"""Reads layout strings such as `"NHWC"` and `"OIHW"`."""

import dataclasses
from typing import Any

import jax
from jax import lax

from im2jax._src.arguments.caller import Caller, is_sequence
from im2jax._src.windows.geometry import in_layout
from im2jax._src.windows.sizes import is_static

# By default, n spatial axes are named by the last n of these letters.
_SPATIAL_LETTERS = "9876543210ABEJKLPQRSTUVXYZDHW"


@dataclasses.dataclass(frozen=True)
class Layout:
  """An array's layout: two named axes, such as N and C, and the spatial ones.

  Attributes:
    text: a letter for each axis.
    spec: the positions of the two named axes, then of the spatial ones.
    lacks: the named axes that the user's arrays do not have. `complete` adds them, with size 1.
  """

  text: str
  spec: tuple[int, ...]
  lacks: str = ""

  @property
  def spatial(self) -> tuple[int, ...]:
    return self.spec[2:]

  @property
  def letters(self) -> str:
    return "".join(self.text[axis] for axis in self.spatial)

  @property
  def channels_last(self) -> bool:
    return self.spec[1] == len(self.spec) - 1

  @property
  def typed(self) -> str:
    return self.as_typed(self.text)

  def as_typed(self, text: str) -> str:
    return "".join(letter for letter in text if letter not in self.lacks)

  def complete(self, array: jax.Array) -> jax.Array:
    return lax.expand_dims(array, [*map(self.text.index, self.lacks)]) if self.lacks else array

  def strip(self, array: jax.Array) -> jax.Array:
    return lax.squeeze(array, [*map(self.text.index, self.lacks)]) if self.lacks else array

  def from_channels_last(self, array: jax.Array) -> jax.Array:
    order = (0, array.ndim - 1, *range(1, array.ndim - 1))
    return self.strip(array.transpose(in_layout(order, self.spec)))

  def describe(self, array: jax.Array) -> str:
    shape = (
      n for n, letter in zip(array.shape, self.text, strict=True) if letter not in self.lacks
    )
    return f"shape {tuple(shape)}, layout {self.typed}"


def image_layout(caller: Caller, layout: Any, rank: int) -> Layout:
  """Parses `layout`. None gives channels-last with `rank` spatial axes; else `rank` is unused."""
  if layout is None:
    if rank > len(_SPATIAL_LETTERS):
      raise caller.value_error(
        f"a layout has at most {len(_SPATIAL_LETTERS)} spatial axes, got {rank}. "
        "im2jax.conv_general_dilated takes more."
      )
    layout = f"N{_letters(rank)}C"
  text = _checked(caller, "layout", layout, "", example="NHWC")
  if taken := sorted(set(text) & set("IOM")):
    raise caller.value_error(
      f"layout={layout!r} has {' and '.join(taken)}, which name a kernel's axes. Pass the kernel's "
      'layout as kernel_layout, and name spatial axes as "NDHWC" does.'
    )
  lacks = "".join(letter for letter in "NC" if letter not in text)
  text = "N" * ("N" in lacks) + text + "C" * ("C" in lacks)
  spatial = (axis for axis, letter in enumerate(text) if letter not in "NC")
  return Layout(text, (text.index("N"), text.index("C"), *spatial), lacks)


def layout_of(caller: Caller, x: jax.Array, layout: Any) -> Layout:
  """The layout of the image `x`."""
  parsed = image_layout(caller, layout, max(x.ndim - 2, 0))
  if len(parsed.typed) != x.ndim:
    hint = batch_hint(caller, x.ndim < len(parsed.typed) and "N" not in parsed.lacks)
    raise caller.value_error(
      f"{caller['x']} has {x.ndim} axes (shape {x.shape}) but layout {parsed.typed} has "
      f"{len(parsed.typed)}.{bare_hint(x.ndim) if layout is None else hint}"
    )
  return parsed


def to_channels_last(caller: Caller, image: Layout, x: jax.Array) -> jax.Array:
  """Returns `x` as `[N, *space, C]`. It needs a spatial axis, and only N may be symbolic."""
  y = image.complete(x).transpose(image.spec[0], *image.spatial, image.spec[1])
  if not image.spatial:
    raise caller.no_space_error("layout", image.typed)
  if not is_static(*y.shape[1:]):
    raise caller.value_error(f"only the batch may be symbolic, got shape {x.shape}.")
  return y


def layout_and_window(
  caller: Caller, x: jax.Array, window: Any, layout: Any
) -> tuple[Layout, tuple[int, ...]]:
  """The layout of the image `x`, and the window's size on each of its spatial axes."""
  if is_sequence(window) and layout is None and len(window) == x.ndim - 1:
    raise caller.value_error(
      f"window={window!r} is for an array with {x.ndim + 1} axes, but x has shape {x.shape}."
      + f" Give one size for each of its {x.ndim - 2} spatial axes."
      + batch_hint(caller, True)
    )
  if is_sequence(window) and layout is None and len(window) == x.ndim:
    raise caller.value_error(
      f"window={window!r} has a size for each axis of x (shape {x.shape}), whose first and last "
      f"are the batch and the channels.{bare_hint(x.ndim)}"
    )
  image = layout_of(caller, x, layout)
  return image, caller.on_space("window", window, len(image.spatial))


def kernel_layout_of(
  caller: Caller, w: jax.Array, text: Any, named: str, x: jax.Array, image: Layout
) -> Layout:
  """The layout of the kernel `w`. `named` has the letters of its non-spatial axes."""
  example = image.letters + ("IO" if named == "OI" else named)
  text = _checked(caller, "kernel_layout", text, named, example)
  letters = "".join(letter for letter in text if letter not in named)
  if len(text) != w.ndim or len(letters) != len(image.letters):
    raise caller.value_error(
      f"{caller['x']} has {len(image.letters)} spatial axes ({image.describe(x)}), which does not "
      f"fit {caller['w']} of shape {w.shape} with layout {text}."
      f"{batch_hint(caller, w.ndim == x.ndim + 1 and not image.lacks)}"
    )
  if set(letters) == set(image.letters):
    letters = image.letters
  elif any(a != b and a in image.letters for a, b in zip(letters, image.letters, strict=True)):
    raise caller.value_error(
      f"kernel_layout {text} and layout {image.text} name different spatial axes. Use the same "
      "letters in both."
    )
  return Layout(text, tuple(text.index(letter) for letter in named + letters))


def batch_hint(caller: Caller, applies: bool) -> str:
  return f" If the batch axis is missing, add it with {caller['x']}[None]." if applies else ""


def bare_hint(rank: int) -> str:
  return f' If all its axes are spatial, pass layout="{_letters(rank)}".' if rank else ""


def _letters(rank: int) -> str:
  return _SPATIAL_LETTERS[len(_SPATIAL_LETTERS) - rank :]


def _checked(caller: Caller, argument: str, text: Any, named: str, example: str) -> str:
  if not isinstance(text, str):
    raise caller.type_error(f'{argument} must be a string such as "{example}", got {text!r}.')
  upper = text.upper()
  if not (upper.isalnum() and len(set(upper)) == len(upper) and set(named) <= set(upper)):
    needs = f"{' and '.join(named)}, and one other letter" if named else "a letter of its own"
    raise caller.value_error(
      f'{argument} must have {needs} for each {"spatial " * bool(named)}axis, as "{example}" does; '
      f"got {text!r}."
    )
  return upper
