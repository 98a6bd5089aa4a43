"""In PaddleFleet's own checkout, its Python half is the project's. Only the operators come from the cell."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from opmatrix.loader.catalog import PACKAGE, RELEASES

OLD_ROOT = RELEASES["old"].root


@dataclass(frozen=True)
class OwnFleet:
    """Finds the project's package in `folder`. `site` holds the cell's fakes."""

    folder: Path
    site: Path

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(self.folder)]) if name == PACKAGE else None


def use_own_fleet(folders: Iterable[Path], site: Path) -> None:
    """If one of the folders holds the package. The caller restores sys.meta_path."""
    for folder in (place for top in folders for place in (top, top / "src")):
        if folder != site and (folder / PACKAGE / "__init__.py").is_file():
            sys.meta_path.insert(0, OwnFleet(folder, site))
            return


def own_fleet() -> OwnFleet | None:
    return next((finder for finder in sys.meta_path if isinstance(finder, OwnFleet)), None)


def is_python_half(module: str) -> bool:
    """A module of paddlefleet that is no operator's. The package itself counts only if it is the project's own."""
    if module == PACKAGE:
        return own_fleet() is not None
    return module.startswith(f"{PACKAGE}.") and not f"{module}.".startswith(f"{OLD_ROOT}.")


def project_folders() -> list[Path]:
    """The current folder, and those above it up to the project's top."""
    folders = [Path.cwd(), *Path.cwd().parents]
    tops = (index for index, at in enumerate(folders) if (at / "pyproject.toml").exists() or (at / ".git").exists())
    return folders[: next(tops, 0) + 1]
