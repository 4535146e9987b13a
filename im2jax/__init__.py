"""Fast convolutions for JAX, as primitives that expand into im2col."""

from im2jax import linalg, ndimage, tosa
from im2jax._src.conv.family import Record
from im2jax._src.conv.functions import conv, conv_general_dilated, conv_transpose, depthwise_conv
from im2jax._src.memory import keep_memory
from im2jax._src.patches.functions import col2im, im2col
from im2jax._src.pool.adaptive import adaptive_avg_pool, adaptive_max_pool
from im2jax._src.pool.functions import avg_pool, max_pool, max_unpool
from im2jax._src.pytorch.convert import from_torch
from im2jax._src.sampling.deform_conv import deform_conv
from im2jax._src.sampling.resize import resize
from im2jax._src.sampling.sample import grid_sample
from im2jax._src.transforms.decompose import decompose
from im2jax._src.transforms.explain import explain
from im2jax._src.transforms.freeze import freeze
from im2jax._src.transforms.report import Report
from im2jax._src.transforms.rewrite import UnreachableConvolutionWarning, rewrite
from im2jax._src.transforms.stream import stream
from im2jax._src.transforms.switch import disable, enable, enabled
from im2jax._src.transforms.tiled import tiled

__version__ = "0.1.0"

__all__ = [
  "Record",
  "Report",
  "UnreachableConvolutionWarning",
  "adaptive_avg_pool",
  "adaptive_max_pool",
  "avg_pool",
  "col2im",
  "conv",
  "conv_general_dilated",
  "conv_transpose",
  "decompose",
  "deform_conv",
  "depthwise_conv",
  "disable",
  "enable",
  "enabled",
  "explain",
  "freeze",
  "from_torch",
  "grid_sample",
  "im2col",
  "keep_memory",
  "linalg",
  "max_pool",
  "max_unpool",
  "ndimage",
  "resize",
  "rewrite",
  "stream",
  "tiled",
  "tosa",
]
