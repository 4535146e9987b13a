"""The base class of the wrappers that `rewrite` returns for callables that hold parameters."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol


class Rewriter(Protocol):
  def call(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`fn(*args, **kwargs)`, rewritten."""


class Wrapper:
  """Calls `module`, rewritten. Like a function it hashes by identity, as `jax.jit` needs a hash."""

  module: Any
  rewriter: Rewriter

  def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
    return self.rewriter.call(self.module, args, kwargs)

  @property
  def __wrapped__(self) -> Any:
    return self.module
