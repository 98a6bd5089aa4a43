"""How a command ends: with its own status, or with one line that says what stopped it."""

from __future__ import annotations

import contextlib
import io
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, TextIO

from opmatrix.child.endings import Terminated, lack_of_room, sigterm_as_ctrl_c
from opmatrix.errors import UsageError
from opmatrix.text import plain


def run_command(name: str, command: Callable[[], int]) -> int:
    """Exit status 2 is for a usage error and a full disk. After a signal it is the shell's usual number."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # An ASCII terminal must not turn a quoted message into a crash.
        sys.stdout.reconfigure(errors="backslashreplace")
    output = _Output(sys.stdout)
    try:
        with sigterm_as_ctrl_c(), contextlib.redirect_stdout(output):
            status = command()
    except SystemExit:
        # As after --help or --list.
        output.flush()
        if not output.trouble:
            raise
        status = 1
    except KeyboardInterrupt as interrupt:
        _say(f"{name}: interrupted")
        return 128 + (signal.SIGTERM if isinstance(interrupt, Terminated) else signal.SIGINT)
    except (UsageError, OSError) as error:
        if not (message := lack_of_room(error) if isinstance(error, OSError) else str(error)):
            raise
        _say(f"{name}: error: {message}")
        return 2
    output.flush()
    if output.trouble:
        _say(f"{name}: error: Cannot print the report: {output.trouble}. Send it to a file, or use --markdown FILE.")
    return max(status, bool(output.trouble))


def _say(line: str) -> None:
    with contextlib.suppress(OSError):
        print(plain(line), file=sys.stderr)


class _Output:
    """Standard output that may be closed or full. The run goes on, so that its records are still written."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or io.StringIO()
        self.trouble = None if stream else "the standard output is closed"

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._try(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError as error:
            self.trouble = error.strerror
            # Or Python would complain again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
