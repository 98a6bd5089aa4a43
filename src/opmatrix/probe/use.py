"""Use the target as its caller would: fetch the name, call it, and await, enter or wait for what that gives."""

from __future__ import annotations

import inspect
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from opmatrix.loader.catalog import OPERATORS
from opmatrix.matrix.inject import stubs
from opmatrix.matrix.marks import identify
from opmatrix.probe.holdings import Holding, best_of, globals_of, holdings
from opmatrix.probe.outcome import Outcome, Place
from opmatrix.probe.target import Target

_ABSENT: Any = object()
# A name from each library, for an object that stands in for one.
_ENTRIES = ("Buffer", "fp8_gemm_nt")
_THREAD_SECONDS = 2.0
_IDLE_IN = ("threading", "queue", "selectors", "concurrent.futures.thread")


class Use:
    """Make it before the target is imported, since that may start threads."""

    def __init__(self, target: Target, outcome: Outcome) -> None:
        self._target, self._outcome = target, outcome
        self._earlier_threads = set(threading.enumerate())
        self._thread_errors: list[BaseException | None] = []
        threading.excepthook = lambda failure: self._thread_errors.append(failure.exc_value)
        self.found: list[Holding] = []

    def run(self, module: ModuleType) -> None:
        """Raises what the target raises, in a thread too."""
        outcome, value = self._outcome, self._value(module) if self._target.attribute else None
        if outcome.name_trouble:
            return
        was_called = outcome.defined_at is not None
        in_globals = was_called or not self._target.attribute
        self._wait_for_threads(lambda: [value, *(globals_of(module) if in_globals else ())])
        returned = self._inside(value)
        held = list(holdings(globals_of(module))) if in_globals else []
        outcome.returned, outcome.held, self.found = best_of(returned), best_of(held), [*returned, *held]
        if not self.found and (error := next(filter(None, self._thread_errors), None)):
            raise error

    def _value(self, module: ModuleType) -> object:
        target, outcome = self._target, self._outcome
        value = _fetch(module, str(target.attribute))
        if value is _ABSENT:
            outcome.name_trouble = f"{target.module} has no {target.attribute}. Check the name after the colon."
            return None
        if not callable(value) or identify(value) or isinstance(value, stubs.runtime().Stub):
            return value
        code = getattr(inspect.unwrap(value), "__code__", None)
        outcome.defined_at = Place(code.co_filename, code.co_firstlineno) if code else top_of(target)
        arguments = _arguments(value, target)
        if arguments is None:
            outcome.name_trouble = (
                f"{target.attribute} needs arguments. The probe passes none, or the name given with --operator; "
                "point it at a function that wraps the call."
            )
            return None
        return value(*arguments)

    def _inside(self, value: Any) -> list[Holding]:
        # By type: isinstance would ask a lazy object for its __class__.
        kind = type(value)
        if issubclass(kind, Future):
            return self._inside(value.result())
        if issubclass(kind, Awaitable) or inspect.isasyncgen(value) or _only_enters_async(kind):
            import asyncio

            return asyncio.run(self._inside_awaited(value))
        if inspect.isgenerator(value):
            return self._inside(next(value, None))
        if kind.__module__ == "contextlib" and issubclass(kind, AbstractContextManager):
            return self._inside_entered(value)
        found = list(holdings([value]))
        if found or (kind.__module__ == "builtins" and kind is not ModuleType) or kind is FunctionType:
            return found
        self._outcome.gave_an_object = True
        if not self._target.insists:
            return []
        return self._inside_entered(value) if issubclass(kind, AbstractContextManager) else _asked(value)

    def _inside_entered(self, manager: Any) -> list[Holding]:
        with manager as entered:
            return list(holdings([entered, manager])) if entered is manager else self._inside(entered)

    async def _inside_awaited(self, value: Any) -> list[Holding]:
        while isinstance(value, Awaitable):
            value = await value
        if inspect.isasyncgen(value):
            value = await anext(value, None)
        if not _only_enters_async(type(value)):
            return self._inside(value)
        async with value as entered:
            return list(holdings([entered]))

    def _wait_for_threads(self, places: Any) -> None:
        """For a load in the background. A thread may also run for ever, so only an import is waited for to its end."""
        patience = time.monotonic() + _THREAD_SECONDS
        while busy := list(self._busy_threads()):
            if not any(busy) and (time.monotonic() > patience or any(holdings(places()))):
                return
            time.sleep(0.01)

    def _busy_threads(self) -> Iterator[bool]:
        """For each thread of the target's that is at work, whether it is importing."""
        frames = sys._current_frames()
        for thread in set(threading.enumerate()) - self._earlier_threads:
            if (frame := frames.get(thread.ident or 0)) is not None:
                stack = [str(each.f_globals.get("__name__")) for each, _ in traceback.walk_stack(frame)]
                is_importing = "importlib._bootstrap" in stack
                if (
                    is_importing
                    or stack[0] not in _IDLE_IN
                    or frame.f_code.co_name not in ("wait", "select", "_worker")
                ):
                    yield is_importing


def top_of(target: Target) -> Place:
    return Place(getattr(sys.modules.get(target.module), "__file__", None) or target.module, 1)


def _only_enters_async(kind: type) -> bool:
    return issubclass(kind, AbstractAsyncContextManager) and not issubclass(kind, AbstractContextManager)


def _fetch(owner: object, dotted: str) -> Any:
    """_ABSENT for a name that is not there. An AttributeError from the code behind a name is the target's own."""
    for name in dotted.split("."):
        try:
            owner = getattr(owner, name)
        except AttributeError as error:
            declared = inspect.getattr_static(owner, name, _ABSENT)
            if error.name not in (name, None) or not (declared is _ABSENT or type(declared) is MemberDescriptorType):
                raise
            return _ABSENT
    return owner


def _asked(lazy: object) -> list[Holding]:
    """What an object gives only when it is asked, through a property or __getattr__."""
    errors: list[Exception] = []
    for names in (dict.fromkeys([*(name for name in dir(lazy) if not name.startswith("_")), *OPERATORS]), _ENTRIES):
        answers = []
        for name in names:
            try:
                answers.append(_fetch(lazy, name))
            except Exception as error:
                # These may be its way to say that our guess is none of its names.
                if not (isinstance(error, KeyError | ValueError) and name in str(error)):
                    errors.append(error)
        if found := list(holdings(answers)):
            return found
    if errors:
        raise errors[0]
    return []


def _arguments(function: Any, target: Target) -> list[str] | None:
    try:
        signature = inspect.signature(function)
    except ValueError:
        return []
    for arguments in ([], [target.operator] if target.operator else []):
        try:
            signature.bind(*arguments)
        except TypeError:
            continue
        return arguments
    return None
