"""The table that `explain` prints."""

from collections.abc import Iterator, Sequence
import dataclasses
import os
import re
from typing import Any

import jax

from im2jax._src import machine
from im2jax._src.ops.record import BaseRecord
from im2jax._src.table import Row, Table
from im2jax._src.windows.sizes import Size, is_static

_HEADER = ("#", "n", "layer", "variant", "input", "output", "window", "schedule")
_COSTS, _TIMES = ("buffer", "flops"), ("ms", "xla ms")
_LEGEND = "n: identical layers. window: size, /stride, d dilation, up input dilation."
_UNTIMED = 'The estimates come from another family of processors: try strategy="tuned".'


def report_table(records: Sequence[BaseRecord], numbered: int) -> Table:
  """Builds the table. Only the first `numbered` records, which index the report, show a number."""
  if not records:
    return Table((), (), (), ["No convolutions found."])
  is_timed = any(record.milliseconds for record in records)
  figures = _times if is_timed else _costs
  rows = [
    _row(str(first) * (first < numbered), alike, figures(alike[:1]))
    for first, alike in _folded(records)
  ]
  if len(records) > 1:
    rows.append(Row(("", str(len(records)), "total", *[""] * 5, *figures(records))))
  reasons = dict.fromkeys(f"{r.schedule}: {r._summary().reason}" for r in records)
  notes = [*_gain(records), _LEGEND] if is_timed else [f"{_LEGEND} buffer: the largest columns."]
  if not is_timed and jax.default_backend() == "cpu" and not machine.here().is_timed:
    notes.append(_UNTIMED)
  header = (*_HEADER, *(_TIMES if is_timed else _COSTS))
  return Table(header, ("#", "n", *_COSTS, *_TIMES), rows, [*notes, *reasons, *_hints(records)])


def _folded(records: Sequence[Any]) -> Iterator[tuple[int, list[BaseRecord]]]:
  """Groups the records of identical layers. Yields each group's first index and its records."""
  groups: dict[BaseRecord, list[int]] = {}
  for i, record in enumerate(records):
    shown = dataclasses.replace(record, name="", source="" if record.name else record.source)
    groups.setdefault(shown, []).append(i)
  return ((indices[0], [records[i] for i in indices]) for indices in groups.values())


def _row(number: str, alike: Sequence[BaseRecord], figures: Sequence[str]) -> Row:
  record = alike[0]
  layer = _pattern([r.name for r in alike]) if record.name else _short_source(record.source)
  shapes = (_shape(record.input_shape), _shape(record.output_shape), _window(record))
  summary = record._summary()
  cells = (number, str(len(alike)), layer, summary.kind, *shapes, record.schedule, *figures)
  return Row(cells, f"{record.source}\n{summary.details}".strip())


def _pattern(names: Sequence[str]) -> str:
  """`block_*/conv` for `block_1/conv` and `block_2/conv`."""
  words = [re.findall(r"[^\W\d_]+|\d+|.", name) for name in names]
  if len(set(map(len, words))) != 1:
    return f"{names[0]}, ..."
  return "".join(alike[0] if len(set(alike)) == 1 else "*" for alike in zip(*words, strict=True))


def _costs(records: Sequence[BaseRecord]) -> tuple[str, str]:
  summaries = [record._summary() for record in records]
  sizes = [summary.column_bytes for summary in summaries]
  largest = next((size for size in sizes if not is_static(size)), None)
  return (
    _amount(
      max(sizes) if largest is None else largest, 1024, (" B", " KiB", " MiB", " GiB", " TiB")
    ),
    _amount(sum(summary.flops for summary in summaries), 1000, ("", " k", " M", " G", " T")),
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


def _hints(records: Sequence[BaseRecord]) -> Iterator[str]:
  advised = [(a, f"#{i}") for i, alike in _folded(records) for a in alike[0]._summary().advice]
  for advice in dict.fromkeys(advice for advice, _ in advised):
    yield f"{advice} for {', '.join(row for given, row in advised if given == advice)}."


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
