"""Reads and documents SciPy's arguments."""

from collections.abc import Callable, Sequence
import dataclasses
import inspect
import math
import textwrap
from typing import Any, Literal, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
import numpy as np

from im2jax._src.arguments.caller import Caller, is_sequence
from im2jax._src.jax_compat import sources
from im2jax._src.ndimage.filtering import Footprint
from im2jax._src.windows.gathers import check_count
from im2jax._src.windows.sizes import is_static, known_or, surely_above

Values: TypeAlias = ArrayLike | Sequence[Any]
"""An array, or nested lists."""

Mode: TypeAlias = Literal[
  "reflect", "constant", "nearest", "mirror", "wrap", "grid-mirror", "grid-constant", "grid-wrap"
]
Modes: TypeAlias = Mode | Sequence[Mode]
Integers: TypeAlias = int | Sequence[int]
Output: TypeAlias = DTypeLike | None

F = TypeVar("F", bound=Callable[..., Any])

_MEANINGS = dict(
  input="an array with any number of axes.",
  weights="the window's weights, which may be traced.",
  sigma="the Gaussian's standard deviation, in pixels. With `radius` it may be traced.",
  truncate="the Gaussian ends after this many standard deviations.",
  radius="the Gaussian ends after this many pixels, whatever `truncate` is.",
  order="0 for the Gaussian itself, and n for its n-th derivative.",
  size="the window's length on the filtered axes.",
  footprint="an array that marks the window's pixels, in place of `size`. It cannot be traced.",
  structure="an offset for each pixel of the window, which dilation adds and erosion subtracts. "
  "It may be traced.",
  output="the result's type, by default the input's. It cannot be an array.",
  mode='how the input is extended. `a b c` continues with `c b` for "reflect", `b a` for "mirror", '
  '`c c` for "nearest", `a b` for "wrap", and `cval` for "constant".',
  cval='the value past the edge, with `mode="constant"`.',
  origin="shifts the window: a positive number towards the start of an axis.",
  axis="the axis to filter along.",
  axes="the axes to filter along, by default all. An argument that is a sequence has one "
  "value for each of these axes.",
)

# From SciPy's names for the modes to `jnp.pad`'s.
_MODES = {
  "reflect": "symmetric",
  "constant": "constant",
  "nearest": "edge",
  "mirror": "reflect",
  "wrap": "wrap",
  "grid-mirror": "symmetric",
  "grid-constant": "constant",
  "grid-wrap": "wrap",
}

# Limits on windows, which turn a mistyped size into an error before it fills the memory.
_MAX_TAPS, _MAX_TAPS_OF_SMALL_INPUT = 2**22, 2**18
_MAX_LINE, _MAX_LINE_OF_SHORT_AXIS = 2**28, 2**20
_MAX_PADDED_OF_SMALL_INPUT, _MAX_GROWTH = 2**24, 1024
_MAX_STRUCTURE = 2**24


def documented(**meanings: str) -> Callable[[F], F]:
  """Adds `Args` to a function's docstring: the given meanings, and otherwise the usual ones."""

  def add(function: F) -> F:
    names, known = inspect.signature(function).parameters, _MEANINGS | meanings
    indents: dict[str, Any] = dict(initial_indent="  ", subsequent_indent="    ")
    entries = (textwrap.fill(f"{name}: {known[name]}", 96, **indents) for name in names)
    function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "", "Args:", *entries])
    return function

  return add


class FilterError(ValueError, RuntimeError):
  """SciPy raises one or the other, so a program may catch either."""


