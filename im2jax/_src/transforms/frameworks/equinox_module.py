"""The wrapper that `rewrite` returns for an Equinox module."""

import types
from typing import Any

import equinox as eqx

from im2jax._src.transforms.frameworks.wrapper import Rewriter, Wrapper


class Rewritten(Wrapper, eqx.nn.StatefulLayer):
  """An Equinox module with the leaves and the attributes of `module`."""

  module: Any
  rewriter: Rewriter = eqx.field(static=True)

  __hash__, __eq__ = object.__hash__, object.__eq__

  def is_stateful(self) -> bool:
    return isinstance(self.module, eqx.nn.StatefulLayer) and self.module.is_stateful()

  def __get__(self, instance: Any, owner: type | None = None) -> Any:
    """Binds like a function: Equinox's decorators return modules, so `module` may be a method."""
    return self if instance is None else types.MethodType(self, instance)
