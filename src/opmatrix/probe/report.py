"""A review for people: each cause once, the worst first, and then who won where."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from opmatrix.matrix.probe.display import Grid, grid, grouped
from opmatrix.matrix.probe.rules import KINDS
from opmatrix.probe.baseline import place
from opmatrix.probe.review import Case, Review
from opmatrix.report import markdown
from opmatrix.report.redaction import redact, safe
from opmatrix.report.tables import print_table
from opmatrix.report.terminal import STYLES
from opmatrix.report.text import counted, one_line, plain

_SCENARIOS_NAMED = 3
_OUTPUT_SHOWN = 2000
_TARGET_HEADINGS = ("target", "operators", "verdict")


@dataclass(frozen=True)
class Cause:
    """The cases that one change would mend."""

    cases: list[Case]

    @property
    def first(self) -> Case:
        return self.cases[0]

    @property
    def is_open(self) -> bool:
        return self.first.is_open

    def lines(self) -> list[str]:
        finding, row = self.first.finding, self.first.row
        if self.first.accepted:
            return [f"{finding.file}:{finding.line}: {finding.kind}: accepted: {self.first.accepted.reason}"]
        if self.first.known:
            return [f"{finding.file}:{finding.line}: {finding.kind}: in the baseline"]
        heading, *facts = self.first.lines()
        names = list(dict.fromkeys(case.row.scenario.id for case in self.cases if case.row))
        more = f" and {len(names) - _SCENARIOS_NAMED} more" if len(names) > _SCENARIOS_NAMED else ""
        scenarios = [f"in:     {', '.join(names[:_SCENARIOS_NAMED])}{more}"] if names else []
        output = plain(row.outcome.output, _OUTPUT_SHOWN).splitlines() if row else []
        return [heading, *(f"  {line}" for line in (*scenarios, *facts)), *(f"  | {line}" for line in output)]


class Report:
    def __init__(self, review: Review) -> None:
        self._review = review
        # A target that crashed has missed its operator too, and one change mends both.
        crashes = {(case.label, case.scenario, case.counts) for case in review.cases if case.finding.kind == "escaped"}
        cases = [
            case
            for case in review.cases
            if case.finding.kind != "missed" or (case.label, case.scenario, case.counts) not in crashes
        ]
        groups = grouped(cases, lambda case: (place(case.finding), case.finding.fix, case.accepted, case.known))
        self._causes = sorted((Cause(sorted(alike, key=_plainest)) for alike in groups.values()), key=_rank)

    def print(self, out: Console) -> None:
        for cause in self._causes:
            heading, *rest = (line if line.startswith("  ") else one_line(line, 1000) for line in cause.lines())
            out.print(heading, style=STYLES["failed" if cause.first.counts else "not run"])
            for line in rest:
                out.print(plain(line))
            if cause.is_open or cause is self._causes[-1]:
                out.print()
        for note in self._notes():
            out.print(f"{one_line(note, 2000)}\n")
        if len(self._review.targets) > 1:
            print_table(_TARGET_HEADINGS, self._verdicts(), out)
            out.print()
        for labels, shown in self._grids():
            out.print(one_line(f"{shown.title} in {labels}", 2000), style="bold")
            print_table(shown.headings, shown.rows, out)
            out.print("".join(f"{one_line(line)}\n" for line in shown.legend))
        if os.environ.get("GITHUB_ACTIONS") == "true":
            for annotation in self._annotations():
                out.print(annotation)
        out.print(self.verdict, style=STYLES["passed" if self._review.record.ok else "failed"])

    def markdown(self) -> str:
        lines = ["# `opmatrix probe`", "", f"**{self.verdict}**", ""]
        blocks = ["\n".join(cause.lines()) for cause in self._causes if cause.is_open]
        settled = "\n".join(cause.lines()[0] for cause in self._causes if not cause.is_open)
        lines += markdown.within_budget(
            markdown.fenced(safe(text)) for text in (*blocks, settled, *self._notes()) if text
        )
        if len(self._review.targets) > 1:
            lines += markdown.table(_TARGET_HEADINGS, self._verdicts())
        for labels, shown in self._grids():
            lines += [f"{shown.title} in {markdown.code(labels)}", "", *markdown.table(shown.headings, shown.rows)]
            lines += [markdown.fenced(safe("\n".join(shown.legend)))] if shown.legend else []
        return "\n".join(lines)

    @property
    def verdict(self) -> str:
        review = self._review
        parts = [_tally(self._causes) or "0 findings"]
        if settled := sum(not cause.is_open for cause in self._causes):
            parts.append(f"({settled} more accepted or in the baseline)")
        scenarios = counted(
            len({row.scenario for probed in review.targets.values() for row in probed.rows}), "scenario"
        )
        targets = f" of {len(review.targets)} targets" if len(review.targets) > 1 else ""
        stale = f", {len(review.stale)} unused in accept" if review.stale else ""
        word = "PASSED" if review.record.ok else "FAILED" if review.record.count("failed") else "INCOMPLETE"
        return f"{word}: {' '.join(parts)}{stale} in {scenarios}{targets}, on fakes"

    def _notes(self) -> Iterator[str]:
        for entry in self._review.stale:
            yield f"The accept entry with {entry} no longer matches a finding. Remove it from pyproject.toml."
        if stood_in := self._review.stood_in:
            yield f"Not installed, and stood in for: {', '.join(stood_in)}"

    def _verdicts(self) -> Iterator[Sequence[str]]:
        for label, probed in self._review.targets.items():
            own = [cause for cause in self._causes if any(case.label == label for case in cause.cases)]
            verdict = _tally(own) or ("not run" if probed.gap else "passed")
            yield label, ", ".join(probed.operators), "not run" if not probed.rows else verdict

    def _grids(self) -> Iterator[tuple[str, Grid]]:
        """Targets that behave alike share one."""
        grids = {label: shown for label, probed in self._review.targets.items() if (shown := grid(probed))}
        for shown, labels in grouped(grids, grids.__getitem__).items():
            yield ", ".join(labels), shown

    def _annotations(self) -> Iterator[str]:
        """GitHub's workflow commands, which put a finding on its line in a pull request."""
        for cause in filter(lambda cause: cause.is_open, self._causes):
            finding = cause.first.finding
            file = os.path.relpath(
                Path(finding.file).resolve(), Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
            )
            text = safe("\n".join([finding.message, *(line.strip() for line in cause.lines()[1:])]), 4000)
            fields = f"file={_escaped(plain(redact(file)), ':,')},line={finding.line},title=opmatrix {finding.kind}"
            yield f"::{'error' if cause.first.counts else 'warning'} {fields}::{_escaped(text)}"


def _is_exotic(case: Case) -> bool:
    return bool(case.row and case.row.scenario.fault)


def _plainest(case: Case) -> tuple[bool, ...]:
    """The case to show: in a healthy cell, and with the module that holds the line as its target."""
    return not case.counts, _is_exotic(case), not case.probed.target.spec.startswith(case.finding.file)


def _rank(cause: Cause) -> tuple[object, ...]:
    finding = cause.first.finding
    crashes = any(case.row and case.row.outcome.raised and not _is_exotic(case) for case in cause.cases)
    is_own_error = finding.kind == "escaped" and not finding.cause
    return (
        not cause.is_open,
        KINDS.index(finding.kind),
        not is_own_error,
        not crashes,
        _is_exotic(cause.first),
        finding.file,
        finding.line,
    )


def _tally(causes: Sequence[Cause]) -> str:
    levels = [cause.first.level for cause in causes if cause.is_open]
    words = {"error": "finding", "warning": "warning", "not run": "untested part"}
    return ", ".join(counted(levels.count(level), word) for level, word in words.items() if level in levels)


def _escaped(text: str, also: str = "") -> str:
    return text.translate({ord(mark): f"%{ord(mark):02X}" for mark in f"%\r\n{also}"})
