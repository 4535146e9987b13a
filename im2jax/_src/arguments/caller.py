"""Checks and normalises the arguments that the public functions share."""

from collections.abc import Mapping, Sequence
import dataclasses
import math
import operator
from typing import Any, TypeAlias

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.windows.sizes import MAX_INDEX, Size, known_or, surely_above

PerAxis: TypeAlias = int | Sequence[int]

# A result may always be this many times its input. Otherwise an axis has this many values at most.
_MAX_GROWTH, _MAX_AXIS = 1024, 2**26


@dataclasses.dataclass(frozen=True)
class Caller:
  """Checks the arguments of one public function, and names that function in errors.

  Attributes:
    function: the function's name.
    names: its names for `conv`'s arguments, where they differ.
    typed: the values that the user passed, for arguments that it converts before they are checked.
  """

  function: str
  names: Mapping[str, str] = dataclasses.field(default_factory=dict)
  typed: Mapping[str, Any] = dataclasses.field(default_factory=dict)

  def __getitem__(self, argument: str) -> str:
    return self.names.get(argument, argument)

  def show(self, argument: str, value: Any) -> str:
    return f"{self[argument]}={self.typed.get(argument, value)!r}"

  def value_error(self, message: str) -> ValueError:
    return ValueError(f"{self.function}: {message}")

  def type_error(self, message: str) -> TypeError:
    return TypeError(f"{self.function}: {message}")

  def array(self, argument: str, value: Any) -> jax.Array:
    numeric = isinstance(value, jax.Array | np.ndarray | np.generic | int | float | complex)
    dtype = getattr(value, "dtype", np.dtype(float))
    if not numeric or not (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_):
      found = f"an array of {dtype}" if numeric else type(value).__name__
      raise self.type_error(
        f"{self[argument]} must be an array of numbers, got {found}. Convert it with jnp.asarray."
      )
    if isinstance(value, np.ndarray | np.generic) and dtype.kind in "iu" and value.size:
      self._check_fits(argument, value)
    try:
      return jnp.asarray(value)
    except OverflowError:
      raise self.value_error(
        f"{self[argument]}={value} does not fit {jnp.result_type(int)}."
      ) from None
    except TypeError:
      raise self.type_error(
        f"{self[argument]} has the type {dtype}, which JAX lacks. Convert it with astype."
      ) from None

  def real(self, argument: str, value: Any) -> jax.Array:
    """Returns `value` as an array of floats, and rejects complex numbers."""
    if jnp.iscomplexobj(array := self.array(argument, value)):
      raise self.type_error(f"{self[argument]} must be real, got {array.dtype}.")
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)

  def _check_fits(self, argument: str, integers: Any) -> None:
    """With x64 off, JAX would silently keep only the low 32 bits."""
    if (kept := jax.dtypes.canonicalize_dtype(integers.dtype)).itemsize < integers.itemsize:
      for extreme in (int(integers.min()), int(integers.max())):
        if not np.iinfo(kept).min <= extreme <= np.iinfo(kept).max:
          raise self.value_error(
            f"{self[argument]} holds {extreme}, which does not fit {kept}. Turn jax_enable_x64 on "
            "to compute with 64-bit integers."
          )

  def vector(self, argument: str, value: Any) -> jax.Array:
    """As `array`, but a list of scalars works too, even once `jit` has made them tracers."""
    if not isinstance(value, list | tuple):
      return self.array(argument, value)
    if all(isinstance(item, int | float | complex | np.number) for item in value):
      if integers := [item for item in value if isinstance(item, int)]:
        self.array(argument, max(integers, key=abs))  # NumPy would turn a huge one into a float.
      return self.array(argument, np.asarray(value))
    if not all(isinstance(item, jax.Array | np.number | int | float) for item in value) or any(
      np.ndim(item) for item in value
    ):
      raise self.type_error(
        f"{self[argument]} must be an array or a flat list of numbers, got {value!r}."
      )
    return jnp.asarray(value)

  def integer(
    self, argument: str, value: Any, minimum: int | None = None, whole: Any = None
  ) -> Size:
    """`value` as an int. If it is an item of a sequence, `whole` is that sequence, for errors."""
    if jax.export.is_symbolic_dim(value):
      return value
    given = value if whole is None else whole
    try:
      number = None if isinstance(value, bool | np.bool_) else operator.index(value)
    except TypeError:
      number = None
    if number is None:
      hint = " Under jit, make it a static argument." if isinstance(value, jax.core.Tracer) else ""
      raise self.type_error(f"{self[argument]} takes integers, got {given!r}.{hint}")
    if minimum is not None and number < minimum:
      raise self.value_error(f"{self[argument]} must be at least {minimum}, got {given!r}.")
    if abs(number) > MAX_INDEX:
      raise self.value_error(
        f"{self.show(argument, given)} is past the limit of 2**31 - 1, set by 32-bit indices."
      )
    return number

  def per_axis(
    self, argument: str, value: Any, rank: int, minimum: int | None = 1
  ) -> tuple[Size, ...]:
    """One integer for each spatial axis, from one integer or a sequence."""
    if not is_sequence(value):
      return (self.integer(argument, value, minimum),) * rank
    if len(value) != rank:
      raise self.value_error(
        f"{self[argument]} has {len(value)} entries ({value!r}) but {self['x']} has {rank} "
        "spatial axes. Give one for each spatial axis."
      )
    return tuple(self.integer(argument, item, minimum, whole=value) for item in value)

  def on_space(self, argument: str, value: Any, rank: int, neutral: int = 1) -> tuple[Size, ...]:
    """As `per_axis`, but with no spatial axis a scalar other than `neutral` is an error."""
    sizes = self.per_axis(argument, value, rank, neutral)
    if rank == 0 and not is_sequence(value) and self.integer(argument, value) != neutral:
      raise self.no_space_error(argument, value)
    return sizes

  def no_space_error(self, argument: str, value: Any) -> ValueError:
    return self.value_error(
      f"{self.show(argument, value)} has no spatial axis to act on, since two axes are read as "
      'the batch and the channels. For one bare image, pass layout="HW".'
    )

  def check_result(
    self, argument: str, shape: Sequence[Any], x: jax.Array, has_tables: bool = True
  ) -> None:
    """Refuses a result that is absurdly larger than `x`, before any table for an axis is built."""
    limits = {"in all": (math.prod(shape), MAX_INDEX)}
    if has_tables or 0 in shape:  # XLA walks the other axes of an empty array.
      limits["on an axis"] = max((known_or(size, 0) for size in shape), default=0), _MAX_AXIS
    for where, (count, limit) in limits.items():
      if surely_above(count, limit := max(limit, _MAX_GROWTH * known_or(x.size, MAX_INDEX))):
        raise self.value_error(
          f"{self[argument]} asks for a result of shape {tuple(shape)}, and the limit for this "
          f"input is {limit:,} values {where}."
        )

  def flag(self, argument: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
      raise self.type_error(f"{self[argument]} must be True or False, got {value!r}.")
    return bool(value)

  def choice(self, argument: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
      listed = ", ".join(f'"{choice}"' for choice in choices)
      raise self.value_error(f"{self[argument]} must be one of {listed}, got {value!r}.")
    return value


def is_sequence(value: Any) -> bool:
  return getattr(value, "ndim", 0) > 0 or (
    isinstance(value, Sequence) and not isinstance(value, str)
  )


def check_precision(caller: Caller, precision: Any) -> None:
  if precision is None:
    return
  try:  # lax's check of `precision` is not public, so trace an operation that runs it.
    jax.eval_shape(lambda: lax.dot(np.zeros(1), np.zeros(1), precision=precision))
  except (TypeError, ValueError):
    raise caller.value_error(
      f'precision must be a lax.Precision, a name such as "highest", or a pair, got {precision!r}.'
    ) from None
