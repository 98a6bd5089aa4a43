"""Give a cell a clean process, and put the process back as it was."""

from __future__ import annotations

import logging
import os
import sys
import sysconfig
import traceback
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from opmatrix.loader import proxy
from opmatrix.loader.catalog import LOADABLE
from opmatrix.loader.resolver import empty_cache, order_variable
from opmatrix.matrix.distributions import top_level_names
from opmatrix.matrix.inject.kernels import BUILTIN_MODULES, BuiltinFinder
from opmatrix.matrix.inject.own_fleet import OwnFleet
from opmatrix.matrix.marks import LEFT_MARK, is_fake, own_attributes

_MISSING: Any = object()
_NEVER_EVICTED = {"opmatrix", "paddle", "torch", "__main__"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# sys.modules as each open cell found it, outermost first.
_snapshots: list[dict[str, ModuleType]] = []
# The modules that have had a part in asking for a provider, in any cell.
ever_asked: set[str] = set()


@contextmanager
def isolated(reload: Sequence[str], name: str = "another cell") -> Iterator[None]:
    """Paddle must be imported already: what its import does to the process is not ours to undo."""
    with _environment(), _logging_handlers(), empty_cache(), proxy.set_aside(), fresh_modules(reload):
        try:
            yield
        finally:
            for module in filter(
                is_fake, (sys.modules[each] for each in _under((*top_level_names(), *BUILTIN_MODULES)))
            ):
                own_attributes(module)[LEFT_MARK] = name


def askers() -> set[str]:
    """The modules that have had a part in asking for a provider, in the innermost cell."""
    return next((finder.modules for finder in sys.meta_path if isinstance(finder, _Askers)), set())


class _Askers:
    """A finder that finds nothing. Whoever is on the stack when a provider is looked for may keep the answer."""

    def __init__(self) -> None:
        self.modules: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.partition(".")[0] in top_level_names() or name in BUILTIN_MODULES:
            stack = {str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe(1))}
            self.modules |= {module for module in stack if module.partition(".")[0] not in sys.stdlib_module_names}
            ever_asked.update(self.modules)


@contextmanager
def _environment() -> Iterator[None]:
    saved = dict(os.environ)
    # An order chosen for the real machine would change who wins in the cell.
    for operator in LOADABLE:
        os.environ.pop(order_variable(operator), None)
    try:
        yield
    finally:
        for name in os.environ.keys() - saved.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in saved.items() if os.environ.get(name) != value})


@contextmanager
def _logging_handlers() -> Iterator[None]:
    saved = {logger: list(logger.handlers) for logger in _loggers()}
    root_level, imported = logging.root.level, set(sys.modules)
    try:
        yield
    finally:
        logging.root.setLevel(root_level)
        for logger in _loggers():
            package = logger.name.partition(".")[0]
            # A library that was first imported in the cell, and stays, will not set its logger up again.
            if package in imported or package not in sys.modules:
                logger.handlers[:] = saved.get(logger, [])


def _loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(logger for logger in named if isinstance(logger, logging.Logger))]


@contextmanager
def fresh_modules(reload: Sequence[str]) -> Iterator[None]:
    """Inside, the providers and the packages in `reload` are imported afresh. Restores sys.path and sys.meta_path."""
    path, meta_path, before = list(sys.path), list(sys.meta_path), dict(sys.modules)
    providers = (*top_level_names(), *BUILTIN_MODULES)
    reloaded = _under(reload)
    native = [name for name in reloaded if _is_native(before[name])]
    # A real provider's native modules are set aside too, but come back as the same objects.
    from_outer_cells = _tainted([name for name in before if name not in _snapshots[0]]) if _snapshots else []
    attributes = _remove({*_under(providers), *reloaded, *from_outer_cells} - set(native))
    sys.meta_path[:] = [finder for finder in meta_path if not _belongs_to_a_cell(finder, providers)]
    sys.meta_path.insert(0, _Askers())
    if native:
        sys.meta_path.insert(0, _NativeBinder(native))
    _snapshots.append(before)
    try:
        yield
    finally:
        _snapshots.pop()
        fresh = [name for name in list(sys.modules) if name not in before]
        evicted = {name for name in _under(reload) if not _is_native(sys.modules[name])}
        _remove({*_under(providers), *evicted, *_tainted(fresh), *_placeholders(fresh)})
        sys.modules.update(before)
        for parent, child, value in attributes:
            own_attributes(parent)[child] = value
        # A library that stays imported, such as six, still needs the finder that it added.
        staying = {name for name in fresh if name in sys.modules and not name.startswith(("opmatrix", "paddle."))}
        added = [finder for finder in sys.meta_path if getattr(finder, "__module__", None) in staying]
        sys.meta_path[:] = [*meta_path, *added]
        sys.path[:] = path


