"""Records of 0.1.0 have no labels. They are read from the names here, and nowhere else."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from opmatrix.report.model import Record

_CHECK = re.compile(r"(?P<operator>[^/\[]*)(?:\[(?P<provider>\w+)\])?(?:/(?P<check>.*))?", re.DOTALL)
_DOCTORS_FINDINGS = ("requirements/", "copies/", "installs/", "metadata/", "paddle/builds")


def labelled(record: Record) -> Record:
    read = {"check": _check, "pytest -m gpu": _check, "doctor": _doctor, "nox -s gpu": _gpu_session}.get(record.command)
    if read is None or any(result.labels for result in record.results):
        return record
    return replace(record, results=[replace(result, **read(result.name)) for result in record.results])


def _check(name: str) -> dict[str, Any]:
    if name.startswith("required/"):
        return {"operator": name.removeprefix("required/"), "role": "finding"}
    if name == "host" or (found := _CHECK.fullmatch(name)) is None:
        return {"role": "obstacle" if name == "host" else None}
    return {**found.groupdict(), "role": None if found["check"] else "obstacle"}


def _doctor(name: str) -> dict[str, Any]:
    return {"role": "finding" if name.startswith(_DOCTORS_FINDINGS) else None}


def _gpu_session(name: str) -> dict[str, Any]:
    cell, step, rest = [*name.split("/", 2), "", ""][:3]
    if cell in ("host", "qualified"):
        return {"role": "obstacle" if cell == "host" else "finding"}
    if not rest:
        return {"cell": cell, "step": step, "role": None if step == "install" else "obstacle"}
    return {"cell": cell, "step": step, **(_check(rest) if step == "checks" else _doctor(rest))}
