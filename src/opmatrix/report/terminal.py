"""Terminal output that every command shares."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from opmatrix.report.model import Record, Result, Status, verdict
from opmatrix.text import one_line, plain

__all__ = ["STYLES", "console", "print_detail", "print_verdict", "result_line", "verdict"]

STYLES: dict[Status, str] = {"passed": "green", "failed": "bold red", "not run": "yellow"}

_LOG_WIDTH = 130


def console() -> Console:
    """Prints text as it is. Lines are not wrapped, so that a command or a path can be copied from them."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def result_line(result: Result, name_width: int = 0) -> Text:
    line = Text.assemble((f"{result.status:<7}", STYLES[result.status]), f"  {one_line(result.name):<{name_width}}")
    line.append(f"  {one_line(result.summary)}")
    line.rstrip()
    return line


def print_detail(out: Console, result: Result) -> None:
    out.print()
    out.print(f"--- {one_line(result.name)}", style=STYLES[result.status])
    out.print(plain(result.detail or result.summary))


def print_verdict(out: Console, record: Record) -> None:
    out.print(verdict(record), style=STYLES["passed" if record.ok else "failed"])


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], out: Console | None = None) -> None:
    out = out or console()
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(one_line, row))
    # A log has no width of its own, and the default of 80 would fold most rows.
    options = out.options if out.is_terminal else out.options.update_width(max(out.width, _LOG_WIDTH))
    for line in out.render_lines(table, options, pad=False):
        out.print("".join(segment.text for segment in line).rstrip())


def markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """For our own words only: nothing is escaped."""
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
