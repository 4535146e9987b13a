"""The base class of the wrappers that `rewrite` returns for callables that hold parameters."""

from collections.abc import Callable, Mapping, Sequence
import functools
from typing import Any, Protocol


class Rewriter(Protocol):
  def call(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`fn(*args, **kwargs)`, rewritten."""

  def call_method(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The same, but a function that cannot be traced runs as it is."""


class Wrapper:
  """Calls `module`, rewritten. Like a function it hashes by identity, as `jax.jit` needs a hash."""

  module: Any
  rewriter: Rewriter

  def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
    return self.rewriter.call(self.module, args, kwargs)

  @property
  def __wrapped__(self) -> Any:
    return self.module

  def __getattr__(self, name: str) -> Any:
    """An attribute of `module`. A method is rewritten too."""
    if name == "module" or (name.startswith("_") and name not in ("__name__", "__qualname__")):
      raise AttributeError(name)
    value = getattr(self.module, name)
    if getattr(value, "__self__", None) is not self.module or not hasattr(value, "__func__"):
      return value

    @functools.wraps(value, updated=())
    def method(*args: Any, **kwargs: Any) -> Any:
      return self.rewriter.call_method(value.__func__, (self.module, *args), kwargs)

    return method
