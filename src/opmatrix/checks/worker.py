"""Child processes that load a subject and run its checks, so that a crash or a hang is a result.

The parent never starts CUDA. It asks even its questions about the host in a child.
"""

from __future__ import annotations

import contextlib
import faulthandler
import math
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from typing import Any

from opmatrix.checks import provenance, session
from opmatrix.checks.failures import CheckFailed, NotRun, failure_from
from opmatrix.checks.model import Check
from opmatrix.checks.subject import Subject, bridge_for, first_gpu, open_subject
from opmatrix.checks.suites import find, suite_for
from opmatrix.checks.target import Settings, Target
from opmatrix.checks.trial import Trial
from opmatrix.child import process, stacks
from opmatrix.errors import UsageError
from opmatrix.matrix.marks import is_fake_distribution
from opmatrix.report.model import Result

_GOODBYE_SECONDS = 15.0
_OUTPUT_LINES = 60
# Each takes memory on the first GPU.
_MOST_LOADING = 4
_HOST = Target("host")


@dataclass(frozen=True)
class _Loaded:
    facts: dict[str, Any]


@dataclass(frozen=True)
class _Starting:
    """Sent before each case, so that a crash in a generated check can be replayed."""

    case: str


@dataclass(frozen=True)
class _Done:
    result: Result
    # After a trap every CUDA call in the process fails, and only a new process helps.
    spoiled: bool


class OutOfTime(Exception):
    """The run's time ended while it was making progress. The message says where, if that was within a case."""


class Worker:
    """The child starts on first use, and again after it has died. `env` replaces a GPU child's environment."""

    def __init__(self, target: Target, settings: Settings, env: Mapping[str, str] | None = None) -> None:
        self.target = target
        self.settings = settings
        self.facts: dict[str, Any] | None = None
        self._env = env
        self._loaded_at = math.inf
        self._child: process.Child | None = None

    def load(self, timeout: float) -> Result | None:
        """None once the subject is loaded; otherwise a result, named after the operator, that says why not."""
        if self._child is not None:
            return None
        self._child = _start(_serve, self.target, self.settings, timeout, self._env)
        answer = self._child.receive()
        if isinstance(answer, _Loaded):
            self.facts, self._loaded_at = answer.facts, min(self._loaded_at, time.monotonic())
            self.target = replace(self.target, provider=answer.facts["subject"]["provider"])
            return None
        self.close()
        if isinstance(answer, UsageError):
            raise answer
        return _obstacle(answer, self.target, timeout, "while loading")

    def run(self, check: Check, timeout: float, end: float = math.inf) -> Result:
        """Each case has `timeout` seconds, since each may compile a kernel. All stop at the monotonic time `end`."""
        if obstacle := self.load(timeout):
            return replace(obstacle, name=f"{obstacle.name}/{check.id}", check=check.id, role=None)
        assert self._child is not None
        self._child.send(check.id)
        answer: Any = _Starting(check.id)
        while isinstance(answer, _Starting):
            case, started = answer.case, time.monotonic()
            self._child.deadline = min(started + timeout, end)
            answer = self._child.receive()
        # An answer may still arrive while a child is being ended for its deadline.
        if self._child.poll() or answer.spoiled:
            self.close()
        if isinstance(answer, _Done):
            if "remember" in answer.result.data:
                self.settings = replace(self.settings, remembered=answer.result.data["remember"])
            return answer.result
        allowed = min(timeout, end - started)
        # A case that had little of the time is no suspect: the cases before it used the rest.
        if answer.timed_out and allowed < min(timeout, end - self._loaded_at) / 2:
            raise OutOfTime(f", {allowed:.3g} s into this case")
        culprit, death = find(suite_for(self.target.operator), case), _death(answer, allowed, "in this case")
        capability = (self.facts or {}).get("capability")
        return session.failed(self.target, self.settings, check.id, death, culprit, capability=capability)

    def close(self, *, at_once: bool = False) -> None:
        """Let the child stop its ranks in good order; then end it, and whatever it left behind."""
        child, self._child = self._child, None
        if child is not None:
            process.dismiss([child], 0 if at_once else _GOODBYE_SECONDS)


