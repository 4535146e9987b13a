"""Multiplies shifted views of the input by one tap each. XLA fuses them, so no columns exist."""

from collections.abc import Sequence
import functools
import operator
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp

from im2jax._src.geometry import Geometry, Windows
from im2jax._src.lowering import loops, windows
from im2jax._src.lowering.layouts import arrange_input, arrange_kernel, merged, restore_result
from im2jax._src.lowering.numerics import Numerics
from im2jax._src.sizes import delinearize, dilated


def convolve(
  geometry: Geometry, numerics: Numerics, unroll: int, x: jax.Array, w: jax.Array
) -> jax.Array:
  rank = len(geometry.axes)
  multiplier = "" if geometry.features == 1 else "f"
  x = windows.pad(arrange_input(x, geometry, "n*g"), geometry.axes, 1)
  w = merged(arrange_kernel(w, geometry, "*g" + multiplier), rank, 1, *[1] * len(multiplier))
  w = w.astype(numerics.accumulator)

  def term(tap: Any) -> jax.Array:
    view = _view(x, geometry, delinearize(tap, geometry.window_shape)).astype(numerics.accumulator)
    return (view[..., None] if multiplier else view) * lax.expand_dims(w[tap], range(rank + 1))

  def terms(taps: loops.Span) -> jax.Array:
    return functools.reduce(operator.add, (term(taps.start + i) for i in range(taps.size)))

  return restore_result(loops.sum_tiles(terms, geometry.taps, unroll, x), geometry, "n*gf")


def reduce(
  geometry: Geometry, numerics: Numerics, unroll: int, x: jax.Array, w: jax.Array
) -> jax.Array:
  forward, rank = geometry.exchanged(), len(geometry.axes)
  x = windows.pad(arrange_input(x, geometry, "c*g"), forward.axes, 1)
  w = arrange_kernel(w, geometry, "c*gf").astype(numerics.accumulator)

  def total(tap: Any) -> jax.Array:
    view = _view(x, forward, delinearize(tap, forward.window_shape)).astype(numerics.accumulator)
    return jnp.sum(view[..., None] * w, range(1, rank + 1), dtype=numerics.accumulator)

  def totals(taps: loops.Span) -> jax.Array:
    return jnp.stack([total(taps.start + i) for i in range(taps.size)])

  y = loops.concatenate_tiles(totals, forward.taps, unroll, 0, x)
  return restore_result(y.sum(1, dtype=numerics.accumulator), geometry, "n*gf")


def _view(x: jax.Array, geometry: Windows, tap: Sequence[Any]) -> jax.Array:
  for i, (axis, k) in enumerate(zip(geometry.axes, tap, strict=True), 1):
    extent, start = dilated(axis.output, axis.stride), k * axis.dilation
    if isinstance(start, jax.Array):
      x, start = lax.dynamic_slice_in_dim(x, start, extent, i), 0
    x = lax.slice_in_dim(x, start, start + extent, axis.stride, i)
  return x
