"""Which findings an earlier record holds already, although their lines may have moved."""

from __future__ import annotations

import ast
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from opmatrix.errors import UsageError
from opmatrix.matrix.inject import source
from opmatrix.matrix.probe.rules import Finding
from opmatrix.matrix.scenarios import Scenario
from opmatrix.report.files import read_json

# These depend on the scenario, so in one more they are new. The others are faults of the line itself.
_PER_SCENARIO = ("died", "escaped", "missed")
Place = tuple[str, str, int]


def fingerprints(findings: Iterable[Finding], project: Path) -> dict[Place, str]:
    """A name for each kind, file and line, made from the function and the statement there."""
    named: dict[Place, str] = {}
    alike: dict[str, int] = {}
    for kind, file, line in sorted(set(map(place, findings))):
        parts = (kind, os.path.relpath(file, project), source.function_at(file, line), _statement(file, line))
        digest = hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
        alike[digest] = alike.get(digest, 0) + 1
        named[kind, file, line] = f"{digest}-{alike[digest]}"
    return named


def place(finding: Finding) -> Place:
    return finding.kind, finding.file, finding.line


def _statement(file: str, line: int) -> str:
    nodes = source.enclosing(file, line)
    if len(nodes) > 1 and isinstance(nodes[-1], ast.ExceptHandler):
        # One `except:` looks like the next, so what it guards tells them apart.
        guarded = [part for statement in getattr(nodes[-2], "body", []) for part in ast.walk(statement)]
        nodes = sorted(guarded, key=lambda part: not isinstance(part, ast.Import | ast.ImportFrom))[:1]
    return ast.unparse(nodes[-1]).partition("\n")[0] if nodes and line > 1 else ""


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
