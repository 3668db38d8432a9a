"""One description of a report, shown as text in a terminal and as HTML in a notebook."""

from __future__ import annotations

import dataclasses
import html
import io
import os
import shutil
from collections.abc import Iterator, Sequence
from typing import Any

_BLOCKS = " ▁▂▃▄▅▆▇█"
_BAR_CELLS, _PLOT_CELLS = 20, 64

# Colours follow the page's text, or are legible on both light and dark.
_STYLE = """<style>
.ampjax{font:13px/1.45 system-ui,sans-serif;color:inherit}
.ampjax h4{margin:14px 0 4px;font-size:14px}
.ampjax table{border-collapse:collapse;table-layout:auto;margin:0;color:inherit}
.ampjax th,.ampjax td{text-align:left!important;padding:3px 14px 3px 0;border-bottom:1px solid #8884}
.ampjax svg{display:block;fill:#3b8fd9;border-bottom:1px solid #8888}
</style>"""


@dataclasses.dataclass(frozen=True)
class Bars:
    """A table cell that plots heights between 0 and 1: one as a horizontal bar, several as columns."""

    heights: Sequence[float]

    def text(self) -> str:
        if len(self.heights) == 1:
            return "█" * round(self.heights[0] * _BAR_CELLS)
        return "".join(_BLOCKS[round(h * (len(_BLOCKS) - 1))] for h in self._at_most(_PLOT_CELLS))

    def html(self) -> str:
        if len(self.heights) == 1:
            return (
                f'<svg width="160" height="12"><rect width="{160 * self.heights[0]:.1f}" height="12"/></svg>'
            )
        heights = self._at_most(384)
        width = 384 / max(len(heights), 1)
        bar = '<rect x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}"/>'
        bars = (bar.format(i * width, 48 * (1 - h), 0.9 * width, 48 * h) for i, h in enumerate(heights) if h)
        return f'<svg width="384" height="48">{"".join(bars)}</svg>'

    def _at_most(self, count: int) -> list[float]:
        step = max(-(-len(self.heights) // count), 1)
        return [max(self.heights[i : i + step]) for i in range(0, len(self.heights), step)]


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]  # Empty for a list of facts.
    rows: Sequence[Sequence[str | Bars]]


class Rendered:
    """A report made of tables. Tables without rows are left out."""

    def tables(self) -> Iterator[Table]:
        raise NotImplementedError

    def __rich_console__(self, console: Any, options: Any) -> Iterator[Any]:
        from rich import box, table, text

        for shown in self.tables():
            if shown.rows:
                grid = table.Table(box=box.SIMPLE_HEAD, show_header=bool(shown.columns), show_edge=False)
                for name in shown.columns or [""] * len(shown.rows[0]):
                    grid.add_column(name, overflow="fold")
                for row in shown.rows:
                    grid.add_row(*(text.Text(x if isinstance(x, str) else x.text()) for x in row))
                yield from (text.Text(shown.title, style="bold"), grid, "")

    def __repr__(self) -> str:
        from rich.console import Console

        out = io.StringIO()
        width = shutil.get_terminal_size((120, 0)).columns
        Console(file=out, width=width, force_jupyter=False, color_system=None).print(self)
        return "\n".join(line.rstrip() for line in out.getvalue().rstrip().splitlines())

    def _repr_html_(self) -> str:
        parts = []
        for shown in self.tables():
            if shown.rows:
                rows = [_html_row("th", shown.columns), *(_html_row("td", row) for row in shown.rows)]
                parts.append(f"<h4>{html.escape(shown.title)}</h4><table>{''.join(rows)}</table>")
        return f'{_STYLE}<div class="ampjax">{"".join(parts)}</div>'


def _html_row(tag: str, cells: Sequence[str | Bars]) -> str:
    shown = (html.escape(x) if isinstance(x, str) else x.html() for x in cells)
    return f"<tr>{''.join(f'<{tag}>{x}</{tag}>' for x in shown)}</tr>" if cells else ""


def short(line: str) -> str:
    """`file:line` without the file's folders."""
    return os.path.basename(line)
