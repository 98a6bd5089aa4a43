"""A child process with a deadline, so that a crash or a hang is a result.

A child runs a function, or a command. What the function returns, or each value that it yields, reaches the
parent as a JSON message. Output and messages go through files, so a chatty child never blocks on a pipe.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import importlib
import inspect
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

OUTPUT_LIMIT = 64 * 1024
_POLL_SECONDS = 0.003
_STACK_DUMP_SECONDS = 0.3
_PR_SET_PDEATHSIG = 1
# Without the current folder, which may be a library's source tree, and would stand in for its installed wheel.
_BOOTSTRAP = "import sys; sys.path[:] = filter(None, sys.path); import opmatrix.child.process as p; p._serve_spawned()"


@dataclass(frozen=True)
class Finished:
    """How a child ended. After a timeout, `output` ends with the stack of a function that hung."""

    returncode: int
    timed_out: bool
    output: str
    messages: list[Any]
    seconds: float

    @property
    def ok(self) -> bool:
        return self.returncode == 0 and not self.timed_out

    @property
    def ending(self) -> str:
        if self.timed_out:
            return f"was still running after {self.seconds:.0f} s"
        if self.returncode < 0:
            names = {number.value: number.name for number in signal.Signals}
            return f"was killed by {names.get(-self.returncode, f'signal {-self.returncode}')}"
        return f"exited with status {self.returncode}"


class Child:
    """A running child in a process group of its own. Leaving the `with` block ends the whole group."""

    def __init__(self, timeout: float) -> None:
        self.pid = 0
        self.messages: list[Any] = []
        self._started = time.monotonic()
        self.deadline = self._started + timeout
        # Append mode, because parent and child share each file's offset.
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._channel = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._channel_read = 0
        # A child never runs exit handlers, so its temporary files go in a folder that the parent removes.
        self._scratch = tempfile.mkdtemp(prefix="opmatrix-child-")
        self._popen: subprocess.Popen[bytes] | None = None
        self._dumps_stack = True
        self._finished: Finished | None = None

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def poll(self) -> Finished | None:
        """Collect new messages; return the ending once the child has ended or passed its deadline."""
        if self._finished is not None:
            return self._finished
        # WNOWAIT leaves the process id taken, so that killing its group cannot hit a stranger.
        if os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None:
            return self.stop()
        if time.monotonic() > self.deadline:
            return self.stop(timed_out=True)
        self._read_messages()
        return None

    def wait(self, on_message: Callable[[Any], object] | None = None) -> Finished:
        seen = 0
        with self:
            while True:
                finished = self.poll()
                if on_message is not None:
                    for message in self.messages[seen:]:
                        on_message(message)
                    seen = len(self.messages)
                if finished is not None:
                    return finished
                time.sleep(_POLL_SECONDS)

    def stop(self, *, timed_out: bool = False) -> Finished:
        """End the child and all that it started. With `timed_out`, ask for its stack first."""
        if self._finished is None:
            seconds = time.monotonic() - self._started
            if timed_out and self._dumps_stack:
                os.kill(self.pid, signal.SIGUSR1)
                time.sleep(_STACK_DUMP_SECONDS)
            # The second call is for a fork that has not made its group yet.
            for kill in (os.killpg, os.kill):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    kill(self.pid, signal.SIGKILL)
            code = self._popen.wait() if self._popen else os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            self._read_messages()
            self._finished = Finished(code, timed_out, self._output_tail(), self.messages, seconds)
            self._output.close()
            self._channel.close()
            shutil.rmtree(self._scratch, ignore_errors=True)
        return self._finished

    def _read_messages(self) -> None:
        descriptor = self._channel.fileno()
        data = os.pread(descriptor, os.fstat(descriptor).st_size - self._channel_read, self._channel_read)
        whole_lines = data[: data.rfind(b"\n") + 1]
        self._channel_read += len(whole_lines)
        self.messages.extend(json.loads(line) for line in whole_lines.splitlines())

    def _output_tail(self) -> str:
        descriptor = self._output.fileno()
        start = max(0, os.fstat(descriptor).st_size - OUTPUT_LIMIT)
        return os.pread(descriptor, OUTPUT_LIMIT, start).decode(errors="replace")

    def _execute(self, argv: Sequence[str | Path], env: Mapping[str, str] | None, cwd: Path | None) -> Child:
        self._popen = subprocess.Popen(
            argv,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            pass_fds=[self._channel.fileno()],
            start_new_session=True,
        )
        self.pid = self._popen.pid
        return self


def start(
    argv: Sequence[str | Path], *, timeout: float, env: Mapping[str, str] | None = None, cwd: Path | None = None
) -> Child:
    """Start a command. `env` replaces the environment."""
    child = Child(timeout)
    child._dumps_stack = False
    return child._execute(argv, env, cwd)


def spawn(
    function: Callable[..., object],
    *arguments: object,
    timeout: float,
    env: Mapping[str, str] | None = None,
    python: str | Path = sys.executable,
) -> Child:
    """Call a module-level function in a fresh interpreter. The arguments must be JSON values."""
    child = Child(timeout)
    call = json.dumps([function.__module__, function.__name__, arguments, child._channel.fileno(), child._scratch])
    return child._execute([python, "-c", _BOOTSTRAP, call], env, None)


def fork(function: Callable[..., object], *arguments: object, timeout: float) -> Child:
    """Call a function in a copy of this process, which spares it Paddle's import. Never after CUDA has started."""
    child = Child(timeout)
    sys.stdout.flush()
    sys.stderr.flush()
    with warnings.catch_warnings():
        # Importing Paddle leaves an idle thread, which Python 3.12 warns about.
        warnings.simplefilter("ignore", DeprecationWarning)
        child.pid = os.fork()
    if child.pid:
        return child
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(child._output.fileno(), 1)
        os.dup2(child._output.fileno(), 2)
        sys.stdout = sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
        _serve(lambda: function(*arguments), child._channel.fileno(), child._scratch)
    finally:
        os._exit(1)


def run_all(starters: Iterable[Callable[[], Child]], *, jobs: int | None = None) -> Generator[tuple[int, Finished]]:
    """Keep `jobs` children running (default: one per core); yield each one's position and ending as it ends."""
    limit = jobs or usable_cores()
    waiting = enumerate(starters)
    running: dict[int, Child] = {}
    try:
        while True:
            while len(running) < limit and (entry := next(waiting, None)):
                running[entry[0]] = entry[1]()
            if not running:
                return
            ended = [(position, finished) for position, child in running.items() if (finished := child.poll())]
            for position, finished in ended:
                del running[position]
                yield position, finished
            if not ended:
                time.sleep(_POLL_SECONDS)
    finally:
        for child in running.values():
            child.stop()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _serve_spawned() -> NoReturn:
    module, name, arguments, channel, scratch = json.loads(sys.argv.pop())
    _serve(lambda: getattr(importlib.import_module(module), name)(*arguments), channel, scratch)


def _serve(work: Callable[[], object], channel: int, scratch: str) -> NoReturn:
    status = 1
    try:
        tempfile.tempdir = scratch
        if sys.platform == "linux":
            # A parent that is killed outright cannot end its children.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        faulthandler.enable(2)
        faulthandler.register(signal.SIGUSR1, 2)
        outcome = work()
        with os.fdopen(channel, "a", buffering=1, closefd=False) as messages:
            for message in outcome if inspect.isgenerator(outcome) else [outcome]:
                messages.write(json.dumps(message) + "\n")
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        # Skip exit handlers: a fork's belong to its parent, and a broken library's may hang.
        os._exit(status)
