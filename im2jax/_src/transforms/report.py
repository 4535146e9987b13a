"""The result of `explain`."""

from collections.abc import Sequence
import dataclasses
from typing import Any, overload

from im2jax._src.ops.record import BaseRecord
from im2jax._src.table import Table
from im2jax._src.transforms.families import FilterRecord, PoolRecord, Record
from im2jax._src.transforms.report_table import report_table


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Sequence[Record]):
  """A sequence with one `Record` per convolution. It prints as a table.

  Attributes:
    records: the convolutions, in program order.
    unreachable: the places that `rewrite` cannot edit, which may contain more convolutions.
    pools: the window maxima, minima and sums, and their derivatives.
    filters: the passes of `resize`, and of the `ndimage` filters that do not run as convolutions.
  """

  records: tuple[Record, ...]
  unreachable: tuple[str, ...] = ()
  pools: tuple[PoolRecord, ...] = ()
  filters: tuple[FilterRecord, ...] = ()
  # Used only for printing: notes and the records of other families, and the kernels' names.
  _others: dataclasses.InitVar[Sequence[BaseRecord | str]] = ()
  _kernels: dataclasses.InitVar[Sequence[str]] = ()

  def __post_init__(self, _others: Sequence[BaseRecord | str], _kernels: Sequence[str]) -> None:
    vars(self).update(_others=_others, _kernels=_kernels)

  def __len__(self) -> int:
    return len(self.records)

  @overload
  def __getitem__(self, index: int) -> Record: ...

  @overload
  def __getitem__(self, index: slice) -> "Report": ...

  def __getitem__(self, index: Any) -> Any:
    if not isinstance(index, slice):
      return self.records[index]
    printed = dict(_others=vars(self)["_others"], _kernels=vars(self)["_kernels"][index])
    return dataclasses.replace(self, records=self.records[index], **printed)

  def __repr__(self) -> str:
    return self._table().text()

  def _repr_html_(self) -> str:
    return self._table().html()

  def _table(self) -> Table:
    hidden = [f"Out of reach: any convolution in {place}." for place in self.unreachable]
    records = [other for other in vars(self)["_others"] if not isinstance(other, str)]
    notes = [other for other in vars(self)["_others"] if isinstance(other, str)]
    table = report_table([*self._labelled(), *self.pools, *self.filters, *records], len(self))
    return dataclasses.replace(table, notes=[*table.notes, *hidden, *notes])

  def _labelled(self) -> Sequence[Record]:
    """The records, named after their kernels if all have the same scope name, as under torchax."""
    if len({record.name for record in self}) != 1 or len({*vars(self)["_kernels"]}) < 2:
      return self.records
    pairs = zip(self.records, vars(self)["_kernels"], strict=True)
    return [dataclasses.replace(record, name=kernel or record.name) for record, kernel in pairs]


def report_of(
  records: Sequence[BaseRecord],
  unreachable: tuple[str, ...],
  notes: Sequence[str],
  kernels: Sequence[str],
) -> Report:
  return Report(
    tuple(record for record in records if isinstance(record, Record)),
    unreachable,
    tuple(record for record in records if isinstance(record, PoolRecord)),
    tuple(record for record in records if isinstance(record, FilterRecord)),
    [*(r for r in records if not isinstance(r, Record | PoolRecord | FilterRecord)), *notes],
    kernels,
  )
