"""`generic_filter`: the user's own function over each window."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

from im2jax._src.api.ndimage.arguments import Filter
from im2jax._src.api.ndimage.dtypes import convert, exact_up_to, float_type, largest_of
from im2jax._src.api.ndimage.interface import Integers, Mode, Output, Values, documented
from im2jax._src.api.ndimage.precision import keeps_digits
from im2jax._src.api.ndimage.window import Window
from im2jax._src.jax_compat import jaxprs, sources
from im2jax._src.ops.filters import generic, integers


@keeps_digits
@documented(
  function="takes a window's values, in row-major order, to one number.",
  extra_arguments="more arguments for `function`.",
  extra_keywords="keyword arguments for `function`.",
)
def generic_filter(
  input: Values,
  function: Callable[..., ArrayLike],
  size: Integers | None = None,
  footprint: Values | None = None,
  output: Output = None,
  mode: Mode = "reflect",
  cval: ArrayLike = 0.0,
  origin: Integers = 0,
  extra_arguments: Sequence[Any] = (),
  extra_keywords: Mapping[str, Any] | None = None,
  *,
  axes: Integers | None = None,
) -> jax.Array:
  """Applies `function`, which JAX traces, to each window's values as a vector of floats.

  >>> im2jax.ndimage.generic_filter(jnp.array([1.0, 9.0, 2.0]), lambda v: v.max() - v[1], 3)
  Array([8., 0., 7.], dtype=float32)

  Elementwise operations, reductions, sorting and indexing are fused into one pass over the image,
  as for `jnp.nanmedian`. A function with other operations, or with too many, is mapped over tiles
  of windows instead.
  """
  call = Filter("generic_filter")
  x = call.values("input", input, is_real=True)
  window = Window(size, footprint, None, mode, cval, origin, axes).on(call, x)
  dtype, taps = call.result_type(output, x), window.taps(call, x, window.mask(call, x))
  if not callable(function):
    raise call.type_error(f"function must be callable, got {function!r}.")
  if not taps.taps:
    raise call.value_error("All-zero footprint is not supported.")

  leaves, structure = jax.tree.flatten(([*extra_arguments], {**(extra_keywords or {})}))
  traced, refill = jaxprs.split_leaves(leaves, jax.core.Tracer)

  def of_window(values: jax.Array, *traced: Any) -> jax.Array:
    arguments, keywords = jax.tree.unflatten(structure, refill(traced))
    y = function(values, *arguments, **keywords)
    if not isinstance(y, jax.Array | np.ndarray | np.generic | int | float) or np.size(y) != 1:
      found = f"shape {y.shape}" if hasattr(y, "shape") else type(y).__name__
      raise call.type_error(f"function must return one scalar for each window, got {found}.")
    return jnp.reshape(y, ())

  wide = float_type(x.dtype, dtype)
  try:
    jax.eval_shape(of_window, jax.ShapeDtypeStruct((len(taps.taps),), wide), *traced)
  except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
    raise call.type_error(
      "JAX cannot trace function. Use jax.numpy in place of NumPy, and jnp.where in place of `if` "
      f"or a mask. {str(error).splitlines()[0]}"
    ) from error
  if x.size == 0:
    return jnp.zeros_like(x, dtype)
  fill = jnp.asarray(call.scalar("cval", cval), wide)
  if integers.is_whole(x.dtype):
    _warn_of_lost_digits("input", input if isinstance(input, np.ndarray) else x, wide)
    value = call.scalar("cval", cval)
    if taps.mode == "constant" and isinstance(value, int | float) and abs(value) < 2**63:
      _warn_of_lost_digits("cval", np.int64(value), wide)
  if not x.ndim:
    return convert(of_window(x.astype(wide)[None], *traced), dtype)

  def filtered(x: jax.Array, fill: jax.Array, *traced: Any) -> jax.Array:
    return convert(generic.apply(of_window, taps, x.astype(wide), fill, *traced), dtype)

  return jax.jit(filtered)(x, fill, *traced)


def _warn_of_lost_digits(argument: str, x: Any, real: np.dtype) -> None:
  """Warns if `x` has integers that `real` would round. A traced `x` is judged by its type."""
  if largest_of(x.dtype) <= (limit := exact_up_to(real)):
    return
  if isinstance(x, jax.core.Tracer):
    finding = f"{argument} is a traced {x.dtype} array, and may hold"
  else:
    with jax.ensure_compile_time_eval():
      if max(int(x.max()), -int(x.min())) <= limit:
        return
    finding = f"{argument} holds"
  remedy = " Turn jax_enable_x64 on to keep them." if real == np.float32 else ""
  sources.warn(
    f"ndimage.generic_filter: {finding} integers past {limit:,}. function gets {real}, which "
    f"rounds those.{remedy} To accept that, convert input with astype({real}), and set output.",
    UserWarning,
  )
