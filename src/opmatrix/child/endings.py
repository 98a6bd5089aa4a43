"""Endings that are nobody's fault: a cancelled job, a parent that has gone, and a full disk."""

from __future__ import annotations

import ctypes
import errno
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PR_SET_PDEATHSIG = 1


class Terminated(KeyboardInterrupt):
    """SIGTERM, which is how CI cancels a job. All that cleans up after Ctrl-C does so after this too."""


@contextmanager
def sigterm_as_ctrl_c() -> Iterator[None]:
    def terminate(number: int, frame: object) -> NoReturn:
        raise Terminated

    with sigterm_handler_kept(held=False):
        if _may_set_handlers():
            signal.signal(signal.SIGTERM, terminate)
        yield


@contextmanager
def sigterm_handler_kept(*, held: bool = True) -> Iterator[None]:
    """Paddle's import installs a native one, which reports SIGTERM as a crash. If `held`, the signal waits."""
    handler = signal.getsignal(signal.SIGTERM)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM] * held)
    try:
        yield
    finally:
        if handler is not None and _may_set_handlers():
            signal.signal(signal.SIGTERM, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _may_set_handlers() -> bool:
    return threading.current_thread() is threading.main_thread()


def end_with_parent(number: signal.Signals) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)


def lack_of_room(error: OSError) -> str | None:
    """What to tell the user, if the error says that a disk is full."""
    # tempfile tries to write in each folder that it knows, and says only this.
    if error.errno not in NO_ROOM and "No usable temporary directory" not in str(error):
        return None
    where = error.filename2 or error.filename or "the temporary folder"
    return f"Cannot write to {where}: {error.strerror}. Free some space, or set TMPDIR to a folder that has room."
