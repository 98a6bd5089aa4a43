"""Wrong calls, and the words that explain an exception."""

from __future__ import annotations

import difflib
import itertools
import linecache
import re
import traceback
from collections.abc import Callable, Iterable, Sequence
from types import FrameType

__all__ = ["UsageError"]


class UsageError(ValueError):
    """A wrong call. The message names the cause and the next step; commands exit with status 2."""


def choose(kind: str, name: object, valid: Iterable[str]) -> str:
    """Return the valid name that `name` spells, ignoring case and surrounding space."""
    names = list(valid)
    typed = str(name).strip().lower()
    if typed in names:
        return typed
    close = difflib.get_close_matches(typed, names, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise UsageError(f"Unknown {kind} {name!r}.{hint} Valid names: {', '.join(names)}.")


def chain(error: BaseException, stop_at: Sequence[BaseException] = ()) -> list[BaseException]:
    """The exception and those behind it, root cause last, as a traceback would show them."""
    links: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and not any(link is seen for seen in (*stop_at, *links)):
        links.append(link)
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return links


def members(error: BaseException) -> list[BaseException]:
    """Those of an exception group, Python's own or its backport."""
    listed = getattr(error, "exceptions", ())
    return [each for each in listed if isinstance(each, BaseException)] if isinstance(listed, tuple) else []


def shown(error: BaseException) -> list[BaseException]:
    """The error, what it was raised `from`, and the members of a group among those.

    Not what was being handled at the time: a reader acts on the last message.
    """
    links = [error]
    for link in links:
        links += [behind for behind in (link.__cause__, *members(link)) if behind is not None and behind not in links]
    return links


def rewords(error: BaseException, earlier: BaseException, is_helper: Callable[[FrameType], bool] | None = None) -> bool:
    """Whether `error` only says `earlier` in other words. If not, it is the failure of what was tried instead.

    It does if it was raised `from` it, or by a raise statement in the handler or in a frame that `is_helper` takes.
    """
    if error.__cause__ is not None:
        return True
    if error.__traceback__ is None:
        return False
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    in_handler = earlier.__traceback__ is not None and frame is earlier.__traceback__.tb_frame
    if not (in_handler or (is_helper and is_helper(frame))):
        return False
    return re.search(r"\braise\b", linecache.getline(frame.f_code.co_filename, line) or "raise") is not None


def innermost(error: BaseException, is_helper: Callable[[FrameType], bool] | None = None) -> BaseException:
    """What the error rewords in the end, short of any earlier one that was given up."""
    pairs = itertools.pairwise(links := chain(error))
    return next((link for link, earlier in pairs if not rewords(link, earlier, is_helper)), links[-1])


def headline(error: BaseException) -> str:
    """The type and the first line of the message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0].strip()}" if lines else type(error).__name__
