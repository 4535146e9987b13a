"""A filter's window, from SciPy's arguments to a `Footprint`."""

from collections.abc import Sequence
import dataclasses
import math
from typing import Any, Self

import jax
import numpy as np

from im2jax._src.api.ndimage.arguments import Filter
from im2jax._src.jax_compat import sources
from im2jax._src.ops.filters.footprint import Footprint
from im2jax._src.windows.indices import check_count
from im2jax._src.windows.sizes import is_static


@dataclasses.dataclass(frozen=True)
class Window:
  """SciPy's arguments that describe a filter's window and its padding."""

  size: Any = None
  footprint: Any = None
  structure: Any = None
  mode: Any = "reflect"
  cval: Any = 0
  origin: Any = 0
  axes: Any = None

  def on(self, call: Filter, x: jax.Array) -> Self:
    """Returns a copy whose `axes` are checked against `x`, as the other methods require."""
    return dataclasses.replace(self, axes=call.axes(self.axes, x))

  def lines(self, call: Filter) -> list[Self]:
    """The window of each pass of a separable filter. As in SciPy, sizes are truncated to ints."""
    given = dict(size=call.static("size", self.size), mode=self.mode, origin=self.origin)
    columns = (call.each(*item, self.axes) for item in given.items())
    return [
      dataclasses.replace(
        self,
        size=None if self.size is None else int(call.finite("size", size)),
        mode=mode,
        origin=origin,
        axes=(axis,),
      )
      for axis, size, mode, origin in zip(self.axes, *columns, strict=True)
    ]

  def line(self, call: Filter, x: jax.Array) -> Footprint:
    """The footprint of a one-axis window, such as `lines` returns."""
    sides = call.sides(self.size, self.origin)
    all_sides = tuple(sides if (i,) == self.axes else (0, 0) for i in range(x.ndim))
    return self._footprint(call, x, all_sides)

  def reversed(self, call: Filter) -> Self:
    def flipped(array: Any) -> Any:
      return None if array is None else array[(slice(None, None, -1),) * array.ndim]

    footprint = call.static("footprint", self.footprint)
    arrays = flipped(None if footprint is None else np.asarray(footprint)), flipped(self.structure)
    shapes = [array.shape for array in arrays if array is not None]
    sizes = shapes[0] if shapes else call.each("size", call.static("size", self.size), self.axes)
    window = dataclasses.replace(self, footprint=arrays[0], structure=arrays[1])
    is_valid = len(sizes) == len(self.axes) and None not in sizes  # If not, a later check fails.
    return window.with_mirrored_origin(call, sizes) if is_valid else window

  def with_mirrored_origin(self, call: Filter, sizes: Sequence[int]) -> Self:
    """Returns a copy with the origin that a window of these sizes has once it is reversed."""
    pairs = zip(call.each("origin", self.origin, sizes), sizes, strict=True)
    origin = [-call.integer("origin", shift) - (size % 2 == 0) for shift, size in pairs]
    return dataclasses.replace(self, origin=origin)

  def mask(self, call: Filter, x: jax.Array) -> np.ndarray:
    """A bool mask of the taps: `footprint` if given, else all of `structure`, else a `size` box."""
    if self.footprint is not None:
      if self.size is not None:
        message = f"ndimage.{call.function}: ignoring size because footprint is set"
        sources.warn(message, UserWarning)
      return np.asarray(call.static("footprint", self.footprint), bool)
    if self.structure is not None:
      return np.ones(self.structure.shape, bool)
    if self.size is None:
      raise call.value_error("no footprint or filter size provided.")
    sizes = [call.integer("size", n, 1) for n in call.each("size", self.size, self.axes)]
    call.check_taps("size", math.prod(sizes), x)
    return np.ones(sizes, bool)

  def taps(self, call: Filter, x: jax.Array, mask: np.ndarray, name: str = "") -> Footprint:
    """The `Footprint` of `mask`. As in SciPy, its axes are the filtered ones in ascending order.

    `name` is the argument that the mask comes from, if not `footprint`, `structure` or `size`.
    """
    given = (name for name in ("footprint", "structure") if getattr(self, name) is not None)
    name, axes = name or next(given, "size"), self.axes
    if mask.ndim != len(axes) or not mask.size:
      raise call.value_error(
        f"{name}.ndim ({sum(n > 0 for n in mask.shape)}) must match len(axes) ({len(axes)}), got "
        f"shape {mask.shape}."
      )
    mask = np.expand_dims(mask, [i for i in range(x.ndim) if i not in axes])
    origins = self.origins(call, x)
    sides = tuple(call.sides(size, origins.get(i, 0)) for i, size in enumerate(mask.shape))
    if name != "weights":  # Weights can run as a convolution, which has no limit on taps.
      call.check_taps(name, int(mask.sum()), x)
    call.check_padding(name, mask.shape, x)
    check_count(
      "padded pixels", math.prod(n + sum(pair) for n, pair in zip(x.shape, sides, strict=True))
    )
    return self._footprint(call, x, sides, None if mask.all() else mask.tobytes())

  def origins(self, call: Filter, x: jax.Array) -> dict[int, Any]:
    """The origin of each filtered axis, for a window that is not separable."""
    return dict(zip(self.scipys_axes(x), call.each("origin", self.origin, self.axes), strict=True))

  def scipys_axes(self, x: jax.Array) -> Sequence[int]:
    """`axes` in SciPy's order for origins and some sigmas: sorted if no axis is left out."""
    return self.axes if len(self.axes) < x.ndim else sorted(self.axes)

  def _footprint(
    self, call: Filter, x: jax.Array, sides: tuple[Any, ...], mask: bytes | None = None
  ) -> Footprint:
    mode = call.mode(self.mode)
    for size, pair in zip(x.shape, sides, strict=True):
      least = max(pair) + (mode == "reflect") if any(pair) else 0
      is_bounded = is_static(size) or jax.core.max_dim(size, least) == size
      if not (is_bounded or mode in ("constant", "edge")):
        raise call.value_error(
          f'mode="{self.mode}" needs the symbolic size {size} to be at least {least} for this '
          f'window. Give jax.export.symbolic_shape the constraint "{size} >= {least}".'
        )
    return Footprint(sides, mode, mask)
