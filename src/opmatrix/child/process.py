"""A child process with a deadline, so that a crash or a hang is a result.

A child runs a function, or a command. What the function returns, or each value that it yields, reaches the parent
as a message, and it reads the parent's from `requests`. Messages are pickled. Keep them to plain values and our own
dataclasses, so that reading one never imports the code under test.
"""

from __future__ import annotations

import contextlib
import errno
import faulthandler
import functools
import inspect
import math
import mmap
import os
import pickle
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from opmatrix.child import endings, janitor
from opmatrix.errors import UsageError, headline
from opmatrix.masking import redact

OUTPUT_LIMIT = 64 * 1024
POLL_SECONDS = 0.003
_STACK_DUMP_SECONDS = 0.3
# Bounded, so that a child that never stops printing still meets its deadline.
_READS_AT_ONCE = 64
# With less than this free, a child's failure says nothing about its code.
_LEAST_ROOM = 64 * 1024
# Without the current folder, which may be a library's source tree, and would stand in for its installed wheel.
_BOOTSTRAP = "import sys; sys.path[:] = filter(None, sys.path); import {0}; {0}._serve_spawned()"
_LENGTH = struct.Struct("Q")
_OUT_OF_ROOM = "opmatrix: this process has no room for its files\n"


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
    def answer(self) -> Any:
        """The first message, or this ending if there was none."""
        return self.messages[0] if self.messages else self

    @property
    def ending(self) -> str:
        if self.timed_out:
            return f"was still running after {self.seconds:.0f} s"
        if self.returncode < 0:
            names = {number.value: number.name for number in signal.Signals}
            return f"was killed by {names.get(-self.returncode, f'signal {-self.returncode}')}"
        return f"exited with status {self.returncode}"


