"""Chooses the wrapper for a callable that holds parameters, so that they stay accessible."""

from collections.abc import Callable
import dataclasses
import functools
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


def wrapped(fn: Callable[..., Any], rewriter: Rewriter) -> Any:
  """What calls `fn` through `rewriter`: a module if `fn` is one, and otherwise a function."""
  if isinstance(fn, getattr(sys.modules.get("equinox"), "Module", ())):
    from im2jax._src.transforms.frameworks import equinox_module

    return equinox_module.Rewritten(fn, rewriter)
  if nnx_state.is_module(fn):
    from im2jax._src.transforms.frameworks import nnx_module

    return nnx_module.Rewritten(fn, rewriter)
  if any(leaf is not fn for leaf in jax.tree.leaves(fn)):
    return RewrittenPytree(fn, rewriter)

  @functools.wraps(fn, updated=())
  def rewritten(*args: Any, **kwargs: Any) -> Any:
    return rewriter.call(fn, args, kwargs)

  return rewritten
