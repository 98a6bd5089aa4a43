"""Show which legal calls a run of the checks tried, and which it did not."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from opmatrix.commands.options import would_replace
from opmatrix.errors import UsageError
from opmatrix.report import terminal
from opmatrix.report.files import read_json
from opmatrix.report.model import Record, Result
from opmatrix.text import one_line

_HOW = "`opmatrix check --case '*pairs/*' --json FILE` writes one; add --backend fake on a CPU"
_KINDS = {
    "defect": "known upstream defect",
    "cost": "--profile full covers these",
    "size": "too large",
    "declined": "not run",
}
_LINE_LIMIT = 4000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("record", type=Path, metavar="RECORD.json", help=f"the record of a run of the checks. {_HOW}")


def run(arguments: argparse.Namespace) -> Record:
    path = arguments.record
    if would_replace(arguments.json, path) or would_replace(arguments.markdown, path):
        raise UsageError(f"The report would be written over {path}, which it reads. Name another file.")
    source = read_json(path)
    results = [result for result in source.results if "coverage" in result.data or "pairs/" in (result.check or "")]
    if not results:
        raise UsageError(f"{path} has no result of a check in pairs/. {_HOW}.")
    try:
        explained = [replace(result, detail="\n".join(_lines(result))) for result in results]
        covered, legal = (
            sum(result.data["coverage"][key] for result in results if "coverage" in result.data)
            for key in ("covered", "legal")
        )
        facts = f"{covered:,} of {legal:,} legal pairs were covered"
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UsageError(f"The coverage in {path} is damaged. Write the record again.") from None
    record, out = Record("coverage", explained, source.context), terminal.console()
    for result in explained:
        out.print(one_line(result.name), style="bold")
        out.print(result.detail, end="\n\n")
    unknown = sum("coverage" not in result.data for result in results)
    terminal.print_verdict(out, record, facts + f", apart from {unknown} that failed or did not run" * bool(unknown))
    return record


def _lines(result: Result) -> Iterator[str]:
    def line(depth: int, text: str) -> str:
        return "  " * depth + one_line(text, _LINE_LIMIT)

    if (coverage := result.data.get("coverage")) is None:
        yield line(1, f"{result.status}: {result.summary}")
        return
    yield line(1, f"{coverage['function']}: {coverage['covered']:,} of {coverage['legal']:,} legal pairs of")
    for name, classes in coverage["classes"].items():
        yield line(2, f"{name}: {' | '.join(map(str, classes))}")
    sections = {
        "Not covered": [
            f"{gap['count']:,} ({_KINDS[gap['kind']]}) {gap['why']}: {'; '.join(gap['what'])}"
            for gap in coverage["gaps"]
        ],
        "Left out of cases that ran": [
            f"{part}: {why}" for part, why in result.data.get("not_run", {}).items() if part != "some pairs"
        ],
        "Legal calls that no class covers": [f"{what}: {why}" for what, why in coverage["outside"].items()],
        "Illegal pairs, which are not counted": coverage["rules"],
    }
    for title, items in sections.items():
        if items:
            yield line(1, f"{title}:")
            yield from (line(2, item) for item in items)
