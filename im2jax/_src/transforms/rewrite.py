"""`rewrite`: replaces the convolutions of a function by im2jax's primitives."""

from collections.abc import Callable
import functools
from typing import Any, ParamSpec, TypeVar, Unpack, overload
import warnings

from im2jax._src.jax_compat import jaxprs
from im2jax._src.jax_compat.hiding_places import hiding_places
from im2jax._src.jax_compat.substitution import Substitution
from im2jax._src.options import OptionKeywords, Options
from im2jax._src.transforms import families, nnx, tracing
from im2jax._src.transforms.families import Where

P = ParamSpec("P")
T = TypeVar("T")

DEFAULT_OPTIONS = Options(strategy="auto")


class UnreachableConvolutionWarning(UserWarning):
  """`rewrite` met code that it cannot edit. Convolutions in there stay XLA's."""


@overload
def rewrite(
  fn: Callable[P, T], *, where: Where | None = None, **options: Unpack[OptionKeywords]
) -> Callable[P, T]: ...


@overload
def rewrite(
  fn: None = None, *, where: Where | None = None, **options: Unpack[OptionKeywords]
) -> Callable[[Callable[P, T]], Callable[P, T]]: ...


def rewrite(
  fn: Callable[..., Any] | None = None,
  *,
  where: Where | None = None,
  **options: Unpack[OptionKeywords],
) -> Callable[..., Any]:
  """Returns `fn` with each `lax.conv_general_dilated`, at any depth, replaced by im2jax's.

  >>> smooth = im2jax.rewrite(lambda signal: jnp.convolve(signal, jnp.ones(2), "valid"))
  >>> jax.jit(smooth)(jnp.arange(4.0))
  Array([1., 3., 5.], dtype=float32)

  It is also a decorator, with or without options. `fn` is traced on each call, so put `jax.jit`
  outside. Arguments and results need not be arrays. Direct im2jax calls keep their own options.
  A Flax NNX module that is `fn` or an argument gets the updates of its variables.

  Args:
    fn: a function that JAX can trace.
    where: takes the `Record` of one convolution and returns whether to replace it.
    **options: `strategy` (by default `"auto"`) and `max_column_bytes`.
  """
  checked = DEFAULT_OPTIONS.updated("rewrite", options)
  if where is not None:
    tracing.check_callable("rewrite", "where", where)
  if fn is None:
    return functools.partial(rewrite, where=where, **options)
  tracing.check_callable("rewrite", "fn", fn)
  substitution = _shared_substitution(checked) if where is None else _substitution(checked, where)

  def run(call: Callable[[], Any]) -> Any:
    traced = jaxprs.trace(call)
    _warn_of_hiding_places(traced.jaxpr)
    return substitution.evaluate(traced)

  @functools.wraps(fn, updated=())
  def rewritten(*args: Any, **kwargs: Any) -> Any:
    with tracing.explained_mutation_errors("rewrite"):
      return nnx.call_with_updates(run, (fn, args, kwargs))

  return rewritten


def _warn_of_hiding_places(jaxpr: Any) -> None:
  for place in hiding_places(jaxpr):
    message = f"rewrite cannot reach into {place}. Any convolution there stays XLA's."
    warnings.warn(message, UnreachableConvolutionWarning, stacklevel=5)


def _substitution(options: Options, where: Where | None = None) -> Substitution:
  replace = functools.partial(families.rewritten, options=options, where=where)
  return Substitution(replace, _warn_of_hiding_places)


# Sharing spares `rewrite(fn)(x)` in a loop from recompiling. A `where` may change its answers.
_shared_substitution = functools.lru_cache(maxsize=64)(_substitution)
