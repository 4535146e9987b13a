"""`rewrite`, and the `Rewriter` that applies one set of options for it and the other transforms."""

from collections.abc import Callable, Mapping, Sequence
import dataclasses
import functools
from typing import Any, ParamSpec, Self, TypeVar, Unpack, cast, overload

import jax
from jax.extend import core
import numpy as np

from im2jax._src.conv.family import CONVOLUTIONS, Record
from im2jax._src.jax_compat import jaxprs, primitives, sources
from im2jax._src.jax_compat.hiding_places import hiding_places
from im2jax._src.options import OptionKeywords, Options
from im2jax._src.passes import sites
from im2jax._src.passes.channels import ChannelsLast
from im2jax._src.passes.sites import Callers, Site
from im2jax._src.passes.substitution import Substitution
from im2jax._src.pool.primitives import POOLS
from im2jax._src.transforms import families, tracing
from im2jax._src.transforms.families import Where
from im2jax._src.transforms.frameworks import modules, nnx_state

P = ParamSpec("P")
T = TypeVar("T")

_CHANNELS_LAST = ChannelsLast(families.channel_axis)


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
  return modules.wrapped(fn, rewriter)


class UnreachableConvolutionWarning(UserWarning):
  """`rewrite` found code that it cannot edit. Any convolution in that code still runs as XLA's."""


@dataclasses.dataclass(frozen=True)
class Rewriter:
  """Which of lax's equations to replace, and with which options."""

  options: Options
  where: Where | None = None
  pooling: bool = True

  @classmethod
  def checked(
    cls, caller: str, options: Mapping[str, Any], pooling: bool | None, where: Where | None = None
  ) -> Self:
    if where is not None:
      tracing.check_callable(caller, "where", where)
    if not isinstance(pooling, bool | np.bool_ | None):
      raise TypeError(f"{caller}: pooling must be True, False or None, got {pooling!r}.")
    checked = Options(strategy="auto").updated(caller, options)
    return cls(checked, where, where is None if pooling is None else bool(pooling))

  def chooses(self, eqn: core.JaxprEqn, site: Site) -> bool:
    family = families.family_of(eqn)
    if family is None or eqn.primitive not in family.originals:
      return False
    if family is POOLS:
      return self.pooling
    if self.where is None or family is not CONVOLUTIONS:
      return self.where is None
    return bool(self.where(cast(Record, family.describe(eqn, site, self.options))))

  def call(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    with tracing.protecting_models("rewrite"):
      return nnx_state.call_with_updates(self._run, (fn, args, kwargs), writes_back=True)

  def call_method(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """As `call`, for a module's other methods, which may well print or save its arrays."""
    try:
      return self.call(fn, args, kwargs)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
      result = fn(*args, **kwargs)
    message = f"rewrite cannot trace {fn.__qualname__}, and leaves any convolution there as it is."
    sources.warn(message, UnreachableConvolutionWarning)
    return result

  def rewritten(self, traced: jaxprs.Traced) -> jaxprs.Traced:
    _warn_of_hiding_places(traced.jaxpr)
    closed = _CHANNELS_LAST.apply(self._substitution.apply(traced.jaxpr))
    return dataclasses.replace(traced, jaxpr=closed)

  def __call__(self, primitive: core.Primitive, *operands: Any, **params: Any) -> Any:
    """Applies im2jax's replacement for one of lax's primitives. `enable` calls this at lowering."""
    # `enable` sees one operation at a time. Frameworks compile networks, so assume it is in one.
    callers = Callers(layers=sites.SOME_LAYER)
    return self._substitution.call(lambda: primitive.bind(*operands, **params), callers)

  def with_fast_math(self, params: Mapping[str, Any]) -> Mapping[str, Any]:
    """The `params` of one of our primitives, with this rewriter's `fast_math` if it is a filter."""
    if not (self.options.fast_math and getattr(params.get("context"), "follows_fast_math", False)):
      return params
    return {**params, "options": dataclasses.replace(params["options"], fast_math=True)}

  def eqn_with_fast_math(self, eqn: core.JaxprEqn) -> core.JaxprEqn:
    params = self.with_fast_math(eqn.params) if primitives.is_ours(eqn.primitive) else eqn.params
    return eqn if params is eqn.params else eqn.replace(params=dict(params))

  def __reduce__(self) -> tuple[Any, ...]:
    return type(self), (self.options, self.where, self.pooling)

  def _run(self, call: Callable[[], Any]) -> Any:
    traced = jaxprs.trace(call)
    _warn_of_hiding_places(traced.jaxpr)
    try:
      return traced.rebuild(_CHANNELS_LAST.evaluate(self._substitution.apply(traced.jaxpr)))
    except FloatingPointError:
      if traced.jaxpr.effects:
        raise
    # Some of JAX's functions compute a NaN and discard it, which `jax_debug_nans` allows only when
    # they run as a whole. So rerun the original: it succeeds, or its error names the operation.
    return call()

  @functools.cached_property
  def _substitution(self) -> Substitution:
    if self.where is None:
      return _shared_substitution(self)
    return Substitution(self._replace, _warn_of_hiding_places, by_site=True)

  def _replace(self, eqn: core.JaxprEqn, site: Site) -> core.JaxprEqn | core.ClosedJaxpr:
    family = families.family_of(eqn)
    if family and self.chooses(eqn, site):
      return family.replace(eqn, site, self.options)
    return self.eqn_with_fast_math(eqn)


@functools.lru_cache(maxsize=64)
def _shared_substitution(rewriter: Rewriter) -> Substitution:
  """Cached, so that `rewrite(fn)(x)` in a loop does not recompile.

  A rewriter with `where` does not use it, since `where` may answer differently each time.
  """
  return Substitution(rewriter._replace, _warn_of_hiding_places)


def _warn_of_hiding_places(jaxpr: Any) -> None:
  for place in hiding_places(jaxpr):
    message = f"rewrite cannot reach into {place}, and leaves any convolution there as it is."
    sources.warn(message, UnreachableConvolutionWarning)
