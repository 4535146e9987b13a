"""`pad_mode` and `pad_value`: padding that copies pixels, or holds a constant, and its adjoint.

Copying is a linear primitive, so that it runs on each device's shards. Its `axes` and `modes` have
one entry per array axis, and each `Axis` has a window of 1.
"""

import cmath
from collections.abc import Mapping, Sequence
import contextlib
import dataclasses
import functools
import math
from typing import Any, TypeAlias

import jax
from jax import lax
from jax.extend import core
import jax.numpy as jnp
import numpy as np

from im2jax._src.arguments import dtypes
from im2jax._src.arguments.caller import Caller, is_sequence
from im2jax._src.arguments.padding import FLAX_MODES, Padding
from im2jax._src.jax_compat import derivatives, experiments, primitives
from im2jax._src.sharding import halos
from im2jax._src.sharding.halos import Cut, Shards
from im2jax._src.sharding.labels import Labels
from im2jax._src.target import Target
from im2jax._src.windows.geometry import Axis
from im2jax._src.windows.sizes import is_static

PadMode: TypeAlias = str | Sequence[str]

_MODES = ("constant", "reflect", "symmetric", "edge", "wrap")
_ELSEWHERE = {
  "zeros": "constant",
  "fill": "constant",
  "replicate": "edge",
  "nearest": "edge",
  "circular": "wrap",
  "mirror": "reflect",
  "symm": "symmetric",
}


def modes_of(caller: Caller, pad_mode: Any, padding: Padding, rank: int) -> tuple[str, ...]:
  """One of `jnp.pad`'s modes for each spatial axis."""
  given = [*pad_mode] if is_sequence(pad_mode) else [pad_mode]
  for mode in given:
    if isinstance(mode, str) and mode in _ELSEWHERE:
      raise caller.value_error(f'pad_mode="{mode}" is called "{_ELSEWHERE[mode]}" here.')
    caller.choice("pad_mode", mode, _MODES)
  if is_sequence(pad_mode) and len(given) != rank:
    raise caller.value_error(
      f"pad_mode has {len(given)} entries ({pad_mode!r}) but there are {rank} spatial axes. Give "
      "one mode, or one for each spatial axis."
    )
  if implied := isinstance(padding, str) and FLAX_MODES.get(padding.upper()):
    if {*given} not in ({"constant"}, {implied}):
      raise caller.value_error(
        f'padding={padding!r} means pad_mode="{implied}", but pad_mode is {pad_mode!r}. Leave '
        "pad_mode out, or give padding as numbers."
      )
    return (implied,) * rank
  return tuple(map(str, given if is_sequence(pad_mode) else given * rank))


def value_of(caller: Caller, pad_value: Any, modes: Sequence[str], dtype: np.dtype) -> Any:
  """`pad_value` as a scalar of `dtype`, or None if no spatial axis has constant padding."""
  value = _scalar(caller, pad_value, dtype)
  if not modes or "constant" in modes:
    return value
  if not isinstance(value, np.ndarray) or value != 0:
    raise caller.value_error(
      f'pad_value={pad_value!r} is for pad_mode="constant", not "{modes[0]}". Pass only one.'
    )
  return None


def checked_pad(
  caller: Caller,
  x: jax.Array,
  spatial: Sequence[int],
  axes: Sequence[Axis],
  modes: Sequence[str],
  value: Any = None,
) -> tuple[jax.Array, tuple[Axis, ...]]:
  """`pad`, with errors that name the caller."""
  for i, axis, mode in zip(spatial, axes, modes, strict=True):
    pads = any(jax.core.max_dim(side, 0) != 0 for side in (axis.low, axis.high))
    if mode != "constant" and x.shape[i] == 0 and pads:
      raise caller.value_error(
        f'pad_mode="{mode}" cannot extend the empty axis of shape {x.shape}.'
      )
  try:
    return pad(x, spatial, axes, modes, value)
  except jax.errors.InconclusiveDimensionOperation:
    mode = next(mode for mode in (*modes, "") if mode != "constant")
    raise caller.value_error(
      f'pad_mode="{mode}" cannot pad the symbolic shape {x.shape} by '
      f"{[(axis.low, axis.high) for axis in axes]}. Give padding as numbers, and constrain each "
      "symbolic size to exceed its padding, as in 'h >= 8'."
    ) from None


