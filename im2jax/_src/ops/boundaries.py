"""Padding that copies pixels, and its adjoint: linear primitives, and each other's transposes.

Their `axes` and `modes` parameters have one entry per array axis. Each `Axis` has a window of 1.
"""

from collections.abc import Mapping, Sequence
import dataclasses
import functools
import math
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat import derivatives, experiments, primitives
from im2jax._src.jax_compat.jaxprs import Primitive
from im2jax._src.target import Target
from im2jax._src.windows import halos
from im2jax._src.windows.geometry import Axis
from im2jax._src.windows.halos import Cut, Shards
from im2jax._src.windows.labels import Labels
from im2jax._src.windows.sizes import is_static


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


def _define(name: str, folds: bool) -> Primitive:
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
