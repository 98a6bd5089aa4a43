"""Which files of a folder are the project's own code."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from opmatrix.loader.catalog import LIBRARIES, PACKAGE, RELEASES

# In each copy of the loader that `opmatrix vendor` writes.
VENDOR_MARK = "opmatrix-vendor.json"
_NEVER_ENTERED = {"__pycache__", "node_modules", "site-packages", "dist-packages"}
_PROVIDERS = {*LIBRARIES, *(release.root for release in RELEASES.values())}


def python_files(folder: Path) -> Iterator[Path]:
    """Of a copy of our loader, only its __init__.py."""
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if _holds_the_projects_code(Path(parent, name)))
        names = ["__init__.py"] if VENDOR_MARK in files else sorted(files)
        yield from (Path(parent, name) for name in names if name.endswith(".py") and not name.startswith("."))


def is_vendored_loader(file: Path) -> bool:
    return file.name == "__init__.py" and file.with_name(VENDOR_MARK).is_file()


def _holds_the_projects_code(folder: Path) -> bool:
    is_package = (folder / "__init__.py").is_file()
    is_top_level = is_package and not (folder.parent / "__init__.py").is_file()
    # A project's wrapper may bear a library's name, and then it imports PaddleFleet.
    is_wrapper = is_top_level and folder.name in LIBRARIES and PACKAGE.encode() in (folder / "__init__.py").read_bytes()
    if (is_top_level and folder.name in _PROVIDERS and not is_wrapper) or ".".join(
        folder.absolute().parts[-2:]
    ) in _PROVIDERS:
        return False  # a provider's own source
    is_environment = (folder / "pyvenv.cfg").is_file() or (folder / "conda-meta").is_dir()
    is_a_copy = folder.name == "build" and not is_package and any(folder.glob("lib*"))
    return not (folder.name.startswith(".") or folder.name in _NEVER_ENTERED or is_environment or is_a_copy)
