"""The convolutions of MLIR's TOSA dialect."""

from im2jax._src.api.tosa import conv2d, conv3d, depthwise_conv2d, transpose_conv2d

__all__ = ["conv2d", "conv3d", "depthwise_conv2d", "transpose_conv2d"]
