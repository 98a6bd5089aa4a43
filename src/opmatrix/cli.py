"""The `opmatrix` command."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from opmatrix import __version__
from opmatrix.commands import options
from opmatrix.commands.running import run_command
from opmatrix.errors import choose

COMMANDS = {
    "cells": "list the simulated installs (cells), releases, GPUs (hosts) and faults",
    "probe": "run your import code on fakes of every install and GPU, and report its bugs",
    "scan": "read your source, and say which releases have each operator name that it uses",
    "vendor": "copy opmatrix's loader into your project, with no dependencies",
    "check": "check that the operators compute the right numbers",
    "calibrate": "test the error bounds and the tensor-core model on a GPU, with only PyTorch",
    "doctor": "show what is installed on this host, and why an operator does not load",
    "coverage": "show which legal calls a run of the checks tried, and which it did not",
    "compare": "show what changed between two records",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 all well; 1 a failure, a finding, or nothing ran; 2 a usage error."""
    return run_command("opmatrix", lambda: _run(list(sys.argv[1:] if argv is None else argv)))


def _run(words: list[str]) -> int:
    if words and not words[0].startswith("-"):
        words[0] = choose("command", words[0], COMMANDS)
    arguments = _parser(words[0] if words else None).parse_args(words)
    record = arguments.run(arguments)
    options.write_record(record, arguments)
    # A listing runs nothing, and is none the worse for it.
    return 0 if record.ok or record.command == "cells" else 1


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="opmatrix", description="Test PaddleFleet's GPU operators, and the code that loads them."
    )
    parser.add_argument("--version", action="version", version=f"opmatrix {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        # Only the chosen command is imported: the doctor must start where the checks' libraries are damaged.
        if name == chosen:
            module = importlib.import_module(f"opmatrix.commands.{name}")
            module.add_arguments(command)
            options.add_record_options(command)
            command.set_defaults(run=module.run)
    return parser
