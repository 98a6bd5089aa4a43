"""MODULE[:ATTR] and FILE.py[:ATTR], as the probe and `check --impl` take them."""

from __future__ import annotations

import ast
import functools
import itertools
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opmatrix.errors import UsageError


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

    With `as_script`, a file or package that can do without its parents stands alone, and no __init__.py above it runs.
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
    is_package = file.name == "__init__.py"
    if as_script and _dots(file, skip_fallbacks=True) <= is_package:
        root = file.parents[is_package]
    else:
        root = _root(file, project.resolve(), needs_a_package=_dots(file) > 0 or file.stem in taken)
    name = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    return EntryPoint(name, attribute or None, file, root)


def home_of(file: Path) -> Path | None:
    """The top of the project that holds the file, wherever the command was typed."""
    marks = ("pyproject.toml", "setup.py", "setup.cfg", ".git")
    for below, folder in itertools.pairwise(file.parents):
        if any((below / mark).exists() for mark in marks):
            return below
        if below.name == "src":
            return folder
    return None


def attribute_of(module: object, dotted: str) -> Any:
    return functools.reduce(getattr, dotted.split("."), module)


def _dots(file: Path, *, skip_fallbacks: bool = False) -> int:
    """The most dots of any import. One with a fallback is `try: from . import a`, then `except: import a`."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            waiting: list[ast.AST] = [ast.parse(file.read_bytes())]
    except (SyntaxError, ValueError):
        # The import will say what is wrong.
        return 0
    for node in waiting:
        handlers = node.handlers if skip_fallbacks and isinstance(node, ast.Try) else []
        has_fallback = any(isinstance(line, ast.Import | ast.ImportFrom) for each in handlers for line in each.body)
        waiting += handlers if has_fallback else ast.iter_child_nodes(node)
    return max((node.level for node in waiting if isinstance(node, ast.ImportFrom)), default=0)


def _root(file: Path, project: Path, *, needs_a_package: bool) -> Path:
    root = file.parent
    for parent in file.parents:
        # Inside the project, a folder without __init__.py may still lie in a package.
        in_reach = parent == root or project in parent.parents or project not in file.parents
        if in_reach and (parent / "__init__.py").is_file():
            root = parent.parent
    if root != file.parent or not needs_a_package:
        return root
    # Its folders have no __init__.py, and serve as a namespace package.
    home = home_of(file)
    tops = (top for top in (home and home / "src", project, home) if top in root.parents)
    return next(tops, None) or (root if root == project else root.parent)
