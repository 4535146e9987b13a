"""`from_torch`, which imports PyTorch only when it is called."""

from collections.abc import Callable
from typing import Any

import jax


def from_torch(module: Any) -> tuple[Callable[..., Any], dict[str, jax.Array]]:
  """Returns a PyTorch module as a pure JAX function `apply(weights, *args)`, and its weights.

  `apply` takes and returns what the module does, with JAX arrays for tensors. It exports the module
  once for each shape of its arguments, and never runs it on data. Its convolutions and pools are
  lax's, so wrap it in `rewrite`, `freeze`, `tiled` or `stream`.

  Args:
    module: a `torch.nn.Module` in evaluation mode, which does not change its buffers.

  Returns:
    `apply`, and copies of the parameters and buffers under PyTorch's names. Tied weights are one
    array, under the first of their names.
  """
  from im2jax._src.pytorch.exported import Converted

  converted = Converted(module)
  return converted.apply, converted.weights()
