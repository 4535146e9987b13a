"""The oneDNN convolution inside jaxlib, reached by a custom call that XLA does not publish.

A call that oneDNN refuses ends the process, so `conv/onednn_check.py` tries it first.
"""

from collections.abc import Sequence
import json
from typing import Any

import jax
from jax import lax
from jax.experimental import serialize_executable
from jax.extend import core
from jax.interpreters import mlir
import jax.numpy as jnp
import numpy as np

from im2jax._src.windows.geometry import Axis

_convolution_p = core.Primitive("im2jax_onednn_convolution")


def convolve(x: jax.Array, w: jax.Array, axes: Sequence[Axis], dtype: np.dtype) -> jax.Array:
  """Convolves channels-last images with an HWIO kernel. No input dilation or negative padding."""
  channels = w.shape[-2]
  groups = x.shape[-1] // channels
  if needs_spare_channel(x.dtype, channels):
    x, w = _with_spare(x.reshape(*x.shape[:-1], groups, channels), -1), _with_spare(w, -2)
    x = lax.collapse(x, x.ndim - 2)
  return _convolution_p.bind(x, w, axes=tuple(axes), dtype=np.dtype(dtype))


def needs_spare_channel(dtype: np.dtype, channels: int) -> bool:
  """oneDNN reads bfloat16 channels in pairs, so an odd count could pick up a neighbour's NaN."""
  return dtype == jnp.bfloat16 and channels % 2 == 1


def _with_spare(array: jax.Array, axis: int) -> jax.Array:
  return jnp.pad(array, [(0, int(i == array.ndim + axis)) for i in range(array.ndim)])


def reloaded(compiled: Any) -> Any:
  """An executable as the persistent compilation cache would give it back."""
  return serialize_executable.deserialize_and_load(*serialize_executable.serialize(compiled))


@_convolution_p.def_abstract_eval
def _result_type(x: Any, w: Any, *, axes: Sequence[Axis], dtype: np.dtype) -> Any:
  return x.update(shape=(x.shape[0], *(axis.output for axis in axes), w.shape[-1]), dtype=dtype)


def _lower(ctx: Any, *operands: Any, axes: Sequence[Axis], dtype: np.dtype) -> Any:
  (x, w), rank = ctx.avals_in, len(axes)
  image = dict(batch_dim=0, feature_dim=rank + 1, spatial_dims=[*range(1, rank + 1)])
  kernel = dict(
    input_feature_dim=rank, output_feature_dim=rank + 1, spatial_dims=[*range(rank)], shape=w.shape
  )
  config = dict(  # XLA's OneDnnConvolutionConfig.
    dims=rank + 2,
    feature_groups=x.shape[-1] // w.shape[-2],
    fusions=dict(ops=[]),
    input=dict(dims=rank + 2, data=image),
    output=dict(dims=rank + 2, data=image),
    kernel=dict(dims=rank + 2, filter=kernel),
    window=dict(
      strides=[axis.stride for axis in axes],
      pad_left=[axis.low for axis in axes],
      pad_right=[axis.high for axis in axes],
      window_dilations=[axis.dilation for axis in axes],
    ),
  )
  text = json.dumps({"onednn_conv_config": config})
  rule = jax.ffi.ffi_lowering("__onednn$convolution", backend_config=text, api_version=1)
  return rule(ctx, *operands)


mlir.register_lowering(_convolution_p, _lower, "cpu")
