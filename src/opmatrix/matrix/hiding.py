"""Show a cell's fakes to the import system, and hide whatever else is installed under their names."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from opmatrix.matrix.distributions import distribution_names, normalised, top_level_names
from opmatrix.matrix.inject.kernels import BUILTIN_MODULES
from opmatrix.matrix.inject.own_fleet import OLD_ROOT, PACKAGE, own_fleet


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
