"""Weighted sums of some of a window's taps, as a primitive whose transpose is the same pass.

JAX's own transpose of a sum of slices would store a padded image for each tap.
"""

from collections.abc import Sequence
import dataclasses
import functools
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat import derivatives, experiments, primitives
from im2jax._src.jax_compat.lax_convolution import lax_convolve
from im2jax._src.ops.convolution import planning
from im2jax._src.ops.convolution.numerics import Numerics
from im2jax._src.ops.convolution.primitives import substitution
from im2jax._src.ops.convolution.problem import Problem
from im2jax._src.ops.family import Context
from im2jax._src.ops.filters.footprint import Footprint, Tap, Views
from im2jax._src.options import Options
from im2jax._src.target import Target
from im2jax._src.windows.geometry import Geometry


@dataclasses.dataclass(frozen=True)
class _Terms:
  """The terms of a sum: each weight multiplies `tap`, or `tap - partner` if there are partners."""

  window: tuple[int, ...]
  taps: tuple[Tap, ...]
  partners: tuple[Tap, ...]

  def result_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
    """Any axes before the window's are a batch."""
    window = (1,) * (len(shape) - len(self.window)) + self.window
    return tuple(size - taps + 1 for size, taps in zip(shape, window, strict=True))


def of_footprint(views: Views, footprint: Footprint, w: jax.Array) -> jax.Array:
  if not (views.fast_math and suits_fft(views.target, footprint, views.shape, w.dtype)):
    return weighted_sum(views, footprint.taps, w)
  kernel = jnp.zeros(footprint.window, w.dtype).at[tuple(np.transpose(footprint.taps))].set(w)
  convolve = functools.partial(
    lax_convolve, views.padded[None, None], kernel[None, None], [1] * kernel.ndim, "VALID"
  )
  return substitution(Options("auto", fast_math=True), Context()).call(convolve)[0, 0]


def suits_fft(target: Target, footprint: Footprint, shape: Sequence[int], dtype: Any) -> bool:
  """Whether an FFT of the whole window is cheaper than summing the footprint's taps directly."""
  axes, spec = [a.after_padding() for a in footprint.axes(shape)], tuple(range(len(shape) + 2))
  geometry = Geometry(tuple(axes), 1, 1, 1, 1, False, lax.ConvDimensionNumbers(spec, spec, spec))
  numerics = Numerics.of(dtype, dtype, None, target.platform)
  problem = Problem(geometry, numerics, target, Options().max_column_bytes)
  return planning.gain_of_fft(problem) * len(footprint.taps) > geometry.taps


def weighted_sum(
  views: Views, taps: Sequence[Tap], w: jax.Array, partners: Sequence[Tap] = ()
) -> jax.Array:
  """Sums `w[k] * view(taps[k])`, or `w[k] * (view(taps[k]) - view(partners[k]))` with partners.

  Subtracting first gives exactly 0 where the image is flat.
  """
  x = views.padded
  window = tuple(padded - size + 1 for padded, size in zip(x.shape, views.shape, strict=True))
  # In a `shard_map`, these products make both operands vary over the same devices.
  x, w = x * lax.full_like(w, 1, shape=()), w * lax.full_like(x, 1, shape=())
  return _sum_p.bind(x, w, terms=_Terms(window, tuple(taps), tuple(partners)))


def _for_each_image(fn: Any, batch_axes: int) -> Any:
  return functools.reduce(lambda fn, _: jax.vmap(fn), range(batch_axes), fn)


def _expand(target: Target, x: jax.Array, w: jax.Array, *, terms: _Terms) -> jax.Array:
  def of_image(x: jax.Array, w: jax.Array) -> jax.Array:
    views = Views(x, terms.result_shape(x.shape), target)
    total = functools.partial(views.reduce, terms.taps, jnp.add)
    if not terms.partners:
      return total(lambda view, k: view * w[k])
    if len({*terms.partners}) == 1:
      return total(lambda view, k, level: (view - level) * w[k], views.at(terms.partners[0]))
    return total(lambda a, b, k: (a - b) * w[k], beside=(views, terms.partners))

  return _for_each_image(of_image, w.ndim - 1)(x, w)


def _batch(operands: Sequence[jax.Array], axes: Sequence[int | None], *, terms: _Terms) -> Any:
  return _sum_p.bind(*jax.vmap(lambda *operands: operands, tuple(axes))(*operands), terms=terms)


def _transpose(linear: int, cotangent: jax.Array, x: Any, w: Any, *, terms: _Terms) -> jax.Array:
  def of_image(cotangent: jax.Array, w: jax.Array) -> jax.Array:
    ends = np.array(terms.window) - 1
    sides = [(0, 0, 0)] * (w.ndim - 1) + [(end, end, 0) for end in ends.tolist()]
    mirrored = tuple(map(tuple, (ends - (terms.taps + terms.partners)).tolist()))
    padded = lax.pad(cotangent, jnp.zeros((), cotangent.dtype), sides)
    w = jnp.concatenate([w, -w], -1) if terms.partners else w
    return _sum_p.bind(padded, w, terms=_Terms(terms.window, mirrored, ()))

  def of_weights(cotangent: jax.Array, x: jax.Array) -> jax.Array:
    @jax.checkpoint
    def of_weight(corners: jax.Array) -> jax.Array:
      views = [lax.dynamic_slice(x, [*corner], cotangent.shape) for corner in corners]
      return (functools.reduce(lax.sub, views) * cotangent).sum()

    corners = np.array([taps for taps in (terms.taps, terms.partners) if taps], np.uint32)
    return lax.map(of_weight, corners.swapaxes(0, 1))

  if linear == 0:
    return of_image(cotangent, w)
  return _for_each_image(of_weights, w.ndim - 1)(cotangent, x)


def _result_type(x: Any, _: Any, *, terms: _Terms) -> Any:
  return x.update(shape=terms.result_shape(x.shape))


_sum_p = primitives.define("im2jax_weighted_sum", _result_type, _expand, _batch)
derivatives.define_bilinear(_sum_p, _transpose)
experiments.treat_as_bilinear(_sum_p)
experiments.treat_as_copy(_sum_p)
