"""Several drivers side by side, within one deadline. A check that compiles a kernel keeps only one core busy."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any

from opmatrix.checks import session
from opmatrix.checks.driver import Driver
from opmatrix.checks.failures import CheckFailed
from opmatrix.checks.model import Check
from opmatrix.checks.suites import find, suite_for
from opmatrix.checks.target import Target
from opmatrix.child import process
from opmatrix.report.model import Result

Job = tuple[Target, Check]


def run(driver: Driver, jobs: list[Job], lanes: int, end: float) -> Iterator[Result]:
    """Results as they come, until the monotonic time `end`. `driver` runs nothing: it gathers what its record needs."""
    waiting = list(jobs)
    busy: dict[process.Child, Job] = {}
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(process.fork(_serve, driver, timeout=math.inf)) for _ in jobs[:lanes]]
        while (busy or (waiting and idle)) and time.monotonic() < end:
            while waiting and idle:
                target, check = busy[lane := idle.pop()] = waiting.pop(0)
                lane.send((target, check.id))
            time.sleep(process.POLL_SECONDS)
            for lane, (target, check) in list(busy.items()):
                if finished := lane.poll():
                    del busy[lane]
                    death = CheckFailed(f"its driver {finished.ending}", finished.output, kind="crash")
                    yield session.failed(target, driver.plan.settings, check.id, death, check)
                elif lane.messages:
                    del busy[lane]
                    idle.append(lane)
                    result, subjects = lane.messages.pop()
                    driver.subjects.update(subjects)
                    yield result
    for target, check in (*busy.values(), *waiting):
        driver.incomplete = "the time ran out. Give more with --timeout, or more processes with --jobs"
        yield session.not_run(target, check.id, driver.incomplete)


def _serve(driver: Driver) -> Iterator[tuple[Result, dict[str, Any]]]:
    with driver:
        for target, id in process.requests():
            yield driver.run(target, find(suite_for(target.operator), id)), driver.subjects
