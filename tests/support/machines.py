"""Plans as on another machine."""

import contextlib
from unittest import mock

from im2jax._src import target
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
