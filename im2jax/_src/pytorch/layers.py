"""PyTorch's layers in JAX, with the arguments of their ATen operations.

Convolutions and pools are lax's wherever lax has them, so that the transform around them chooses
how they run, and tools that know only lax can read them.
"""

from collections.abc import Sequence
import functools
import math
from typing import Any

from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.patches.functions import col2im, im2col
from im2jax._src.pool import functions as pools
from im2jax._src.sampling.resize import resize
from im2jax._src.sampling.sample import grid_sample
from im2jax._src.windows.dtypes import extreme_of, widened


def require(is_covered: Any, argument: str) -> None:
  if not is_covered:
    raise NotImplementedError(f" with {argument}")


def layout_of(x: Any, rank: int) -> str:
  return "NC"[rank + 2 - x.ndim :] + "DHW"[-rank:]


def _each(value: Any, rank: int) -> list[int]:
  return np.broadcast_to(value, rank).tolist()


def per_channel(x: Any, vector: Any) -> Any:
  return lax.expand_dims(vector.astype(x.dtype), (0, *range(2, x.ndim)))


def convolution(x: Any, w: Any, bias: Any, *settings: Any) -> Any:
  *steps, is_transposed, extra, groups = settings
  strides, sides, dilation, extra = (_each(value, x.ndim - 2) for value in (*steps, extra))
  padding, holes = [(side, side) for side in sides], None
  if is_transposed:
    w = jnp.flip(w, range(2, w.ndim)).reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2)
    w, strides, holes = lax.collapse(w, 0, 2), [1] * len(sides), strides
    lows = [d * (n - 1) - side for d, n, side in zip(dilation, w.shape[2:], sides, strict=True)]
    padding = [(low, low + more) for low, more in zip(lows, extra, strict=True)]
  y = lax.conv_general_dilated(x, w, strides, padding, holes, dilation, None, groups)
  return y if bias is None else y + per_channel(y, bias)


def _windows(x: Any, y: Any, window: Any, strides: Any, sides: Any) -> Any:
  """lax's window, strides and padding for the result `y`, which `ceil_mode` may have extended."""
  window, strides, sides = np.broadcast_arrays(window, strides or window, sides)
  rank, ones = len(window), [1] * (x.ndim - len(window))
  reach = np.subtract(y.shape[-rank:], 1) * strides + window
  highs = np.maximum(reach - x.shape[-rank:] - sides, sides)
  padding = [(0, 0)] * len(ones) + [*zip(sides.tolist(), highs.tolist(), strict=True)]
  return ones + window.tolist(), ones + strides.tolist(), padding


def max_pool(
  rank: int,
  y: Any,
  x: Any,
  window: Any,
  strides: Any = (),
  padding: Any = 0,
  dilation: Any = 1,
  ceil_mode: bool = False,
) -> Any:
  has_indices, window = isinstance(y, tuple), _each(window, rank)
  if has_indices or max(_each(dilation, rank)) > 1:  # lax has no gradient with dilation.
    strides, padding, dilation = (_each(v, rank) for v in (strides or window, padding, dilation))
    settings: Any = dict(strides=strides, padding=padding, dilation=dilation, ceil_mode=ceil_mode)
    return pools.max_pool(
      x, window, layout=layout_of(x, rank), return_indices=has_indices, strategy="auto", **settings
    )
  least = extreme_of(x.dtype, greatest=False)
  return lax.reduce_window(x, least, lax.max, *_windows(x, y, window, strides, padding))


def avg_pool(
  rank: int,
  y: Any,
  x: Any,
  window: Any,
  strides: Any = (),
  padding: Any = 0,
  ceil_mode: bool = False,
  counts_padding: bool = True,
  divisor: Any = None,
) -> Any:
  window, strides, padding = _windows(x, y, _each(window, rank), strides, padding)
  sums = lax.reduce_window(widened(x), 0.0, lax.add, window, strides, padding)
  if divisor or all(low == high and (counts_padding or not low) for low, high in padding):
    return sums / (divisor or math.prod(window))
  sides = [(low * counts_padding,) * 2 for low, _ in padding]
  pixels = jnp.pad(
    jnp.ones((1,) * (x.ndim - rank) + x.shape[-rank:], sums.dtype), sides, constant_values=1
  )
  return sums / lax.reduce_window(
    pixels, 0.0, lax.add, window, strides, np.subtract(padding, sides).tolist()
  )


def patches(
  x: Any, window: Any, dilation: Any, padding: Any, strides: Any, size: Any = None
) -> Any:
  """Unfolds, or with `size` folds."""
  layout = "NCHW"[(3 if size else 4) - x.ndim :]
  settings: Any = dict(strides=strides, padding=padding, dilation=dilation, layout=layout)
  return col2im(x, size, window, **settings) if size else im2col(x, window, **settings)


