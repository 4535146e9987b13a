"""Runs a filter in float64 where 32 bits would lose its input's digits, and rounds once."""

from collections.abc import Callable
import functools
import inspect
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from im2jax._src import nested
from im2jax._src.api.ndimage.arguments import Filter
from im2jax._src.windows.dtypes import is_integer

F = TypeVar("F", bound=Callable[..., Any])

_NARROWER = {np.float64: np.float32, np.complex128: np.complex64}


def keeps_digits(function: F, only_picks: bool = False) -> F:
  """Decorates a public function, for NumPy's float64 and for integers that float32 cannot hold.

  Rounding keeps the order of values. So a function that `only_picks` needs float64 only to convert
  floats to integers.
  """
  call, signature = Filter(function.__name__), inspect.signature(function)

  @functools.wraps(function)
  def filtered(*args: Any, **kwargs: Any) -> Any:
    if jax.enable_x64.value or jax.default_backend() not in ("cpu", "gpu"):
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
