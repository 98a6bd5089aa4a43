"""Whose code did it, and on which line."""

from __future__ import annotations

import ast
import re
import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

from opmatrix.matrix.distributions import top_level_names
from opmatrix.matrix.inject import source
from opmatrix.matrix.inject.own_fleet import is_python_half
from opmatrix.matrix.marks import MARK
from opmatrix.matrix.probe.target import Target

_CATCH_ALL = ("BaseException", "KeyboardInterrupt")
_TELLING = ("raise", "exception", "exc_info", "traceback", "format_exc", "print_exc")


class Place(NamedTuple):
    file: str
    line: int


def target_stack(target: Target) -> list[Place] | None:
    """The target's lines on the stack, innermost first; None if Paddle, a provider or a parent package is acting."""
    places = []
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        module = frame.f_globals.get("__name__")
        importing = frame.f_code.co_name == "<module>"
        if _is_providers(frame) or _package(frame) == "paddle" or (importing and module in target.parents):
            return None
        if module == "opmatrix.matrix.probe.trial":
            break
        if _is_users(frame):
            places.append(Place(frame.f_code.co_filename, line))
        if importing and module == target.module:
            break
    return places


def raised_by_provider(error: BaseException) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if _is_providers(frame)]
    # A name that a loaded provider lacks is the caller's mistake, whoever says so.
    return bool(frames) and not (isinstance(error, AttributeError) and frames[0].f_code.co_name == "__getattr__")


def being_imported(error: BaseException) -> str | None:
    """The innermost module of the user's whose import the exception ended."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name == "<module>"]
    return next((frame.f_globals.get("__name__") for frame in reversed(frames) if _is_users(frame)), None)


def parents_passed(error: BaseException, target: Target) -> list[str]:
    """The target's parent packages whose code the exception came through."""
    modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
    return [parent for parent in target.parents if parent in modules]


def raised_at(error: BaseException) -> Place | None:
    """The innermost line of the user's own that the exception passed."""
    if isinstance(error, SyntaxError) and error.filename:
        return Place(error.filename, error.lineno or 1)
    return next(reversed(_users_places(traceback.walk_tb(error.__traceback__))), None)


def caught_at(error: BaseException) -> Place | None:
    """The except clause that stopped a BaseException. Its traceback begins in the frame that caught it."""
    place = next(iter(_users_places(traceback.walk_tb(error.__traceback__))), None)
    if place is None:
        return None
    guards = (guard for guard in source.guards(*place) if isinstance(guard, ast.Try))
    handlers = [
        handler.lineno
        for guard in guards
        for handler in guard.handlers
        if handler.type is None or any(name in ast.unparse(handler.type) for name in _CATCH_ALL)
    ]
    return Place(place.file, min(handlers, default=place.line))


def dropped_at(error: BaseException) -> Place | None:
    """The block of the user's that caught the error, if it neither raises nor looks at what it caught."""
    frame, line = next(traceback.walk_tb(error.__traceback__))
    block = source.handler_for(type(error), frame.f_code.co_filename, line) if _is_users(frame) else None
    if block is None:
        return None
    if isinstance(block, ast.ExceptHandler):
        words = set(re.findall(r"\w+", "\n".join(map(ast.unparse, block.body))))
        if words & {block.name, *_TELLING}:
            return None
    return Place(frame.f_code.co_filename, block.lineno)


def _users_places(frames: Iterable[tuple[FrameType, int]]) -> list[Place]:
    return [Place(frame.f_code.co_filename, line) for frame, line in frames if _is_users(frame)]


def _is_users(frame: FrameType) -> bool:
    package = _package(frame)
    return not (
        _is_providers(frame) or package in ("paddle", "opmatrix", "_pytest") or package in sys.stdlib_module_names
    )


def _is_providers(frame: FrameType) -> bool:
    # By name too: a fake's own imports run before the line that marks it.
    by_name = _package(frame) in top_level_names() and not is_python_half(str(frame.f_globals.get("__name__")))
    return MARK in frame.f_globals or by_name


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
