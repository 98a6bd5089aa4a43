"""A pytest plugin that counts what ran. pytest's own status is 0 after skipped tests, and after pytest.exit(0)."""

from __future__ import annotations

from collections import Counter

import pytest


class Tally:
    def __init__(self) -> None:
        self.outcomes: Counter[str] = Counter()
        self._finished: set[str] = set()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.outcomes[report.outcome] += 1
            self._finished.add(report.nodeid)

    def unfinished(self, session: pytest.Session) -> int:
        # Under xdist only the workers have the items.
        collected = len({item.nodeid for item in session.items}) or session.testscollected
        return max(0, collected - len(self._finished))
