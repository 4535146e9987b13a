"""`decompose`: shows the gathers and contractions that the primitives expand into."""

from collections.abc import Callable
from typing import Any, Unpack

from jax.extend import core

from im2jax._src.jax_compat import primitives
from im2jax._src.options import OptionKeywords, Options
from im2jax._src.passes.sites import Site
from im2jax._src.passes.substitution import Substitution
from im2jax._src.transforms import families, tracing


def decompose(
  fn: Callable[..., Any], **options: Unpack[OptionKeywords]
) -> Callable[..., core.ClosedJaxpr]:
  """Returns a function that takes `fn`'s arguments and gives its jaxpr, rewritten and expanded.

  >>> x, w = jnp.ones((1, 16, 16, 4)), jnp.ones((3, 3, 4, 16))
  >>> jaxpr = im2jax.decompose(im2jax.conv, strategy="full")(x, w)
  >>> "gather" in str(jaxpr), "dot_general" in str(jaxpr), "conv_general_dilated" in str(jaxpr)
  (True, True, False)

  The jaxpr's inputs are the arrays among the arguments, and it is expanded for one device of the
  default backend.

  Args:
    fn: a function that JAX can trace.
    **options: `strategy` (by default `"im2col"`), `max_column_bytes` and `fast_math`. Those that
      are given apply to direct im2jax calls too. `onednn` has no effect here.
  """
  checked = Options().updated("decompose", options)
  tracing.check_callable("decompose", "fn", fn)

  def replace(eqn: core.JaxprEqn, site: Site) -> core.JaxprEqn | core.ClosedJaxpr:
    if not (family := families.family_of(eqn)):
      return eqn
    return family.replace(
      eqn, site, eqn.params.get("options", checked).updated("decompose", options)
    )

  def expand(eqn: core.JaxprEqn, _: Site) -> core.JaxprEqn | core.ClosedJaxpr:
    return primitives.expanded(eqn) if primitives.is_ours(eqn.primitive) else eqn

  def decomposed(*args: Any, **kwargs: Any) -> core.ClosedJaxpr:
    jaxpr = tracing.trace_with_arguments("decompose", (fn, args, kwargs))
    # In two passes, so that an expansion that keeps XLA's operation is not replaced again.
    return Substitution(expand).apply(Substitution(replace).apply(jaxpr))

  return decomposed
