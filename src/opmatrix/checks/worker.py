"""A child process that loads one subject and runs checks on request, so that a crash or a hang is a result."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import re
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from opmatrix.checks import provenance, session, subject
from opmatrix.checks import subject as loading
from opmatrix.checks.failures import CheckFailed, NotRun, failure_from
from opmatrix.checks.model import Check
from opmatrix.checks.subject import Subject, open_subject
from opmatrix.checks.suites import find, suite_for
from opmatrix.checks.target import Settings, Target
from opmatrix.child import process
from opmatrix.errors import UsageError
from opmatrix.matrix.marks import is_fake_distribution
from opmatrix.report.model import Result

_POLL_SECONDS = 0.003
_GOODBYE_SECONDS = 15.0
_OUTPUT_LINES = 60
# In a stack dump, most recent call first, the frames from here down are the harness's own.
_HARNESS_FRAMES = re.compile(
    r'^  File ".*opmatrix/checks/(trial|loading)\.py".*\n(  (File |\.\.\.).*\n?)*', re.MULTILINE
)

_HOST = Target("host")


class Worker:
    """The child starts on first use, and again after it has died. `env` replaces a GPU child's environment."""

    def __init__(self, target: Target, settings: Settings, env: Mapping[str, str] | None = None) -> None:
        self.target = target
        self.settings = settings
        self.facts: dict[str, Any] | None = None
        self._env = env
        self._last_case = ""
        self._child: process.Child | None = None
        self._resources = contextlib.ExitStack()

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, error: type[BaseException] | None, *rest: object) -> None:
        self.close(at_once=error is not None)

    def load(self, timeout: float) -> Result | None:
        """None once the subject is loaded; otherwise a result, named after the operator, that says why not."""
        if self._child is not None:
            return None
        self._start()
        answer = self._answer(timeout)
        if isinstance(answer, process.Finished):
            return session.failed(self.target, self.settings, "", death(answer, timeout, "while loading"))
        if "facts" in answer:
            self.facts = answer["facts"]
            self.target = replace(self.target, provider=answer["facts"]["subject"]["provider"])
            return None
        self.close()
        if "usage" in answer:
            raise UsageError(answer["usage"])
        return Result(**answer["result"])

    def run(self, check: Check, timeout: float) -> Result:
        if obstacle := self.load(timeout):
            return replace(obstacle, name=f"{obstacle.name}/{check.id}")
        self._current.write_text(check.id)
        os.write(self._requests, f"{json.dumps(check.id)}\n".encode())
        answer = self._answer(timeout)
        if isinstance(answer, process.Finished):
            culprit = find(suite_for(self.target.operator), self._last_case or check.id)
            return session.failed(self.target, self.settings, check.id, death(answer, timeout, "in this case"), culprit)
        if answer["spoiled"]:
            self.close()
        return Result(**answer["result"])

    def close(self, *, at_once: bool = False) -> None:
        """Let the child stop its ranks in good order; then end it, and whatever it left behind."""
        child, self._child = self._child, None
        with self._resources:
            if child is not None and not at_once:
                os.write(self._requests, b"null\n")
                child.deadline = time.monotonic() + _GOODBYE_SECONDS
                child.wait()

    def _start(self) -> None:
        folder = Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="opmatrix-worker-")))
        self._current = folder / "current"
        self._current.touch()
        os.mkfifo(folder / "requests")
        # Open for reading too, so that neither opening nor writing waits for a child that may be dead.
        self._requests = os.open(folder / "requests", os.O_RDWR)
        self._resources.callback(os.close, self._requests)
        arguments = (vars(self.target), vars(self.settings), str(folder))
        if self.target.on_cpu:
            child = process.fork(_serve, *arguments, timeout=0)
        else:
            child = process.spawn(_serve, *arguments, timeout=0, env=self._env)
        self._child = self._resources.enter_context(child)

    def _answer(self, timeout: float) -> Any:
        """The child's next message, or how it ended without one."""
        assert self._child is not None
        self._child.deadline = time.monotonic() + timeout
        while True:
            finished = self._child.poll()
            if self._child.messages:
                return self._child.messages.pop(0)
            if finished is not None:
                self._last_case = self._current.read_text()
                self.close(at_once=True)
                return finished
            time.sleep(_POLL_SECONDS)


