"""Terminal output that every command shares."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from opmatrix.report.model import Outcome, Record, Result, verdict_line
from opmatrix.text import inert, one_line, plain

__all__ = ["STYLES", "console", "print_detail", "print_verdict", "result_line", "verdict"]

STYLES: dict[Outcome, str] = {"passed": "green", "failed": "bold red", "not run": "yellow", "expected failure": "cyan"}

_LOG_WIDTH = 130
_NARROWEST = 20


def console() -> Console:
    """Prints text as it is. Lines are not wrapped, so that a command or a path can be copied from them."""
    out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    # Rich takes COLUMNS=0 at its word, and would print nothing.
    out.width = out.width if out.width >= _NARROWEST else _LOG_WIDTH
    return out


def result_line(result: Result, name_width: int = 0) -> Text:
    word = "known" if result.outcome == "expected failure" else result.status
    line = Text.assemble((f"{word:<7}", STYLES[result.outcome]), f"  {one_line(result.name):<{name_width}}")
    line.append(f"  {one_line(result.summary)}")
    line.rstrip()
    return line


def print_detail(out: Console, result: Result) -> None:
    out.print()
    out.print(f"--- {one_line(result.name)}", style=STYLES[result.outcome])
    out.print(plain(result.detail or result.summary))


def print_verdict(out: Console, record: Record, facts: str = "") -> None:
    out.print(verdict_line(record, plain(facts)), style=STYLES["passed" if record.ok else "failed"])


def annotate(out: Console, file: str, line: int, kind: str, text: str, *, fails: bool) -> None:
    """On GitHub Actions, print the workflow command that puts a finding on its line in a pull request."""
    if os.environ.get("GITHUB_ACTIONS") == "true":
        file = os.path.relpath(Path(file).resolve(), Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve())
        fields = f"file={_escaped(plain(file), ':,')},line={line},title=opmatrix {kind}"
        out.print(f"::{'error' if fails else 'warning'} {fields}::{_escaped(plain(text, 4000))}")


def _escaped(text: str, also: str = "") -> str:
    return text.translate({ord(mark): f"%{ord(mark):02X}" for mark in f"%\r\n{also}"})


def verdict(record: Record) -> str:
    """The verdict in the words of 0.1.0, for programs that match on them."""
    line = re.sub(
        r"(?:,|(?<=nothing ran):) ((?:partly )?on fakes|0 passed, 0 failed.*)$", r" (\1)", verdict_line(record)
    )
    return line.replace("PASSED:", "OK:")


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
        # Folding may have moved any text to the start of a line.
        out.print(inert("".join(segment.text for segment in line).rstrip()))
