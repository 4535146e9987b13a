"""The result of `explain`, and its table as text and as HTML."""

from collections.abc import Sequence
import dataclasses
import html
import os
import textwrap
from typing import Any, overload

from im2jax._src.convolution.record import Record
from im2jax._src.windows.sizes import Size, is_static

_WIDTH = 100
_HEADER = ("#", "variant", "input", "output", "window", "schedule", "buffer", "flops", "source")
_NUMERIC = ("#", "buffer", "flops")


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
    lines = _text_table([_HEADER, *self._rows()]) + [""] if self.records else []
    for note in self._notes():
      lines += textwrap.wrap(note, _WIDTH, subsequent_indent="  ")
    return "\n".join(lines)

  def _repr_html_(self) -> str:
    def row(tag: str, cells: Sequence[str], title: str = "") -> str:
      sides = ("right" if name in _NUMERIC else "left" for name in _HEADER)
      markup = (
        f'<{tag} style="text-align:{side};padding:2px 8px">{html.escape(cell)}</{tag}>'
        for side, cell in zip(sides, cells, strict=True)
      )
      return f'<tr title="{html.escape(title)}">{"".join(markup)}</tr>'

    body = "".join(
      row("td", cells, f"columns {_shape(record.column_shape)}: {record.index_map}")
      for record, cells in zip(self.records, self._rows(), strict=True)
    )
    table = f"<table><thead>{row('th', _HEADER)}</thead><tbody>{body}</tbody></table>"
    notes = "<br>".join(map(html.escape, self._notes()))
    return f"{table if self.records else ''}<p>{notes}</p>"

  def _rows(self) -> list[tuple[str, ...]]:
    return [
      (
        str(i),
        record.variant,
        _shape(record.input_shape),
        _shape(record.output_shape),
        _window(record),
        record.schedule,
        _amount(record.column_bytes, 1024, (" B", " KiB", " MiB", " GiB", " TiB")),
        _amount(record.flops, 1000, ("", " k", " M", " G", " T")),
        _short_source(record.source),
      )
      for i, record in enumerate(self.records)
    ]

  def _notes(self) -> list[str]:
    reasons = dict.fromkeys(f"{record.schedule}: {record.reason}" for record in self.records)
    hidden = [f"Out of reach: any convolution in {place}." for place in self.unreachable]
    legend = "window: size, /stride, d dilation, up input dilation. buffer: the largest columns."
    return [*([legend, *reasons] if reasons else ["No convolutions found."]), *hidden]


def _text_table(rows: Sequence[Sequence[str]]) -> list[str]:
  widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
  while sum(widths) + 2 * (len(widths) - 1) > _WIDTH:
    widths[widths.index(max(widths))] -= 1

  def fitted(name: str, cell: str, width: int) -> str:
    if len(cell) > width:
      cell = "..." + cell[3 - width :]
    return cell.rjust(width) if name in _NUMERIC else cell.ljust(width)

  return ["  ".join(map(fitted, _HEADER, row, widths)).rstrip() for row in rows]


def _short_source(source: str) -> str:
  folder, name = os.path.split(source)
  in_notebook = os.path.basename(folder).startswith("ipykernel")
  return f"cell line {name.rpartition(':')[2]}" if in_notebook else name


def _shape(shape: Sequence[Size]) -> str:
  return "x".join(map(str, shape))


def _window(record: Record) -> str:
  text = _shape(record.window) or "1"
  marks = {"/": record.strides, " d": record.dilation, " up": record.input_dilation}
  for mark, steps in marks.items():
    if any(step != 1 for step in steps):
      text += mark + _shape(steps[:1] if len(set(steps)) == 1 else steps)
  return text


def _amount(amount: Size, base: int, units: Sequence[str]) -> str:
  if not is_static(amount):
    return "symbolic"
  if amount == 0:
    return "-"
  power = max(i for i in range(len(units)) if base**i <= amount)
  return f"{amount / base**power:.{1 if power else 0}f}{units[power]}"
