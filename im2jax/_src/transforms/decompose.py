"""`decompose`: shows the gathers and contractions that the primitives expand into."""

from collections.abc import Callable
from typing import Any, Unpack

from jax.extend import core

from im2jax._src import jaxprs
from im2jax._src.options import OptionKeywords, Options
from im2jax._src.primitives import convolution, expansion
from im2jax._src.transforms import tracing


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
    **options: `strategy` (by default `"im2col"`) and `max_column_bytes`. Those that are given
      apply to direct im2jax calls too.
  """
  checked = Options().updated("decompose", options)
  tracing.check_callable("decompose", "fn", fn)

  def expand(eqn: core.JaxprEqn) -> core.JaxprEqn | core.ClosedJaxpr:
    eqn = convolution.replace(eqn, checked)
    if not expansion.is_ours(eqn.primitive):
      return eqn
    params = dict(eqn.params)
    if "options" in params:
      params["options"] = params["options"].updated("decompose", options)
      avals = jaxprs.operand_types(eqn)
      convolution.Convolution.of(avals, params).check(params["options"])
    body = expansion.expansion(
      eqn.primitive, expansion.default_target(), eqn.outvars[0].aval, params
    )
    return jaxprs.trace_in_place_of(eqn, body)

  def decomposed(*args: Any, **kwargs: Any) -> core.ClosedJaxpr:
    jaxpr = tracing.trace_with_arguments("decompose", fn, args, kwargs)
    return jaxprs.Substitution(expand).apply(jaxpr)

  return decomposed
