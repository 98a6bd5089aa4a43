"""The doctor's record on a terminal: the host, a table of providers, then each problem once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.text import Text

from opmatrix.loader.catalog import LOADABLE, PROVIDERS
from opmatrix.report.model import Record, Result
from opmatrix.report.terminal import STYLES, print_verdict, result_line
from opmatrix.text import one_line, plain

_STATUS_WIDTH = len("unsupported") + 2


def show(record: Record, out: Console) -> None:
    show_context(record.context, out)
    providers = [result for result in record.results if "provider" in result.data]
    if providers:
        _show_providers(providers, next(result for result in record.results if result.name == "loader"), out)
    out.print()
    others = [result for result in record.results if result not in providers and result.name != "loader"]
    width = max(len(result.name) for result in others)
    for result in others:
        out.print(result_line(result, width))
    _show_notes(record.results, out)
    show_failures(record.results, out)
    out.print()
    print_verdict(out, record)


def show_context(context: dict[str, Any], out: Console) -> None:
    width = max(map(len, context))
    for key, value in context.items():
        text = ", ".join(f"{name}={item}" for name, item in value.items()) if isinstance(value, dict) else value
        if text:
            out.print(f"{key:<{width}}  {one_line(text, 2000)}", style="bold yellow" if key == "fakes" else None)


def show_failures(results: Iterable[Result], out: Console) -> None:
    """One broken library fails every operator of its package, so failures with one cause are shown once."""
    by_cause: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        if result.status == "failed":
            by_cause[result.detail or result.summary].append(result)
    for alike in by_cause.values():
        out.print()
        out.print(f"--- {one_line(', '.join(result.name for result in alike))}", style=STYLES["failed"])
        out.print(plain(alike[0].detail or alike[0].summary))


def _show_providers(results: list[Result], loader: Result, out: Console) -> None:
    width = max(map(len, LOADABLE)) + 2
    found = {(result.data["operator"], result.data["provider"]): result for result in results}
    out.print()
    out.print(
        f"{'operator':<{width}}" + "".join(f"{name:<{_STATUS_WIDTH}}" for name in PROVIDERS) + "winner", style="bold"
    )
    for operator in LOADABLE:
        line = Text(f"{operator:<{width}}")
        for result in (found.get((operator, provider)) for provider in PROVIDERS):
            status = result.data["status"] if result else "-"
            style = STYLES[result.status] if result and status != "absent" else "dim"
            line.append(f"{status:<{_STATUS_WIDTH}}", style)
        line.append((loader.data["winners"][operator] or "none") if "winners" in loader.data else "unknown")
        out.print(line)
    out.print(f"attention version: {loader.data.get('attention_version', 'unknown') or 'none'}")


def _show_notes(results: list[Result], out: Console) -> None:
    notes = []
    for result in results:
        notes += result.data.get("notes", [])
        if effects := result.data.get("effects"):
            notes.append(f"side effects of {result.name}: {'; '.join(effects)}")
        if result.data.get("status") == "unsupported":
            notes.append(f"{result.name} is {result.summary}")
    if notes:
        out.print()
    for note in notes:
        out.print(f"note: {one_line(note, 2000)}")
