"""Checks contenders against each other, then times them in turns."""

from collections.abc import Callable, Mapping, Sequence
import dataclasses
import statistics
import time
from typing import Any

import jax
import numpy as np

# Idle thread pools spin for a few milliseconds. They must be asleep before the next library runs.
_PAUSE_SECONDS = 0.03
_TURN_SECONDS = 0.05
_SLOW_SECONDS = 0.5
_SLOW_ROUNDS = 3


@dataclasses.dataclass(frozen=True)
class Contender:
  """One way to compute something, ready to run."""

  run: Callable[[], Any]  # Returns when the result is ready.
  to_numpy: Callable[[Any], list[np.ndarray]]  # In the layout and order that JAX gives.
  compile_seconds: float | None = None
  temporary_bytes: int | None = None

  def compared_by(self, summary: Callable[[list[np.ndarray]], list[np.ndarray]]) -> "Contender":
    return dataclasses.replace(self, to_numpy=lambda result: summary(self.to_numpy(result)))


def leaves_of(result: Any) -> list[np.ndarray]:
  return [np.asarray(leaf) for leaf in jax.tree.leaves(result)]


def compiled(fn: Callable[..., Any], *args: Any) -> Contender:
  """A JAX function. Everything that it reads is an argument, so nothing is folded away."""
  args = jax.block_until_ready(jax.device_put(args))
  start = time.perf_counter()
  executable = jax.jit(lambda *args: fn(*args)).lower(*args).compile()
  seconds = time.perf_counter() - start
  memory = executable.memory_analysis()
  return Contender(
    run=lambda: jax.block_until_ready(executable(*args)),
    to_numpy=leaves_of,
    compile_seconds=seconds,
    temporary_bytes=memory and memory.temp_size_in_bytes,
  )


def plain(run: Callable[[], np.ndarray]) -> Contender:
  return Contender(run, lambda result: [result])


def relative_error(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
  """The largest error of any array, as a norm over the norm of the expected array."""
  errors = []
  for a, e in zip(actual, expected, strict=True):
    if a.shape != e.shape:
      raise AssertionError(f"got shape {a.shape} in place of {e.shape}")
    a, e = (v.astype(np.complex128 if np.iscomplexobj(v) else np.float64) for v in (a, e))
    errors.append(np.linalg.norm(a - e) / max(np.linalg.norm(e), np.finfo(float).tiny))
  return float(np.max(errors))


def check(
  contenders: Mapping[str, Contender], tolerance: float, exact: Callable[[], Any] | None = None
) -> None:
  """Raises unless every contender gives the result of the first.

  Over millions of terms the first may be the one that is off, so `exact` has the last word.
  """
  (first, expected), *others = ((name, c.to_numpy(c.run())) for name, c in contenders.items())
  for name, actual in others:
    error = relative_error(actual, expected)
    if not error <= tolerance and not (exact and relative_error(actual, exact()) <= tolerance):
      raise AssertionError(f"{name} differs from {first} by {error:.2g}, above {tolerance:.2g}")


def median_seconds(contenders: Mapping[str, Contender], rounds: int) -> dict[str, float]:
  """Gives each contender `rounds` turns, so that all meet the same noise."""
  turns: dict[str, list[float]] = {name: [] for name in contenders}
  for _ in range(rounds):
    for name, contender in contenders.items():
      if len(turns[name]) < _SLOW_ROUNDS or min(turns[name]) < _SLOW_SECONDS:
        turns[name].append(_turn(contender.run))
  return {name: statistics.median(seconds) for name, seconds in turns.items()}


def _turn(run: Callable[[], Any]) -> float:
  time.sleep(_PAUSE_SECONDS)
  warm_up = _seconds(run)
  if warm_up > _SLOW_SECONDS:
    return warm_up
  return statistics.median(_seconds(run) for _ in range(1 + min(50, int(_TURN_SECONDS / warm_up))))


def _seconds(run: Callable[[], Any]) -> float:
  start = time.perf_counter()
  run()
  return time.perf_counter() - start
