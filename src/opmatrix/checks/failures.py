"""The two ways in which a check ends other than by passing."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any, Literal

from opmatrix.errors import headline

__all__ = ["CheckFailed", "NotRun"]

# mismatch: a wrong answer. raised: the subject raised. error: the check itself broke.
# crash, hang: the process died or passed its deadline. unavailable: there was nothing sound to check.
Kind = Literal["mismatch", "raised", "error", "crash", "hang", "unavailable"]


class NotRun(Exception):
    """The check cannot run on this subject. The message is the reason, such as "needs 2 GPUs; this host has 1"."""


class CheckFailed(AssertionError):
    """`summary` is one line, `detail` explains it, and `data` (JSON values) goes into the record."""

    def __init__(
        self, summary: str, detail: str = "", *, kind: Kind = "mismatch", data: dict[str, Any] | None = None
    ) -> None:
        super().__init__(f"{summary}\n{detail}".rstrip())
        self.summary = summary
        self.detail = detail
        self.kind = kind
        self.data = data or {}


@contextlib.contextmanager
def named(call: str) -> Iterator[None]:
    """A failure in the block says which of several calls it belongs to."""
    try:
        yield
    except CheckFailed as failure:
        raise CheckFailed(f"{call}: {failure.summary}", failure.detail, kind=failure.kind, data=failure.data) from None


def failure_from(error: BaseException | None, what: str, kind: Kind) -> CheckFailed:
    """An exception as a failure: `what` and its first line, then its traceback."""
    if error is None:
        return CheckFailed(what, kind=kind)
    return CheckFailed(f"{what} {headline(error)}", "".join(traceback.format_exception(error)).rstrip(), kind=kind)
