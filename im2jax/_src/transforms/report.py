"""The result of `explain`, and the table that it prints, as text and as HTML."""

from collections.abc import Collection, Iterator, Sequence
import dataclasses
import html
import os
import re
import textwrap
from typing import Any, NamedTuple, overload

from im2jax._src import target
from im2jax._src.conv.family import Advice, Record
from im2jax._src.family import BaseRecord
from im2jax._src.jax_compat.primitives import default_platform
from im2jax._src.ndimage.family import FilterRecord
from im2jax._src.pool.primitives import PoolRecord
from im2jax._src.windows.sizes import Size, is_static

_HEADER = ("#", "n", "layer", "variant", "input", "output", "window", "schedule")
_COSTS, _TIMES = ("buffer", "flops", "gain"), ("ms", "xla ms", "gain")
_LEGEND = (
  "n: identical layers. grad: the gradient of a kernel or a pool. window: size, /stride, "
  "d dilation, up input dilation. gain: speed over lax."
)
_POOL_OPERATIONS = {"reduce": "pool", "gather": "jvp", "scatter": "grad"}
_UNTIMED = 'The estimates come from another family of processors: try strategy="tuned".'

_WIDTH = 100
_GAP = "  "


class Remarks(NamedTuple):
  """What only the printed report shows: notes, and each record's advice and its kernel's name."""

  notes: Sequence[str] = ()
  advice: Sequence[Sequence[Advice]] = ()
  kernels: Sequence[str] = ()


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
  _remarks: dataclasses.InitVar[Remarks | None] = None

  def __post_init__(self, _remarks: Remarks | None) -> None:
    vars(self).update(_remarks=_remarks or Remarks())

  def __len__(self) -> int:
    return len(self.records)

  @overload
  def __getitem__(self, index: int) -> Record: ...

  @overload
  def __getitem__(self, index: slice) -> "Report": ...

  def __getitem__(self, index: Any) -> Any:
    if not isinstance(index, slice):
      return self.records[index]
    notes, advice, kernels = vars(self)["_remarks"]
    remarks = Remarks(notes, advice[index], kernels[index])
    return dataclasses.replace(self, records=self.records[index], _remarks=remarks)

  def __repr__(self) -> str:
    return self._table().text()

  def _repr_html_(self) -> str:
    return self._table().html()

  def _table(self) -> "_Table":
    (notes, advice, kernels), records = vars(self)["_remarks"], self.records
    if (
      len({record.name for record in self}) == 1 and len({*kernels}) > 1
    ):  # No scope tells them apart.
      pairs = zip(records, kernels, strict=True)
      records = tuple(dataclasses.replace(r, name=kernel or r.name) for r, kernel in pairs)
    table = _table_of([*records, *self.pools, *self.filters], len(self))
    hidden = [f"Out of reach: any convolution in {place}." for place in self.unreachable]
    return dataclasses.replace(
      table, notes=[*table.notes, *_advised(records, advice), *hidden, *notes]
    )


@dataclasses.dataclass(frozen=True)
class _Row:
  cells: Sequence[str]
  tooltip: str = ""


