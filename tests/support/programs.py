"""Reads jaxprs."""

from jax.extend import core


def equations(jaxpr):
  for eqn in jaxpr.eqns:
    yield eqn
    for inner in core.jaxprs_in_params(eqn.params):
      yield from equations(inner)


def assert_exponential_is_computed_once(lowered, message=""):
  """Fused with a gather or with shifted slices, it would be computed for each tap.

  Fused with a pad, it would not be vectorised.
  """
  (body,) = (part for part in lowered.compile().as_text().split("\n\n") if " exponential(" in part)
  assert body.count(" exponential(") == 1, (message, body)
  assert " gather(" not in body and " pad(" not in body, (message, body)


def frozen_program(serve, *args):
  """The lowered program of the last shape that a frozen function has served, after this call."""
  serve(*args)
  program, prepared = [*[*serve._specializations.values()][-1].values()][-1]
  return program.run.lower(prepared, [*args])
