"""The drop-in for `jax.image.resize`."""

from collections.abc import Sequence
import dataclasses
import functools
from typing import Any

import jax
from jax import lax
from jax.image import ResizeMethod
import jax.numpy as jnp
from jax.typing import ArrayLike

from im2jax._src.api.arguments import Caller, is_sequence
from im2jax._src.api.request import check_precision
from im2jax._src.ops.resizing.bands import Resizing, jax_resize
from im2jax._src.ops.resizing.primitives import resize_p
from im2jax._src.windows.dtypes import accumulator_of
from im2jax._src.windows.sizes import is_static


def resize(
  image: ArrayLike,
  shape: Sequence[int],
  method: str | ResizeMethod,
  antialias: bool = True,
  precision: lax.PrecisionLike = lax.Precision.HIGHEST,
  *,
  align_corners: bool = False,
) -> jax.Array:
  """`jax.image.resize`, in time that is linear in the number of pixels.

  >>> im2jax.resize(jnp.array([0.0, 4.0]), (4,), "linear")
  Array([0., 1., 3., 4.], dtype=float32)

  A NaN affects only the outputs whose windows contain it.

  Args:
    image: an array with any number of axes.
    shape: the result's shape, with a size for each axis of `image`.
    method: any of JAX's, such as `"nearest"`, `"linear"`, `"cubic"`, `"lanczos3"` or `"area"`.
    antialias: whether to widen the window where an axis shrinks.
    precision: checked as in JAX, but without effect: the result is always as precise as `HIGHEST`,
      since there is no matrix product.
    align_corners: whether the centres of the outer pixels stay in place, as in PyTorch.
  """
  caller = Caller("resize")
  x = caller.array("image", image)
  if not is_sequence(shape) or len(shape) != x.ndim:
    raise caller.value_error(
      f"shape must have a size for each axis of image, which has shape {x.shape}, got {shape!r}."
    )
  shape = tuple(caller.integer("shape", size, 0, whole=shape) for size in shape)
  caller.check_result("shape", shape, x, has_tables=False)
  if not isinstance(method, str | ResizeMethod):
    raise caller.type_error(f'method must be a name such as "linear", got {method!r}.')
  try:
    method = ResizeMethod.from_string(method) if isinstance(method, str) else method
  except ValueError as error:
    raise caller.value_error(f"{error}. The methods are those of jax.image.resize.") from None
  check_precision(caller, precision)
  is_aligned = caller.flag("align_corners", align_corners)
  if is_aligned and method in (ResizeMethod.NEAREST, ResizeMethod.AREA):
    raise caller.value_error(f"align_corners needs a method that interpolates, got {method.name}.")
  if is_aligned and not all(m == n or is_static(m, n) for m, n in zip(x.shape, shape, strict=True)):
    raise caller.value_error(f"align_corners needs known sizes, got {x.shape} and {shape}.")
  antialias = antialias is not None and caller.flag("antialias", antialias)
  return _resize(x, shape, method, antialias, is_aligned)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _resize(
  x: jax.Array, shape: Sequence[Any], method: ResizeMethod, antialias: bool, is_aligned: bool
) -> jax.Array:
  if is_aligned and 0 not in x.shape:  # An axis resized to 1 keeps its first pixel.
    x = x[tuple(slice(1) if size == 1 else slice(None) for size in shape)]
  changed = [i for i in range(x.ndim) if x.shape[i] != shape[i]]
  is_known = is_static(*(size for i in changed for size in (x.shape[i], shape[i])))
  by_jax = functools.partial(jax_resize, shape=shape, method=method, antialias=antialias)
  if 0 in shape:  # JAX would first build the weights of the other axes.
    return jnp.zeros(shape, jax.eval_shape(by_jax, x).dtype)
  if not (changed and is_known) or 0 in x.shape:
    return by_jax(x)
  dtype = x.dtype
  if method != ResizeMethod.NEAREST:
    dtype = jax.eval_shape(lambda x: jax_resize(x, x.shape, method), x).dtype
  if jnp.issubdtype(dtype, jnp.inexact):
    x = x.astype(accumulator_of(dtype))
  return along_axes(x, shape, Resizing(0, 0, method, antialias, False, is_aligned)).astype(dtype)


def along_axes(x: jax.Array, shape: Sequence[int], like: Resizing) -> jax.Array:
  """Resizes `x` to `shape` one axis at a time, with the method and settings of `like`."""
  # An inner axis costs more for each element than an outer one, so it gets the smaller array.
  changed = [i for i in range(x.ndim) if x.shape[i] != shape[i]]
  shrinking = [i for i in changed if shape[i] < x.shape[i]]
  for i in (*shrinking, *(i for i in reversed(changed) if i not in shrinking)):
    aligns = like.aligns_corners and x.shape[i] > 1
    resizing = dataclasses.replace(like, size=x.shape[i], output=shape[i], aligns_corners=aligns)
    x = resize_p.bind(x, resizing=resizing, at=i)
  return x