def death(finished: process.Finished, timeout: float, when: str) -> CheckFailed:
    lines = _HARNESS_FRAMES.sub("", finished.output).strip().splitlines()
    output = "\n".join(line for line in lines[-_OUTPUT_LINES:] if not line.startswith("Extension modules:")).strip()
    detail = f"Its last output:\n{output}" if output else ""
    if finished.timed_out:
        summary = f"the deadline passed {when}, after {timeout:.3g} s. If it is only slow, raise the timeout"
        return CheckFailed(summary, detail, kind="hang")
    return CheckFailed(f"the process {finished.ending} {when}", detail, kind="crash")


def obstacle_from(error: Exception, target: Target) -> Result:
    """Why a target did not load, as a result named after its operator."""
    if isinstance(error, NotRun):
        return session.not_run(target, "", str(error))
    failure = error if isinstance(error, CheckFailed) else failure_from(error, "loading raised", "unavailable")
    return session.failed(target, Settings(), "", failure)


def _serve(described: dict[str, Any], options: dict[str, Any], folder: str) -> Iterator[dict[str, Any]]:
    target, suite = Target(**described), suite_for(described["operator"])
    warnings.filterwarnings("ignore", "No ccache found")
    with contextlib.ExitStack() as stack:
        try:
            loading.bridge_for(target)
            # Importing Paddle replaces the handlers that print Python's stack on a crash.
            faulthandler.disable()
            faulthandler.enable(2)
            subject = stack.enter_context(open_subject(target))
            facts = provenance.describe(subject)
        except Exception as error:
            yield {"usage": str(error)} if type(error) is UsageError else {"result": vars(obstacle_from(error, target))}
            return
        yield {"facts": facts}
        on_case = Path(folder, "current").write_text
        running = stack.enter_context(session.Session(suite, subject, Settings(**options), on_case))
        requests = stack.enter_context(Path(folder, "requests").open())
        while id := json.loads(requests.readline()):
            result = running.run(find(suite, id))
            yield {"result": vars(result), "spoiled": result.status == "failed" and not _device_answers(subject)}


def _device_answers(subject: Subject) -> bool:
    """After a trap every CUDA call in the process fails, and only a new process helps."""
    try:
        subject.bridge.synchronize()
    except Exception:
        return False
    return True


def count_gpus(timeout: float) -> int | Result:
    """How many GPUs Paddle sees, or a result named "host" that says why no real run is possible here."""
    if fakes := sorted({found.name for found in metadata.distributions() if is_fake_distribution(found)}):
        problem = f"a real run refuses fakes, and these are installed: {', '.join(fakes)}. Install the real packages"
        return obstacle_from(CheckFailed(problem, kind="unavailable"), _HOST)
    finished = process.spawn(_count_gpus, timeout=timeout).wait()
    if not finished.messages:
        return obstacle_from(death(finished, timeout, "while looking for a GPU"), _HOST)
    answer = finished.messages[0]
    return answer if isinstance(answer, int) else Result(**answer)


def obstacles(targets: Sequence[Target], timeout: float) -> dict[Target, Result]:
    """Why each target that does not load does not. Providers load apart: two copies of a library may clash."""
    providers = dict.fromkeys(target.provider for target in targets)
    groups = [[target for target in targets if target.provider == provider] for provider in providers]
    found: dict[Target, Result] = {}
    while groups:
        unasked = []
        for position, finished in process.run_all(partial(_start, group, timeout) for group in groups):
            group, answers = groups[position], finished.messages
            found.update({target: Result(**answer) for target, answer in zip(group, answers, strict=False) if answer})
            if len(answers) < len(group):
                culprit, *rest = group[len(answers) :]
                found[culprit] = session.failed(culprit, Settings(), "", death(finished, timeout, "while loading"))
                unasked += [rest] if rest else []
        groups = unasked
    return found


def _start(group: Sequence[Target], timeout: float) -> process.Child:
    start: Any = process.fork if group[0].on_cpu else process.spawn
    child: process.Child = start(_try_loading, [vars(target) for target in group], timeout=timeout)
    return child


def _try_loading(group: list[dict[str, Any]]) -> Iterator[dict[str, Any] | None]:
    for target in (Target(**described) for described in group):
        try:
            with open_subject(target):
                obstacle = None
        except Exception as error:
            obstacle = vars(obstacle_from(error, target))
        yield obstacle


def _count_gpus() -> int | dict[str, Any]:
    try:
        bridge = subject.bridge_for(_HOST)
        subject.first_gpu(bridge, _HOST)
    except (NotRun, CheckFailed) as error:
        return vars(obstacle_from(error, _HOST))
    return len(bridge.gpus())
