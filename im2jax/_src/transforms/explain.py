"""`explain`: what `rewrite` would do to a function, without running it."""

from collections.abc import Callable
import dataclasses
from typing import Any, Unpack

from jax.extend import core

from im2jax._src import jaxprs
from im2jax._src.options import OptionKeywords, Options
from im2jax._src.primitives import convolution
from im2jax._src.transforms import rewrite, tracing
from im2jax._src.transforms.record import Record, Where, describe
from im2jax._src.transforms.report import Report


def explain(
  fn: Callable[..., Any], *, where: Where | None = None, **options: Unpack[OptionKeywords]
) -> Callable[..., Report]:
  """Returns a function that takes `fn`'s arguments and lists its convolutions.

  >>> x, w = jnp.ones((1, 16, 16, 4)), jnp.ones((3, 3, 4, 16))
  >>> (record,) = im2jax.explain(im2jax.conv)(x, w)
  >>> record.variant, record.column_shape
  ('dense', (1, 196, 36))

  It only traces, so a `jax.ShapeDtypeStruct` can stand for any array.

  Args:
    fn: a function that JAX can trace.
    where: as for `rewrite`.
    **options: as for `rewrite`, so direct im2jax calls keep their own.
  """
  checked = rewrite.DEFAULT_OPTIONS.updated("explain", options)
  tracing.check_callable("explain", "fn", fn)
  if where is not None:
    tracing.check_callable("explain", "where", where)

  def report(*args: Any, **kwargs: Any) -> Report:
    jaxpr = tracing.trace_with_arguments("explain", fn, args, kwargs)
    primitives = {convolution.lax_conv_p, *convolution.PRIMITIVES.values()}
    records = tuple(
      dataclasses.replace(_record(eqn, checked, where), source=jaxprs.source_of(eqn, callers))
      for eqn, callers in jaxprs.equations(jaxpr)
      if eqn.primitive in primitives
    )
    return Report(records, jaxprs.hiding_places(jaxpr))

  return report


def _record(eqn: core.JaxprEqn, options: Options, where: Where | None) -> Record:
  if eqn.primitive is not convolution.lax_conv_p:
    return describe(eqn, eqn.params["options"])
  record = describe(eqn, options)
  if where is None or where(record):
    convolution.replace(eqn, options)  # Refuses what `rewrite` would refuse.
    return record
  return dataclasses.replace(record, schedule="xla", reason="left out by where", column_bytes=0)
