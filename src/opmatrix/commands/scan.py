"""`opmatrix scan`: list the operators' names that a project uses, and say who has them."""

from __future__ import annotations

import argparse
import gc
from pathlib import Path

from opmatrix.commands.options import add_project_options, baseline_path
from opmatrix.errors import UsageError
from opmatrix.matrix.scenarios import supported
from opmatrix.probe.config import config_for
from opmatrix.report.model import Record
from opmatrix.report.terminal import console
from opmatrix.scan.display import show
from opmatrix.scan.project import Project
from opmatrix.scan.review import Review
from opmatrix.scan.trees import Tree


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", type=Path, metavar="PATH", help="your files or folders; default: .")
    parser.add_argument(
        "--against",
        action="append",
        default=[],
        type=Path,
        metavar="WHEEL_OR_FOLDER",
        help="also look for the names in this wheel or source tree; nothing is installed (repeatable)",
    )
    add_project_options(parser)


def run(arguments: argparse.Namespace) -> Record:
    paths = arguments.paths or [Path()]
    config, baseline = config_for(paths[0]), baseline_path(arguments)
    supports = supported(arguments.supports or config.options.supports)
    trees = [Tree(path.expanduser()) for path in dict.fromkeys(arguments.against)]
    # Looking for cycles in so many syntax trees would take a third of the time.
    gc.disable()
    try:
        review = Review(Project(paths, leave_out=[tree.path for tree in trees]), supports, trees)
    finally:
        gc.enable()
    read = {*review.project.files, *(tree.path.resolve() for tree in trees)}
    for output in filter(None, (arguments.json, arguments.markdown)):
        if output.resolve() in read:
            raise UsageError(f"The record would be written over {output}, which the scan reads. Name another file.")
    record = review.record(config.folder, baseline)
    show(review, record, console())
    return record
