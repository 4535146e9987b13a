"""A call of each public function at a realistic size, for the GPU compiler."""

import dataclasses
from functools import partial
import re

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

import im2jax
from im2jax import linalg, ndimage, tosa


def array(*shape, dtype="float32"):
  return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


@dataclasses.dataclass(frozen=True)
class Program:
  """`open_loops` counts the loops that end by the data, and so wait for the host in each step."""

  fn: object
  types: tuple
  has_gradient: bool
  open_loops: int

  def gradient(self):
    def loss(*arrays):
      return sum((y**2).sum() for y in jax.tree.leaves(self.fn(*arrays)) if y.dtype == "float32")

    return jax.grad(loss, tuple(range(len(self.types))))


def call(fn, *types, has_gradient=True, open_loops=0, **keywords):
  is_float = all(t.dtype == "float32" for t in jax.tree.leaves(types))
  return Program(partial(fn, **keywords), types, has_gradient and is_float, open_loops)


def network(x, params):
  """A stem, a pool, a separable block and a transposed layer."""
  layout = ("NHWC", "HWIO", "NHWC")

  def layer(x, w):
    groups = x.shape[-1] // w.shape[2]
    return jax.nn.relu(lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, layout, groups))

  x = lax.reduce_window(layer(x, params[0]), -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
  x = x + layer(layer(x, params[1]), params[2])
  return lax.conv_transpose(x, params[3], (2, 2), "SAME", None, layout)


PARAMS = [array(3, 3, 3, 32), array(3, 3, 1, 32), array(1, 1, 32, 32), array(4, 4, 32, 3)]
PHOTOS, MAPS, KERNEL = array(8, 224, 224, 3), array(8, 56, 56, 64), array(3, 3, 64, 64)
PICTURE, BYTES, MASK = (array(2048, 2048, dtype=t) for t in ("float32", "uint8", "bool"))
INT8_MAPS, INT8_KERNEL = (array(*t.shape, dtype="int8") for t in (MAPS, KERNEL))
_DISC = np.hypot(*np.indices((13, 13)) - 6) <= 6
_TOSA = dict(pad=(1, 1, 1, 1), stride=(1, 1), dilation=(1, 1))


def _unpooled(x):
  return im2jax.max_unpool(*im2jax.max_pool(x, 2, strides=2, return_indices=True), (56, 56))


def _resampled(x, w):
  return im2jax.conv_general_dilated(x, w, (147,), [(1600, 1600)], (160,))


def _named(name):
  """One of linalg's convolutions. Its name spells its layouts."""
  rank, *layouts = re.findall(r"conv_(\d)d_?([a-z]*)_?([a-z]*)", name)[0]
  image, kernel = (layout or "dhw"[-int(rank) :] for layout in layouts)
  sizes, dtype = dict(n=8, c=32, f=32, g=2, m=2), "int8" if name.endswith("_q") else "float32"
  x = array(*(sizes.get(letter, 32) for letter in image), dtype=dtype)
  w = array(*(sizes.get(letter, 3) for letter in kernel), dtype=dtype)
  zeros = dict(input_zp=3, filter_zp=-1) if dtype == "int8" else {}
  return call(getattr(linalg, name), x, w, **zeros)


def _filters(names, image, **keywords):
  return {f"ndimage.{n}": call(getattr(ndimage, n), image, **keywords) for n in names.split()}


PROGRAMS = {
  "conv": call(im2jax.conv, MAPS, KERNEL, padding="SAME"),
  "conv full": call(im2jax.conv, MAPS, KERNEL, strategy="full"),
  "conv wrapped": call(im2jax.conv, MAPS, KERNEL, padding=1, pad_mode="wrap", strategy="auto"),
  "conv int8": call(im2jax.conv, INT8_MAPS, INT8_KERNEL, strategy="auto", x_zero_point=3),
  "conv fft": call(im2jax.conv, PICTURE, array(41, 41), layout="HW", fast_math=True),
  "conv of four axes": call(
    im2jax.conv, array(4, 12, 12, 12, 12, 8), array(3, 3, 3, 3, 8, 8), strategy="auto"
  ),
  **{
    f"conv {t}": call(
      im2jax.conv, *(array(*v.shape, dtype=t) for v in (MAPS, KERNEL)), strategy="auto"
    )
    for t in ("bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "complex64")
  },
  "conv_general_dilated": call(_resampled, array(32, 1, 441000), array(1, 1, 3201)),
  "conv_transpose": call(im2jax.conv_transpose, MAPS, array(4, 4, 64, 32), strides=2),
  "depthwise_conv": call(im2jax.depthwise_conv, MAPS, array(7, 7, 64), padding="SAME"),
  "deform_conv": call(im2jax.deform_conv, MAPS, KERNEL, array(8, 56, 56, 18), padding=1),
  "im2col": call(im2jax.im2col, MAPS, window=3),
  "im2col of frames": call(im2jax.im2col, array(32, 160000, 1), window=400, strides=160),
  "col2im": call(
    im2jax.col2im, array(8, 2916, 576), spatial_shape=(56, 56), window=3, reduce="mean"
  ),
  "col2im of frames": call(
    im2jax.col2im, array(32, 998, 400), spatial_shape=(160000,), window=400, strides=160
  ),
  "avg_pool": call(im2jax.avg_pool, MAPS, window=3, padding=1, count_padding=False),
  "max_pool": call(im2jax.max_pool, MAPS, window=3, strides=2, strategy="auto"),
  "max_unpool": call(_unpooled, MAPS),
  "adaptive_avg_pool": call(im2jax.adaptive_avg_pool, MAPS, output_shape=5),
  "adaptive_max_pool": call(im2jax.adaptive_max_pool, MAPS, output_shape=5),
  "grid_sample": call(im2jax.grid_sample, PHOTOS, array(8, 224, 224, 2)),
  "resize": call(im2jax.resize, PHOTOS, shape=(8, 500, 100, 3), method="cubic"),
  "resize of clips": call(im2jax.resize, array(64, 2646000), shape=(64, 960000), method="linear"),
  **{f"linalg.{name}": _named(name) for name in linalg.__all__},
  "tosa.conv3d": call(
    tosa.conv3d,
    array(4, 24, 24, 24, 16),
    array(16, 3, 3, 3, 16),
    array(16),
    pad=[1] * 6,
    stride=1,
    dilation=1,
  ),
  "tosa.depthwise_conv2d": call(
    tosa.depthwise_conv2d, MAPS, array(3, 3, 64, 1), array(64), **_TOSA
  ),
  "tosa.transpose_conv2d": call(
    tosa.transpose_conv2d, MAPS, array(8, 4, 4, 64), array(8), out_pad=[0] * 4, stride=2
  ),
  "tosa.rescale": call(
    tosa.rescale, array(*MAPS.shape, dtype="int32"), multiplier=2**30, shift=36, out_dtype=np.int8
  ),
  "tosa.conv2d": call(tosa.conv2d, MAPS, array(64, 3, 3, 64), array(64), **_TOSA),
  "rewrite": call(im2jax.rewrite(network), PHOTOS, PARAMS),
  "rewrite to im2col": call(im2jax.rewrite(network, strategy="im2col"), PHOTOS, PARAMS),
  **_filters("sobel prewitt laplace", PICTURE),
  **_filters("spline_filter spline_filter1d", PICTURE),
  **_filters("gaussian_filter gaussian_gradient_magnitude gaussian_laplace", PICTURE, sigma=3),
  **_filters("gaussian_filter1d", PICTURE, sigma=40),
  **_filters("correlate convolve", BYTES, weights=np.ones((15, 15), int), output=np.int32),
  **_filters("correlate1d convolve1d", PICTURE, weights=np.hamming(101)),
  **_filters("uniform_filter minimum_filter1d maximum_filter1d", PICTURE, size=101),
  **_filters("uniform_filter1d", BYTES, size=31),
  **_filters("minimum_filter maximum_filter", PICTURE, footprint=_DISC),
  **_filters("grey_erosion", PICTURE, structure=np.float32(_DISC)),
  **_filters("grey_dilation grey_opening grey_closing white_tophat black_tophat", BYTES, size=5),
  **_filters("morphological_gradient morphological_laplace", BYTES, size=5),
  **_filters("rank_filter", PICTURE, rank=3, size=3),
  **_filters("percentile_filter", BYTES, percentile=20, size=5),
  **_filters("median_filter", PICTURE, size=31),
  "ndimage.median_filter of bytes": call(ndimage.median_filter, BYTES, size=31),
  "ndimage.median_filter of a signal": call(ndimage.median_filter, array(10**6), size=1001),
  **_filters("generic_filter", PICTURE, function=jnp.var, size=5),
  **_filters("binary_erosion binary_dilation binary_opening binary_closing", MASK, iterations=5),
  **_filters("binary_hit_or_miss", MASK),
  **_filters("binary_fill_holes binary_propagation", MASK, open_loops=2),
  **_filters("distance_transform_edt", MASK, open_loops=1),
  "ndimage.distance_transform_edt with indices": call(
    ndimage.distance_transform_edt, MASK, return_indices=True
  ),
  "ndimage.distance_transform_edt of a signal": call(
    ndimage.distance_transform_edt, array(10**6, dtype="bool")
  ),
  **_filters("rotate", PICTURE, angle=20),
  **_filters("shift", PICTURE, shift=2.5),
  **_filters("zoom", PICTURE, zoom=1.5),
  **_filters("affine_transform", PICTURE, matrix=np.array([[1, 0.1], [0.2, 1]])),
  "ndimage.map_coordinates": call(ndimage.map_coordinates, PICTURE, array(2, 1024, 1024)),
}
