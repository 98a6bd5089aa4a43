"""The fake distributions as their pyproject.toml files describe them."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from opmatrix.errors import choose
from opmatrix.matrix.cells import WITH_FLASH_MASK

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PACKAGE = Path(__file__).resolve().parents[1]
CHECKOUT = None if (PACKAGE / "fake-distributions").is_dir() else PACKAGE.parents[1]
FAKES = CHECKOUT / "fakes" if CHECKOUT else PACKAGE / "fake-distributions"


@dataclass(frozen=True)
class FakeDistribution:
    folder: Path
    pyproject: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.pyproject["project"]["name"])

    @property
    def version(self) -> str:
        return str(self.pyproject["project"]["version"])

    @property
    def includes(self) -> dict[str, str]:
        """From each source file or folder to its place in site-packages."""
        table: dict[str, str] = self.pyproject["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
        return table

    @property
    def modules(self) -> set[str]:
        """The top-level modules that it installs."""
        return {Path(Path(target).parts[0]).stem for target in self.includes.values()}

    def files(self) -> dict[Path, Path]:
        """From each file's place in site-packages to its source."""
        found = {}
        for source, target in self.includes.items():
            path = (self.folder / source).resolve()
            for file in sorted(path.rglob("*.py")) if path.is_dir() else [path]:
                found[target / file.relative_to(path)] = file
        return found


def read_toml(path: Path) -> dict[str, Any]:
    # Editors on Windows may add a byte order mark, which TOML parsers refuse.
    table: dict[str, Any] = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    return table


@cache
def folders() -> tuple[str, ...]:
    return tuple(sorted(path.parent.name for path in FAKES.glob("*/pyproject.toml")))


@cache
def describe(name: str) -> FakeDistribution:
    """`name` is a folder under fakes/. An API carries flash_mask only if "+flash_mask" follows."""
    folder = FAKES / choose("fake distribution", name.removesuffix(WITH_FLASH_MASK), folders())
    fake = FakeDistribution(folder, read_toml(folder / "pyproject.toml"))
    if not name.endswith(WITH_FLASH_MASK):
        fake.includes.pop("../flash-mask/flash_mask", None)
    return fake


@cache
def top_level_names() -> frozenset[str]:
    """Every top-level module that some fake installs."""
    return frozenset(module for name in folders() for module in describe(name).modules)


@cache
def distribution_names() -> frozenset[str]:
    return frozenset(normalised(describe(name).name) for name in folders())


def normalised(distribution_name: str) -> str:
    """As in the name of a dist-info folder."""
    return distribution_name.lower().replace("-", "_").replace(".", "_")
