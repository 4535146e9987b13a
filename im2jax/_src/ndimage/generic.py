"""`generic_filter`: the user's own function of each window, fused if it can be unrolled."""

from collections.abc import Callable, Mapping, Sequence
import dataclasses
import functools
import math
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

from im2jax._src.jax_compat import jaxprs, sources
from im2jax._src.ndimage import dtypes, filtering
from im2jax._src.ndimage.arguments import (
  FilterCall,
  Integers,
  Mode,
  Output,
  Values,
  Window,
  documented,
)
from im2jax._src.ndimage.dtypes import convert, exact_up_to, float_type, keeps_digits, largest_of
from im2jax._src.ndimage.filtering import Core, Footprint, Tap, Views
from im2jax._src.passes.unrolling import WindowFunction
from im2jax._src.windows.sizes import ceil_div

_TILE_BYTES = 2**22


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
  call = FilterCall("generic_filter")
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
  if dtypes.is_whole(x.dtype):
    _warn_of_lost_digits("input", input if isinstance(input, np.ndarray) else x, wide)
    value = call.scalar("cval", cval)
    if taps.mode == "constant" and isinstance(value, int | float) and abs(value) < 2**63:
      _warn_of_lost_digits("cval", np.int64(value), wide)
  if not x.ndim:
    return convert(of_window(x.astype(wide)[None], *traced), dtype)

  def filtered(x: jax.Array, fill: jax.Array, *traced: Any) -> jax.Array:
    return convert(_apply(of_window, taps, x.astype(wide), fill, *traced), dtype)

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


def _apply(
  function: Callable[..., jax.Array], footprint: Footprint, x: jax.Array, fill: Any, *arrays: Any
) -> jax.Array:
  """`function` takes a window's values, and `arrays`, to a scalar."""
  traced, arrays = WindowFunction.of(function, x, len(footprint.taps), arrays)
  is_fused = traced.can_unroll(x, arrays)
  core = Core("generic", "taps", _run, (traced, is_fused))
  if not is_fused:
    reason = "the function cannot be unrolled, and is mapped over tiles of windows"
    core = dataclasses.replace(core, schedule="tiles", reason=reason)
  settings: dict[str, Any] = dict(dtype=traced.dtype, has_effects=traced.has_effects)
  return filtering.apply(core, footprint, x, fill, arrays, **settings)


def _run(
  views: Views, footprint: Footprint, function: WindowFunction, is_fused: bool, arrays: Any
) -> jax.Array:
  in_tiles = functools.partial(_in_tiles, footprint.taps, function)
  if not is_fused:
    return in_tiles(views, arrays)

  @jax.custom_jvp
  def fused(views: Views, arrays: Any) -> jax.Array:
    return views.fuse(footprint.taps, functools.partial(function.unrolled, arrays))

  # Tiles keep the function's own derivative rules, and store nothing for each tap.
  fused.defjvp(lambda primals, tangents: (fused(*primals), jax.jvp(in_tiles, primals, tangents)[1]))
  return fused(views, arrays)


def _in_tiles(
  taps: Sequence[Tap], function: WindowFunction, views: Views, arrays: Any
) -> jax.Array:
  pixels, flat = math.prod(views.shape), views.padded.ravel()
  largest = max(len(taps), function.largest_array)
  # Each step of the gradient accumulates a whole image, so let a tile hold that many elements.
  tile = max(_TILE_BYTES // flat.dtype.itemsize, flat.size) // largest
  steps = ceil_div(pixels, max(1, tile))
  tile = ceil_div(pixels, steps)

  @jax.checkpoint
  def step(start: jax.Array) -> jax.Array:
    members = jnp.minimum(start + lax.iota(np.int32, tile), pixels - 1)
    index = views.locate(taps, members[None], lax.broadcasted_iota(np.int32, (len(taps), 1), 0))
    windows = flat.at[index].get(mode="promise_in_bounds")
    return jax.vmap(functools.partial(function, arrays), 1)(windows)

  return lax.map(step, tile * lax.iota(np.int32, steps)).ravel()[:pixels].reshape(views.shape)
