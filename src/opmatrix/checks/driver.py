"""The one driver behind `opmatrix check` and `pytest -m gpu`: deadlines, crashes, names and the record."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opmatrix.checks import provenance, session
from opmatrix.checks.display import Progress
from opmatrix.checks.model import Check
from opmatrix.checks.target import Settings, Target
from opmatrix.checks.worker import OutOfTime, Worker, count_gpus, obstacles
from opmatrix.report.model import Record, Result
from opmatrix.text import one_line

# Each crash or hang costs a fresh start, and a few say as much as a hundred.
MOST_CRASHES = 3
_PLURALS = {"crash": "crashes", "hang": "hangs"}
_ONLY_EMPTY = "only empty cases ran, and even a kernel that does nothing passes those"


@dataclass(frozen=True)
class Plan:
    """The targets differ in their operator and provider only. With `by_provider`, the results' names hold both.

    `check_timeout` is for each case, and `target_timeout` for all the checks of a target together.
    """

    command: str
    checks: Mapping[Target, Sequence[Check]]
    settings: Settings
    required: Sequence[str] = ()
    check_timeout: float = math.inf
    target_timeout: float = math.inf
    by_provider: bool = False

    @property
    def first(self) -> Target:
        return next(iter(self.checks))

    @property
    def timeout(self) -> float:
        return min(self.check_timeout, self.target_timeout)

    def name(self, target: Target, check: str | None = None) -> str:
        subject = f"{target.operator}[{target.provider}]" if self.by_provider else target.operator
        return f"{subject}/{check}" if check else subject


def _is_empty(result: Result) -> bool:
    return bool(result.data.get("empty"))


class Driver:
    """One child at a time, so that a provider's memory and ranks are gone before the next one loads."""

    def __init__(self, plan: Plan, env: Mapping[str, str] | None = None) -> None:
        self.plan = plan
        # What `provenance.describe` said of each target that loaded, by its name.
        self.subjects: dict[str, dict[str, Any]] = {}
        self.env = env
        # Why checks are missing from the record, if the time ran out.
        self.incomplete = ""
        self._target: Target | None = None
        self._worker: Worker | None = None
        self._deadline = math.inf
        self._deaths: list[str] = []

    def __enter__(self) -> Driver:
        return self

    def __exit__(self, error: type[BaseException] | None, *rest: object) -> None:
        self.close(at_once=error is not None)

    def count_gpus(self) -> int | Result:
        """Or the reason why this host allows no run at all. Only a real run counts them."""
        return count_gpus(self.plan.timeout) if self.plan.first.backend == "real" else 0

    def obstacles(self) -> dict[Target, Result]:
        """For a front that must know, before it starts, which targets do not load."""
        found = obstacles(list(self.plan.checks), self.plan.timeout)
        return {target: self._named(result, target) for target, result in found.items()}

    def run(self, target: Target, check: Check) -> Result:
        worker = self._worker_for(target)
        if len(self._deaths) >= MOST_CRASHES:
            deaths = " and ".join(_PLURALS[kind] for kind in sorted(set(self._deaths)))
            result = session.not_run(worker.target, check.id, f"given up after {MOST_CRASHES} {deaths}")
        else:
            try:
                result = self._run_in_time(worker, check)
            except OutOfTime as where:
                self.incomplete = f"the operator's deadline of {self.plan.target_timeout:g} s had passed"
                result = session.not_run(worker.target, check.id, f"{self.incomplete}{where}")
        if worker.facts:
            self.subjects[self.plan.name(target)] = worker.facts
        return self._named(result, target)

    def run_all(self, progress: Progress, save: Callable[[Record], object] = lambda record: None) -> Record:
        """`save` gets the record at the start, and again after each result."""
        results: list[Result] = []
        save(self.record(results))
        progress.waiting_for("the host")
        if isinstance(unfit := self.count_gpus(), Result):
            return self.record([unfit])
        for target in self.plan.checks:
            for result in self._run_target(target, progress):
                results.append(result)
                save(self.record(results))
                progress.finished(result)
        return self.conclude(results)

    def conclude(self, results: Sequence[Result]) -> Record:
        """The record of a whole run. A kernel that does nothing passes the empty cases, so alone they do not count."""
        tested = {
            (each.operator, each.provider)
            for each in results
            if each.outcome in ("passed", "failed") and not _is_empty(each)
        }
        settled = [
            replace(each, status="not run", summary=_ONLY_EMPTY)
            if _is_empty(each) and (each.operator, each.provider) not in tested
            else each
            for each in results
        ]
        return self.record([*settled, *self.unmet(settled)])

    def unmet(self, results: Sequence[Result]) -> Iterator[Result]:
        """A failure for each required operator of which no check ran."""
        for operator in dict.fromkeys(self.plan.required):
            own = [result for result in results if result.operator == operator]
            if all(result.status == "not run" for result in own):
                reasons = "; ".join(dict.fromkeys(result.summary for result in own))
                summary = one_line(f"{operator} is required, and none of its checks ran{reasons and ': '}{reasons}")
                name, backend, data = f"required/{operator}", self.plan.first.backend, {"kind": "unavailable"}
                yield Result(name, "failed", backend, summary, data=data, operator=operator, role="finding")

    def record(self, results: list[Result]) -> Record:
        context = provenance.context(self.plan.first, self.plan.settings, self.subjects)
        if impls := [target.impl for target in self.plan.checks if target.impl]:
            context["impl"] = ", ".join(impls)
        if self.incomplete:
            context["incomplete"] = self.incomplete
        return Record(self.plan.command, results, context)

    def close(self, *, at_once: bool = False) -> None:
        if self._worker:
            self._worker.close(at_once=at_once)

    def _run_in_time(self, worker: Worker, check: Check) -> Result:
        if time.monotonic() >= self._deadline:
            raise OutOfTime
        result = worker.run(check, self.plan.timeout, self._deadline)
        if check.defect and result.status != "not run":
            # Even where it passed, a stray write may have damaged what later checks use.
            worker.close()
        elif result.data.get("kind") in _PLURALS:
            self._deaths.append(result.data["kind"])
        return result

    def _run_target(self, target: Target, progress: Progress) -> Iterator[Result]:
        """One result for each check, or a single one for the target if it does not load."""
        progress.waiting_for(f"{self.plan.name(target)} to load")
        worker = self._worker_for(target)
        if obstacle := worker.load(self.plan.timeout):
            yield self._named(obstacle, target)
            return
        progress.loaded(provenance.introduce(worker.target, worker.facts or {}), len(self.plan.checks[target]))
        for check in self.plan.checks[target]:
            progress.waiting_for(self.plan.name(target, check.id))
            yield self.run(target, check)

    def _worker_for(self, target: Target) -> Worker:
        if self._worker is None or self._target != target:
            self.close()
            self._target, self._worker = target, Worker(target, self.plan.settings, self.env)
            self._deadline, self._deaths = time.monotonic() + self.plan.target_timeout, []
        return self._worker

    def _named(self, result: Result, target: Target) -> Result:
        provider = target.provider if self.plan.by_provider else None
        return replace(result, name=self.plan.name(target, result.check), provider=provider)
