"""A table with notes, as text and as HTML."""

from collections.abc import Collection, Sequence
import dataclasses
import html
import textwrap

_WIDTH = 100
_GAP = "  "


@dataclasses.dataclass(frozen=True)
class Row:
  cells: Sequence[str]
  tooltip: str = ""


@dataclasses.dataclass(frozen=True)
class Table:
  """The columns that `numeric` names are aligned to the right."""

  header: Sequence[str]
  numeric: Collection[str]
  rows: Sequence[Row]
  notes: Sequence[str]

  def text(self) -> str:
    lines = [*self._lines(), ""] if self.rows else []
    for note in self.notes:
      lines += textwrap.wrap(note, _WIDTH, subsequent_indent="  ")
    return "\n".join(lines)

  def html(self) -> str:
    def markup(tag: str, row: Row) -> str:
      sides = ("right" if name in self.numeric else "left" for name in self.header)
      cells = (
        f'<{tag} style="text-align:{side};padding:2px 8px">{html.escape(cell)}</{tag}>'
        for side, cell in zip(sides, row.cells, strict=True)
      )
      return f'<tr title="{html.escape(row.tooltip)}">{"".join(cells)}</tr>'

    head, body = markup("th", Row(self.header)), "".join(markup("td", row) for row in self.rows)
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
