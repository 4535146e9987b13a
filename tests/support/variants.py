"""One small call of each variant, with the same result from lax, for tests that cover them all."""

from collections.abc import Callable
import dataclasses
import functools

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

import im2jax
from tests.support.arrays import whole_numbers

lax_conv = functools.partial(
  lax.conv_general_dilated,
  window_strides=(1, 1),
  padding="SAME",
  dimension_numbers=("NHWC", "HWIO", "NHWC"),
)


@dataclasses.dataclass(frozen=True)
class Variant:
  """`ours(x, w, **options)` equals `lax(x, w)`, for `x` of shape `[N, H, W, 4]`."""

  ours: Callable
  lax: Callable
  w_shape: tuple
  dtype: type = np.float32

  def operands(self, batch=4, sizes=(5, 4)):
    x = whole_numbers((batch, *sizes, 4), self.dtype)
    return x, whole_numbers(self.w_shape, self.dtype, seed=1)

  def with_gradients(self, fn):
    """`fn`'s result and, unless it takes integers, the gradients of half its sum of squares."""

    def evaluate(x, w):
      if self.dtype != np.float32:
        return fn(x, w)
      y, pullback = jax.vjp(fn, x, w)
      return y, *pullback(y)

    return evaluate


def _quantized(x, w, **options):
  w_zero = np.arange(w.shape[-1], dtype=np.int32) % 3
  return im2jax.conv(x, w, padding="SAME", x_zero_point=2, w_zero_point=w_zero, **options)


def _lax_quantized(x, w):
  w_zero = np.arange(w.shape[-1], dtype=np.int32).reshape(1, 1, 1, -1) % 3
  return lax_conv(x.astype(np.int32) - 2, w.astype(np.int32) - w_zero)


def _patches(x, w, **_):
  columns = im2jax.im2col(x, (3, 2), padding="SAME") * w.reshape(1, 1, -1)
  return im2jax.col2im(columns, x.shape[1:3], (3, 2), padding="SAME")


def _lax_patches(x, w):
  # Each pixel comes back once for each tap that reads it, scaled by that tap.
  padding = ((1, 1), (1, 0))
  return x * lax_conv(jnp.ones_like(x), w[::-1, ::-1], padding=padding, feature_group_count=4)


def _general(w_shape, **arguments):
  ours = functools.partial(im2jax.conv_general_dilated, **{**lax_conv.keywords, **arguments})
  return Variant(ours, functools.partial(lax_conv, **arguments), w_shape)


VARIANTS = {
  "dense": _general((3, 2, 4, 3), window_strides=(2, 1), padding=((1, 1), (0, 1))),
  "grouped": _general((3, 2, 2, 6), feature_group_count=2),
  "depthwise": _general((3, 2, 1, 4), feature_group_count=4),
  "transposed": _general((3, 2, 4, 3), lhs_dilation=(2, 1), padding=((2, 1), (1, 1))),
  "quantized": Variant(_quantized, _lax_quantized, (3, 2, 4, 8), np.uint8),
  "patches": Variant(_patches, _lax_patches, (3, 2, 1, 4)),
}

OPTIONS = {
  "full": dict(strategy="full"),
  "im2col": dict(strategy="im2col"),
  "auto": dict(strategy="auto"),
  "looped": dict(strategy="im2col", max_column_bytes=320),
}


def cases(*options):
  """Rows for `named_parameters`: each variant with each of the named options, if it takes any."""
  return [
    (f"{name}_{option}", variant, OPTIONS[option])
    for name, variant in VARIANTS.items()
    for option in (options[:1] if name == "patches" else options)
  ]