@dataclasses.dataclass(frozen=True)
class FilterCall(Caller):
  """Checks the arguments of one `ndimage` function, and names that function in errors."""

  def value_error(self, message: str) -> ValueError:
    return FilterError(f"ndimage.{self.function}: {message}")

  def type_error(self, message: str) -> TypeError:
    return TypeError(f"ndimage.{self.function}: {message}")

  def values(self, argument: str, value: Any, is_real: bool = False) -> Any:
    """Checks an array or nested lists. `input` and tracers give JAX arrays, the rest NumPy's."""
    value = self.as_array(value)
    array = self.array(argument, value)
    if is_real and jnp.iscomplexobj(array):
      raise self.type_error(f"{argument} is {array.dtype}. Complex type not supported.")
    return array if argument == "input" or isinstance(value, jax.core.Tracer) else np.asarray(value)

  def as_array(self, value: Any) -> Any:
    """Turns nested lists into an array, and an array's bytes into this machine's order."""
    if isinstance(value, list | tuple | range):
      is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
      return jnp.asarray(value) if is_traced else np.asarray(value)
    is_numpy = isinstance(value, np.ndarray)
    return value.astype(value.dtype.newbyteorder("="), copy=False) if is_numpy else value

  def marks(self, argument: str, value: Any) -> jax.Array:
    """The bool array `value != 0`. A NumPy array is compared before JAX narrows it to 32 bits."""
    is_real = isinstance(value, np.ndarray) and value.dtype.kind in "iuf"
    return jnp.asarray(self.values(argument, value != 0 if is_real else value, is_real=True), bool)

  def static(self, argument: str, value: Any) -> Any:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
      raise self.type_error(
        f"{argument} must be known while tracing, but is traced. Under jit, make it a static "
        "argument, or build it with NumPy."
      )
    return value

  def check_shape_is_known(self, x: jax.Array) -> None:
    if not is_static(*x.shape):
      raise self.value_error(
        f"input has the symbolic shape {x.shape}. Use known sizes, and add a symbolic batch with "
        "jax.vmap."
      )

  def result_type(self, output: Any, x: jax.Array, is_complex: bool = False) -> np.dtype:
    if isinstance(output, np.ndarray | jax.Array):
      raise self.type_error(
        "output is an array, but JAX cannot write into one. Use the result instead. output may be "
        "a dtype, but binary morphology always returns bools."
      )
    try:
      given = np.dtype(x.dtype if output is None else output)
      dtype = jax.dtypes.canonicalize_dtype(given if given.isnative else given.newbyteorder())
    except TypeError:
      dtype = np.dtype(object)
    if not (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_):
      raise self.value_error(f"output must have numeric dtype, got {output!r}.")
    if is_complex and dtype.kind != "c":
      if output is not None:
        sources.warn(
          f"ndimage.{self.function}: promoting specified output dtype to complex", UserWarning
        )
      return jax.dtypes.canonicalize_dtype(np.promote_types(dtype, np.complex64))
    return dtype

  def axes(self, axes: Any, x: jax.Array, argument: str = "axes") -> tuple[int, ...]:
    if axes is None and argument == "axes":
      return tuple(range(x.ndim))
    found = [self.integer(argument, axis) for axis in (axes if is_sequence(axes) else [axes])]
    if any(not -x.ndim <= axis < x.ndim for axis in found):
      raise self.value_error(f"{argument}={axes!r} is out of range for shape {x.shape}.")
    if len({axis % x.ndim for axis in found}) < len(found):
      raise self.value_error(f"axes must be unique, got {axes!r}.")
    return tuple(axis % x.ndim for axis in found)

  def each(self, argument: str, value: Any, axes: Sequence[int]) -> list[Any]:
    """One value for each of the filtered axes."""
    if is_sequence(value) and len(value) != len(axes):
      raise self.value_error(
        f"{argument} has {len(value)} entries, but a sequence must have length equal to the "
        f"number of filtered axes, {len(axes)}."
      )
    return [*value] if is_sequence(value) else [value] * len(axes)

  def mode(self, mode: Any) -> str:
    if is_sequence(mode):
      raise self.value_error("A sequence of modes is not supported: this filter is not separable.")
    if not isinstance(mode, str) or mode not in _MODES:
      raise self.value_error(f"boundary mode not supported: {mode!r}. Use one of {[*_MODES]}.")
    return _MODES[mode]

  def scalar(self, argument: str, value: Any) -> Any:
    """Returns the scalar `value` as a Python number, or unchanged if it is traced."""
    if isinstance(value, jax.core.Tracer) and not value.ndim:
      return value
    number = None if is_sequence(value) else np.asarray(value).item()
    if not isinstance(number, int | float | complex):
      raise self.type_error(f"{argument} must be a number, got {value!r}.")
    return number

  def sides(self, size: int, origin: Any) -> tuple[int, int]:
    """The padding before and after an axis."""
    low = size // 2 + self.integer("origin", origin)
    if not 0 <= low < size:
      raise self.value_error(
        f"invalid origin: a window of {size} takes {-(size // 2)} to {(size - 1) // 2}."
      )
    return low, size - 1 - low

  def finite(self, argument: str, value: Any) -> Any:
    number = self.scalar(argument, self.static(argument, value))
    if not abs(number) < math.inf:
      raise self.value_error(f"{argument} must be finite, got {value!r}.")
    return number

  def check_taps(self, argument: str, count: int, x: jax.Array) -> None:
    """Limits the number of taps of a window that is read one tap at a time."""
    limit = min(max(known_or(x.size, _MAX_TAPS), _MAX_TAPS_OF_SMALL_INPUT), _MAX_TAPS)
    self._check(argument, "a window", count, limit)

  def check_line(self, argument: str, length: Any, x: jax.Array, axis: int) -> None:
    """Limits the length of one axis of a separable window, and the padding that it needs."""
    limit = min(max(2 * known_or(x.shape[axis], _MAX_LINE), _MAX_LINE_OF_SHORT_AXIS), _MAX_LINE)
    self._check(argument, "a window", length, limit)
    self.check_padding(argument, [length if i == axis else 1 for i in range(x.ndim)], x)

  def check_padding(self, argument: str, window: Sequence[int], x: jax.Array) -> None:
    padded = math.prod(size + taps - 1 for size, taps in zip(x.shape, window, strict=True))
    limit = max(_MAX_GROWTH * known_or(x.size, 0), _MAX_PADDED_OF_SMALL_INPUT)
    self._check(argument, "a padded input", padded, limit)

  def check_structure(self, argument: str, shape: Sequence[int]) -> None:
    self._check(argument, "a structure", math.prod(shape), _MAX_STRUCTURE)

  def _check(self, argument: str, what: str, count: Any, limit: int) -> None:
    if surely_above(count, limit):
      raise self.value_error(
        f"{argument} asks for {what} of {count:,} values, and the limit for this input is "
        f"{limit:,}."
      )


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

  def on(self, call: FilterCall, x: jax.Array) -> Self:
    """Returns a copy whose `axes` are checked against `x`, as the other methods require."""
    return dataclasses.replace(self, axes=call.axes(self.axes, x))

  def lines(self, call: FilterCall) -> list[Self]:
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

  def line(self, call: FilterCall, x: jax.Array) -> Footprint:
    """The footprint of a one-axis window, such as `lines` returns."""
    sides = call.sides(self.size, self.origin)
    all_sides = tuple(sides if (i,) == self.axes else (0, 0) for i in range(x.ndim))
    return self._footprint(call, x, all_sides)

  def reversed(self, call: FilterCall) -> Self:
    def flipped(array: Any) -> Any:
      return None if array is None else array[(slice(None, None, -1),) * array.ndim]

    footprint = call.static("footprint", self.footprint)
    arrays = flipped(None if footprint is None else np.asarray(footprint)), flipped(self.structure)
    shapes = [array.shape for array in arrays if array is not None]
    sizes = shapes[0] if shapes else call.each("size", call.static("size", self.size), self.axes)
    window = dataclasses.replace(self, footprint=arrays[0], structure=arrays[1])
    is_valid = len(sizes) == len(self.axes) and None not in sizes  # If not, a later check fails.
    return window.with_mirrored_origin(call, sizes) if is_valid else window

  def with_mirrored_origin(self, call: FilterCall, sizes: Sequence[int]) -> Self:
    """Returns a copy with the origin that a window of these sizes has once it is reversed."""
    pairs = zip(call.each("origin", self.origin, sizes), sizes, strict=True)
    origin = [-call.integer("origin", shift) - (size % 2 == 0) for shift, size in pairs]
    return dataclasses.replace(self, origin=origin)

  def mask(self, call: FilterCall, x: jax.Array) -> np.ndarray:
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

  def taps(self, call: FilterCall, x: jax.Array, mask: np.ndarray, name: str = "") -> Footprint:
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

  def origins(self, call: FilterCall, x: jax.Array) -> dict[int, Any]:
    """The origin of each filtered axis, for a window that is not separable."""
    return dict(zip(self.scipys_axes(x), call.each("origin", self.origin, self.axes), strict=True))

  def scipys_axes(self, x: jax.Array) -> Sequence[int]:
    """`axes` in SciPy's order for origins and some sigmas: sorted if no axis is left out."""
    return self.axes if len(self.axes) < x.ndim else sorted(self.axes)

  def _footprint(
    self, call: FilterCall, x: jax.Array, sides: tuple[Any, ...], mask: bytes | None = None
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
