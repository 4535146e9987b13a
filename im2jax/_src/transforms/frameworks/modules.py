"""Chooses the wrapper for a callable that holds parameters, so that they stay accessible."""

from collections.abc import Callable
import dataclasses
import sys
from typing import Any

import jax

from im2jax._src.transforms.frameworks import nnx_state
from im2jax._src.transforms.frameworks.wrapper import Rewriter, Wrapper


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class RewrittenPytree(Wrapper):
  module: Any
  rewriter: Rewriter = dataclasses.field(metadata={"static": True})


def wrapper_of(fn: Callable[..., Any]) -> Callable[[Any, Rewriter], Any] | None:
  """The wrapper class for `fn`, or None if `fn` is a plain function."""
  if isinstance(fn, getattr(sys.modules.get("equinox"), "Module", ())):
    from im2jax._src.transforms.frameworks import equinox_module

    return equinox_module.Rewritten
  if nnx_state.is_module(fn):
    from im2jax._src.transforms.frameworks import nnx_module

    return nnx_module.Rewritten
  return RewrittenPytree if any(leaf is not fn for leaf in jax.tree.leaves(fn)) else None