def unpad(
  caller: Caller, y: jax.Array, spatial: Sequence[int], axes: Sequence[Axis], modes: Sequence[str]
) -> jax.Array:
  """The adjoint of `pad`: adds the padding to the pixels that it was copied from."""
  shape = [*y.shape]
  for i, axis in zip(spatial, axes, strict=True):
    shape[i] = axis.size
  image = jax.typeof(y).update(shape=tuple(shape))
  return jax.linear_transpose(lambda x: checked_pad(caller, x, spatial, axes, modes)[0], image)(y)[
    0
  ]


def _scalar(caller: Caller, value: Any, dtype: np.dtype) -> jax.Array | np.ndarray:
  """`value` as a scalar of `dtype`: a NumPy array, or a JAX array if it is traced."""
  # A Python number is not converted to a JAX array, which would keep only 32 of its bits.
  value = value[()] if isinstance(value, np.ndarray) else value
  if not isinstance(value, int | float | complex | np.integer):
    array = caller.array("pad_value", value)
    if array.shape != ():
      raise caller.value_error(f"pad_value must be a scalar, got shape {array.shape}.")
    if isinstance(value, jax.core.Tracer):
      dtypes.check_holds(caller, "the type of x", dtype, {"pad_value": array})
      return array.astype(dtype)
  given = np.asarray(value)
  if given.dtype == dtype:
    return given
  number = given.item()
  number = number.real if number.imag == 0 else number
  with contextlib.suppress(OverflowError, TypeError, ValueError), np.errstate(all="ignore"):
    converted = np.asarray(number, dtype)
    kept = converted.item()
    # Rounding is fine, but not overflow, nor an infinity that the type turns into NaN.
    rounded = jnp.issubdtype(dtype, jnp.inexact) and cmath.isfinite(kept) and cmath.isfinite(number)
    if kept == number or rounded or (cmath.isnan(kept) and cmath.isnan(number)):
      return converted
  raise caller.value_error(f"pad_value={value!r} is not a value of x's type, {dtype}.")


def pad(
  x: jax.Array,
  spatial: Sequence[int],
  axes: Sequence[Axis],
  modes: Sequence[str],
  value: Any = None,
) -> tuple[jax.Array, tuple[Axis, ...]]:
  """Pads the `spatial` axes of `x` as `jnp.pad` does. Returns the array and its updated `axes`.

  Negative padding stays in the returned axes. With no `value` so does constant padding, which the
  caller can apply at no cost.
  """
  rest = left_over(axes, modes, value is not None, [shard_count(x, i) for i in spatial])
  copied, config = [Axis(size, 1) for size in x.shape], [(0, 0, 0)] * x.ndim
  all_modes = ["constant"] * x.ndim
  for i, axis, after, mode in zip(spatial, axes, rest, modes, strict=True):
    low, high = axis.low - after.low, axis.high - after.high
    if mode == "constant":
      config[i] = (low, high, 0)
    elif (low, high) != (0, 0):
      copied[i], all_modes[i] = Axis(axis.size, 1, low=low, high=high), mode
  if {*all_modes} != {"constant"}:
    params: dict[str, Any] = dict(axes=tuple(copied), modes=tuple(all_modes))
    may_be_sharded = jax.device_count() > 1 or not jax.typeof(x).sharding.mesh.empty
    is_known = is_static(*(n for axis in copied for n in (axis.size, axis.low, axis.high)))
    x = extend_p.bind(x, **params) if may_be_sharded and is_known else _extend(x, **params)
  if all(sides == (0, 0, 0) for sides in config):
    return x, rest
  if not (isinstance(value, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.inexact)):
    return lax.pad(x, value, config), rest
  # lax.pad cannot be differentiated with respect to the value alone, so use `where` instead.
  inside = lax.pad(jnp.ones_like(x, bool), False, config)
  return jnp.where(inside, lax.pad(x, jnp.zeros((), x.dtype), config), value), rest


def left_over(
  axes: Sequence[Axis], modes: Sequence[str], has_value: bool, shards: Sequence[int]
) -> tuple[Axis, ...]:
  """The axes that `pad` returns. For an explicit mesh, padded sizes are multiples of `shards`."""

  def padded(axis: Axis, count: int) -> Axis:
    low, high = jax.core.max_dim(axis.low, 0), jax.core.max_dim(axis.high, 0)
    high += -(axis.size + low + high) % count
    size = axis.size + low + high
    return dataclasses.replace(axis, size=size, low=axis.low - low, high=axis.high - high)

  triples = zip(axes, modes, shards, strict=True)
  return tuple(padded(a, n) if has_value or mode != "constant" else a for a, mode, n in triples)


