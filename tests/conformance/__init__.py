"""Checks im2jax against MLIR, ONNX, PyTorch and trained weights. A missing one is a failure."""
