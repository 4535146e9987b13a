"""What the planner is given, and what it answers."""

from collections.abc import Callable, Hashable, Iterable, Sequence
import dataclasses
from typing import Any, Protocol, Self, TypeAlias

import jax

from im2jax._src.planning.formats import Kinds
from im2jax._src.target import Target

Schedule: TypeAlias = Any
"""A frozen dataclass with `name`, `reason`, `supports(problem)` and `work(problem)`."""


UNKNOWN_SHARDING = "its sharding cannot be seen here, and XLA partitions its own operation best"
"""Why `"auto"` keeps XLA's operation where it cannot run on each device's shards."""


class Problem(Hashable, Protocol):
  """One operation to compute: a frozen dataclass of sizes and types, with no arrays."""

  @property
  def target(self) -> Target: ...

  @property
  def in_network(self) -> bool: ...

  @property
  def is_static(self) -> bool:
    """Whether no size is symbolic."""

  @property
  def operand_types(self) -> list[jax.ShapeDtypeStruct]: ...

  @property
  def data_bytes(self) -> int:
    """The size of the operands and the result."""

  @property
  def result_bytes(self) -> int: ...

  @property
  def reads(self) -> int:
    """How many values all its windows hold together. A sample's time is scaled by this."""

  def written(self) -> dict[str, Any]:
    """Its key in the store of tuned choices, and in the timings: see `formats.py`."""

  def typical(self) -> Self:
    """A problem with static sizes that, run alone, costs what this one costs in its program."""

  def halved(self) -> Self | None:
    """A similar problem with about half the work, or None if this one cannot shrink."""


@dataclasses.dataclass(frozen=True)
class Plan:
  """A schedule and why it was chosen.

  Attributes:
    schedule: what will run.
    reason: why, in a few words.
    seconds: the model's estimate, unless a rule chose it.
    is_final: whether tuning is skipped, since timing the operation alone would miss the reason.
    milliseconds: its time, if that was measured.
    xla_milliseconds: the same for XLA's own operation.
  """

  schedule: Schedule
  reason: str
  seconds: float | None = None
  is_final: bool = False
  milliseconds: float | None = None
  xla_milliseconds: float | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Catalog:
  """The ways to compute one family's problems.

  Attributes:
    name: the family's name in the store of tuned choices.
    kinds: its schedules, as they are stored.
    xla: the schedule that leaves the operation exactly as it was.
    candidates: maps `(problem, allows_xla)` to the schedules to compare. Illegal ones are dropped.
    rules: maps `(problem, allows_xla, ranking)` to plans that come before the model's ranking.
    run: maps `(problem, schedule, *operands)` to the result.
    last_resort: the schedule to use if no other can be traced with a problem's symbolic sizes.
  """

  name: str
  kinds: Kinds
  xla: Schedule
  candidates: Callable[[Any, bool], Iterable[Schedule]]
  rules: Callable[[Any, bool, Sequence[Plan]], Iterable[Plan]]
  run: Callable[..., jax.Array]
  last_resort: Schedule