def count_gpus(timeout: float) -> int | Result:
    """How many GPUs Paddle sees, or a result named "host" that says why no real run is possible here."""
    if fakes := sorted({found.name for found in metadata.distributions() if is_fake_distribution(found)}):
        problem = f"a real run refuses fakes, and these are installed: {', '.join(fakes)}. Install the real packages"
        answer = _obstacle_from(CheckFailed(problem, kind="unavailable"), _HOST)
    else:
        answer = process.spawn(_count_gpus, timeout=timeout).wait().answer
    if isinstance(answer, int):
        return answer
    return replace(_obstacle(answer, _HOST, timeout, "while looking for a GPU"), operator=None)


def obstacles(targets: Sequence[Target], timeout: float) -> dict[Target, Result]:
    """Why each target that does not load does not. Each loads apart, as it will when it is checked."""
    starters = (partial(_start, _try_loading, target, Settings(), timeout) for target in targets)
    endings = process.run_all(starters, jobs=min(_MOST_LOADING, process.usable_cores()))
    answers = {targets[position]: finished.answer for position, finished in endings}
    return {target: _obstacle(answer, target, timeout, "while loading") for target, answer in answers.items() if answer}


def _start(
    work: Callable[..., object],
    target: Target,
    settings: Settings,
    timeout: float,
    env: Mapping[str, str] | None = None,
) -> process.Child:
    if target.on_cpu:
        return process.fork(work, target, settings, timeout=timeout)
    return process.spawn(work, target, settings, timeout=timeout, env=env)


def _obstacle(answer: Result | process.Finished, target: Target, timeout: float, when: str) -> Result:
    return answer if isinstance(answer, Result) else _obstacle_from(_death(answer, timeout, when), target)


def _obstacle_from(error: Exception, target: Target) -> Result:
    if isinstance(error, NotRun):
        return session.not_run(target, "", str(error))
    failure = error if isinstance(error, CheckFailed) else failure_from(error, "loading raised", "unavailable")
    return session.failed(target, Settings(), "", failure)


def _death(finished: process.Finished, timeout: float, when: str) -> CheckFailed:
    lines = stacks.telling_lines(finished.output, Trial.__module__, Subject.__module__)[-_OUTPUT_LINES:]
    detail = "\n".join(["Its last output:", *lines]) if lines else ""
    if finished.timed_out:
        summary = f"the deadline passed {when}, after {timeout:.3g} s. If it is only slow, raise the timeout"
        return CheckFailed(summary, detail, kind="hang")
    return CheckFailed(f"the process {finished.ending} {when}", detail, kind="crash")


def _serve(target: Target, settings: Settings) -> Iterator[_Loaded | _Done | Result | UsageError]:
    suite = suite_for(target.operator)
    warnings.filterwarnings("ignore", "No ccache found")
    with contextlib.ExitStack() as stack:
        try:
            bridge_for(target)
            # Importing Paddle replaces the handlers that print Python's stack on a crash.
            faulthandler.disable()
            faulthandler.enable(2)
            subject = stack.enter_context(open_subject(target))
            facts = provenance.describe(subject)
        except Exception as error:
            yield error if type(error) is UsageError else _obstacle_from(error, target)
            return
        yield _Loaded(facts)
        running = session.Session(suite, subject, settings, lambda case: process.tell_parent(_Starting(case)))
        stack.enter_context(running)
        for id in process.requests():
            result = running.run(find(suite, id))
            yield _Done(result, spoiled=result.status == "failed" and not _device_answers(subject))


def _try_loading(target: Target, settings: Settings) -> Result | None:
    try:
        with open_subject(target):
            return None
    except Exception as error:
        return _obstacle_from(error, target)


def _count_gpus() -> int | Result:
    try:
        bridge = bridge_for(_HOST)
        first_gpu(bridge, _HOST)
    except (NotRun, CheckFailed) as error:
        return _obstacle_from(error, _HOST)
    return len(bridge.gpus())


def _device_answers(subject: Subject) -> bool:
    try:
        subject.bridge.synchronize()
    except Exception:
        return False
    return True
