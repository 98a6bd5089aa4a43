"""Threads take turns to import providers, under a lock of the import system's own kind.

With any other lock, a thread that waits here from within an import could block the very import that it waits for.
Python finds such a cycle only among its module locks, and has no public name for them.
"""

from __future__ import annotations

import importlib
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import ModuleType
from typing import Any

_machinery: Any = importlib._bootstrap
# No module has this name. Copies of the loader share it, as they share sys.modules.
_TURN = "opmatrix: a provider is being loaded"


@contextmanager
def turn() -> Iterator[None]:
    """In a cycle, the thread that has the turn is waiting for this one. At exit, it will never run again."""
    with ExitStack() as stack:
        if not sys.is_finalizing():
            with suppress(_machinery._DeadlockError):
                stack.enter_context(_machinery._ModuleLockManager(_TURN))
        yield


def import_module(name: str) -> ModuleType:
    """In a cycle between threads, the half-imported module, as an import statement gives it."""
    try:
        return importlib.import_module(name)
    except _machinery._DeadlockError:
        return sys.modules[name]


def is_importing(names: Iterable[str]) -> bool:
    return any(map(_holder, names))


def _holder(name: str) -> int | None:
    reference = _machinery._module_locks.get(name)
    return getattr(reference and reference(), "owner", None)


def _after_fork() -> None:
    """The thread that had the turn does not exist here. Its imports count as interrupted, and may start again."""
    if (gone := _holder(_TURN)) != threading.get_ident():
        # The turn's own lock goes even if it is free: a thread may have been about to take it.
        for name in [_TURN, *(name for name in list(_machinery._module_locks) if gone and _holder(name) == gone)]:
            _machinery._module_locks.pop(name, None)
            sys.modules.pop(name, None)


if sys.platform != "win32":  # pragma: no branch
    os.register_at_fork(after_in_child=_after_fork)
