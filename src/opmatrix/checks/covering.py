"""Runs the rows of a contract, names the classes that a failure needs, and accounts for every pair."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opmatrix.checks import generation
from opmatrix.checks.contracts import Contract, Row
from opmatrix.checks.model import Check
from opmatrix.checks.planning import plan
from opmatrix.checks.trial import Report, Trial


def cover(
    check: Check, contract: Contract, total: Trial, run: Callable[[Check], Report]
) -> tuple[Check, Report] | None:
    """Gather the rows' margins and their coverage in `total`. Give the simplest failing case, with its report."""
    if total.settings.profile == "full":
        contract = contract.with_rules(rule for rule in contract.rules if rule.kind != "cost")
    runs = _Runs(check, contract, run)
    waiting = plan(contract, total.rng)
    while waiting and len(runs.reports) < (total.settings.examples or np.inf):
        row, seed = waiting.pop(0), int(total.rng.integers(2**32))
        case, report = runs.of(row, seed)
        if "failure" in report:
            if generation.may_shrink(total, report["failure"]["kind"]):
                needed = runs.needed(row, seed)
                case, report = runs.of({**contract.simplest, **needed}, seed)
                total.note(classes=spelled(needed.items()) or "the simplest")
            return case, report
        # One option that the subject lacks must not take the row's other pairs with it.
        if "not_run" in report and (needed := runs.needed(row, seed)):
            contract = contract.declining(needed, report["not_run"])
            waiting = list(filter(contract.completed, waiting))
            waiting += plan(contract, total.rng, [*runs.passed, *waiting])
        if runs.failure:
            return runs.failure
    reports = list(runs.reports.values())
    generation.gather(total, [report for report in reports if "not_run" not in report] or reports[:1])
    declined = [report["not_run"] for report in reports if "not_run" in report]
    total.coverage = _account(contract, runs.passed, declined[0] if declined else "the run was cut short")
    if any(gap["kind"] == "declined" for gap in total.coverage["gaps"]):
        total.leave_out("some pairs", "`opmatrix coverage` says which and why, from the record that --json writes")
    return None


def spelled(classes: Any) -> str:
    return " ".join(f"{name}={each}" for name, each in classes)


class _Runs:
    """No case runs twice."""

    def __init__(self, check: Check, contract: Contract, run: Callable[[Check], Report]) -> None:
        self._check, self._contract, self._run = check, contract, run
        self.reports: dict[str, Report] = {}
        self.passed: list[Row] = []
        self.failure: tuple[Check, Report] | None = None

    def of(self, row: Row, seed: int) -> tuple[Check, Report]:
        fields = generation.spell(self._contract.build(row, np.random.default_rng(seed)))
        case = generation.pinned(self._check, fields)
        report = self.reports[fields] = self.reports.get(fields) or self._run(case)
        if "failure" in report:
            self.failure = self.failure or (case, report)
        elif "not_run" not in report:
            self.passed.append(row)
        return case, report

    def needed(self, row: Row, seed: int) -> Row:
        """The classes that cannot be made the simplest without changing how the row ends."""
        contract, ending = self._contract, _ending(self.of(row, seed)[1])
        # Twice, since a rule may hold one class in place until another is gone.
        for name, simplest in [*contract.simplest.items()] * 2:
            simpler = {**row, name: simplest}
            if contract.completed(simpler) and _ending(self.of(simpler, seed)[1]) == ending:
                row = simpler
        return {name: row[name] for name, simplest in contract.simplest.items() if row[name] != simplest}


def _ending(report: Report) -> tuple[str | None, str | None]:
    return report["failure"]["kind"] if "failure" in report else None, report.get("not_run")


def _account(contract: Contract, passed: Sequence[Row], otherwise: str) -> dict[str, Any]:
    """As JSON values. Each legal pair that no row held is put down to the first rule that shuts it out.

    A class that no row held stands for all its pairs.
    """
    illegal = [rule for rule in contract.rules if rule.kind == "illegal"]
    narrowing = [rule for rule in contract.rules if rule.kind != "illegal"]
    stages = [contract.with_rules([*illegal, *narrowing[:count]]) for count in range(len(narrowing) + 1)]
    covered = {pair for row in passed for pair in contract.pairs_of(row)}
    tried = {each for pair in covered for each in pair}
    gaps: dict[tuple[str, str], list[str]] = defaultdict(list)
    for pair in contract.pairs():
        if pair not in covered and stages[0].completed(dict(pair)):
            shut = (rule for rule, stage in zip(narrowing, stages[1:], strict=True) if not stage.completed(dict(pair)))
            gaps[next(((rule.kind, rule.why) for rule in shut), ("declined", otherwise))].append(
                spelled([each for each in pair if each not in tried][:1] or pair)
            )
    return {
        "function": contract.function,
        "classes": {name: list(classes) for name, classes in contract.classes.items()},
        "covered": len(covered),
        "legal": len(covered) + sum(map(len, gaps.values())),
        "gaps": [
            {"kind": kind, "why": why, "count": len(each), "what": list(dict.fromkeys(each))}
            for (kind, why), each in gaps.items()
        ],
        "rules": list(dict.fromkeys(rule.why for rule in illegal)),
        "outside": dict(contract.outside),
    }