class _NativeBinder:
    """A native module cannot be imported twice, so a reloaded package gets the one that is there."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        children = [child for child in self._names if child.rpartition(".")[0] == name]
        spec = PathFinder.find_spec(name, path) if children else None
        if spec is not None and spec.loader is not None:
            module = ModuleType(name)
            vars(module).update({child.rpartition(".")[2]: sys.modules[child] for child in children})
            vars(spec.loader)["create_module"] = lambda spec: module
        return spec


def _under(prefixes: Sequence[str]) -> list[str]:
    exact, dotted = set(prefixes), tuple(f"{prefix}." for prefix in prefixes)
    return [name for name in list(sys.modules) if name in exact or name.startswith(dotted)] if prefixes else []


def _remove(names: Collection[str]) -> list[tuple[ModuleType, str, object]]:
    """Also unbind each from a parent that stays, or `from parent import child` would still find it."""
    attributes = []
    for name in names:
        module = sys.modules.pop(name)
        parent_name, _, child = name.rpartition(".")
        parent = None if parent_name in names else sys.modules.get(parent_name)
        if parent is not None and own_attributes(parent).get(child, _MISSING) is module:
            attributes.append((parent, child, own_attributes(parent).pop(child)))
    return attributes


def _tainted(fresh: Collection[str]) -> list[str]:
    """Of the modules first imported in the cell: those that hold a fake, and those that may have cached any answer.

    These are the project's own, and each package that asked for a provider. Packages with native code are left whole,
    since they seldom survive a second import.
    """
    native_packages = {name.partition(".")[0] for name in fresh if _is_native(sys.modules[name])}
    asking_packages = {name.partition(".")[0] for name in ever_asked.intersection(fresh)} - {"_pytest", "pluggy"}
    tainted = []
    for name in fresh:
        module, package = sys.modules[name], name.partition(".")[0]
        if package in _NEVER_EVICTED or not isinstance(module, ModuleType) or _is_native(module):
            continue
        is_users = _is_project(module) or package in asking_packages
        if any(map(is_fake, [module, *own_attributes(module).values()])) or (
            is_users and package not in native_packages
        ):
            tainted.append(name)
    # Submodules go with their package, or a fresh copy of it would lack them as attributes.
    return [name for name in _under(tainted) if not _is_native(sys.modules[name])]


def _placeholders(fresh: Collection[str]) -> list[str]:
    """What a test put into sys.modules by hand: None, a mock, or a package that no import made."""
    placeholders = []
    for name in fresh:
        module = sys.modules[name]
        # Extension modules register helpers without a spec, under their own package or under such names as these.
        is_helper = "." in name or name.startswith(("_", "cython", "swig"))
        is_handmade = not is_helper and type(module) is ModuleType and module.__spec__ is None
        if module is None or is_handmade or type(module).__module__ == "unittest.mock":
            placeholders.append(name)
    return [name for name in _under(placeholders) if not _is_native(sys.modules[name])]


def _is_project(module: ModuleType) -> bool:
    file = own_attributes(module).get("__file__")
    if not isinstance(file, str):
        return False
    return not (file.startswith(_STANDARD_LIBRARY) or "site-packages" in file or "dist-packages" in file)


def _is_native(module: object) -> bool:
    file = own_attributes(module).get("__file__")
    return isinstance(file, str) and file.endswith(tuple(EXTENSION_SUFFIXES))


def _belongs_to_a_cell(finder: object, providers: Collection[str]) -> bool:
    """A provider's import blocker, real or fake, or an enclosing cell's own finders."""
    module = type(finder).__module__
    return module.partition(".")[0] in providers or isinstance(finder, (BuiltinFinder, OwnFleet, _Askers))
