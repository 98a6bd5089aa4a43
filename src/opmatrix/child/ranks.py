"""Run one function on several ranks of paddle.distributed, with a deadline and with nothing left behind."""

from __future__ import annotations

import contextlib
import faulthandler
import math
import os
import re
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from opmatrix.child import process, rank_worker, stacks
from opmatrix.child.process import Child
from opmatrix.child.rank_worker import LeftEarly, Reply, default_group, gave_up_waiting
from opmatrix.errors import UsageError, choose, headline
from opmatrix.text import plain

# A rank whose innermost frame lies here waits to join, or for the next call.
_RANKS_OWN_FILES = tuple(f"/{module.__name__.replace('.', '/')}.py" for module in (rank_worker, process))
LAST_LINES = 40
_SETTLE_SECONDS = 0.3
_INNERMOST_FRAME = re.compile(r'most recent call first\):\n\s+File "([^"]+)"')

Value = TypeVar("Value")

MOST_RANKS = 64
_STRAGGLER_SECONDS = 0.5
_GOODBYE_SECONDS = 5
_BESIDE_POLL_SECONDS = 0.1


class RankError(RuntimeError):
    """A rank raised, died or stalled. `rank` is its number, and `output` the last that it printed."""

    def __init__(self, rank: int, summary: str, output: str, stalled: bool = False) -> None:
        super().__init__(rank, summary, output, stalled)
        self.rank = rank
        self.summary = summary
        self.output = output
        self.stalled = stalled

    def __str__(self) -> str:
        return f"{self.summary}\n{self.output}".rstrip()


def first_failure(children: Sequence[Child]) -> RankError:
    # A dying process closes its sockets, and so makes its peers raise, before its own end can be seen.
    time.sleep(_SETTLE_SECONDS)
    for rank, child in enumerate(children):
        if (finished := child.poll()) is not None:
            return RankError(rank, f"rank {rank} {finished.ending}", _last_output(rank, finished.output))
    errors = sorted(
        (reply.when, rank, reply.raised)
        for rank, child in enumerate(children)
        for reply in child.messages
        if reply.raised
    )
    for _, rank, error in errors:
        if gave_up_waiting(error):
            return stall(children, f"when rank {rank} gave up waiting")
    _, rank, error = errors[0]
    return RankError(rank, f"rank {rank} raised {plain(error)}", _last_output(rank, children[rank].stop().output))


def stall(children: Sequence[Child], when: str) -> RankError:
    unfinished = [rank for rank, child in enumerate(children) if not any(map(_is_complete, child.messages))]
    # Get every stack before ending any rank, which would wake the others.
    for rank in unfinished:
        os.kill(children[rank].pid, signal.SIGUSR1)
    time.sleep(_SETTLE_SECONDS)
    for rank in unfinished:
        os.kill(children[rank].pid, signal.SIGSTOP)
    outputs = {rank: children[rank].stop().output for rank in unfinished}
    waiting = [rank for rank in unfinished if _waits_for_others(outputs[rank])]
    stalled = [rank for rank in unfinished if rank not in waiting]
    returned = [rank for rank in range(len(children)) if rank not in unfinished]
    if stalled:
        summary = f"{_name(stalled)} stalled: still running {when}"
    else:
        summary = f"{_name(waiting)} stalled: still in a collective {when}"
        summary += f", although {_name(returned)} had returned" if returned else ""
    shown = stalled or waiting
    return RankError(shown[0], summary, "\n".join(_last_output(rank, outputs[rank]) for rank in shown), stalled=True)


def _is_complete(reply: Reply) -> bool:
    return not (reply.raised or reply.early)


def _waits_for_others(output: str) -> bool:
    return any(
        "/paddle/distributed/" in file or file.endswith(_RANKS_OWN_FILES) for file in _INNERMOST_FRAME.findall(output)
    )


