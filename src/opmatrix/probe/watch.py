"""Watch what the target does to the process. It lives in a child of its own, so nothing here is undone."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from opmatrix.child.imports import Import, watch_requests
from opmatrix.loader import proxy
from opmatrix.loader.catalog import PACKAGE
from opmatrix.matrix.distributions import top_level_names
from opmatrix.matrix.faults import press_ctrl_c
from opmatrix.matrix.inject import hearing
from opmatrix.matrix.inject.kernels import BUILTIN_MODULES
from opmatrix.matrix.inject.own_fleet import OLD_ROOT, is_python_half
from opmatrix.matrix.marks import identify, own_attributes
from opmatrix.probe.outcome import Place
from opmatrix.probe.target import Target
from opmatrix.probe.tracebacks import is_asked_by_user, target_stack

_INSIDE_OTHER_PACKAGES = tuple(f"{name}." for name in (OLD_ROOT, *BUILTIN_MODULES))


@dataclass
class ProviderImport:
    module: str
    members: list[str]
    stack: list[Place]
    error: BaseException | None = None
    gave: dict[str, str] = field(default_factory=dict)


class ImportWatch:
    """Notes the target's imports of providers, cached ones too, and can press Ctrl-C at one of them."""

    def __init__(self, target: Target, interrupt_at: int | None) -> None:
        self.imports: list[ProviderImport] = []
        self._target = target
        self._interrupt_at = interrupt_at
        watch_requests(self._watch)

    def _watch(self, request: Import, do_import: Callable[[], Any]) -> Any:
        module = _provider(request.module, request.members)
        if module is None or (stack := target_stack(self._target)) is None:
            return do_import()
        entry = ProviderImport(module, list(request.members), stack)
        self.imports.append(entry)
        try:
            if len(self.imports) - 1 == self._interrupt_at:
                press_ctrl_c()
            imported = do_import()
        except BaseException as error:
            entry.error = error
            raise
        asked = sys.modules.get(request.module)
        named = [asked, *(own_attributes(asked).get(member) for member in request.members)]
        entry.gave = dict(filter(None, map(identify, named)))
        return imported


def _provider(module: str, members: Iterable[str]) -> str | None:
    """The provider's module that an import statement asks for."""
    package = module.partition(".")[0]
    if package in top_level_names() and not is_python_half(module):
        return module
    if package not in ("paddle", PACKAGE):
        return None
    names = (module, *(f"{module}.{member}" for member in members))
    return next((name for name in names if f"{name}.".startswith(_INSIDE_OTHER_PACKAGES)), None)


class CardWatch:
    """Notes whether the target asks which GPU this is, and so has a gate of its own."""

    def __init__(self) -> None:
        self.was_asked = False
        host: Any = hearing.current
        query = host._query

        def noted(*arguments: Any) -> Any:
            self.was_asked |= is_asked_by_user()
            return query(*arguments)

        host._query = noted


class HandlerWatch:
    """Gives the root logger a handler, as an application would, and notes who takes it away."""

    def __init__(self, target: Target) -> None:
        self._target = target
        # The usual kind, since a target may remove handlers by type.
        self._handler = logging.StreamHandler()
        self._handler.addFilter(lambda record: False)
        self._removed_at: list[Place] | None = None
        watched_list = type("Handlers", (list,), {name: self._noting(getattr(list, name)) for name in _LIST_REMOVERS})

        def assign(logger: logging.Logger, name: str, value: Any) -> None:
            object.__setattr__(logger, name, watched_list(value) if name == "handlers" else value)

        logging.root.__class__ = type("RootLogger", (logging.RootLogger,), {"__setattr__": self._noting(assign)})
        logging.root.handlers = [self._handler]

    def restore(self) -> None:
        """After a parent package has removed the handler, so that the target doing so still shows."""
        logging.root.addHandler(self._handler)

    @property
    def removed_at(self) -> list[Place] | None:
        return None if self._handler in logging.root.handlers else self._removed_at

    def _noting(self, change: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any) -> Any:
            was_there = self._handler in logging.root.handlers
            result = change(*args)
            if was_there and self._handler not in logging.root.handlers:
                self._removed_at = target_stack(self._target)
            return result

        return noted


_LIST_REMOVERS = ("clear", "pop", "remove", "__delitem__", "__setitem__")


class ProxyWatch:
    """Notes who last turned the torch proxy on without a scope."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._enabled_at: list[Place] | None = None
        for dotted in (proxy.NEW_PROXY_NAMES[0], proxy.OLD_PROXY_NAMES[0]):
            module, _, name = dotted.rpartition(".")
            namespace = vars(sys.modules[module])
            if name in namespace:
                namespace[name] = self._noting(namespace[name])

    @property
    def left_global_at(self) -> list[Place] | None:
        return self._enabled_at if proxy.is_global() else None

    def _noting(self, enable: Callable[..., None]) -> Callable[..., None]:
        def noted(*args: Any, **kwargs: Any) -> None:
            if kwargs.get("scope") is None:
                self._enabled_at = target_stack(self._target)
            enable(*args, **kwargs)

        return noted
