"""For a noxfile, ours or yours: run tests in every installed cell."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from opmatrix.commands import options
from opmatrix.errors import UsageError, choose
from opmatrix.matrix.cells import CELLS
from opmatrix.matrix.install import runner
from opmatrix.matrix.install.environments import InstallFailed
from opmatrix.matrix.install.runner import CELL_TIMEOUT, run_matrix
from opmatrix.report import files
from opmatrix.report.model import Record, Result
from opmatrix.report.terminal import STYLES, console, markdown_table, print_detail, print_table

if TYPE_CHECKING:
    from nox import Session


def matrix(
    session: Session, *pytest_arguments: str, requirements: Sequence[str] = (), cells: Sequence[str] = tuple(CELLS)
) -> None:
    """Run pytest in each of `cells`, or in those named after `--`, then print one table and one verdict.

    `requirements` are arguments for `uv pip install`, and go once into the environment that all cells share.
    The tests see the variables in `session.env`.
    """
    arguments = _parser(session, cells).parse_args(session.posargs)

    def progress(result: Result) -> None:
        session.log(f"{result.name}: {result.summary}")

    try:
        cells = list(dict.fromkeys(choose("cell", name, CELLS) for name in arguments.cells or cells))
        session.log(f"Installing and testing: {', '.join(cells)}")
        record = run_matrix(
            cells,
            session.cache_dir / f"opmatrix-{session.name}",
            pytest_arguments,
            requirements,
            env={name: value for name, value in session.env.items() if value is not None},
            timeout=arguments.timeout,
            on_result=progress,
        )
        options.write_record(record, arguments)
    except (UsageError, InstallFailed) as error:
        session.error(str(error))
    _conclude(session, record)


def merged_matrix(session: Session, records: Iterable[str | Path]) -> None:
    """The same table and verdict from the JSON records of separate runs, such as one CI job for each cell."""
    try:
        record = runner.merge(map(files.read_json, records))
    except UsageError as error:
        session.error(str(error))
    _conclude(session, record)


def _conclude(session: Session, record: Record) -> None:
    out = console()
    for result in record.results:
        if result.detail:
            print_detail(out, result)
    out.print(f"\n{runner.TITLE}\n")
    print_table(runner.HEADINGS, runner.rows(record), out)
    out.print(f"\n{runner.verdict(record)}", style=STYLES["passed" if record.ok else "failed"])
    if job_summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        table = markdown_table(runner.HEADINGS, runner.rows(record))
        with Path(job_summary).open("a", encoding="utf-8") as page:
            page.write(f"### {runner.TITLE}\n\n{table}\n**{runner.verdict(record)}**\n")
    if not record.ok:
        failed = " ".join(result.name for result in record.results if result.status != "passed")
        session.error(f"Failed cells: {failed}")


def _parser(session: Session, cells: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"nox -s {session.name} --")
    parser.add_argument("cells", nargs="*", metavar="CELL", help=f"default: all of {', '.join(cells)}")
    parser.add_argument("--timeout", type=options.seconds, default=CELL_TIMEOUT, metavar="S", help="for each cell")
    options.add_record_options(parser)
    return parser
