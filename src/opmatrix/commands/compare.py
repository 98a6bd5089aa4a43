"""Show what changed between two records."""

from __future__ import annotations

import argparse
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from opmatrix.commands.options import would_replace
from opmatrix.errors import UsageError
from opmatrix.report import terminal
from opmatrix.report.changes import CHANGES, compare
from opmatrix.report.files import read_json
from opmatrix.report.model import Record
from opmatrix.report.speeds import THRESHOLD
from opmatrix.text import counted, one_line

_MOST_LISTED = 20
_LONG_HASH = re.compile(r"\b([0-9a-f]{12})[0-9a-f]{52}\b")
_NOT_LISTED = ("unchanged", "run in neither")
_CAUTIONS = {
    "backend": "The backends differ. A result from a fake says nothing about a real kernel.",
    "seed": "The seeds differ, so the inputs do too, and margins move by chance.",
    "profile": "The profiles differ, so the same checks were not asked for.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, metavar="OLD.json", help="the record of what you run today")
    parser.add_argument("new", type=Path, metavar="NEW.json", help="the record of the candidate")
    times = parser.add_mutually_exclusive_group()
    purpose = "fail where a kernel is slower by more than this, and more than the noise (default: %(default)g)"
    times.add_argument("--slower-by", type=_percentage, default=100 * THRESHOLD, metavar="PERCENT", help=purpose)
    times.add_argument("--no-times", action="store_true", help="compare everything but the times of --benchmark")


def run(arguments: argparse.Namespace) -> Record:
    for path in (arguments.old, arguments.new):
        if would_replace(arguments.json, path) or would_replace(arguments.markdown, path):
            raise UsageError(f"The comparison would be written over {path}, which it reads. Name another file.")
    old, new = read_json(arguments.old), read_json(arguments.new)
    if old.command != new.command:
        raise UsageError(
            f"{arguments.old} was written by `{one_line(old.command)}` and {arguments.new} by "
            f"`{one_line(new.command)}`. Give two records of the same command."
        )
    record = compare(old, new, None if arguments.no_times else arguments.slower_by / 100)
    record = replace(record, context={"old": str(arguments.old), "new": str(arguments.new), **record.context})
    out = terminal.console()
    _print_context(out, record.context["differences"])
    _print_changes(out, record)
    terminal.print_verdict(out, record, _facts(record))
    return record


def _percentage(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?%?", text.strip()):
        raise argparse.ArgumentTypeError(f"give a percentage such as 10, not {text!r}")
    return float(text.strip().removesuffix("%"))


def _print_context(out: Console, differences: dict[str, str]) -> None:
    cautions = [f"Caution: {caution}" for key, caution in _CAUTIONS.items() if key in differences]
    lines = [_LONG_HASH.sub(r"\1", f"{key}: {how}") for key, how in differences.items()]
    _print_section(out, "What differs between the runs", lines, "bold")
    if cautions:
        out.print("\n".join(cautions), end="\n\n", style="yellow")


def _print_changes(out: Console, record: Record) -> None:
    for change in (change for change in CHANGES if change not in _NOT_LISTED):
        results = [result for result in record.results if result.data["change"] == change]
        lines = [f"{result.name}: {result.data['how']}" if result.data["how"] else result.name for result in results]
        _print_section(out, change.capitalize(), lines, "bold red" if CHANGES[change] == "failed" else "bold")


def _print_section(out: Console, title: str, lines: list[str], style: str) -> None:
    if lines:
        more = [f"and {len(lines) - _MOST_LISTED} more; --markdown FILE lists all"] if lines[_MOST_LISTED:] else []
        out.print(f"{title}:", style=style)
        out.print("\n".join(f"  {one_line(line)}" for line in lines[:_MOST_LISTED] + more), end="\n\n")


def _facts(record: Record) -> str:
    counts = Counter(result.data["change"] for result in record.results)
    tally = ", ".join(f"{change}: {counts[change]}" for change in CHANGES if counts[change]) or "no results"
    if times := record.context.get("times"):
        tally += f"; {counted(times['compared'], 'time')} compared, with a threshold of {100 * times['slower_by']:g}%"
    if record.nothing_ran:
        return tally
    return f"{'nothing newly fails or is left out' if record.ok else 'the new run is worse'} ({tally})"