def pad(x: Any, amounts: Sequence[int], mode: str = "constant", value: Any = None) -> Any:
  sides = np.pad(np.array(amounts, int).reshape(-1, 2), [(0, x.ndim - len(amounts) // 2), (0, 0)])[
    ::-1
  ]
  fill = jnp.asarray(value or 0).astype(x.dtype)
  if mode == "constant":
    return lax.pad(x, fill, [(low, high, 0) for low, high in sides.tolist()])
  crops = [(low, high, 0) for low, high in np.minimum(sides, 0).tolist()]
  mode = dict(reflect="reflect", replicate="edge", circular="wrap")[mode]
  extend = functools.partial(jnp.pad, pad_width=np.maximum(sides, 0).tolist(), mode=mode)
  if sides.min() >= 0:
    return extend(x)
  return extend(lax.pad(x, fill, crops)) if mode == "wrap" else lax.pad(extend(x), fill, crops)


def interpolate(
  method: str, y: Any, x: Any, aligns: bool, scales: Any, antialias: bool = False
) -> Any:
  """Resizes the axes past the second. PyTorch steps by a given scale, and not by the sizes."""
  require(jnp.issubdtype(x.dtype, jnp.floating) or "nearest" in method, f"{x.dtype} pixels")
  sizes = [*zip(x.shape[2:], y.shape[2:], scales or [None] * (x.ndim - 2), strict=True)]
  is_even = aligns or all(not scale or size * scale == output for size, output, scale in sizes)
  if is_even and "nearest" not in method and not (antialias and aligns):
    method = "cubic-pytorch" if method == "cubic" and not antialias else method
    return resize(x, y.shape, method, antialias, align_corners=aligns)
  require(not antialias, "antialias, and align_corners or a scale that gives no whole size")
  for axis, (size, output, scale) in enumerate(sizes, 2):
    step = np.float32(1 / scale) if scale else np.float32(size) / np.float32(output)
    places = (np.arange(output, dtype=np.float32) + 0.5 * (method != "nearest")) * step
    take = functools.partial(jnp.take, x, axis=axis, mode="clip")
    if "nearest" not in method:
      first, weights = _taps(method, places.astype(float) - 0.5)
      others = [i for i in range(x.ndim) if i != axis]
      x = sum(
        take(np.maximum(first + k, 0)) * np.expand_dims(np.float32(w), others)
        for k, w in enumerate(weights)
      )
    elif output % size == 0 and (not scale or size * scale == output):
      x = jnp.repeat(x, output // size, axis)
    else:
      x = take(places.astype(int))
  return x


def _taps(method: str, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
  """The first pixel that each place reads, and the weight of each pixel from there on."""
  radius = 1 if method == "linear" else 2
  first = np.floor(places).astype(int) + 1 - radius
  d = abs(first + np.arange(2 * radius)[:, None] - places)
  cubic = np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (((d - 5) * d + 8) * d - 4))
  return first, 1 - d if method == "linear" else cubic


def sample(x: Any, grid: Any, mode: int, padding: int, aligns: bool) -> Any:
  names: Any = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
  modes = dict(mode=names[0][mode], padding_mode=names[1][padding])
  return grid_sample(x, grid, **modes, align_corners=aligns, layout=layout_of(x, x.ndim - 2))


def normalized(x: Any, axes: Sequence[int], epsilon: float) -> Any:
  centred = (x := widened(x)) - x.mean(axes, keepdims=True)
  return centred * lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + epsilon)


def affine(x: Any, weight: Any, bias: Any, spread: Any = per_channel) -> Any:
  x = x if weight is None else x * spread(x, weight)
  return x if bias is None else x + spread(x, bias)


def along_last(x: Any, array: Any) -> Any:
  return lax.expand_dims(array.astype(x.dtype), range(x.ndim - array.ndim))


def batch_norm(
  x: Any, weight: Any, bias: Any, mean: Any, variance: Any, _: Any, epsilon: float
) -> Any:
  mean, variance = map(widened, lax.stop_gradient((mean, variance)))
  scale = lax.rsqrt(variance + epsilon) * (1 if weight is None else widened(weight))
  return [affine(widened(x) - per_channel(widened(x), mean), scale, bias)]


def group_norm(
  x: Any, groups: int, weight: Any = None, bias: Any = None, epsilon: float = 1e-5, _: Any = None
) -> Any:
  grouped = x.reshape(len(x), groups, x.shape[1] // groups, *x.shape[2:])
  return affine(normalized(grouped, range(2, x.ndim + 1), epsilon).reshape(x.shape), weight, bias)


def embedding(w: Any, index: Any, padding: int = -1, scales: bool = False, _: bool = False) -> Any:
  require(not scales, "scale_grad_by_freq")
  rows = jnp.take(w, index, 0)
  return jnp.where((index == padding)[..., None], lax.stop_gradient(rows), rows)


def linear(x: Any, w: Any, bias: Any = None) -> Any:
  return affine(x @ w.T, None, bias, along_last)
