"""Reads layout strings such as `"NHWC"` and `"OIHW"`."""

import dataclasses
from typing import Any

import jax

from im2jax._src.api.arguments import Caller, is_sequence

# The default letters of the spatial axes are the last ones of these.
_SPATIAL_LETTERS = "9876543210ABEJKLPQRSTUVXYZDHW"


@dataclasses.dataclass(frozen=True)
class Layout:
  """An array's layout: two named axes, such as N and C, and the spatial ones."""

  text: str
  spec: tuple[int, ...]  # The positions of the two named axes, then of the spatial ones.

  @property
  def spatial(self) -> tuple[int, ...]:
    return self.spec[2:]

  @property
  def letters(self) -> str:
    return "".join(self.text[axis] for axis in self.spatial)

  @property
  def channels_last(self) -> bool:
    return self.spec[1] == len(self.spec) - 1

  def describe(self, array: jax.Array) -> str:
    return f"shape {array.shape}, layout {self.text}"


def image_layout(caller: Caller, layout: Any, rank: int) -> Layout:
  """The layout of an image with `rank` spatial axes; `layout` itself may name another number."""
  if layout is None:
    layout = f"N{_SPATIAL_LETTERS[len(_SPATIAL_LETTERS) - rank :]}C"
  text = _checked(caller, "layout", layout, "NC", example="NHWC")
  if taken := sorted(set(text) & set("IOM")):
    raise caller.value_error(
      f"layout={layout!r} has {' and '.join(taken)}, which name a kernel's axes. Pass the kernel's "
      'layout as kernel_layout, and name spatial axes as "NDHWC" does.'
    )
  spatial = (axis for axis, letter in enumerate(text) if letter not in "NC")
  return Layout(text, (text.index("N"), text.index("C"), *spatial))


def layout_of(caller: Caller, x: jax.Array, layout: Any) -> Layout:
  """The layout of the image `x`."""
  parsed = image_layout(caller, layout, max(x.ndim - 2, 0))
  if len(parsed.text) != x.ndim:
    raise caller.value_error(
      f"{caller['x']} has {x.ndim} axes (shape {x.shape}) but layout {parsed.text} has "
      f"{len(parsed.text)}.{batch_hint(caller, x.ndim < len(parsed.text))}"
    )
  return parsed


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
  image = layout_of(caller, x, layout)
  return image, caller.per_axis("window", window, len(image.spatial))


def kernel_layout_of(
  caller: Caller, w: jax.Array, text: Any, named: str, x: jax.Array, image: Layout
) -> Layout:
  """The layout of the kernel `w`, whose axes beside the spatial ones are the two in `named`."""
  example = image.letters + ("IO" if named == "OI" else named)
  text = _checked(caller, "kernel_layout", text, named, example)
  letters = "".join(letter for letter in text if letter not in named)
  if len(text) != w.ndim or len(letters) != len(image.letters):
    raise caller.value_error(
      f"{caller['x']} has {len(image.letters)} spatial axes ({image.describe(x)}), which does not "
      f"fit {caller['w']} of shape {w.shape} with layout {text}."
      f"{batch_hint(caller, w.ndim == x.ndim + 1)}"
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


def _checked(caller: Caller, argument: str, text: Any, named: str, example: str) -> str:
  if not isinstance(text, str):
    raise caller.type_error(f'{argument} must be a string such as "{example}", got {text!r}.')
  upper = text.upper()
  if not (upper.isalnum() and len(set(upper)) == len(upper) and set(named) <= set(upper)):
    unbatched = named == "NC" and set(upper) <= set("CDHW") and "C" in upper
    raise caller.value_error(
      f"{argument} must have {' and '.join(named)}, and one other letter for each spatial axis, as "
      f'"{example}" does; got {text!r}.{" A single image needs a batch axis of 1." * unbatched}'
    )
  return upper
