"""The base of what `rewrite` makes of a callable that holds parameters."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol


class Rewriter(Protocol):
  def call(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`fn(*args, **kwargs)`, rewritten."""


class Wrapper:
  """Calls `module`, rewritten. It hashes as a function does, which `jax.jit` needs."""

  module: Any
  rewriter: Rewriter

  def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
    return self.rewriter.call(self.module, args, kwargs)

  @property
  def __wrapped__(self) -> Any:
    return self.module
