"""Options that several commands share."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from opmatrix.errors import UsageError
from opmatrix.loader.catalog import RELEASES
from opmatrix.report import files
from opmatrix.report.model import Record


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"give a number of seconds above 0, such as 60, not {text!r}")
    return value


def count(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def add_record_options(parser: argparse.ArgumentParser) -> None:
    for option, name in (("--json", "JSON"), ("--markdown", "Markdown")):
        parser.add_argument(
            option, type=_writable, action=_OwnFile, metavar="FILE", help=f"also write the record as {name}"
        )


def add_project_options(parser: argparse.ArgumentParser) -> None:
    """For the commands that judge a project's code."""
    purpose = f"a release that the code must work with (repeatable): {', '.join(RELEASES)}; default: all"
    parser.add_argument("--supports", action="append", default=[], metavar="RELEASE", help=purpose)
    parser.add_argument(
        "--baseline", type=Path, metavar="RECORD", help="fail only on findings that are not in this record"
    )


def baseline_path(arguments: argparse.Namespace) -> Path | None:
    path: Path | None = arguments.baseline
    if would_replace(arguments.json, path) or would_replace(arguments.markdown, path):
        raise UsageError(f"The record would replace the baseline {path}. Write it to another file.")
    return path


def write_record(record: Record, arguments: argparse.Namespace) -> None:
    # What was printed comes first, where a record goes to the same place.
    sys.stdout.flush()
    write_page = partial(files.write_markdown, page=getattr(arguments, "markdown_page", None))
    refusals = []
    # If one file cannot be written, the other still holds the result.
    for path, write in ((arguments.json, files.write_json), (arguments.markdown, write_page)):
        try:
            if path:
                write(record, path)
        except UsageError as error:
            refusals.append(str(error))
    if refusals:
        raise UsageError(" ".join(refusals))


@contextlib.contextmanager
def saving(arguments: argparse.Namespace) -> Iterator[Callable[[Record], None]]:
    """Gives a function that saves a run's record so far. A wrong call that yields no result leaves the old files."""
    writers: dict[Path, Callable[[Record, Path], None]]
    writers = {arguments.json: files.write_json, arguments.markdown: files.write_markdown}
    paths = [path for path in writers if path and not files.is_stream(path)]
    before = {path: path.read_bytes() if path.exists() else None for path in paths}

    def save(record: Record) -> None:
        if record.results:
            before.clear()
        for path in paths:
            writers[path](record.so_far(), path)

    try:
        yield save
    except UsageError:
        for path, content in before.items():
            path.unlink(missing_ok=True) if content is None else path.write_bytes(content)
        raise


def would_replace(output: Path | None, other: Path | None) -> bool:
    if output is None or other is None or files.is_stream(output):
        return False
    return os.path.realpath(output) == os.path.realpath(other)


class _OwnFile(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, given: argparse.Namespace, path: Any, option: str | None = None
    ) -> None:
        setattr(given, self.dest, path)
        if would_replace(given.json, given.markdown):
            parser.error(f"--json and --markdown both name {path}; give each a file of its own")


def _writable(text: str) -> Path:
    """Checked before the run, so that a long run's result is not lost to a typing error."""
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - Path's own raises for an unknown user
    try:
        if text in ("", "-"):
            problem = f"{text!r} names no file; give one, or /dev/stdout"
        elif text.endswith("/") or path.is_dir():
            problem = f"{text} is a folder; name a file in it"
        elif not path.parent.is_dir():
            problem = f"the folder {path.parent} does not exist; make it first"
        elif not files.is_stream(path) and not os.access(Path(os.path.realpath(path)).parent, os.W_OK):
            problem = f"the folder of {text} cannot be written to; choose another"
        else:
            return path
    except OSError as error:
        problem = f"cannot use {text}: {error.strerror}; choose another file"
    raise argparse.ArgumentTypeError(problem)
