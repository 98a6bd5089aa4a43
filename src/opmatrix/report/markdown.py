"""A record as Markdown, for a pull request or a CI summary."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from opmatrix.report.model import Record, verdict_line
from opmatrix.text import flatten, one_line, plain

# GitHub drops a job summary of more than 1 MiB.
_DETAILS_BUDGET = 200_000
_FIRST = {"failed": 0, "expected failure": 1, "not run": 2, "passed": 3}


def render(record: Record) -> str:
    lines = [f"# {code(f'opmatrix {record.command}')}", "", f"**{verdict_line(record)}**", ""]
    if facts := list(flatten(record.context)):
        lines += ["| Context | Value |", "|---|---|", *(_row(code(key), code(value)) for key, value in facts), ""]
    if record.results:
        lines += ["| Status | Name | Backend | Summary |", "|---|---|---|---|"]
        for result in sorted(record.results, key=lambda result: _FIRST[result.outcome]):
            status = "**failed**" if result.outcome == "failed" else result.outcome
            lines.append(_row(status, code(result.name), result.backend, code(result.summary)))
        lines.append("")
    return "\n".join([*lines, *_details(record)])


def _details(record: Record) -> Iterator[str]:
    explained = [result for result in record.results if result.detail and result.status != "passed"]
    return within_budget(f"## {code(result.name)}\n\n{fenced(plain(result.detail))}" for result in explained)


def within_budget(blocks: Iterable[str]) -> Iterator[str]:
    waiting, spent = list(blocks), 0
    for position, block in enumerate(waiting):
        if spent > _DETAILS_BUDGET:
            yield f"The details of {len(waiting) - position} more results are in the JSON record only.\n"
            return
        spent += len(block)
        yield block


def fenced(text: str) -> str:
    fence = _fence(text, at_least=3)
    return f"{fence}text\n{text}\n{fence}\n"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    return [_row(*headings), "|---" * len(headings) + "|", *(_row(*map(code, row)) for row in rows), ""]


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def code(text: str) -> str:
    """A code span: the one place where neither markup nor HTML nor a bare link or mention means anything."""
    line = one_line(text)
    if not line:
        return ""
    fence = _fence(line, at_least=1)
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"


def _fence(text: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])
