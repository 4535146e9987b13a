"""Reads SciPy's arguments."""

from collections.abc import Sequence
import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from im2jax._src.api.arguments import Caller, is_sequence
from im2jax._src.jax_compat import sources
from im2jax._src.windows.sizes import is_static, known_or, surely_above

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


class FilterError(ValueError, RuntimeError):
  """SciPy raises one or the other, so a program may catch either."""


@dataclasses.dataclass(frozen=True)
class Filter(Caller):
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
