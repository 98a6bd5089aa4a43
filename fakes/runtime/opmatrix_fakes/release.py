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


class Release(NamedTuple):
    version: str
    libraries: list[Library]
    custom_ops: str
    utilities: str
    # Under the root. They have every name.
    open_modules: list[str]


def of(module: ModuleType) -> Release:
    """For a fake's top-level package, or a package in it."""
    top = Path(str(module.__file__)).parents[module.__name__.count(".")]
    entry = json.loads((top / "release.json").read_bytes())
    return Release(**{**entry, "libraries": [Library(**library) for library in entry["libraries"]]})
