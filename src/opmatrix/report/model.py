"""What every command reports: results, and the record that holds them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["passed", "failed", "not run"]
Backend = Literal["fake", "real", "impl"]


@dataclass(frozen=True)
class Result:
    """One thing that passed, failed or was not run. `name` is stable between runs and unique in its record."""

    name: str
    status: Status
    backend: Backend
    summary: str = ""
    detail: str = ""
    data: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Record:
    """One run of a command. `context` holds what all its results share, such as hardware and versions."""

    command: str
    results: list[Result]
    context: dict[str, Any] = field(default_factory=dict)

    def count(self, status: Status) -> int:
        return sum(result.status == status for result in self.results)

    @property
    def ok(self) -> bool:
        """Green means it ran: a record in which nothing passed is not ok, nor one that says it is incomplete."""
        return self.count("passed") > 0 and self.count("failed") == 0 and not self.context.get("incomplete")
