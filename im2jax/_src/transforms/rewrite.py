"""`rewrite`: replaces the convolutions of a function by im2jax's primitives."""

from collections.abc import Callable
import functools
from typing import Any, ParamSpec, TypeVar, Unpack, overload

from im2jax._src.options import OptionKeywords
from im2jax._src.transforms import tracing
from im2jax._src.transforms.families import Where
from im2jax._src.transforms.frameworks import modules
from im2jax._src.transforms.rewriter import Rewriter

P = ParamSpec("P")
T = TypeVar("T")


@overload
def rewrite(
  fn: Callable[P, T],
  *,
  where: Where | None = None,
  pooling: bool | None = None,
  **options: Unpack[OptionKeywords],
) -> Callable[P, T]: ...


@overload
def rewrite(
  fn: None = None,
  *,
  where: Where | None = None,
  pooling: bool | None = None,
  **options: Unpack[OptionKeywords],
) -> Callable[[Callable[P, T]], Callable[P, T]]: ...


def rewrite(
  fn: Callable[..., Any] | None = None,
  *,
  where: Where | None = None,
  pooling: bool | None = None,
  **options: Unpack[OptionKeywords],
) -> Callable[..., Any]:
  """Returns `fn` with each `lax.conv_general_dilated`, at any depth, replaced by im2jax's.

  >>> smooth = im2jax.rewrite(lambda signal: jnp.convolve(signal, jnp.ones(2), "valid"))
  >>> jax.jit(smooth)(jnp.arange(4.0))
  Array([1., 3., 5.], dtype=float32)

  It is also a decorator, with or without options. `fn` is traced on each call, so put `jax.jit`
  outside. Arguments and results need not be arrays. Direct im2jax calls keep their own options.
  For an Equinox or Flax NNX module it returns a module. Updates to NNX variables, in `fn` or among
  the arguments, are kept. For Keras, and other code that calls `jax.jit` itself, see `enable`.

  Args:
    fn: a function that JAX can trace.
    where: takes the `Record` of one convolution and returns whether to replace it.
    pooling: whether to replace window maxima, minima and sums too. None means yes, unless `where`
      is given.
    **options: `strategy` (by default `"auto"`), `max_column_bytes`, `fast_math` and `onednn`.
  """
  rewriter = Rewriter.checked("rewrite", options, pooling, where)
  if fn is None:
    return functools.partial(rewrite, where=where, pooling=pooling, **options)
  tracing.check_callable("rewrite", "fn", fn)
  if wrapper := modules.wrapper_of(fn):
    return wrapper(fn, rewriter)

  @functools.wraps(fn, updated=())
  def rewritten(*args: Any, **kwargs: Any) -> Any:
    return rewriter.call(fn, args, kwargs)

  return rewritten
