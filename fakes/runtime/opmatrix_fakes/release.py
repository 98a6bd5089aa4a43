"""A release's entry in opmatrix's catalog, which opmatrix writes into each fake as release.json."""

import json
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

__opmatrix_fake__ = True


class Library(NamedTuple):
    name: str
    flag: str
    # None for a library that is not modelled.
    operator: str | None
    # The lowest and highest compute capability major, and the least versions.
    gpus: list[int]
    cuda: list[int]
    python: list[int]
    proxy_scope: list[str]
    defects: str


class Release(NamedTuple):
    version: str
    libraries: list[Library]
    custom_ops: str
    utilities: str
    # Under the root. They have every name.
    open_modules: list[str]


def of(module: ModuleType) -> Release:
    """For a fake's top-level package, or a package in it."""
    return _read(Path(str(module.__file__)).parents[module.__name__.count(".")] / "release.json")


def defects_of(library: str, file: str, *, alone: str) -> list[str]:
    """For a file that lies in a release's root. `alone` are those of the library where it is installed by itself."""
    for entry in (folder / "release.json" for folder in Path(file).parents[:2]):
        if entry.is_file():
            return next(each.defects for each in _read(entry).libraries if each.name == library).split()
    return alone.split()


def _read(file: Path) -> Release:
    entry = json.loads(file.read_bytes())
    return Release(**{**entry, "libraries": [Library(**library) for library in entry["libraries"]]})
