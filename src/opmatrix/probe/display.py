"""A review for people: each cause once, the worst first, and then a grid of who won where."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from rich.console import Console

from opmatrix.matrix.cells import CELLS, HOSTS, WITH_FLASH_MASK
from opmatrix.matrix.scenarios import Scenario
from opmatrix.probe.review import Case, Review, place
from opmatrix.probe.rules import KINDS
from opmatrix.probe.runner import Probed, Row
from opmatrix.report import markdown
from opmatrix.report.model import verdict_line
from opmatrix.report.terminal import STYLES, annotate, print_table, print_verdict
from opmatrix.text import counted, one_line, plain

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

_SCENARIOS_NAMED = 3
_OUTPUT_SHOWN = 2000
_TARGET_HEADINGS = ("target", "operators", "verdict")


class Grid(NamedTuple):
    title: str
    headings: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]
    legend: tuple[str, ...]


def grid(probed: Probed) -> Grid | None:
    """The healthy cells, or the faults if only those were chosen. The legend says what was raised."""
    rows = [row for row in probed.rows if not row.scenario.fault] or probed.rows
    if not rows:
        return None
    hosts = [host for host in HOSTS if any(row.scenario.host == host for row in rows)]
    entries = {replace(row.scenario, supports=()): _entry(row, probed.operators) for row in rows}
    lines = {
        (at.cell, at.fault): tuple(entries.get(Scenario(at.cell, host, at.fault), "") for host in hosts)
        for at in entries
    }
    table = [
        (_cell_words([cell for cell, _ in alike]) + (f" with {fault}" if fault else ""), *line)
        for (fault, line), alike in grouped(lines, lambda key: (key[1], lines[key])).items()
    ]
    legend = []
    raising = (row for row in rows if row.outcome.raised and not row.outcome.limit)
    # A gate's message goes on to name the GPU, which would keep like rows apart.
    causes = grouped(raising, lambda row: re.sub(r"( not supported):.*?( \(at |$)", r"\1\2", row.outcome.root_cause))
    for cause, alike_rows in causes.items():
        places = "; ".join(_in_words(cells, on) for cells, on, _ in fold(row.scenario for row in alike_rows))
        legend.append(f"{places}: {cause}")
    about = " / ".join(probed.operators)
    return Grid(f"Provider of {about}" if about else "What happens", ("cell", *hosts), tuple(table), tuple(legend))


def fold(scenarios: Iterable[Scenario]) -> list[tuple[str, str, str]]:
    """Cells, hosts and faults in words, such that each row stands for every combination of the three."""
    blocks: list[tuple[str, str, str | None]] = []
    for fault, with_fault in grouped(scenarios, lambda scenario: scenario.fault).items():
        by_host = grouped(with_fault, lambda scenario: scenario.host)
        cells_on = {host: _cell_words([scenario.cell for scenario in there]) for host, there in by_host.items()}
        for cells, hosts in grouped(cells_on, cells_on.__getitem__).items():
            blocks.append((cells, "all" if len(hosts) == len(HOSTS) else ", ".join(hosts), fault))
    rows = grouped(blocks, lambda block: (block[0], block[1], block[2] is None))
    return [(cells, hosts, ", ".join(block[2] or "-" for block in alike)) for (cells, hosts, _), alike in rows.items()]


def _in_words(cells: str, hosts: str) -> str:
    return f"{'every cell' if cells == 'all' else cells} on {'every host' if hosts == 'all' else hosts}"


def _entry(row: Row, operators: Sequence[str]) -> str:
    outcome = row.outcome
    if outcome.died or outcome.limit or outcome.raised:
        return "dies" if outcome.died else "not run" if outcome.limit else "raises"
    winners = [outcome.winner(operator) or "none" for operator in operators]
    return " / ".join(winners) if len(winners) > 1 else row.summary if winners else "imports"


def _cell_words(cells: Sequence[str]) -> str:
    if len(cells) == len(CELLS):
        return "all"
    families = grouped(cells, lambda name: name.removesuffix(WITH_FLASH_MASK))
    return ", ".join(f"{name}[{WITH_FLASH_MASK}]" if len(both) > 1 else both[0] for name, both in families.items())


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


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
        self._annotate(out)
        out.print(self._releases())
        print_verdict(out, self._review.record, self._facts())

    def markdown(self) -> str:
        lines = ["# `opmatrix probe`", "", f"**{verdict_line(self._review.record, self._facts())}**", ""]
        lines += [self._releases(), ""]
        blocks = ["\n".join(cause.lines()) for cause in self._causes if cause.is_open]
        settled = "\n".join(cause.lines()[0] for cause in self._causes if not cause.is_open)
        lines += markdown.within_budget(
            markdown.fenced(plain(text)) for text in (*blocks, settled, *self._notes()) if text
        )
        if len(self._review.targets) > 1:
            lines += markdown.table(_TARGET_HEADINGS, self._verdicts())
        for labels, shown in self._grids():
            lines += [f"{shown.title} in {markdown.code(labels)}", "", *markdown.table(shown.headings, shown.rows)]
            lines += [markdown.fenced(plain("\n".join(shown.legend)))] if shown.legend else []
        return "\n".join(lines)

    def _releases(self) -> str:
        verdicts = self._review.record.context["releases"]
        names = {verdict: ", ".join(alike) for verdict, alike in grouped(verdicts, verdicts.get).items()}
        others = {"fails": "Fails on", "not tested": "Not tested"}
        rest = "".join(f" {words}: {names[verdict]}." for verdict, words in others.items() if verdict in names)
        if "fails" in names and not all(cause.is_open for cause in self._causes):
            # Or the line would seem to contradict a PASSED below it.
            rest += " Known findings count here too."
        return f"Works on the fakes of these releases: {names.get('works', 'none')}.{rest}"

    def _facts(self) -> str:
        review = self._review
        parts = [_tally(self._causes) or "0 findings"]
        if settled := sum(not cause.is_open for cause in self._causes):
            parts.append(f"({settled} more accepted or in the baseline)")
        scenarios = counted(
            len({row.scenario for probed in review.targets.values() for row in probed.rows}), "scenario"
        )
        targets = f" of {len(review.targets)} targets" if len(review.targets) > 1 else ""
        stale = f", {len(review.stale)} unused in accept" if review.stale else ""
        return f"{' '.join(parts)}{stale} in {scenarios}{targets}"

    def _notes(self) -> Iterator[str]:
        for entry in self._review.stale:
            yield f"The accept entry with {entry} no longer matches a finding. Remove it from pyproject.toml."
        if stood_in := self._review.stood_in:
            yield f"Not installed, and replaced by stubs: {', '.join(stood_in)}"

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

    def _annotate(self, out: Console) -> None:
        for cause in filter(lambda cause: cause.is_open, self._causes):
            finding = cause.first.finding
            lines = [finding.message, *(line.strip() for line in cause.lines()[1:])]
            annotate(out, finding.file, finding.line, finding.kind, "\n".join(lines), fails=cause.first.counts)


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
