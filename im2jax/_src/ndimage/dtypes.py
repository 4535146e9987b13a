"""Converts between types as SciPy does, and keeps sums within a type's digits and range."""

from collections.abc import Callable, Sequence
import functools
import inspect
import math
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from im2jax._src import nested
from im2jax._src.jax_compat import derivatives, experiments, primitives
from im2jax._src.jax_compat.primitives import default_platform
from im2jax._src.ndimage.arguments import FilterCall
from im2jax._src.target import Target
from im2jax._src.windows.dtypes import is_integer, library_of
from im2jax._src.windows.means import quotient

# Scaling down flushes the smallest floats to zero, so it goes no further than this.
_MAX_EXPONENT = 24
# A sum that exceeds the largest float by less than this fraction is treated as rounding error.
_ROUNDING = 2.0**-13

F = TypeVar("F", bound=Callable[..., Any])

_NARROWER = {np.float64: np.float32, np.complex128: np.complex64}


def convert(y: Any, dtype: np.dtype) -> jax.Array:
  """Casts to `dtype`. A cast to integers truncates and wraps, and one to bool goes via uint8."""
  if not is_whole(dtype):
    return jnp.asarray(y, dtype) if isinstance(y, int | float) else jnp.asarray(y).astype(dtype)
  return jnp.asarray(wrapped(y, number_type(dtype))).astype(dtype)


def clipped(value: Any, dtype: np.dtype) -> jax.Array:
  """Casts a scalar to the integer type `dtype`, truncating it and clipping it to that range."""
  low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
  if not isinstance(value, jax.core.Tracer):
    return convert(min(max(value, low), high), dtype)
  if is_integer(value.dtype):
    value = value.clip(max(low, np.iinfo(value.dtype).min), min(high, np.iinfo(value.dtype).max))
  return value.astype(dtype)  # XLA saturates floats.


def number_type(dtype: np.dtype) -> np.dtype:
  return np.dtype(np.uint8) if dtype == np.bool_ else dtype


def float_type(*dtypes: np.dtype) -> np.dtype:
  """The float or complex type to compute in: 32-bit, unless x64 is on and some type needs 64."""
  is_wide = any(t.itemsize > (8 if t.kind == "c" else 2 if is_integer(t) else 4) for t in dtypes)
  kind = np.complex64 if any(t.kind == "c" for t in dtypes) else np.float32
  return jax.dtypes.canonicalize_dtype(np.promote_types(kind, np.float64) if is_wide else kind)


def exact_up_to(real: np.dtype) -> int:
  """The bound up to which the float type `real` holds every integer exactly."""
  return 2 ** (jnp.finfo(real).nmant + 1)


def largest_of(dtype: np.dtype) -> float:
  """The greatest magnitude of an integer type or bool."""
  if not is_whole(dtype):
    return math.inf
  return 1 if dtype == np.bool_ else max(np.iinfo(dtype).max, -np.iinfo(dtype).min)


def is_whole(dtype: Any) -> bool:
  return is_integer(dtype) or dtype == np.bool_


def wide_type(*dtypes: np.dtype) -> np.dtype:
  """The signed type, of at least 32 bits, that is as wide as the widest integer in `dtypes`."""
  return np.dtype(f"int{8 * max([4, *(t.itemsize for t in dtypes if is_integer(t))])}")


def wrapped(value: Any, dtype: np.dtype) -> Any:
  """Truncates `value` and wraps it into the integer `dtype`. XLA's conversion would saturate."""
  if isinstance(value, int):
    return np.uint64(value % 2**64).astype(dtype)
  xp = library_of(value)
  if is_whole((value := xp.asarray(value)).dtype):
    return value.astype(dtype)
  if value.dtype.itemsize < 4:
    value = value.astype(np.float32)
  bits, size = 8 * wide_type(dtype).itemsize, xp.where(xp.isfinite(value), abs(value), 0)
  low = (size - xp.floor(size * 2.0**-bits) * 2.0**bits).astype(f"uint{bits}")
  return xp.where(value < 0, xp.negative(low), low).astype(dtype)


def fraction_of(value: Any) -> Any:
  """What `wrapped` cuts off, with the value's sign."""
  xp = library_of(value)
  if isinstance(value, int) or is_whole((value := xp.asarray(value)).dtype):
    return np.zeros(np.shape(value))
  value = xp.where(xp.isfinite(value), value, 0)
  return value - xp.trunc(value)


def truncated(whole: jax.Array, rest: jax.Array, rough: jax.Array | None = None) -> jax.Array:
  """`whole + rest` without its fraction. `rough` is that sum as a float, if `whole` may wrap."""
  floor = jnp.floor(rest)
  y = whole + wrapped(floor, whole.dtype)
  # Of the negative sums, only those above -1 have an unsigned result that fits.
  is_negative = y < 0 if whole.dtype.kind == "i" else ~y == 0
  is_negative = is_negative if rough is None else rough < 0
  return y + (is_negative & (rest != floor)).astype(y.dtype)


