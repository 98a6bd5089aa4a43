"""A small process that cleans up after this one, however it ends. Nothing else can, after SIGKILL.

It is told of process groups and folders through a pipe. When the pipe closes, it ends and removes those still listed.
This file is also its program, so it imports the standard library only.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import signal
import sys
import time

_running: tuple[int, int] | None = None


def watch(leftover: int | str) -> None:
    """A process group or a folder."""
    _tell(b"+", leftover)


def forget(leftover: int | str) -> None:
    _tell(b"-", leftover)


def _tell(sign: bytes, leftover: int | str) -> None:
    global _running
    if _running is None:
        reading, writing = os.pipe()
        # Out of reach of signals to our group, and without our output, whose reader would wait for it.
        quiet = [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_WRONLY, 0) for number in (1, 2)]
        pid = os.posix_spawn(
            sys.executable,
            [sys.executable, "-I", "-S", __file__],
            os.environ,
            file_actions=[(os.POSIX_SPAWN_DUP2, reading, 0), *quiet],
            setpgroup=0,
            setsigmask=[signal.SIGINT, signal.SIGTERM, signal.SIGHUP],
        )
        os.close(reading)
        _running = pid, writing
    # If someone has ended the janitor, the work goes on without it.
    with contextlib.suppress(BrokenPipeError):
        os.write(_running[1], sign + os.fsencode(str(leftover)) + b"\0")


def _let_go() -> int | None:
    global _running
    running, _running = _running, None
    if running:
        os.close(running[1])
    return running[0] if running else None


@atexit.register
def finish() -> None:
    """Clean up now, and wait for it."""
    if pid := _let_go():
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)


def _clean_up(orders: bytes) -> None:
    signs = {order[1:]: order[:1] for order in orders.split(b"\0")}
    left = [leftover for leftover, sign in signs.items() if sign == b"+"]
    for group in filter(bytes.isdigit, left):
        with contextlib.suppress(OSError):
            os.killpg(int(group), signal.SIGKILL)
        # Until it has died, it may still write into its folder.
        time.sleep(0.05)
    for folder in filter(os.path.isabs, left):
        shutil.rmtree(os.fsdecode(folder), ignore_errors=True)


if __name__ == "__main__":
    _clean_up(sys.stdin.buffer.read())
else:
    # A fork must not keep the pipe open. It starts a janitor of its own if it needs one.
    os.register_at_fork(after_in_child=_let_go)
