"""A finding that a project has chosen to live with."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from opmatrix.matrix.inject.source import function_at
from opmatrix.matrix.probe.rules import Finding
from opmatrix.matrix.scenarios import Scenario


@dataclass(frozen=True)
class Acceptance:
    """Covers the findings of one kind that match whichever of the other fields are given."""

    finding: str
    reason: str
    operator: str | None = None
    cell: str | None = None
    host: str | None = None
    fault: str | None = None
    # From `folder`, which holds pyproject.toml.
    file: str | None = None
    function: str | None = None
    line: int | None = None
    folder: Path = field(default_factory=Path, repr=False)

    def covers(self, finding: Finding, scenario: Scenario | None) -> bool:
        pairs = (
            (self.finding, finding.kind),
            (self.operator, finding.operator),
            (self.cell, scenario and scenario.cell),
            (self.host, scenario and scenario.host),
            (self.fault, scenario and (scenario.fault or "none")),
            (self.file and (self.folder / self.file).resolve(), Path(finding.file).resolve()),
            (self.line, finding.line),
        )
        return all(wanted in (None, actual) for wanted, actual in pairs) and (
            self.function is None or self.function == function_at(finding.file, finding.line)
        )

    def __str__(self) -> str:
        given = {key: value for key, value in vars(self).items() if value and key not in ("reason", "folder")}
        return ", ".join(f"{key} = {value!r}" for key, value in given.items())