def split_digits(value: Any, real: np.dtype) -> tuple[Any, Any]:
  """Splits `value` into a high and a low part of the float type `real`, which add up to it.

  For integers as wide as `real`, differences between such parts are exact too.
  """
  unit = 2 ** (8 * real.itemsize - 1 - jnp.finfo(real).nmant)
  return tuple(
    library_of(part).asarray(part, real) for part in (value - value % unit, value % unit)
  )


def headroom_for(gain: float) -> float:
  """A power of two above `gain`, the ratio of the largest partial sum to the largest operand."""
  return 2.0 ** min(math.frexp(max(gain, 0.5) * (1 + _ROUNDING))[1], _MAX_EXPONENT)


def rescaled(x: jax.Array, factor: float = 1.0, divisor: int = 1) -> jax.Array:
  """`x / divisor * factor`, which rounds once, and does not overflow by a rounding error."""
  return _rescale_p.bind(x, factor=factor, divisor=divisor)


def _expand(target: Target, x: jax.Array, *, factor: float, divisor: int) -> jax.Array:
  if jnp.iscomplexobj(x):
    parts = (_expand(target, part, factor=factor, divisor=divisor) for part in (x.real, x.imag))
    return jax.lax.complex(*parts)
  if divisor != 1:
    # Given one number for the whole array, XLA would multiply by its rounded reciprocal.
    x = quotient(x, jnp.where(jnp.isnan(x), 1, divisor).astype(x.dtype), factor)
  limit = float(jnp.finfo(x.dtype).max) / factor
  return jnp.where(abs(x) / (1 + _ROUNDING) < limit, x.clip(-limit, limit), x) * factor


def _batch(operands: Sequence[jax.Array], axes: Sequence[int], **params: Any) -> jax.Array:
  return rescaled(jnp.moveaxis(operands[0], axes[0], 0), **params)


# A primitive, so that a filter stays linear in JAX's eyes and can be transposed.
_rescale_p = primitives.define("im2jax_rescale_sum", lambda x, **_: x, _expand, _batch)
derivatives.define_linear(_rescale_p, lambda cotangent, _, **params: rescaled(cotangent, **params))
experiments.treat_as_linear(_rescale_p)
experiments.treat_as_copy(_rescale_p)


def keeps_digits(function: F, only_picks: bool = False) -> F:
  """Decorates a public function, for NumPy's float64 and for integers that float32 cannot hold.

  Rounding keeps the order of values. So a function that `only_picks` needs float64 only to convert
  floats to integers.
  """
  call, signature = FilterCall(function.__name__), inspect.signature(function)

  @functools.wraps(function)
  def filtered(*args: Any, **kwargs: Any) -> Any:
    if jax.enable_x64.value or default_platform() not in ("cpu", "cuda", "rocm"):
      return function(*args, **kwargs)
    (bound := signature.bind(*args, **kwargs)).apply_defaults()
    given, output = call.as_array(bound.arguments["input"]), bound.arguments["output"]
    dtype = getattr(given, "dtype", np.dtype(float))
    is_double = dtype.type in _NARROWER
    if not (is_double or (is_integer(dtype) and dtype.itemsize >= 4 and not only_picks)):
      return function(*args, **kwargs)
    x = given if is_double else call.values("input", given)
    result = call.result_type(output, x)
    if only_picks and jnp.issubdtype(result, jnp.inexact):
      return function(*args, **kwargs)
    # Integer results keep their 32 bits throughout, so that they wrap and saturate as promised.
    bound.arguments.update(input=x, output=result if is_integer(result) else output)
    return _in_float64(function, (bound.args, bound.kwargs))

  return cast(F, filtered)


picks_exactly = functools.partial(keeps_digits, only_picks=True)


def _in_float64(function: Callable[..., jax.Array], arguments: Any) -> jax.Array:
  tracers, arrays = (nested.find(arguments, kind) for kind in (jax.core.Tracer, np.ndarray))

  def plain(*tracers: Any) -> jax.Array:
    # A trace gives each NumPy object one type, so each call gets objects of its own.
    views = nested.refill(arguments, np.ndarray, map(np.ndarray.view, arrays))
    args, kwargs = nested.refill(views, jax.core.Tracer, tracers)
    return function(*args, **kwargs)

  def wide(*tracers: Any) -> jax.Array:
    with jax.enable_x64(True):
      y = plain(*tracers)
      return y.astype(_NARROWER.get(y.dtype.type, y.dtype))

  # A user's function may close over what is differentiated, which a custom rule must not.
  if all(is_integer(v.dtype) for v in tracers) or function.__name__ == "generic_filter":
    return wide(*tracers)
  # JAX differentiates and transposes after the block has ended, so derivatives stay 32-bit.
  exact = jax.custom_jvp(wide)
  exact.defjvp(lambda primals, tangents: (exact(*primals), jax.jvp(plain, primals, tangents)[1]))
  return exact(*tracers)