class _Channel:
    """Messages one way. They go through a file, so that a hung process never blocks the other end."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._read = 0

    def send(self, message: object) -> None:
        try:
            data = pickle.dumps(message)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UsageError(
                f"What goes to or comes from a child process must be picklable, such as NumPy arrays: {headline(error)}"
            ) from error
        with os.fdopen(self.descriptor, "ab", closefd=False) as file:
            file.write(_LENGTH.pack(len(data)) + data)

    def arrived(self) -> Iterator[Any]:
        """The messages that are whole, each once."""
        while (start := self._read + _LENGTH.size) <= (size := os.fstat(self.descriptor).st_size):
            (length,) = _LENGTH.unpack(os.pread(self.descriptor, _LENGTH.size, self._read))
            if start + length > size:
                return
            self._read = start + length
            with mmap.mmap(self.descriptor, size, access=mmap.ACCESS_READ) as content:
                data = content[start : self._read]
            yield pickle.loads(data)


# In a child: the requests of its parent, and the way back.
_from_parent: _Channel
_to_parent: _Channel


class Child:
    """A running child in a process group of its own. Leaving the `with` block ends the whole group."""

    def __init__(self, timeout: float) -> None:
        self.pid = 0
        self.messages: list[Any] = []
        self._started = time.monotonic()
        self.deadline = self._started + timeout
        # Append mode, because parent and child share each file's offset.
        self._files = [tempfile.TemporaryFile("a+b") for _ in range(2)]  # noqa: SIM115
        self._requests, self._answers = (_Channel(file.fileno()) for file in self._files)
        # Output comes through a pipe and only its end is kept, so that a flood fills neither disk nor memory.
        self._printed, self._output = os.pipe()
        os.set_blocking(self._printed, False)
        self._tail = b""
        # A child never runs exit handlers, so its temporary files go in a folder that the parent removes.
        self._scratch = tempfile.mkdtemp(prefix="opmatrix-child-")
        janitor.watch(self._scratch)
        self._popen: subprocess.Popen[bytes] | None = None
        self._dumps_stack = True
        self._finished: Finished | None = None

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def poll(self) -> Finished | None:
        """Collect new messages; return the ending once the child has ended or passed its deadline.

        Raises OSError if the child has failed on a full disk, for which its code must not be blamed.
        """
        if self._finished is not None:
            return self._finished
        self._read_output()
        # WNOWAIT leaves the process id taken, so that killing its group cannot hit a stranger.
        if os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None:
            is_full = shutil.disk_usage(tempfile.gettempdir()).free < _LEAST_ROOM
            finished = self.stop()
            if (is_full and not finished.ok) or finished.output.endswith(_OUT_OF_ROOM):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), tempfile.gettempdir())
            return finished
        if time.monotonic() > self.deadline:
            return self.stop(timed_out=True)
        self.messages.extend(self._answers.arrived())
        return None

    def send(self, request: object) -> None:
        """A child that has ended gets nothing, and `receive` says how it ended."""
        if self._finished is None:
            self._requests.send(request)

    def receive(self) -> Any:
        """Take the next message, or wait for it. A Finished if the child ends, or passes its deadline, without one."""
        while (finished := self.poll()) is None and not self.messages:
            time.sleep(POLL_SECONDS)
        return self.messages.pop(0) if self.messages else finished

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
                time.sleep(POLL_SECONDS)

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
            janitor.forget(self.pid)
            code = self._popen.wait() if self._popen else os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            self._finished = Finished(code, timed_out, self._output_tail(), self.messages, seconds)
            try:
                self.messages.extend(self._answers.arrived())
            finally:
                for file in self._files:
                    file.close()
                os.close(self._printed)
                os.close(self._output)
                shutil.rmtree(self._scratch, ignore_errors=True)
                janitor.forget(self._scratch)
        return self._finished

    def _read_output(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for _ in range(_READS_AT_ONCE):
                # Twice the limit, so that the last cut goes through no credential that is not masked yet.
                self._tail = (self._tail + os.read(self._printed, OUTPUT_LIMIT))[-2 * OUTPUT_LIMIT :]

    def _output_tail(self) -> str:
        self._read_output()
        text = self._tail.decode(errors="replace")
        return redact(text)[-OUTPUT_LIMIT:] if len(text) > OUTPUT_LIMIT else text

    def _execute(self, argv: Sequence[str | Path], env: Mapping[str, str] | None, cwd: Path | None) -> Child:
        self._popen = subprocess.Popen(
            argv,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            pass_fds=[self._requests.descriptor, self._answers.descriptor],
            start_new_session=True,
        )
        self.pid = self._popen.pid
        janitor.watch(self.pid)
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
    """Call a module-level function in a fresh interpreter. The function and its arguments are its first request."""
    child = Child(timeout)
    child.send(functools.partial(function, *arguments))
    ends = (child._requests.descriptor, child._answers.descriptor, child._scratch)
    return child._execute([python, "-c", _BOOTSTRAP.format(__name__), *map(str, ends)], env, None)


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
        janitor.watch(child.pid)
        return child
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(child._output, 1)
        os.dup2(child._output, 2)
        sys.stdout = sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
        _serve(lambda: function(*arguments), child._requests, child._answers, child._scratch)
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
                time.sleep(POLL_SECONDS)
    finally:
        for child in running.values():
            child.stop()


def dismiss(children: Sequence[Child], seconds: float) -> None:
    """End their `requests`, and give them time to leave, so that they can stop their own children in good order."""
    deadline = time.monotonic() + seconds
    try:
        for child in children:
            child.deadline = math.inf
            child.send(None)
        while time.monotonic() < deadline and None in [child.poll() for child in children]:
            time.sleep(POLL_SECONDS)
    finally:
        for child in children:
            child.stop()


def requests() -> Iterator[Any]:
    """In a child: what the parent sends, until it is dismissed."""
    while True:
        for request in _from_parent.arrived():
            if request is None:
                return
            yield request
        time.sleep(POLL_SECONDS)


def tell_parent(message: object) -> None:
    """In a child, from where it cannot yield."""
    _to_parent.send(message)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _serve_spawned() -> NoReturn:
    *descriptors, scratch = sys.argv[1:]
    del sys.argv[1:]
    from_parent, to_parent = (_Channel(int(number)) for number in descriptors)
    _serve(lambda: next(requests())(), from_parent, to_parent, scratch)


def _serve(work: Callable[[], object], from_parent: _Channel, to_parent: _Channel, scratch: str) -> NoReturn:
    global _from_parent, _to_parent
    _from_parent, _to_parent = from_parent, to_parent
    status = 1
    try:
        tempfile.tempdir = scratch
        # At once. The janitor follows, and ends what this process has started.
        endings.end_with_parent(signal.SIGKILL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        faulthandler.enable(2)
        faulthandler.register(signal.SIGUSR1, 2)
        outcome = work()
        for message in outcome if inspect.isgenerator(outcome) else [outcome]:
            tell_parent(message)
        status = 0
    except BaseException as error:
        traceback.print_exc()
        if isinstance(error, OSError) and endings.lack_of_room(error):
            print(_OUT_OF_ROOM, end="", file=sys.stderr)
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        janitor.finish()
        # Skip exit handlers: a fork's belong to its parent, and a broken library's may hang.
        os._exit(status)
