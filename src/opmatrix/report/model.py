"""What every command reports: results, the record that holds them, and its verdict."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

__all__ = ["Backend", "Record", "Result", "Status", "verdict_line"]

Status = Literal["passed", "failed", "not run"]
Backend = Literal["fake", "real", "impl"]
# Neither has a result once it is mended. An obstacle stands in place of the results that it prevented.
# A use is something that the project's code does, and may stop doing.
Role = Literal["obstacle", "finding", "use"]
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

    def covers(self, other: Result) -> bool:
        """Whether `other` lies within what this result is about."""
        return all(getattr(self, label) in (None, getattr(other, label)) for label in _SCOPE)


@dataclass(frozen=True)
class Record:
    """One run of a command. `context` holds what all its results share, such as hardware and versions."""

    command: str
    results: list[Result]
    context: dict[str, Any] = field(default_factory=dict)

    def count(self, status: Status) -> int:
        return sum(result.status == status for result in self.results)

    @property
    def nothing_ran(self) -> bool:
        return self.count("not run") == len(self.results)

    @property
    def ok(self) -> bool:
        """Green means it ran: a record in which nothing passed is not ok, nor one that says it is incomplete."""
        return self.count("passed") > 0 and self.count("failed") == 0 and not self.context.get("incomplete")


def verdict_line(record: Record, facts: str = "") -> str:
    """The line that ends every report. `facts` are a command's own words, in place of the counts."""
    facts = facts or ", ".join(f"{record.count(status)} {status}" for status in get_args(Status))
    if record.nothing_ran and not record.context.get("incomplete"):
        return f"FAILED: nothing ran: {facts}"
    backends = {result.backend for result in record.results if result.status != "not run"}
    origin = "" if "fake" not in backends else ", on fakes" if len(backends) == 1 else ", partly on fakes"
    return f"{'PASSED' if record.ok else 'FAILED' if record.count('failed') else 'INCOMPLETE'}: {facts}{origin}"
