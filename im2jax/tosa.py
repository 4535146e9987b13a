"""The convolutions of MLIR's TOSA dialect, and the rescaling between them."""

from im2jax._src.conv.rescale import rescale
from im2jax._src.conv.tosa import conv2d, conv3d, depthwise_conv2d, transpose_conv2d

__all__ = ["conv2d", "conv3d", "depthwise_conv2d", "rescale", "transpose_conv2d"]
