"""A whole run: each operator in a child process under one deadline, gathered in a record."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

from opmatrix.checks import provenance, session
from opmatrix.checks import worker as survey
from opmatrix.checks.display import Progress
from opmatrix.checks.model import Check
from opmatrix.checks.target import Settings, Target
from opmatrix.checks.worker import Worker
from opmatrix.report.model import Backend, Record, Result
from opmatrix.text import one_line

# Each crash costs a fresh start, and a few say as much as a hundred.
MOST_CRASHES = 3


def run_operators(
    plan: Mapping[Target, Sequence[Check]],
    settings: Settings,
    timeout: float,
    progress: Progress,
    required: Sequence[str] = (),
) -> Record:
    first = next(iter(plan))
    results: list[Result] = []
    described = {}
    progress.waiting_for("the host")
    if first.backend == "real" and isinstance(unfit := survey.count_gpus(timeout), Result):
        return Record("check", [unfit], provenance.context(first, settings, {}))
    for target, checks in plan.items():
        with Worker(target, settings) as worker:
            for result in _run_operator(worker, checks, timeout, progress):
                results.append(result)
                progress.finished(result)
        if worker.facts:
            described[target.operator] = worker.facts
    results += list(unmet(required, results, first.backend))
    return Record("check", results, provenance.context(first, settings, described))


def _run_operator(worker: Worker, checks: Sequence[Check], timeout: float, progress: Progress) -> Iterator[Result]:
    """One result for each check, or a single one for the operator if it does not load."""
    deadline = time.monotonic() + timeout
    progress.waiting_for(f"{worker.target.operator} to load")
    if obstacle := worker.load(timeout):
        yield obstacle
        return
    progress.loaded(provenance.introduce(worker.target, worker.facts or {}), len(checks))
    crashes, given_up = 0, ""
    for check in checks:
        if given_up:
            yield session.not_run(worker.target, check.id, given_up)
            continue
        progress.waiting_for(f"{worker.target.operator}/{check.id}")
        result = worker.run(check, max(0.0, deadline - time.monotonic()))
        yield result
        crashes += result.data.get("kind") == "crash"
        if crashes == MOST_CRASHES:
            given_up = f"given up after {MOST_CRASHES} crashes"
        elif result.status == "failed" and time.monotonic() >= deadline:
            given_up = f"the operator's deadline of {timeout:g} s had passed"


def unmet(required: Iterable[str], results: Sequence[Result], backend: Backend) -> Iterator[Result]:
    """A failure for each required operator of which no check ran."""
    for operator in dict.fromkeys(required):
        own = [result for result in results if result.data.get("operator") == operator]
        if all(result.status == "not run" for result in own):
            reasons = "; ".join(dict.fromkeys(result.summary for result in own))
            summary = one_line(f"{operator} is required, and none of its checks ran{reasons and ': '}{reasons}")
            yield Result(f"required/{operator}", "failed", backend, summary, data={"kind": "unavailable"})
