"""Watch the imports of this process. It must be a child that ends soon, since nothing here is undone."""

from __future__ import annotations

import builtins
import contextlib
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple


class Import(NamedTuple):
    """`members` and `importer`, the module that asks, are known for an import statement only."""

    module: str
    members: Sequence[str] = ()
    importer: str | None = None


# Gets the import and the call that carries it out, and returns what that call gives.
Watcher = Callable[[Import, Callable[[], Any]], Any]


def watch_requests(watcher: Watcher) -> None:
    """Each `import` and `import_module`, as it was written, whether or not the module is imported already."""
    statement, function = builtins.__import__, importlib.import_module

    def import_statement(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        asker = globals or {}
        module = _absolute("." * level + name, asker.get("__package__")) if level else name
        request = Import(module, fromlist or (), asker.get("__name__"))
        return watcher(request, partial(statement, name, globals, locals, fromlist, level))

    def import_module(name: str, package: str | None = None) -> Any:
        return watcher(Import(_absolute(name, package)), partial(function, name, package))

    builtins.__import__, importlib.import_module = import_statement, import_module


def watch_loads(watcher: Watcher) -> None:
    """Each module that has to be loaded, also a parent or a submodule that no request names."""
    # Nothing public sees these.
    machinery: Any = importlib._bootstrap
    load = machinery._find_and_load
    machinery._find_and_load = lambda name, *rest: watcher(Import(name), partial(load, name, *rest))


def _absolute(name: str, package: str | None) -> str:
    # The import itself will say what is wrong.
    with contextlib.suppress(ImportError):
        return importlib.util.resolve_name(name, package)
    return name
