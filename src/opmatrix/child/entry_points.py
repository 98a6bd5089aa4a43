"""MODULE[:ATTR] and FILE.py[:ATTR], as the probe and `check --impl` take them."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opmatrix.errors import UsageError

_RELATIVE_IMPORT = re.compile(rb"\bfrom\s*\.[\w.\s]*\bimport\b|\b__package__\b")


@dataclass(frozen=True)
class EntryPoint:
    """For a file, `root` is the folder that must be on sys.path."""

    module: str
    attribute: str | None
    file: Path | None = None
    root: Path | None = None


def is_file(spec: str) -> bool:
    place = spec.strip().partition(":")[0]
    return place.endswith(".py") or "/" in place


def locate(spec: str, project: Path, *, taken: Collection[str] = (), as_script: bool = False) -> EntryPoint:
    """A file gets its dotted name, or its relative imports would fail. `taken` are names that it should not get.

    With `as_script`, a file that has no relative import stands alone, and no __init__.py above it runs.
    """
    place, _, attribute = spec.strip().partition(":")
    if not is_file(spec):
        if not all(place.split(".")):
            raise UsageError(f"{place!r} is not a module's name. Write MODULE[:ATTR] or FILE.py[:ATTR].")
        return EntryPoint(place, attribute or None)
    path = Path(place).expanduser()
    file = (path / "__init__.py" if path.is_dir() else path).resolve()
    if not file.is_file():
        problem = f"{place} is a folder without __init__.py" if path.is_dir() else f"There is no file {place}"
        raise UsageError(f"{problem}. Give the path of a Python file, or a module's name.")
    is_relative = _RELATIVE_IMPORT.search(file.read_bytes()) is not None
    if as_script and not is_relative:
        root = file.parents[file.name == "__init__.py"]
    else:
        root = _root(file, project.resolve(), needs_a_package=is_relative or file.stem in taken)
    name = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    return EntryPoint(name, attribute or None, file, root)


def attribute_of(module: object, dotted: str) -> Any:
    return functools.reduce(getattr, dotted.split("."), module)


def _root(file: Path, project: Path, *, needs_a_package: bool) -> Path:
    root = file.parent
    for parent in file.parents:
        # Inside the project, a folder without __init__.py may still lie in a package.
        in_reach = parent == root or project in parent.parents or project not in file.parents
        if in_reach and (parent / "__init__.py").is_file():
            root = parent.parent
    if root != file.parent or not needs_a_package or root == project:
        return root
    # Its folders have no __init__.py, and serve as a namespace package.
    return project if project in root.parents else root.parent
