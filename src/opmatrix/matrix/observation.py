"""What a program can see of the installed providers. Two cells that are observed alike are interchangeable."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from packaging.requirements import Requirement

import opmatrix
from opmatrix.loader import proxy
from opmatrix.loader.catalog import FLEET_ROOTS, LIBRARIES, LOADABLE
from opmatrix.loader.presence import is_installed
from opmatrix.matrix.distributions import distribution_names, top_level_names
from opmatrix.matrix.marks import is_fake_distribution

_RUNTIME = "opmatrix_fakes"


def observe() -> dict[str, Any]:
    """JSON values only. It imports every provider, so call it in a child process or an injected cell."""
    seen: dict[str, Any] = {"operators": {name: _resolution(name) for name in LOADABLE}}
    seen["attention_version"] = opmatrix.flash_attention_version()
    seen["roots"] = {name: _root(name) for names in FLEET_ROOTS.values() for name in names}
    packages = top_level_names() - {_RUNTIME}
    seen["installed"] = {name: is_installed(name) for name in sorted(packages)}
    seen["modules"] = {
        name: vars(module).get("__name__")
        for name, module in sorted(sys.modules.items())
        if module and name.partition(".")[0] in packages
    }
    seen["proxy_left_on"] = proxy.is_on()
    seen["metadata"] = {name: _metadata(name) for name in sorted(distribution_names() - {_RUNTIME})}
    return seen


def differences(left: Any, right: Any, where: str = "") -> list[str]:
    """One line for each place in which two observations differ."""
    if isinstance(left, dict) and isinstance(right, dict):
        return [
            line
            for key in {**left, **right}
            for line in differences(left.get(key, "(missing)"), right.get(key, "(missing)"), f"{where}/{key}")
        ]
    return [] if left == right else [f"{where.lstrip('/')}: {left!r} against {right!r}"]


def _resolution(operator: str) -> dict[str, Any]:
    found = opmatrix.resolve(operator)
    attempts = {
        attempt.provider: [attempt.status, type(attempt.error).__name__ if attempt.error else None]
        for attempt in found.attempts
    }
    return {"provider": found.provider, "name": getattr(found.value, "__name__", None), "attempts": attempts}


def _root(name: str) -> dict[str, Any]:
    seen: dict[str, Any] = {"import": _outcome(lambda: importlib.import_module(name).__name__)}
    if name in sys.modules:
        seen.update({library: _library(name, library) for library in LIBRARIES})
    return seen


def _library(root_name: str, library: str) -> dict[str, Any]:
    root, dotted = sys.modules[root_name], f"{root_name}.{library}"
    return {
        "flag": _outcome(lambda: getattr(root, LIBRARIES[library].flag)()),
        "hasattr": _outcome(lambda: hasattr(root, library)),
        "find_spec": _outcome(lambda: importlib.util.find_spec(dotted) is not None),
        "import": _outcome(lambda: importlib.import_module(dotted).__name__),
    }


def _outcome(action: Callable[[], object]) -> object:
    try:
        return action()
    except Exception as error:
        return f"raises {type(error).__name__}"


def _metadata(name: str) -> dict[str, Any] | None:
    try:
        distribution = importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        return None
    return {
        "version": distribution.version,
        "fake": is_fake_distribution(distribution),
        "summary": distribution.metadata.get_all("Summary"),
        "requires": sorted(str(Requirement(text)) for text in distribution.requires or ()),
        "files": sorted(str(file) for file in distribution.files or () if file.suffix == ".py"),
    }
