"""The result of `explain`."""

from collections.abc import Sequence
import dataclasses
from typing import Any, overload

from im2jax._src.convolution.record import Record
from im2jax._src.convolution.table import convolution_table
from im2jax._src.table import Table


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Sequence[Record]):
  """A sequence with one `Record` per convolution. It prints as a table.

  Attributes:
    records: the convolutions, in program order.
    unreachable: the places where more may hide, out of `rewrite`'s reach.
  """

  records: tuple[Record, ...]
  unreachable: tuple[str, ...] = ()

  def __len__(self) -> int:
    return len(self.records)

  @overload
  def __getitem__(self, index: int) -> Record: ...

  @overload
  def __getitem__(self, index: slice) -> "Report": ...

  def __getitem__(self, index: Any) -> Any:
    found = self.records[index]
    return Report(found, self.unreachable) if isinstance(index, slice) else found

  def __repr__(self) -> str:
    return self._table().text()

  def _repr_html_(self) -> str:
    return self._table().html()

  def _table(self) -> Table:
    hidden = [f"Out of reach: any convolution in {place}." for place in self.unreachable]
    table = convolution_table(self.records)
    return dataclasses.replace(table, notes=[*table.notes, *hidden])
