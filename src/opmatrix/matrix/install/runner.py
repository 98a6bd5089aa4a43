"""Run pytest in each installed cell, judge what comes back, and make one table of it."""

from __future__ import annotations

import json
import platform
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from opmatrix import __version__
from opmatrix.child import process
from opmatrix.loader.catalog import OPERATORS
from opmatrix.matrix.cells import CELLS, DEFAULT_HOST
from opmatrix.matrix.install.environments import Environment, locked, make_cell
from opmatrix.matrix.scenarios import Scenario
from opmatrix.report.model import Record, Result
from opmatrix.text import counted

CELL_TIMEOUT = 900.0
_REPORT = "report.json"

TITLE = f"Winning provider on a simulated {DEFAULT_HOST}, with fake backends"
HEADINGS = ("cell", *OPERATORS, "attention", "tests")


def run_matrix(
    cells: Sequence[str],
    folder: Path,
    base: Environment,
    pytest_arguments: Sequence[str],
    *,
    env: Mapping[str, str],
    timeout: float,
    on_result: Callable[[Result], object],
) -> Record:
    def start(cell: str) -> process.Child:
        environment = make_cell(CELLS[cell], folder / cell, base)
        # Cells run side by side, so each has its own cache.
        options = [f"--opmatrix-cell-report={folder / cell / _REPORT}", "-o", f"cache_dir={folder / cell / 'cache'}"]
        command = [str(environment.python), "-m", "pytest", *options, *pytest_arguments]
        return process.start(command, timeout=timeout, env={**environment.variables(), **env, "OPMATRIX_CELL": cell})

    results: dict[int, Result] = {}
    # A second run would replace the environments under this one.
    with locked(folder):
        for position, finished in process.run_all(partial(start, cell) for cell in cells):
            report = folder / cells[position] / _REPORT
            reported = json.loads(report.read_text()) if report.exists() else None
            results[position] = judge(cells[position], finished, reported)
            on_result(results[position])
    context = {"opmatrix": __version__, "python": platform.python_version(), "host": DEFAULT_HOST}
    return Record("matrix", [results[position] for position in sorted(results)], context)


def judge(cell: str, finished: process.Finished, reported: dict[str, Any] | None) -> Result:
    problem = _problem(cell, finished, reported)
    if problem:
        return Result(cell, "failed", "fake", problem, finished.output, reported or {}, cell=cell)
    assert reported is not None
    counts = ", ".join(f"{count} {outcome}" for outcome, count in sorted(reported["tests"].items()))
    return Result(cell, "passed", "fake", counts, data=reported, cell=cell)


def _problem(cell: str, finished: process.Finished, reported: dict[str, Any] | None) -> str | None:
    if reported is None:
        return f"pytest {finished.ending}, without a report"
    tests = reported["tests"]
    if tests.get("failed"):
        return f"{tests['failed']} failed"
    # pytest exits with 0 when every test is skipped.
    if not tests.get("passed"):
        return "no test ran"
    if not finished.ok:
        return f"pytest {finished.ending}"
    if tests.get("unfinished"):
        return f"pytest ended before {counted(tests['unfinished'], 'test')}"
    for operator, provider in reported["winners"].items():
        if provider != (expected := Scenario(cell).expected(operator)):
            return f"{operator} should come from {expected or 'no provider'}"
    return None


def rows(record: Record) -> list[list[str]]:
    return [_row(result) for result in record.results]


def merge(records: Iterable[Record]) -> Record:
    """One record from runs of single cells. A cell that none of them holds has failed."""
    found: dict[str, Result] = {}
    context = {}
    for record in records:
        context.update(record.context)
        for result in record.results:
            if result.name not in found or found[result.name].status == "passed":
                found[result.name] = result
    return Record("matrix", [found.get(cell) or Result(cell, "failed", "fake", "never ran") for cell in CELLS], context)


def _row(result: Result) -> list[str]:
    outcome = result.summary if result.status == "passed" else f"FAILED: {result.summary}"
    if "winners" not in result.data:
        return [result.name, *["?"] * (len(OPERATORS) + 1), outcome]
    winners = [result.data["winners"].get(operator) or "unavailable" for operator in OPERATORS]
    return [result.name, *winners, f"FA{result.data['attention_version']}", outcome]
