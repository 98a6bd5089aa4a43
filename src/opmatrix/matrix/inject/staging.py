"""Lay fakes out as an installer would, show them to the import system, and hide what else has their names."""

from __future__ import annotations

import importlib.util
import os
import py_compile
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from opmatrix.child import janitor
from opmatrix.loader.catalog import PACKAGE
from opmatrix.matrix.distributions import FakeDistribution, describe, distribution_names, normalised, top_level_names
from opmatrix.matrix.inject.kernels import BUILTIN_MODULES
from opmatrix.matrix.inject.own_fleet import OLD_ROOT, own_fleet


@cache
def stage(names: tuple[str, ...], empty_folders: tuple[str, ...] = ()) -> Path:
    site = Path(tempfile.mkdtemp(prefix="site-", dir=_root()))
    for fake in map(describe, names):
        files = fake.files()
        for target, source in files.items():
            # A link, so that coverage and tracebacks lead to a file that outlives this folder.
            _link(source, site / target)
            _link(_bytecode(source), _bytecode_path(site / target))
        for name, text in fake.written.items():
            (site / name).write_text(text)
        _write_metadata(fake, site, [*files, *map(Path, fake.written)])
    for folder in empty_folders:
        (site / folder).mkdir(parents=True, exist_ok=True)
    return site


@cache
def _root() -> Path:
    root = tempfile.mkdtemp(prefix="opmatrix-fakes-")
    janitor.watch(root)
    return Path(root)


@cache
def _bytecode(source: Path) -> Path:
    """Compiled once: under PYTHONDONTWRITEBYTECODE every entry into a cell would compile it again."""
    handle, name = tempfile.mkstemp(suffix=".pyc", dir=_root())
    os.close(handle)
    py_compile.compile(str(source), name, doraise=True)
    return Path(name)


def _bytecode_path(source: Path) -> Path:
    # Always beside the source, so that nothing is left under a PYTHONPYCACHEPREFIX.
    return source.parent / "__pycache__" / Path(importlib.util.cache_from_source(source)).name


def _link(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.symlink_to(source)


def _write_metadata(fake: FakeDistribution, site: Path, files: list[Path]) -> None:
    project = fake.pyproject["project"]
    fields = [
        ("Metadata-Version", "2.1"),
        ("Name", fake.name),
        ("Version", fake.version),
        ("Summary", project["description"]),
        ("Requires-Python", project["requires-python"]),
        *(("Classifier", classifier) for classifier in project["classifiers"]),
        *(("Requires-Dist", requirement) for requirement in project.get("dependencies", [])),
    ]
    info = site / f"{normalised(fake.name)}-{fake.version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("".join(f"{key}: {value}\n" for key, value in fields))
    (info / "RECORD").write_text("".join(f"{file.as_posix()},,\n" for file in files))


def show_only(site: Path | None) -> None:
    """Put `site` first on sys.path; without one, hide Paddle's own operator modules only. The caller undoes it all."""
    finders = [finder.wrapped if isinstance(finder, _Filter) else finder for finder in sys.meta_path]
    if site:
        # Staged sites are siblings, so this takes out an enclosing cell's.
        sys.path[:] = [str(site), *(entry for entry in sys.path if not str(entry).startswith(str(site.parent)))]
    sys.meta_path[:] = [_Filter(finder, site) if _could_serve_a_fake_name(finder) else finder for finder in finders]


class _Filter:
    """Answers None rather than raising, so that `find_spec` and metadata see a plain absence."""

    def __init__(self, wrapped: Any, site: Path | None) -> None:
        self.wrapped = wrapped
        self._site = site

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name in BUILTIN_MODULES:
            return None
        if name == OLD_ROOT and (own := own_fleet()):
            path = [str(own.site / PACKAGE)]
        if self._site and name in top_level_names():
            if self.wrapped is not PathFinder:
                return None
            # More than the site itself: PaddleFleet puts its own folder on sys.path to load its libraries.
            path = [entry for entry in sys.path if str(entry).startswith(str(self._site))]
        spec: ModuleSpec | None = self.wrapped.find_spec(name, path, target)
        return spec

    def find_distributions(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        find = getattr(self.wrapped, "find_distributions", None)
        for distribution in find(*args, **kwargs) if find else ():
            if not self._site or Path(distribution.locate_file("")) == self._site or not _has_fake_name(distribution):
                yield distribution


def _has_fake_name(distribution: Any) -> bool:
    # Not .name: parsing every distribution's metadata is slow, and fails where that is damaged.
    text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
    name = re.search(r"^Name: *(\S+)", text, re.MULTILINE)
    return name is not None and normalised(name[1]) in distribution_names()


def _could_serve_a_fake_name(finder: Any) -> bool:
    """The path finder, metadata backports, and the finders of editable installs."""
    module = getattr(finder, "__module__", "")
    is_backport = hasattr(finder, "find_distributions") and not module.startswith("opmatrix.")
    return finder is PathFinder or is_backport or "editable" in module