@dataclasses.dataclass(frozen=True)
class _Table:
  """The columns that `numeric` names are aligned to the right."""

  header: Sequence[str]
  numeric: Collection[str]
  rows: Sequence[_Row]
  notes: Sequence[str]

  def text(self) -> str:
    lines = [*self._lines(), ""] if self.rows else []
    for note in self.notes:
      lines += textwrap.wrap(note, _WIDTH, subsequent_indent="  ")
    return "\n".join(lines)

  def html(self) -> str:
    def markup(tag: str, row: _Row) -> str:
      sides = ("right" if name in self.numeric else "left" for name in self.header)
      cells = (
        f'<{tag} style="text-align:{side};padding:2px 8px">{html.escape(cell)}</{tag}>'
        for side, cell in zip(sides, row.cells, strict=True)
      )
      return f'<tr title="{html.escape(row.tooltip)}">{"".join(cells)}</tr>'

    head, body = markup("th", _Row(self.header)), "".join(markup("td", row) for row in self.rows)
    table = f"<table><thead>{head}</thead><tbody>{body}</tbody></table>" if self.rows else ""
    return f"{table}<p>{'<br>'.join(map(html.escape, self.notes))}</p>"

  def _lines(self) -> list[str]:
    rows = [self.header, *(row.cells for row in self.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    while sum(widths) + len(_GAP) * (len(widths) - 1) > _WIDTH:
      widths[widths.index(max(widths))] -= 1

    def fitted(name: str, cell: str, width: int) -> str:
      if len(cell) > width:
        head = (width - 2) // 2  # Cut the middle, since names tend to differ at their ends.
        cell = f"{cell[:head]}..{cell[len(cell) + head + 2 - width :]}"
      return cell.rjust(width) if name in self.numeric else cell.ljust(width)

    return [_GAP.join(map(fitted, self.header, row, widths)).rstrip() for row in rows]


def _table_of(records: Sequence[BaseRecord], numbered: int) -> _Table:
  """Builds the table. Only the first `numbered` records, which index the report, show a number."""
  if not records:
    return _Table((), (), (), ["No convolutions found."])
  is_timed = any(record.milliseconds for record in records)
  figures = _times if is_timed else _costs
  rows = [
    _row(str(first) * (first < numbered), alike, (*figures(alike[:1]), _gain_of(alike[0])))
    for first, alike in _folded(records)
  ]
  if len(records) > 1:
    rows.append(_Row(("", str(len(records)), "total", *[""] * 5, *figures(records), "")))
  reasons = dict.fromkeys(f"{r.schedule}: {r.reason}" for r in records)
  notes = [*_gain(records), _LEGEND] if is_timed else [f"{_LEGEND} buffer: the largest columns."]
  if not is_timed and default_platform() == "cpu" and not target.this_machine().is_timed:
    notes.append(_UNTIMED)
  header = (*_HEADER, *(_TIMES if is_timed else _COSTS))
  return _Table(header, ("#", "n", *_COSTS, *_TIMES), rows, [*notes, *reasons])


def _folded(records: Sequence[Any]) -> Iterator[tuple[int, list[BaseRecord]]]:
  """Groups the records of identical layers. Yields each group's first index and its records."""
  groups: dict[BaseRecord, list[int]] = {}
  for i, record in enumerate(records):
    shown = dataclasses.replace(record, name="", source="" if record.name else record.source)
    groups.setdefault(shown, []).append(i)
  return ((indices[0], [records[i] for i in indices]) for indices in groups.values())


def _row(number: str, alike: Sequence[BaseRecord], figures: Sequence[str]) -> _Row:
  record = alike[0]
  layer = _pattern([r.name for r in alike]) if record.name else _short_source(record.source)
  shapes = (_shape(record.input_shape), _shape(record.output_shape), _window(record))
  cells = (number, str(len(alike)), layer, _kind(record), *shapes, record.schedule, *figures)
  if not isinstance(record, Record):
    return _Row(cells, record.source)
  return _Row(cells, f"{record.source}\ncolumns {_shape(record.column_shape)}: {record.index_map}")


def _kind(record: Any) -> str:
  if isinstance(record, PoolRecord):
    return f"{record.reducer} {_POOL_OPERATIONS[record.operation]}"
  if isinstance(record, Record):
    return record.variant + " grad" * record.is_kernel_gradient
  return record.operation


def _gain_of(record: BaseRecord) -> str:
  gain = getattr(record, "gain", None)
  return f"{gain:.{int(gain < 10)}f}" if gain else "-"


def _pattern(names: Sequence[str]) -> str:
  """`block_*/conv` for `block_1/conv` and `block_2/conv`."""
  words = [re.findall(r"[^\W\d_]+|\d+|.", name) for name in names]
  if len(set(map(len, words))) != 1:
    return f"{names[0]}, ..."
  return "".join(alike[0] if len(set(alike)) == 1 else "*" for alike in zip(*words, strict=True))


def _costs(records: Sequence[BaseRecord]) -> tuple[str, str]:
  layers = [record for record in records if isinstance(record, Record)]
  sizes = [layer.column_bytes for layer in layers]
  largest = ([size for size in sizes if not is_static(size)] or [max(sizes, default=0)])[0]
  return (
    _amount(largest, 1024, (" B", " KiB", " MiB", " GiB", " TiB")),
    _amount(sum(layer.flops for layer in layers), 1000, ("", " k", " M", " G", " T")),
  )


def _times(records: Sequence[BaseRecord]) -> tuple[str, str]:
  return (
    _milliseconds(sum(record.milliseconds or 0 for record in records)),
    _milliseconds(sum(record.xla_milliseconds or 0 for record in records)),
  )


def _gain(records: Sequence[BaseRecord]) -> Iterator[str]:
  pairs = [
    (r.milliseconds, r.xla_milliseconds) for r in records if r.milliseconds and r.xla_milliseconds
  ]
  if pairs:
    ours, xla = map(sum, zip(*pairs, strict=True))
    yield (
      f"Each timed alone, {len(pairs)} of {len(records)} layers take {_milliseconds(ours)} ms, and "
      f"with XLA's own {_milliseconds(xla)} ms: {xla / ours:.1f} times the speed."
    )


def _advised(records: Sequence[Record], advice: Sequence[Sequence[Advice]]) -> Iterator[str]:
  rows = [(kind, f"#{i}") for i, _ in _folded(records) if advice for kind in advice[i]]
  for kind in dict.fromkeys(kind for kind, _ in rows):
    yield f"{kind.value} for {', '.join(row for given, row in rows if given is kind)}."


def _milliseconds(value: float) -> str:
  return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}" if value else "-"


def _short_source(source: str) -> str:
  folder, name = os.path.split(source)
  in_notebook = os.path.basename(folder).startswith("ipykernel")
  return f"cell line {name.rpartition(':')[2]}" if in_notebook else name


def _shape(shape: Sequence[Size]) -> str:
  return "x".join(map(str, shape))


def _window(record: BaseRecord) -> str:
  fields = (record.window, record.strides, record.dilation, record.input_dilation)
  used = [i for i, numbers in enumerate(zip(*fields, strict=True)) if any(n != 1 for n in numbers)]
  if used and len(record.window) == len(record.input_shape):  # Has batch and channel axes too.
    fields = tuple(field[used[0] : used[-1] + 1] for field in fields)  # type: ignore[assignment]
  text, marks = _shape(fields[0]) or "1", dict(zip(("/", " d", " up"), fields[1:], strict=True))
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