def shard_count(x: Any, axis: int) -> int:
  """The number of shards along `axis`, according to the type of `x`."""
  sharding = (jax.typeof(x) if isinstance(x, jax.Array) else x).sharding
  return math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(sharding.spec[axis]))


def _extend(x: jax.Array, *, axes: Sequence[Axis], modes: Sequence[str]) -> jax.Array:
  for i, (axis, mode) in enumerate(zip(axes, modes, strict=True)):
    if mode != "constant":
      x = _extend_axis(x, i, axis.low, axis.high, mode)
  return x


def _extend_axis(x: jax.Array, axis: int, low: int, high: int, mode: str) -> jax.Array:
  size, part = x.shape[axis], functools.partial(lax.slice_in_dim, x, axis=axis)

  def repeated(position: int, count: int) -> jax.Array:
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return lax.broadcast_in_dim(part(position, position + 1), shape, range(x.ndim))

  # Not jnp.pad, which slices every axis and so fails on a sharded batch.
  skip = int(mode == "reflect")
  if mode == "edge":
    before, after = repeated(0, low), repeated(size - 1, high)
  elif max(low, high) > size - skip:  # The padding repeats the image more than once.
    if not is_static(size, low, high):
      raise jax.errors.InconclusiveDimensionOperation("the padding exceeds the image")
    index = halos.copied_pixel(lax.iota(np.int32, low + size + high) - low, size, mode)
    return jnp.take(x, index, axis, mode="clip")
  elif mode == "wrap":
    before, after = part(size - low, size), part(0, high)
  else:
    ends = part(skip, skip + low), part(size - skip - high, size - skip)
    before, after = (lax.rev(end, [axis]) for end in ends)
  return lax.concatenate([v for v in (before, x, after) if v.shape[axis] != 0], axis)


def _fold(y: jax.Array, *, axes: Sequence[Axis], modes: Sequence[str]) -> jax.Array:
  shape = [n - axis.low - axis.high for n, axis in zip(y.shape, axes, strict=True)]
  extend = functools.partial(_extend, axes=axes, modes=modes)
  return jax.linear_transpose(extend, jax.typeof(y).update(shape=tuple(shape)))(y)[0]


def _define(name: str, folds: bool) -> core.Primitive:
  def result_type(x: Any, *, axes: Sequence[Axis], modes: Sequence[str]) -> Any:
    return x.update(shape=tuple(axis.size if folds else axis.padded for axis in axes))

  def label(_: Target, x: Any, *, axes: Sequence[Axis], modes: Sequence[str]) -> Labels:
    def run(shards: Mapping[str, Shards], x: jax.Array) -> jax.Array:
      cuts = {int(i): Cut.of_outputs(axes[int(i)], s, modes[int(i)]) for i, s in shards.items()}
      local: dict[str, Any] = dict(
        axes=[Axis(x.shape[i], 1) if i in cuts else axis for i, axis in enumerate(axes)],
        modes=["constant" if i in cuts else mode for i, mode in enumerate(modes)],
      )
      if not folds:
        return _extend(halos.fetch(x, cuts), **local)
      for i, cut in cuts.items():
        x = cut.shards.fill_beyond(x, i, axes[i].padded)
      return halos.add_back(_fold(x, **local), cuts)

    return Labels.one_to_one([axis.size for axis in axes], 2, run)

  def batch(operands: Sequence[jax.Array], at: Sequence[int], *, axes: Any, modes: Any) -> Any:
    x = jnp.moveaxis(operands[0], at[0], 0)
    return primitive.bind(x, axes=(Axis(x.shape[0], 1), *axes), modes=("constant", *modes))

  def expand(_: Target, x: jax.Array, **params: Any) -> jax.Array:
    return (_fold if folds else _extend)(x, **params)

  primitive = primitives.define(name, result_type, expand, batch, label)
  experiments.treat_as_linear(primitive)
  experiments.treat_as_copy(primitive)
  return primitive


extend_p, fold_p = _define("im2jax_extend", False), _define("im2jax_fold", True)
derivatives.define_linear(extend_p, lambda cotangent, _, **params: fold_p.bind(cotangent, **params))
derivatives.define_linear(fold_p, lambda cotangent, _, **params: extend_p.bind(cotangent, **params))
