"""Fetch one operator from one provider."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from opmatrix.loader import hardware, proxy, turns
from opmatrix.loader.catalog import FLEET_ROOTS, OPERATORS, ROOT, Operator
from opmatrix.loader.presence import is_installed
from opmatrix.loader.resolution import Attempt, Status


class _Declined(Exception):
    """The provider is absent or gated, as opposed to broken."""

    def __init__(self, status: Status, error: Exception) -> None:
        self.status = status
        self.error = error


@dataclass
class Providers:
    """Asks each provider once per operator, and runs a failing root package once in all."""

    _answers: dict[tuple[str, str], tuple[Attempt, Any]] = field(default_factory=dict)
    _root_failures: dict[str, Exception] = field(default_factory=dict)

    def ask(self, operator: str, provider: str) -> tuple[Attempt, Any]:
        key = (operator, provider)
        if key not in self._answers:
            try:
                self._answers[key] = Attempt(provider, "loaded"), self._fetch(operator, provider)
            except _Declined as declined:
                self._answers[key] = Attempt(provider, declined.status, declined.error), None
            except Exception as error:
                # Not only ImportError: the real packages raise FileNotFoundError without nvcc, OSError without
                # a device, and RuntimeError around a broken library.
                self._answers[key] = Attempt(provider, "broken", error), None
        return self._answers[key]

    def _fetch(self, name: str, provider: str) -> Any:
        if sys.is_finalizing():
            raise ImportError(
                f"Python is shutting down, and cannot import any more modules. Load {name} before the exit."
            )
        if provider == "standalone":
            return _from_standalone(OPERATORS[name])
        if provider == "paddle":
            return _from_paddle(OPERATORS[name])
        root_name = _first_installed(*FLEET_ROOTS[provider])
        if root_name in self._root_failures:
            raise self._root_failures[root_name]
        if name == ROOT:
            return self._import_root(root_name)
        with proxy.enabled(OPERATORS[name].proxy_scope):
            return _from_fleet(self._import_root(root_name), OPERATORS[name])

    def _import_root(self, name: str) -> ModuleType:
        try:
            return turns.import_module(name)
        except Exception as error:
            # Each new try would cost seconds and leave more proxy finders behind.
            self._root_failures[name] = error
            raise


def _from_fleet(root: ModuleType, operator: Operator) -> Any:
    # The root's own name, since the old one may be a shim for the new.
    paths = {f"{root.__name__}.{name}": library for name, library in operator.libraries.items()}
    try:
        path = next(filter(is_installed, paths), None)
        candidates = [paths[path]] if path else list(paths.values())
        flag = next((library.flag for library in candidates if hasattr(root, library.flag)), None)
        if flag and not getattr(root, flag)():
            # Touching a gated library raises the package's own explanation; a CPU build has none.
            for library in candidates:
                getattr(root, library.name, None)
            raise _Declined("unsupported", RuntimeError(f"{root.__name__}.{flag}() is False {_gpu_words()}"))
        if not (path or flag):
            raise _absent(list(paths)[-1])
        # The flags say yes on any later GPU, and on XPU, where nothing is loaded.
        _require_kernels(path or root.__name__, operator.kernels)
        if path is None:
            raise ImportError(
                f"{root.__name__}.{flag}() is True, but there is no {' or '.join(paths)}. "
                "If this release has renamed the library, upgrade opmatrix."
            )
        return _entry_point(path + paths[path].submodule, operator)
    except RuntimeError as error:
        if str(error).startswith(tuple(f"{path} not supported:" for path in paths)):
            raise _Declined("unsupported", error) from None
        raise


def _from_standalone(operator: Operator) -> Any:
    library = operator.libraries[_first_installed(*operator.libraries)]
    _require_kernels(library.name, operator.kernels)
    with proxy.enabled(operator.scope_for(library)):
        return _entry_point(library.name + library.submodule, operator)


def _from_paddle(operator: Operator) -> Any:
    if not operator.builtin:
        raise _Declined("absent", ModuleNotFoundError(f"Paddle has no {operator.name}"))
    _first_installed(operator.builtin)
    _require_kernels(f"Paddle's {operator.name}", operator.builtin_kernels)
    return _entry_point(operator.builtin, operator)


def _entry_point(module_name: str, operator: Operator) -> Any:
    module = turns.import_module(module_name)
    return getattr(module, operator.function) if operator.function else module


def _first_installed(*names: str) -> str:
    for name in names:
        if is_installed(name):
            return name
    raise _absent(names[-1])


def _absent(name: str) -> _Declined:
    return _Declined("absent", ModuleNotFoundError(f"No module named {name!r}", name=name))


def _require_kernels(what: str, majors: range) -> None:
    capability = hardware.query_capability()
    if capability is None or capability[0] < majors[0]:
        reason = f"needs compute capability {majors[0]}.0 or more"
    elif capability[0] not in majors:
        reason = f"has kernels up to compute capability {majors[-1]}.x"
    else:
        return
    raise _Declined("unsupported", RuntimeError(f"{what} {reason} and cannot run {_gpu_words()}"))


def _gpu_words() -> str:
    capability = hardware.capability()
    return f"on compute capability {capability[0]}.{capability[1]}" if capability else "without a CUDA GPU"
