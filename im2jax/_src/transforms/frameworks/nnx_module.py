"""The wrapper that `rewrite` returns for a Flax NNX module."""

from typing import Any

from flax import nnx

from im2jax._src.transforms.frameworks.wrapper import Rewriter, Wrapper


class Rewritten(Wrapper, nnx.Module):
  """An NNX module that shares all its state with `module`."""

  def __init__(self, module: Any, rewriter: Rewriter):
    self.module, self.rewriter = module, rewriter
