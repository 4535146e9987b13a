"""Plans as on another machine."""

import contextlib
from unittest import mock

import jax

from im2jax._src import target
from im2jax._src.jax_compat import primitives
from im2jax._src.planning import planner


@contextlib.contextmanager
def as_on(**fields):
  """Also a decorator. JAX keeps what it has lowered, so lower a new function in here."""
  planner.ranked.cache_clear()
  try:
    with mock.patch.object(target, "this_machine", lambda: target.Machine(**fields)):
      yield
  finally:
    planner.ranked.cache_clear()


@contextlib.contextmanager
def with_a_gpus_methods():
  """Runs on this machine's device what would be lowered for CUDA."""
  jax.clear_caches()
  with (
    mock.patch.object(primitives, "Target", lambda _, *a, **k: target.Target("cuda", *a, **k)),
    mock.patch.object(jax.lax, "platform_dependent", lambda *v, cpu, default: default(*v)),
  ):
    yield
  jax.clear_caches()
