"""Read a target's exception: whose code raised it, whether it tells its cause, and which option gets past it."""

from __future__ import annotations

import ast
import os
import re
import sys
import traceback
from collections.abc import Iterable
from importlib.metadata import PackageNotFoundError
from types import FrameType, ModuleType

from opmatrix import source
from opmatrix.errors import chain, headline, innermost, shown
from opmatrix.loader import Unavailable, hardware
from opmatrix.matrix.distributions import top_level_names
from opmatrix.matrix.inject import stubs
from opmatrix.matrix.inject.own_fleet import is_python_half, own_fleet
from opmatrix.matrix.marks import MARK
from opmatrix.probe.outcome import Place
from opmatrix.probe.target import Target
from opmatrix.text import one_line

_CATCH_ALL = ("BaseException", "KeyboardInterrupt")
_TELLING = ("raise", "exception", "exc_info", "traceback", "format_exc", "print_exc")


def target_stack(target: Target) -> list[Place] | None:
    """The target's lines on the stack, innermost first; None if Paddle, a provider or a parent package is acting."""
    places = []
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        module = frame.f_globals.get("__name__")
        importing = frame.f_code.co_name == "<module>"
        if _is_providers(frame) or _package(frame) == "paddle" or (importing and module in target.parents):
            return None
        if module == "opmatrix.probe.observer":
            break
        if _is_users(frame):
            places.append(Place(frame.f_code.co_filename, line))
        if importing and module == target.module:
            break
    return places


def is_asked_by_user() -> bool:
    """Whether the code that called Paddle is the user's, and not a provider's or our loader's."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        # By the function's name, since a copy of the loader lies in another package.
        if _is_providers(frame) or frame.f_code.co_name == hardware.query_capability.__name__:
            return False
        if _is_users(frame):
            return True
    return False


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


def root_cause(error: BaseException) -> BaseException:
    """Any of the user's code may reword an error for the handler that called it."""
    return innermost(error, _is_users)


def hidden_cause(error: BaseException, import_errors: Iterable[BaseException]) -> str | None:
    """The provider's failure that `error` neither quotes nor was raised from."""
    # A gate also raises from attribute access and find_spec, where no import of the target's sees it.
    handled = [error.__context__] if isinstance(error.__context__, RuntimeError) else []
    causes = [cause for cause in (*import_errors, *handled) if raised_by_provider(cause)]
    links = shown(error)
    text = "\n".join(str(part) for link in links for part in (link, *getattr(link, "__notes__", ())))
    if not causes or raised_by_provider(error) or any(_is_told(cause, links, text) for cause in causes):
        return None
    return headline(chain(causes[0])[-1] if causes[0].__cause__ else causes[0])


def _is_told(cause: BaseException, links: list[BaseException], text: str) -> bool:
    first_lines = [str(link).strip().partition("\n")[0] for link in (cause, cause.__cause__) if link]
    return cause in links or any(line and line in text for line in first_lines)


def module_at_fault(error: BaseException) -> str | None:
    """The module that is not there, or that lacks a name."""
    if isinstance(error, AttributeError) and isinstance(error.obj, ModuleType):
        return error.obj.__name__
    return error.name if isinstance(error, ImportError) else None


def missing_import(error: BaseException, target: Target) -> str | None:
    """A module that is not there, or a name from a skipped __init__. Either is a wrong call in any scenario."""
    name = module_at_fault(error)
    if not name or not _is_unrelated(name, error):
        return None
    where = _where(error)
    if name in target.skip_init:
        return f"{where} needs a name from {name}, whose __init__ was skipped: {error}. Leave out that --skip-init."
    if not isinstance(error, ModuleNotFoundError):
        return None
    if isinstance(error, PackageNotFoundError):
        return f"{where} needs the distribution {name}, which is not installed. Install it, or add --infer-stubs"
    if name in (target.module, *target.parents):
        return f"There is no module {name} here. Run from your project's folder, or give the file's path."
    return f"{where} imports {name}, which is not installed. Install it, or add {_remedies(name, error, target)}"


def needed_dependency(error: BaseException | None) -> str | None:
    """The missing dependency behind the error. A guard whose fallback does not exist has guarded nothing."""
    while isinstance(error, ModuleNotFoundError) and error.name and _is_unrelated(error.name, error):
        if stubs.is_dependency(error.name):
            return None if error.name in sys.modules else error.name
        error = error.__context__
    return None


def failing_import(error: BaseException, target: Target) -> str | None:
    """A module that is there but does not import, such as a package whose kernels were never compiled."""
    if not isinstance(error, ImportError) or isinstance(error, Unavailable):
        return None
    # The innermost: a module that only rewords the failure may hold the GPU query, and is better left unstubbed.
    named = (link.name for link in reversed(chain(error)) if isinstance(link, ImportError))
    cause = root_cause(error)
    name = next(filter(None, named), None) or being_imported(cause)
    if not name or name == target.module or not _is_unrelated(name, error):
        return None
    return (
        f"The target gets no operator, because the import of {name} fails at {_where(cause)} "
        f"({one_line(headline(cause))}). Repair that, or add {_remedies(name, error, target)}"
    )


def _is_unrelated(name: str, error: BaseException) -> bool:
    # Outside PaddleFleet's checkout, a missing name of its Python half is the cell's answer.
    ours = is_python_half(name) and own_fleet() is None
    return stubs.is_unrelated(name) and not ours and not raised_by_provider(error)


def _where(error: BaseException) -> str:
    place = raised_at(error)
    return f"{os.path.relpath(place.file)}:{place.line}" if place else "The target"


def _remedies(name: str, error: BaseException, target: Target) -> str:
    first = f"--skip-init {name}" if name in target.parents else f"--stub {name}"
    skips = (f"--skip-init {parent}" for parent in parents_passed(error, target))
    return " or ".join(dict.fromkeys([first, *skips]))