def _name(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else "ranks " + ", ".join(map(str, ranks))


def _last_output(rank: int, output: str) -> str:
    lines = stacks.telling_lines(output)[-LAST_LINES:]
    return "\n".join([f"Last output of rank {rank}:", *(f"  {plain(line)}" for line in lines or ["(none)"])])


# Once a rank has left a call halfway, the ranks are out of step for good.
_failures: list[RankError] = []


def launched_ranks() -> int:
    """How many ranks a launcher has started with this process among them, or 0."""
    count = os.environ.get("PADDLE_TRAINERS_NUM", "1")
    if not count.isdecimal():
        raise UsageError(f"PADDLE_TRAINERS_NUM is {count!r}. Unset it, or set it to the number of ranks.")
    # Some clusters set the first two in every shell; only a launcher sets the endpoint.
    launched = "PADDLE_TRAINER_ID" in os.environ and "PADDLE_CURRENT_ENDPOINT" in os.environ
    return int(count) if launched and int(count) > 1 else 0


class JoinedRanks(Generic[Value]):
    """Every rank makes the same calls, and gets the results of all."""

    def __init__(self, function: Callable[..., Value], device: str, timeout: float) -> None:
        self.count = launched_ranks()
        self.rank = int(os.environ["PADDLE_TRAINER_ID"])
        self._function = function
        self._timeout = timeout
        if device == "cpu":
            os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"

    def __enter__(self) -> JoinedRanks[Value]:
        return self

    def __exit__(self, *exception: object) -> None:
        """The group belongs to the launcher."""

    def call(self, *arguments: object, timeout: float | None = None) -> list[Value]:
        import paddle.distributed

        if _failures:
            raise RankError(self.rank, f"the launched ranks are out of sync since {_failures[0].summary}", "")
        results: list[Value] = []
        try:
            with _exit_after(timeout or self._timeout):
                group = default_group()
                paddle.distributed.all_gather_object(results, self._result(group, arguments), group)
        except Exception as error:
            _failures.append(RankError(self.rank, f"rank {self.rank} raised {headline(error)}", ""))
            raise _failures[0] from error
        return results

    def _result(self, group: Any, arguments: tuple[object, ...]) -> object:
        try:
            return self._function(group, *arguments)
        except LeftEarly as early:
            if early.failure:
                raise
            return early.value


@contextlib.contextmanager
def _exit_after(seconds: float) -> Iterator[None]:
    """Nothing interrupts a collective, so print the stack and exit. The launcher then ends the other ranks."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def run_ranks(
    function: Callable[..., Value], *arguments: object, ranks: int = 2, device: str = "cpu", timeout: float = 120
) -> list[Value]:
    """Call `function(group, *arguments)` on each rank, and return what each returned, in the order of ranks.

    If a rank raises, dies or is still running after `timeout` seconds, all are ended and RankError names it.
    Arguments and results must be picklable. Under paddle.distributed.launch, this process is one of the ranks.
    """
    with open_ranks(function, ranks=ranks, device=device, timeout=timeout) as running:
        return running.call(*arguments)


def open_ranks(
    function: Callable[..., Value], *, ranks: int = 2, device: str = "cpu", timeout: float = 120
) -> Ranks[Value] | JoinedRanks[Value]:
    """Like `run_ranks`, for many calls: a context manager whose `call(*arguments)` reuses the same ranks."""
    device = choose("device", device, ["cpu", "gpu"])
    if not callable(function):
        raise UsageError(f"Pass the function that each rank will call, not {function!r}.")
    if not isinstance(ranks, int) or not 2 <= ranks <= MOST_RANKS:
        raise UsageError(f"ranks must be a whole number from 2 to {MOST_RANKS}, not {ranks!r}.")
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if launched_ranks():
        return JoinedRanks(function, device, timeout)
    # CUDA does not survive a fork.
    return Ranks(function, ranks, device, timeout, fresh=device == "gpu")


class Ranks(Generic[Value]):
    """Child processes that start at the first call. After a RankError, the next call starts new ones."""

    def __init__(self, function: Callable[..., Value], count: int, device: str, timeout: float, *, fresh: bool) -> None:
        self.count = count
        self._function = function
        self._reference = rank_worker.reference_to(function) if fresh else None
        self._device = device
        self._timeout = timeout
        self._children: list[process.Child] = []
        self._resources = contextlib.ExitStack()

    def __enter__(self) -> Ranks[Value]:
        return self

    def __exit__(self, exception: object, *details: object) -> None:
        try:
            if exception is None:
                # Idle ranks leave by themselves, so that a tool such as coverage can save what it measured in them.
                process.dismiss(self._children, _GOODBYE_SECONDS)
        finally:
            self._kill()

    def call(self, *arguments: object, timeout: float | None = None) -> list[Value]:
        if not self._children and self._reference is None:
            _prepare_to_fork()
        timeout = timeout or self._timeout
        deadline = time.monotonic() + timeout
        try:
            if not self._children:
                self._start()
                self._replies(deadline, timeout)
            for child in self._children:
                child.send(arguments)
            replies = self._replies(deadline, timeout)
        except BaseException:
            self._kill()
            raise
        if not all(replies):
            self._kill()
        return [reply.value if reply else None for reply in replies]  # type: ignore[misc]

    def _kill(self) -> None:
        self._children = []
        self._resources.close()

    def _start(self) -> None:
        port = _reserve_port(self._resources)
        for rank in range(self.count):
            child = self._start_rank(rank_worker.environment(rank, self.count, port, self._device))
            self._children.append(self._resources.enter_context(child))

    def _start_rank(self, variables: dict[str, str]) -> process.Child:
        if self._reference is None:
            return process.fork(rank_worker.serve, self._function, variables, timeout=math.inf)
        return process.spawn(rank_worker.serve_fresh, self._reference, sys.path, variables, timeout=math.inf)

    def _replies(self, deadline: float, timeout: float) -> list[Reply | None]:
        """One from each rank, or None from a rank that was left waiting."""
        children = self._children
        give_up = math.inf
        while True:
            ended = [child.poll() for child in children]
            if any(ended) or any(reply.raised for child in children for reply in child.messages):
                raise first_failure(children)
            if any(reply.early for child in children for reply in child.messages):
                give_up = min(give_up, deadline, time.monotonic() + _STRAGGLER_SECONDS)
            if all(child.messages for child in children) or time.monotonic() > give_up:
                return [child.messages.pop() if child.messages else None for child in children]
            if time.monotonic() > deadline:
                raise stall(children, f"after {timeout:g} s")
            time.sleep(process.POLL_SECONDS)


class RanksBeside(Ranks[Value]):
    """A fresh child of each launched rank, in a group of their own. If they die or hang, the launched ranks live on.

    Every launched rank makes the same calls, and gets the same results or the same RankError.
    """

    def __init__(self, function: Callable[..., Value], device: str, timeout: float) -> None:
        self._launched: JoinedRanks[Any] = JoinedRanks(lambda group, value: value, device, timeout)
        super().__init__(function, self._launched.count, device, timeout, fresh=True)

    def _start(self) -> None:
        port = self._launched.call(_reserve_port(self._resources))[0]
        child = self._start_rank(rank_worker.store_at(rank_worker.launched_store_host(), port))
        self._children.append(self._resources.enter_context(child))

    def _replies(self, deadline: float, timeout: float) -> list[Reply | None]:
        [child], give_up = self._children, math.inf
        while True:
            time.sleep(_BESIDE_POLL_SECONDS)
            # Clocks differ, so all ranks act on what they share, and never on their own alone.
            now = time.monotonic()
            shared = self._launched.call((self._state_of(child), now > deadline, now > give_up))
            states, late, tired = zip(*shared, strict=True)
            if any(isinstance(state, RankError) for state in states):
                # Look again: a death, which goes before the errors that it causes, can be the last to show.
                time.sleep(_SETTLE_SECONDS)
                errors = [each for each in self._launched.call(self._state_of(child)) if isinstance(each, RankError)]
                raise min(errors, key=lambda error: " raised " in error.summary)
            if all(states) or any(tired):
                child.messages.clear()
                return list(states)
            if any(state and state.early for state in states):
                give_up = min(give_up, now + _STRAGGLER_SECONDS)
            elif any(late):
                raise self._stall(child, [rank for rank, state in enumerate(states) if not state], timeout)

    def _state_of(self, child: Child) -> RankError | Reply | None:
        rank = self._launched.rank
        if finished := child.poll():
            raised = [f"raised {plain(reply.raised)}" for reply in child.messages if reply.raised]
            return RankError(rank, f"rank {rank} {[*raised, finished.ending][0]}", _last_output(rank, finished.output))
        reply: Reply | None = child.messages[0] if child.messages else None
        if reply and reply.raised:
            child.stop()
            return self._state_of(child)
        return reply

    def _stall(self, child: Child, unfinished: list[int], timeout: float) -> RankError:
        outputs = self._launched.call(child.stop(timed_out=True).output)
        shown = [rank for rank in unfinished if not _waits_for_others(outputs[rank])] or unfinished
        output = "\n".join(_last_output(rank, outputs[rank]) for rank in shown)
        return RankError(shown[0], f"{_name(shown)} stalled: still running after {timeout:g} s", output, stalled=True)


def _prepare_to_fork() -> None:
    """Import once what every rank needs, outside the deadline."""
    try:
        import paddle.distributed.fleet.base.topology  # noqa: F401
    except ModuleNotFoundError as error:
        raise UsageError(f"Ranks need Paddle ({error}). Install opmatrix[cpu], or a GPU build of Paddle.") from error


def _reserve_port(resources: contextlib.ExitStack) -> int:
    """Keep a port bound but not listening. No other run is given it, while rank 0's store can still take it."""
    holder = resources.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((rank_worker.LOOPBACK, 0))
    return int(holder.getsockname()[1])
