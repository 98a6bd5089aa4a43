"""Runs checks on one subject, in this process, and turns whatever happens into a Result."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from opmatrix.checks import covering, generation, timing
from opmatrix.checks.failures import CheckFailed, NotRun, failure_from
from opmatrix.checks.model import Check, Suite
from opmatrix.checks.subject import Subject
from opmatrix.checks.target import Settings, Target, replay_line
from opmatrix.checks.trial import Report, Trial
from opmatrix.report.model import Result, Status
from opmatrix.text import duration, one_line, percent, plain

__all__ = ["Session", "failed", "not_run"]

# Leaves room for the case and the replay line in a detail that every format shows whole.
_EXPLANATION_LIMIT = 8_000


class Session(contextlib.ExitStack):
    """with Session(suite, subject) as session: results = [session.run(check) for check in suite.checks]

    `on_case` hears each case's id before it runs, so that a crash can be laid at the right door.
    """

    def __init__(
        self,
        suite: Suite,
        subject: Subject,
        settings: Settings | None = None,
        on_case: Callable[[str], object] = lambda case: None,
    ) -> None:
        super().__init__()
        self.suite = suite
        self.subject = subject
        self.settings = settings or Settings()
        self._on_case = on_case
        self._shared: Any = None
        self._start_report: Report | None = None

    def run(self, check: Check) -> Result:
        trial = Trial(self.subject, self.settings, check.id)
        culprit = check
        try:
            if check.fakes_only and self.subject.backend != "fake":
                raise NotRun(f"runs on fakes only: {check.fakes_only}")
            trial.absorb(self._start())
            if check.generator is None:
                trial.absorb(self._run_case(check))
            elif found := self._explore(check, trial):
                culprit, report = found
                trial.absorb(report)
            if not trial.comparisons:
                if trial.left_out:
                    raise NotRun("; ".join(sorted(set(trial.left_out.values()))))
                raise CheckFailed("the check compared nothing", kind="error")
        except NotRun as reason:
            return not_run(self.subject.target, check.id, str(reason))
        except Exception as error:
            failure = error if isinstance(error, CheckFailed) else failure_from(error, "the check raised", "error")
            subject = self.subject
            result = failed(subject.target, self.settings, check.id, failure, culprit, trial.notes, subject.capability)
            return replace(result, data={**result.data, **_beside_the_model(trial)})
        return _passed(trial)

    def _explore(self, check: Check, trial: Trial) -> tuple[Check, Report] | None:
        if check.generator and check.generator.contract:
            return covering.cover(check, check.generator.contract(self.subject), trial, self._run_case)
        return generation.explore(check, trial, self._run_case)

    def _start(self) -> Report:
        def start(trial: Trial) -> None:
            self._shared = self.enter_context(self.suite.start(self.subject, self.settings))

        if self._start_report is None:
            self._start_report = Trial(self.subject, self.settings, "start").report(start)
        return self._start_report

    def _run_case(self, check: Check) -> Report:
        self._on_case(check.id)
        trial = Trial(self.subject, self.settings, check.id, self._shared)
        report = trial.report(lambda trial: check.body(trial, check.case))
        # Its output may have elements, such as zeros, and still need no kernel.
        if getattr(check.case, "is_empty", False):
            report["judged"] = 0
        return report


def not_run(target: Target, id: str, reason: str) -> Result:
    return _result(target, id, "not run", one_line(reason))


def failed(
    target: Target,
    settings: Settings,
    id: str,
    failure: CheckFailed,
    culprit: Check | None = None,
    notes: dict[str, list[str]] | None = None,
    capability: tuple[int, int] | None = None,
) -> Result:
    """`culprit` is the case that failed: the check itself, or one of the cases that it generated."""
    lines = [one_line(failure.summary)]
    data = {"kind": failure.kind, **failure.data}
    defect = culprit.defect if culprit else None
    if defect and defect.explains(failure, target, capability):
        data["defect"] = {"what": defect.what, "link": defect.link}
        lines.insert(0, f"known upstream defect: {defect.what} ({defect.link})")
    elif defect:
        lines.append(f"This case looks for an upstream defect: {defect.what} ({defect.link})")
    if culprit is not None and culprit.case is not None:
        lines.append(f"Case: {one_line(repr(culprit.case), 1000)}")
    if notes:
        data["notes"] = notes
        lines.append(f"Ran with: {', '.join(_noted(notes))}")
    if failure.detail:
        lines.append(plain(failure.detail, _EXPLANATION_LIMIT))
    if culprit is not None:
        data["replay"] = replay_line(target, settings, culprit.id)
        lines.append(f"Replay: {data['replay']}")
    result = _result(target, id, "failed", lines[0], "\n".join(lines), **data)
    return replace(result, role="expected") if "defect" in data and not settings.strict else result


def _passed(trial: Trial) -> Result:
    data = _beside_the_model(trial)
    words = ["exact"]
    if trial.margins:
        tightest = max(trial.margins, key=trial.margins.__getitem__)
        data.update(margin=trial.margins[tightest], margins=trial.margins)
        words = [f"margin {trial.margins[tightest]:.3f} ({tightest})"]
    if "model" in data:
        words.append(f"{percent(data['model']['share'])} equal to the hardware model")
    if trial.coverage:
        data["coverage"] = trial.coverage
        words.append(f"{trial.coverage['covered']:,} of {trial.coverage['legal']:,} pairs")
    if trial.times:
        card = trial.bridge.card()
        data["times"] = {
            label: {**total, "card": card} for label, total in timing.totals(trial.times, trial.settings.seed).items()
        }
        of_a_fake = " on the fake" * (trial.subject.backend == "fake")
        words += [
            f"{label} {duration(each['median'], each['spread'])}{of_a_fake}" for label, each in data["times"].items()
        ]
    if not trial.judged:
        data["empty"] = True
    if trial.notes:
        data["notes"] = trial.notes
    if trial.left_out:
        data["not_run"] = trial.left_out
    words += [*_noted(trial.notes), *(f"not run: {part} ({reason})" for part, reason in trial.left_out.items())]
    return _result(trial.subject.target, trial.case, "passed", one_line(", ".join(words)), **data)


def _beside_the_model(trial: Trial) -> dict[str, Any]:
    equal, compared = trial.model
    return {"model": {"equal": equal, "compared": compared, "share": equal / compared}} if compared else {}


def _noted(notes: dict[str, list[str]]) -> list[str]:
    return [f"{key} {' and '.join(values)}" for key, values in notes.items()]


def _result(target: Target, id: str, status: Status, summary: str, detail: str = "", /, **data: Any) -> Result:
    """Without an `id`, it stands for all of the operator's checks."""
    data = {"operator": target.operator, "provider": target.provider, **data}
    result = Result(target.operator, status, target.backend, summary, detail, data, operator=target.operator)
    return replace(result, name=f"{target.operator}/{id}", check=id) if id else replace(result, role="obstacle")
