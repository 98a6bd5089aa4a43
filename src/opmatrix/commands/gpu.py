"""`nox -s gpu`, which runs as `python -m opmatrix.qualify`."""

from __future__ import annotations

import argparse
import os
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from opmatrix.child.endings import end_with_parent
from opmatrix.commands.options import add_record_options, count, saving, seconds, write_record
from opmatrix.commands.running import run_command
from opmatrix.doctor.examination import DEFAULT_TIMEOUT
from opmatrix.matrix.cells import REAL_CELLS
from opmatrix.matrix.install.environments import InstallFailed
from opmatrix.matrix.machine import Release
from opmatrix.qualify import steps
from opmatrix.qualify.plan import Plan
from opmatrix.report.terminal import console
from opmatrix.text import plain


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nox -s gpu --",
        description="Build the real cells on this CUDA host. In each, run the doctor, the import checks, "
        "the comparison with the fakes, and pytest -m gpu.",
    )
    add = parser.add_argument
    add("--cell", action="append", default=[], help=f"only this cell, which must then run: {', '.join(REAL_CELLS)}")
    add("--dry-run", action="store_true", help="print the install commands, and do nothing")
    add(
        "--rehearse",
        metavar="HOST",
        help="dry run: the whole session on fake wheels, on a simulated HOST such as sm100",
    )
    add("--folder", type=Path, metavar="DIR", help="where the environments go (default: .nox/gpu-cells)")
    add_record_options(parser)

    add = parser.add_argument_group("where the real packages come from").add_argument
    add("--index", metavar="URL|DIR", help="an index or a folder of wheels (default: Paddle's, for this host's CUDA)")
    add("--nightly", action="store_true", help="Paddle's nightly index, and pre-releases")
    add("--cuda", type=_release, metavar="X.Y", help="choose Paddle's index for this CUDA version")
    add("--pin", action="append", default=[], metavar="PART=VERSION", help="PART: paddle, old, fleet, ops, flash_mask")
    add(
        "--wheel",
        action="extend",
        nargs="+",
        default=[],
        type=Path,
        metavar="FILE",
        help="a local wheel to install in place of the one from the index",
    )

    add = parser.add_argument_group("what runs in each cell").add_argument
    add("--profile", choices=["quick", "full"], default="quick", help="full adds production shapes")
    add("--seed", type=count, default=0, metavar="N", help="the seed for the checks' data (default: 0)")
    add("--workers", type=count, default=0, metavar="N", help="pytest-xdist workers, spread over the GPUs")
    add("--timeout", type=seconds, default=DEFAULT_TIMEOUT, metavar="S", help="for an import (default: %(default).0f)")
    purpose = "fail if no check of this operator ran, or none in a cell that should have it (repeatable)"
    add("--require", action="append", default=[], metavar="OPERATOR", help=purpose)
    add("--strict", action="store_true", help="fail on a known upstream defect too")
    add("--benchmark", action="store_true", help="time each kernel's call too, for `opmatrix compare`")
    # Before --require and --strict, these were short for --rehearse and --seed.
    add("--r", "--re", dest="rehearse", default=argparse.SUPPRESS, help=argparse.SUPPRESS)
    add("--s", dest="seed", type=count, default=argparse.SUPPRESS, help=argparse.SUPPRESS)
    return parser


def _release(text: str) -> Release:
    found = re.fullmatch(r"(\d+)\.(\d+)(?:\.\d+)?|cu(\d\d)(\d)", text.strip())
    if not found:
        raise argparse.ArgumentTypeError(f"give a CUDA version such as 12.9, not {text!r}")
    major, minor = filter(None, found.groups())
    return int(major), int(minor)


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 all well; 1 a failure, or nothing ran; 2 a usage error."""
    if "NOX_CURRENT_SESSION" in os.environ:
        # nox passes no signal on, and the checks would keep the GPUs.
        end_with_parent(signal.SIGTERM)
    return run_command(steps.COMMAND, lambda: _run(parser().parse_args(argv)))


def _run(arguments: argparse.Namespace) -> int:
    try:
        plan = Plan.made_from(arguments)
        with saving(arguments) as save:
            record = steps.dry_run(plan, console()) if arguments.dry_run else steps.run(plan, console(), save)
    except InstallFailed as error:
        print(f"{steps.COMMAND}: error: {plain(error)}", file=sys.stderr)
        return 1
    write_record(record, arguments)
    return 0 if record.ok or arguments.dry_run else 1
