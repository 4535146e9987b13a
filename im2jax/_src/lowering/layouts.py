"""Moves operands from a geometry's layout to the axis order that a schedule works in, and back.

An order is a string: `n` batch, `g` group, `c` channel, `f` feature, `*` all spatial axes.
"""

from collections.abc import Sequence
import math

import jax

from im2jax._src.geometry import Geometry, in_layout
from im2jax._src.sizes import Size


def arrange_input(x: jax.Array, geometry: Geometry, order: str) -> jax.Array:
  packed = ("gn", "c") if geometry.groups_split_batch else ("n", "gc")
  return _unpack(
    x, _stored(packed, geometry.layout.lhs_spec), geometry, geometry.input_shape, order
  )


def arrange_kernel(w: jax.Array, geometry: Geometry, order: str) -> jax.Array:
  stored = _stored(("gf", "c"), geometry.layout.rhs_spec)
  return _unpack(w, stored, geometry, geometry.window_shape, order)


def restore_result(y: jax.Array, geometry: Geometry, order: str) -> jax.Array:
  """Lays out a result that has the elements of `order`, however its axes are merged."""
  labels = _labels(order, len(geometry.axes))
  sizes = _sizes(geometry, geometry.output_shape)
  stored = "".join(_stored(("n", "gf"), geometry.layout.out_spec))
  y = y.reshape([sizes[label] for label in labels])
  return y.transpose([labels.index(label) for label in stored]).reshape(geometry.result_shape)


def merged(x: jax.Array, *counts: int) -> jax.Array:
  """Merges each run of `counts[i]` neighbouring axes into one."""
  ends = [sum(counts[: i + 1]) for i in range(len(counts))]
  return x.reshape([math.prod(x.shape[end - n : end]) for end, n in zip(ends, counts, strict=True)])


def _spatial_labels(rank: int) -> str:
  return "".join(chr(ord("A") + axis) for axis in range(rank))


def _labels(order: str, rank: int) -> str:
  return order.replace("*", _spatial_labels(rank))


def _stored(packed: tuple[str, str], spec: Sequence[int]) -> tuple[str, ...]:
  return in_layout((*packed, *_spatial_labels(len(spec) - 2)), spec)


def _sizes(geometry: Geometry, spatial: Sequence[Size]) -> dict[str, Size]:
  sizes = dict(zip(_spatial_labels(len(spatial)), spatial, strict=True))
  return sizes | dict(n=geometry.batch, g=geometry.groups, c=geometry.channels, f=geometry.features)


def _unpack(
  array: jax.Array, stored: Sequence[str], geometry: Geometry, spatial: Sequence[Size], order: str
) -> jax.Array:
  """Splits and transposes `array`. Axes that `order` leaves out must have size 1."""
  wanted, sizes = _labels(order, len(spatial)), _sizes(geometry, spatial)
  labels = [label for label in "".join(stored) if label in wanted]
  array = array.reshape([sizes[label] for label in labels])
  return array.transpose([labels.index(label) for label in wanted])
