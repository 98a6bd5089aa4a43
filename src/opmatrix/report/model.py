"""What every command reports: results, the record that holds them, and its verdict."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from opmatrix.text import counted

__all__ = ["Backend", "Record", "Result", "Status", "verdict_line"]

Status = Literal["passed", "failed", "not run"]
Backend = Literal["fake", "real", "impl"]
# Neither has a result once it is mended. An obstacle stands in place of the results that it prevented.
# A use is something that the project's code does, and may stop doing.
# An expected result is a failure from a known upstream defect, which does not fail the run.
Role = Literal["obstacle", "finding", "use", "expected"]
Outcome = Status | Literal["expected failure"]
_SCOPE = ("cell", "step", "operator", "provider")
LABELS = (*_SCOPE, "check", "role")


@dataclass(frozen=True)
class Result:
    """One thing that passed, failed or was not run. `name` is stable between runs and unique in its record.

    The fields after `data` are its labels. They give the parts of the name, so that no program has to parse it.
    """

    name: str
    status: Status
    backend: Backend
    summary: str = ""
    detail: str = ""
    data: dict[str, Any] = field(default_factory=dict)
    cell: str | None = None
    step: str | None = None
    operator: str | None = None
    provider: str | None = None
    check: str | None = None
    role: Role | None = None

    @property
    def labels(self) -> dict[str, str]:
        return {label: value for label in LABELS if (value := getattr(self, label)) is not None}

    @property
    def outcome(self) -> Outcome:
        """The status, with an expected failure told apart from the others."""
        return "expected failure" if (self.status, self.role) == ("failed", "expected") else self.status

    def covers(self, other: Result) -> bool:
        """Whether `other` lies within what this result is about."""
        return all(getattr(self, label) in (None, getattr(other, label)) for label in _SCOPE)


@dataclass(frozen=True)
class Record:
    """One run of a command. `context` holds what all its results share, such as hardware and versions."""

    command: str
    results: list[Result]
    context: dict[str, Any] = field(default_factory=dict)

    def count(self, status: Outcome) -> int:
        return sum(result.outcome == status for result in self.results)

    def so_far(self) -> Record:
        """As it is saved during a run. Whoever reads this form has a run that was cut short, or is still going."""
        return replace(self, context={**self.context, "incomplete": "the run had not ended when this was written"})

    @property
    def nothing_ran(self) -> bool:
        return self.count("not run") == len(self.results)

    @property
    def ok(self) -> bool:
        """Green means it ran: a record in which nothing ran is not ok, nor one that says it is incomplete."""
        return not self.nothing_ran and self.count("failed") == 0 and not self.context.get("incomplete")


def tally(record: Record, *, zeros: bool = True) -> str:
    words = [f"{record.count(status)} {status}" for status in get_args(Status) if zeros or record.count(status)]
    if expected := record.count("expected failure"):
        words.append(f"{counted(expected, 'expected failure')} (known upstream)")
    return ", ".join(words)


def verdict_line(record: Record, facts: str = "") -> str:
    """The line that ends every report. `facts` are a command's own words, in place of the counts."""
    facts = facts or tally(record)
    if record.nothing_ran and not record.context.get("incomplete"):
        return f"FAILED: nothing ran: {facts}"
    backends = {result.backend for result in record.results if result.status != "not run"}
    origin = "" if "fake" not in backends else ", on fakes" if len(backends) == 1 else ", partly on fakes"
    return f"{'PASSED' if record.ok else 'FAILED' if record.count('failed') else 'INCOMPLETE'}: {facts}{origin}"
