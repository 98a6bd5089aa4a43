"""`opmatrix vendor`: write the loader alone into a project, as a package that needs the standard library only."""

from __future__ import annotations

import argparse
import hashlib
import importlib.metadata
import json
import keyword
import re
import sys
from pathlib import Path

from opmatrix import __version__
from opmatrix.errors import UsageError
from opmatrix.matrix.distributions import CHECKOUT, PACKAGE, top_level_names
from opmatrix.matrix.project_files import VENDOR_MARK
from opmatrix.report.model import Record, Result
from opmatrix.report.terminal import console, print_verdict
from opmatrix.text import counted, one_line

_HEADER = (
    f"# From opmatrix {__version__}, under the LICENSE in this folder. To update it, run `opmatrix vendor` again.\n"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="the package to make, such as myapp/_loader")


def run(arguments: argparse.Namespace) -> Record:
    folder, files = arguments.folder.expanduser(), _files()
    name, module = folder.resolve().name, _module_name(folder.resolve())
    if not name.isidentifier() or keyword.iskeyword(name):
        raise UsageError(f"Python could not import a copy named {name!r}. Give a folder such as myapp/_loader.")
    if module in {"opmatrix", "paddle", *sys.stdlib_module_names, *top_level_names()}:
        raise UsageError(f"A copy named {name!r} would hide another module. Give a folder such as myapp/_loader.")
    try:
        earlier = _earlier_copy(folder, files)
        folder.mkdir(parents=True, exist_ok=True)
        for file in earlier - files.keys():
            (folder / file).unlink(missing_ok=True)
        for file, text in files.items():
            (folder / file).write_text(text, encoding="utf-8")
        listing = {"opmatrix": __version__, "sha256": {file: _digest(text) for file, text in files.items()}}
        (folder / VENDOR_MARK).write_text(json.dumps(listing, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    record = Record("vendor", [Result(file, "passed", "impl", "written") for file in files], {"opmatrix": __version__})
    out = console()
    out.print(f'Use it as in: from {one_line(module)} import load; deep_ep = load("deep_ep")')
    print_verdict(
        out, record, f"the loader of opmatrix {__version__} is in {one_line(folder)} ({counted(len(files), 'file')})"
    )
    return record


def _module_name(folder: Path) -> str:
    is_in_a_package = (folder.parent / "__init__.py").is_file() and folder != folder.parent
    return f"{_module_name(folder.parent)}.{folder.name}" if is_in_a_package else folder.name


def _files() -> dict[str, str]:
    files = {}
    for path in [*sorted((PACKAGE / "loader").glob("*.py")), PACKAGE / "errors.py"]:
        text = path.read_text(encoding="utf-8")
        files[path.name] = _HEADER + re.sub(r"^from opmatrix\.(?:loader\b\.?)?", "from .", text, flags=re.MULTILINE)
    files["__init__.py"] += f'__version__ = "{__version__}"\n'
    if CHECKOUT:
        return {**files, "LICENSE": (CHECKOUT / "LICENSE").read_text(encoding="utf-8")}
    return {**files, "LICENSE": str(importlib.metadata.distribution("opmatrix").read_text("licenses/LICENSE"))}


def _earlier_copy(folder: Path, files: dict[str, str]) -> set[str]:
    """The files of a copy that may be replaced. Anything that would be lost is a wrong call."""
    present = {path.name: path for path in folder.glob("[!.]*") if path.name not in ("__pycache__", VENDOR_MARK)}
    if not (folder / VENDOR_MARK).exists():
        if present:
            raise UsageError(f"{folder} already holds {min(present)}. Give a new folder, such as {folder / '_loader'}.")
        return set()
    try:
        written = dict(json.loads((folder / VENDOR_MARK).read_bytes())["sha256"])
    except (ValueError, KeyError, TypeError):
        raise UsageError(
            f"{folder / VENDOR_MARK} is damaged. Restore it, or delete the folder, and run again."
        ) from None
    at_risk = {name: path.read_text("utf-8", "replace") for name, path in present.items() if name in {*written, *files}}
    if edited := [
        name for name, text in at_risk.items() if _digest(text) != written.get(name) and text != files.get(name)
    ]:
        raise UsageError(
            f"{', '.join(sorted(edited))} in {folder} changed since the copy was written, and would be lost. "
            "Keep your changes elsewhere, delete these files, and run again."
        )
    return set(at_risk)


def _digest(text: str) -> str:
    """Of the text, so that Git may change the line endings."""
    return hashlib.sha256(text.encode()).hexdigest()
