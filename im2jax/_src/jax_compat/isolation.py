"""Runs JAX code during a trace or a lowering, isolated from that trace and from its settings."""

from collections.abc import Callable
from concurrent.futures import Future
import threading
from typing import TypeVar

import jax

from im2jax._src.jax_compat import switch

T = TypeVar("T")


def isolated(step: Callable[[], T]) -> Future[T]:
  """Starts `step` in a fresh thread, which has no trace in progress and no mesh."""
  future, x64 = Future[T](), jax.enable_x64.value

  def run() -> None:
    try:
      with (
        jax.core.eval_context(),
        jax.enable_x64(x64),
        jax.debug_nans(False),
        jax.debug_infs(False),
        switch.set_for_block(None),
      ):
        future.set_result(step())
    except Exception as error:
      future.set_exception(error)

  # Not an executor, which refuses work once the main thread has ended.
  try:
    threading.Thread(target=run).start()
  except RuntimeError:  # Python 3.12.1 also refuses to start a thread at that point.
    run()
  return future
