"""The fake distributions: a release as the catalog describes it, any other as its pyproject.toml does."""

from __future__ import annotations

import json
import os
import sys
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from opmatrix.errors import UsageError, choose
from opmatrix.loader.catalog import RELEASES, Release
from opmatrix.loader.names import UTILITIES
from opmatrix.matrix.cells import WITH_FLASH_MASK, fake_of, release_of
from opmatrix.matrix.marks import VERSION_MARK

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
    # From a file's place in site-packages to its text.
    written: dict[str, str] = field(default_factory=dict)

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
    return tuple(sorted([*_with_a_pyproject(), *map(fake_of, RELEASES.values())]))


def _with_a_pyproject() -> list[str]:
    return [path.parent.name for path in FAKES.glob("*/pyproject.toml")]


@cache
def describe(name: str) -> FakeDistribution:
    """`name` is a folder under fakes/. A release carries its attention library only if "+flash_mask" follows."""
    folder = FAKES / choose("fake distribution", name.removesuffix(WITH_FLASH_MASK), folders())
    if release := release_of(folder.name):
        pyproject = _pyproject(release, folder, name.endswith(WITH_FLASH_MASK))
        return FakeDistribution(folder, pyproject, {f"{release.package}/release.json": _as_json(release)})
    return FakeDistribution(folder, read_toml(folder / "pyproject.toml"))


def _pyproject(release: Release, folder: Path, with_attention: bool) -> dict[str, Any]:
    if not (folder / release.package).is_dir():
        raise UsageError(f"The release {release.name} has no fake. Write it in {folder / release.package}.")
    includes, root = {release.package: release.package}, release.root.replace(".", "/")
    for library in release.libraries:
        if library.operator and (with_attention or library.operator != "flashmask_attention"):
            fake = library_fake(library.name)
            for source, target in fake.includes.items():
                includes[os.path.relpath(fake.folder / source, folder)] = f"{root}/{target}"
    for module in (FAKES / "root-modules").glob("*.py"):
        if module.stem in release.names and not (folder / root / module.name).exists():
            includes[os.path.relpath(module, folder)] = f"{root}/{module.name}"
    project = {
        "name": release.distribution,
        "version": release.version + VERSION_MARK,
        "description": f"FAKE, made by opmatrix for tests on a CPU: PaddleFleet's release {release.name}",
        "requires-python": ">=3.10",
        "classifiers": ["Private :: Do Not Upload"],
        # As the real package declares them. Fakes are installed with --no-deps.
        "dependencies": list(release.pins),
    }
    wheel = {"exclude": ["*"], "force-include": includes}
    return {"project": project, "tool": {"hatch": {"build": {"targets": {"wheel": wheel}}}}}


def _as_json(release: Release) -> str:
    """The entry, for opmatrix_fakes/release.py. The fakes import nothing of opmatrix."""
    libraries = [
        {key: getattr(library, key) for key in ("name", "flag", "operator", "cuda", "python", "proxy_scope", "defects")}
        | {"gpus": [library.gpus[0], library.gpus[-1]]}
        for library in release.libraries
    ]
    entry = {
        "version": release.version + VERSION_MARK,
        "libraries": libraries,
        "custom_ops": release.custom_ops.replace("?", ""),
        "utilities": UTILITIES,
        "open_modules": [word.rstrip("/") for word in release.names.get("", "").split() if word.endswith("/")],
    }
    return json.dumps(entry)


def library_fake(library: str) -> FakeDistribution:
    """The standalone fake, which the releases carry too."""
    for fake in map(describe, _with_a_pyproject()):
        if library in fake.modules:
            return fake
    raise UsageError(f"The library {library} has no fake. Write one in a folder under {FAKES}.")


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
