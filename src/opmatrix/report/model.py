"""What every command reports: results, the record that holds them, and its verdict."""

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


def verdict(record: Record) -> str:
    passed, failed, not_run = record.count("passed"), record.count("failed"), record.count("not run")
    counts = f"{passed} passed, {failed} failed, {not_run} not run"
    if not passed and not failed:
        return f"FAILED: nothing ran ({counts})"
    backends = {result.backend for result in record.results if result.status != "not run"}
    origin = "" if "fake" not in backends else " (on fakes)" if len(backends) == 1 else " (partly on fakes)"
    return f"{'OK' if record.ok else 'FAILED'}: {counts}{origin}"
