"""For a noxfile, ours or yours: run tests in every installed cell."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opmatrix.child.endings import lack_of_room, sigterm_as_ctrl_c
from opmatrix.commands import options
from opmatrix.errors import UsageError, choose
from opmatrix.matrix.cells import CELLS
from opmatrix.matrix.install import runner
from opmatrix.matrix.install.environments import InstallFailed, shared_base
from opmatrix.report import files, markdown
from opmatrix.report.model import Record, verdict_line
from opmatrix.report.terminal import console, print_detail, print_table, print_verdict
from opmatrix.text import plain

if TYPE_CHECKING:
    from nox import Session

__all__ = ["each_cell", "matrix", "merged_matrix"]

_CAUTION = "Fakes show how code loads, not that real kernels are right."


def matrix(
    session: Session, *pytest_arguments: str, requirements: Sequence[str] = (), cells: Sequence[str] = tuple(CELLS)
) -> None:
    """Run pytest in each of `cells`, or in those named after `--`, then print one table and one verdict.

    `requirements` are arguments for `uv pip install`, and go once into the environment that all cells share.
    Sessions with the same requirements share it too.
    The tests see the variables in `session.env`.
    """
    arguments = _parser(session, cells).parse_args(session.posargs)

    try:
        offered = [choose("cell", name, CELLS) for name in cells]
        cells = list(dict.fromkeys(choose("cell", name, offered) for name in arguments.cells or offered))
        session.log(f"Installing and testing: {', '.join(cells)}")
        cache = session.cache_dir.absolute() / "opmatrix"
        with sigterm_as_ctrl_c(), shared_base(cache, requirements) as base:
            record = runner.run_matrix(
                cells,
                # The name of a parametrised session holds brackets, which some tools refuse in a path.
                cache / re.sub(r"[^\w+.]+", "-", session.name).strip("-"),
                base,
                pytest_arguments,
                env={name: value for name, value in session.env.items() if value is not None},
                timeout=arguments.timeout,
                on_result=lambda result: session.log(f"{result.name}: {result.summary}"),
            )
        options.write_record(record, arguments)
    except (UsageError, InstallFailed) as error:
        session.error(plain(error))
    except OSError as error:
        if not (message := lack_of_room(error)):
            raise
        session.error(plain(message))
    _conclude(session, record)


def each_cell(function: Callable[..., None]) -> Any:
    """Under `@nox.session`: one session for each cell, such as `cell(old)`, which gets its name as `cell`.

    Each has the parts of that name as tags, so `nox -t flash_mask` runs four of them.
    """
    import nox

    cells = [nox.param(name, id=name, tags=name.split("+")) for name in CELLS]
    return nox.parametrize("cell", cells)(function)


def merged_matrix(session: Session, records: Iterable[str | Path]) -> None:
    """The same table and verdict from the JSON records of separate runs, such as one CI job for each cell."""
    try:
        record = runner.merge(map(files.read_json, records))
    except UsageError as error:
        session.error(plain(error))
    _conclude(session, record)


def _conclude(session: Session, record: Record) -> None:
    out = console()
    for result in record.results:
        if result.detail:
            print_detail(out, result)
    out.print(f"\n{runner.TITLE}\n")
    print_table(runner.HEADINGS, runner.rows(record), out)
    facts = f"{record.count('passed')} of {len(record.results)} cells passed"
    out.print(f"\n{_CAUTION}")
    print_verdict(out, record, facts)
    if job_summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        table = markdown.table(runner.HEADINGS, runner.rows(record))
        with Path(job_summary).open("a", encoding="utf-8") as page:
            print(
                f"### {runner.TITLE}\n",
                *table,
                f"{_CAUTION}\n",
                f"**{verdict_line(record, facts)}**",
                sep="\n",
                file=page,
            )
    if not record.ok:
        failed = " ".join(result.name for result in record.results if result.status != "passed")
        session.error(f"Failed cells: {failed}")


def _parser(session: Session, cells: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"nox -s {session.name} --")
    parser.add_argument("cells", nargs="*", metavar="CELL", help=f"default: all of {', '.join(cells)}")
    parser.add_argument(
        "--timeout", type=options.seconds, default=runner.CELL_TIMEOUT, metavar="S", help="for each cell"
    )
    options.add_record_options(parser)
    return parser
