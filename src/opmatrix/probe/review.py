"""Decide which findings count, given the accept entries, the baseline and --strict, and make the record."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from opmatrix import __version__
from opmatrix.errors import UsageError
from opmatrix.loader.catalog import RELEASES, SM90_AND_SM100
from opmatrix.matrix.cells import HOSTS
from opmatrix.matrix.scenarios import Scenario
from opmatrix.probe.config import Acceptance, Config
from opmatrix.probe.project import Plan
from opmatrix.probe.rules import ERRORS, GAPS, WARNINGS, Finding
from opmatrix.probe.runner import Probed, Row
from opmatrix.report.files import read_json
from opmatrix.report.model import Record, Result, Status
from opmatrix.source import Place, fingerprints, function_at

# These depend on the scenario, so in one more they are new. The others are faults of the line itself.
_PER_SCENARIO = ("died", "escaped", "missed", "wrong-card", "two-providers")


def place(finding: Finding) -> Place:
    return finding.kind, finding.file, finding.line


class Baseline:
    def __init__(self, path: Path) -> None:
        record = read_json(path)
        if record.command != "probe":
            raise UsageError(f"{path} is a record of `{record.command}`. Write one with `opmatrix probe --json FILE`.")
        # From each fingerprint to the scenarios that had it. A record from before fingerprints has places instead.
        self._had: dict[str | Place, set[str]] = {}
        self._ran: set[str] = set()
        try:
            for result in record.results:
                self._note(result.data)
        except (AttributeError, KeyError, TypeError):
            raise UsageError(
                f"{path} has damaged findings. Write it again with `opmatrix probe --json FILE`."
            ) from None

    def _note(self, data: dict[str, Any]) -> None:
        scenario = Scenario(data["cell"], data["host"], data["fault"]).id if "cell" in data else ""
        self._ran.add(scenario)
        for finding in (*data.get("findings", ()), *data.get("gaps", ())):
            key = finding.get("fingerprint") or (finding["kind"], finding["file"], int(finding["line"]))
            self._had.setdefault(key, set()).add(scenario)

    def follow(self, named: dict[Place, str]) -> None:
        """Match findings without a fingerprint: by their line, and then in their order in the file."""
        old = sorted(key for key in self._had if isinstance(key, tuple))
        free = [now for now in named if now not in old]
        for was in old:
            now = was if was in named else next((now for now in free if now[:2] == was[:2]), None)
            if now:
                free = [other for other in free if other != now]
                self._had[named[now]] = self._had[was]

    def has(self, kind: str, fingerprint: str, scenario: Scenario | None) -> bool:
        had = self._had.get(fingerprint)
        if had is None or kind not in _PER_SCENARIO or scenario is None:
            return had is not None
        return scenario.id in had or scenario.id not in self._ran


@dataclass(frozen=True)
class Case:
    """One finding of one target, in one scenario or in none."""

    label: str
    probed: Probed
    row: Row | None
    finding: Finding
    strict: bool
    accepted: Acceptance | None
    fingerprint: str = ""
    known: bool = False

    @property
    def scenario(self) -> Scenario | None:
        return self.row.scenario if self.row else None

    @property
    def level(self) -> str:
        return "error" if self.finding.kind in ERRORS else "warning" if self.finding.kind in WARNINGS else "not run"

    @property
    def is_open(self) -> bool:
        return not (self.accepted or self.known)

    @property
    def counts(self) -> bool:
        """Whether it keeps the run from passing."""
        is_mild = self.finding.kind in (*WARNINGS, "not-reached")
        return self.is_open and (self.strict or not is_mild)

    @property
    def replay(self) -> str | None:
        return self.probed.target.replay(self.row.scenario, self.finding.operator) if self.row else None

    def lines(self) -> list[str]:
        finding = self.finding
        kind = finding.kind if self.level == "error" else f"{self.level}: {finding.kind}"
        facts = (("cause:", finding.cause), ("fix:", finding.fix), ("replay:", self.replay))
        heading = f"{finding.file}:{finding.line}: {kind}: {finding.message}"
        return [heading, *(f"{name:<7} {text}" for name, text in facts if text)]


class Review:
    def __init__(
        self,
        done: Sequence[tuple[Plan, Probed]],
        config: Config,
        must_match: Sequence[Acceptance],
        baseline: Baseline | None,
    ) -> None:
        """`must_match` are the accept entries that this run could have used."""
        self.targets: dict[str, Probed] = {}
        self.cases: list[Case] = []
        times = Counter[str]()
        for plan, probed in done:
            spec = plan.target.spec
            times[spec] += 1
            label = spec if times[spec] == 1 else f"{spec} #{times[spec]}"
            self.targets[label] = probed
            found: list[tuple[Row | None, Finding]] = [(row, each) for row in probed.rows for each in row.findings]
            for row, finding in [*found, *([(None, probed.gap)] if probed.gap else [])]:
                entries = (
                    entry
                    for entry in (*plan.accept, *config.accept)
                    if entry.covers(finding, row.scenario if row else None)
                )
                self.cases.append(Case(label, probed, row, finding, plan.strict, next(entries, None)))
        self.cases += list(_too_broadly_accepted(self.cases))
        self.stale = [entry for entry in dict.fromkeys(must_match) if not any(self._meets(entry))]
        self._compare(config.folder, baseline)
        self.record = self._record()

    def _meets(self, entry: Acceptance) -> Iterator[bool]:
        return (entry.covers(case.finding, case.scenario) for case in self.cases)

    def _compare(self, project: Path, baseline: Baseline | None) -> None:
        named = fingerprints((place(case.finding) for case in self.cases), project)
        if baseline:
            baseline.follow(named)
        for index, case in enumerate(self.cases):
            name = named[place(case.finding)]
            known = bool(baseline and baseline.has(case.finding.kind, name, case.scenario))
            self.cases[index] = replace(case, fingerprint=name, known=known)

    def _record(self) -> Record:
        results = []
        for label, probed in self.targets.items():
            own = [case for case in self.cases if case.label == label]
            for row in probed.rows:
                winners = {operator: row.outcome.winner(operator) for operator in probed.operators}
                at = row.scenario
                data: dict[str, Any] = {"cell": at.cell, "host": at.host, "fault": at.fault, "releases": at.releases}
                data |= {"winners": winners, "raised": row.outcome.raised}
                cases = [case for case in own if case.row is row]
                results.append(
                    _result(f"{label} {row.scenario.id}", probed, row.summary, cases, data, row.outcome.output)
                )
            if probed.gap:
                cases = [case for case in own if case.row is None]
                results.append(_result(f"{label} operator", probed, probed.gap.message, cases, {}, ""))
        for entry in self.stale:
            summary = f"The accept entry with {entry} no longer matches a finding."
            results.append(Result(f"accept {entry}", "failed", "fake", summary, "Remove it from pyproject.toml."))
        context: dict[str, Any] = {"opmatrix": __version__, "targets": list(self.targets), "stood_in": self.stood_in}
        context["releases"] = self.releases()
        context["incomplete"] = any(case.counts for case in self.cases if case.level == "not run")
        return Record("probe", list({result.name: result for result in results}.values()), context)

    def releases(self) -> dict[str, str]:
        """Whether the code works on each release, judged where that alone is installed and its kernels exist."""
        verdicts = {}
        for name in RELEASES:
            own = [_works(probed, name) for probed in self.targets.values() if probed.rows]
            verdicts[name] = "fails" if False in own else "works" if own and all(own) else "not tested"
        return verdicts

    @property
    def stood_in(self) -> list[str]:
        return sorted({name for probed in self.targets.values() for name in probed.stood_in})


def _works(probed: Probed, release: str) -> bool | None:
    """An accepted finding is still there, so it counts. None if the release was not tested."""
    rows = [
        row
        for row in probed.rows
        if row.scenario.releases == [release]
        and (row.scenario.fault is None or row.scenario.departure.release)
        and HOSTS[row.scenario.host].major in SM90_AND_SM100
    ]
    if any(finding.kind in _PER_SCENARIO for row in rows for finding in row.findings):
        return False
    is_untested = probed.gap and not probed.got_an_operator
    if not rows or is_untested or any(row.outcome.limit for row in rows):
        return None
    return not all(row.outcome.raised for row in rows)


def _too_broadly_accepted(cases: Sequence[Case]) -> Iterator[Case]:
    """An entry that was written for one line also hides the next bug of its kind."""
    for entry in dict.fromkeys(case.accepted for case in cases):
        if entry and not (entry.file or entry.function or entry.line):
            covered = {place(case.finding): case for case in cases if case.accepted == entry and case.row}
            if len(covered) > 1:
                places = ", ".join(f"{file}:{line}" for _, file, line in sorted(covered))
                last = covered[max(covered)]
                message = f"The accept entry with {entry} covers {len(covered)} places: {places}."
                fix = "Give the entry a file, and a line or a function."
                finding = Finding("broad-accept", last.finding.file, last.finding.line, message, fix)
                yield replace(last, finding=finding, accepted=None)


def _result(name: str, probed: Probed, summary: str, cases: list[Case], data: dict[str, Any], output: str) -> Result:
    gaps = [case for case in cases if case.finding.kind in GAPS]
    findings = [case for case in cases if case.finding.kind not in GAPS]
    status: Status = "failed" if any(case.counts for case in findings) else "not run" if gaps else "passed"
    detail = [line for case in cases if case.is_open for line in case.lines()]
    data = {
        "target": probed.target.spec,
        **data,
        "findings": list(map(_data, findings)),
        "gaps": list(map(_data, gaps)),
    }
    return Result(name, status, "fake", summary, "\n".join(filter(None, [*detail, output])), data)


def _data(case: Case) -> dict[str, Any]:
    return {
        **asdict(case.finding),
        "level": case.level,
        "function": function_at(case.finding.file, case.finding.line),
        "fingerprint": case.fingerprint,
        "replay": case.replay,
        "accepted": case.accepted.reason if case.accepted else None,
        "in_baseline": case.known,
    }
