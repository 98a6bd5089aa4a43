"""Which layout is really there. A version number does not tell: 0.3.0.dev builds of paddlefleet exist in both."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from opmatrix.loader.catalog import FLEET_ROOTS, LIBRARIES, PACKAGE, RELEASES, Release
from opmatrix.loader.presence import is_installed

# A root comes before one that it lies in.
ROOTS = sorted((root for roots in FLEET_ROOTS.values() for root in roots), reverse=True)
PROVIDER_PACKAGES = [*sorted({root.partition(".")[0] for root in ROOTS}), *LIBRARIES]
TOP_LEVEL = ["paddle", *PROVIDER_PACKAGES]


@dataclass(frozen=True)
class Layout:
    """`roots` maps the providers "old" and "new" to their root packages, and `vendored` to the libraries inside."""

    roots: dict[str, str]
    vendored: dict[str, list[str]]
    standalone: list[str]
    has_paddlefleet: bool

    @classmethod
    def importable(cls) -> Layout:
        return cls._found_by(is_installed)

    @classmethod
    def of_files(cls, files: Collection[str]) -> Layout:
        """From paths relative to site-packages, as a wheel lists them."""
        modules = {file.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for file in files}
        return cls._found_by(modules.__contains__)

    @classmethod
    def _found_by(cls, exists: Callable[[str], bool]) -> Layout:
        roots = {api: root for api, names in FLEET_ROOTS.items() if (root := next(filter(exists, names), None))}
        vendored = {api: [name for name in LIBRARIES if exists(f"{root}.{name}")] for api, root in roots.items()}
        return cls(roots, vendored, list(filter(exists, LIBRARIES)), exists(PACKAGE))

    def __str__(self) -> str:
        parts = [
            f"{api} API at {root} ({', '.join(self.vendored[api]) or 'no libraries of its own'})"
            for api, root in self.roots.items()
        ]
        if self.has_paddlefleet and not self.roots:
            parts.append(f"{PACKAGE} without operators")
        if self.standalone:
            parts.append(f"standalone {', '.join(self.standalone)}")
        return "; ".join(parts) or "no PaddleFleet and no standalone library"

    def holders(self, *names: str) -> list[str]:
        """Every package that carries a library of one of these names."""
        roots = [root for api, root in self.roots.items() if not set(names).isdisjoint(self.vendored[api])]
        return roots + ["the standalone package"] * (not set(names).isdisjoint(self.standalone))

    def releases(self, api: str) -> list[Release]:
        """Those that have this root and these libraries. Files alone do not tell them apart."""
        return [
            release
            for release in RELEASES.values()
            if release.root == self.roots[api]
            and set(self.vendored[api]) == {library.name for library in release.libraries if library.operator}
        ]


def copies_on_path(name: str) -> list[Path]:
    """Each copy of a top-level package, in import order. All but the first are hidden."""
    return list(dict.fromkeys(Path(spec.origin).resolve() for spec in _specs(name) if spec.origin))


def leftover_folders() -> list[Path]:
    """Folders with a package's name and no __init__.py. They import without an error, and hold nothing."""
    folders = [Path(folder) for name in TOP_LEVEL for folder in _folders(_specs(name))]
    roots = [Path(*root.split(".")) for root in ROOTS]
    folders += [folder.parent / root for folder in folders for root in roots if root.parts[0] == folder.name]
    return [folder for folder in dict.fromkeys(folders) if folder.is_dir() and not any(folder.glob("__init__.*"))]


def bare_folders(name: str) -> list[str]:
    """The folders that import under a top-level name, where no package or module has it."""
    specs = _specs(name)
    return [] if any(spec.origin for spec in specs) else _folders(specs)


def _folders(specs: list[ModuleSpec]) -> list[str]:
    return [folder for spec in specs for folder in spec.submodule_search_locations or ()]


def _specs(name: str) -> list[ModuleSpec]:
    return [spec for entry in sys.path if (spec := PathFinder.find_spec(name, [entry]))]
