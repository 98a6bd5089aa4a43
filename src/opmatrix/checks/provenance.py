"""What exactly was checked: enough to tell two wheels apart, even where they carry one version number."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import platform
import sys
from collections.abc import Iterable, Mapping
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Any

from opmatrix import __version__
from opmatrix.checks.subject import Subject
from opmatrix.checks.target import Settings, Target
from opmatrix.loader.catalog import DISTRIBUTIONS, LIBRARIES, OPERATORS
from opmatrix.matrix import machine

_DISTRIBUTIONS = (
    *("paddlepaddle", "paddlepaddle-gpu", *DISTRIBUTIONS, "nvidia-cutlass-dsl"),
    *LIBRARIES,
    *("numpy", "ml_dtypes", "hypothesis"),
)
# The record is written after every result, and the survey starts programs.
_survey = functools.cache(machine.survey)


def describe(subject: Subject) -> dict[str, Any]:
    """Facts that only the process which loaded the subject can know, as JSON values."""
    bridge = subject.bridge
    gpus = bridge.gpus() if subject.device == "gpu" else []
    versions = {bridge.name: str(bridge.module.__version__)}
    for name in _DISTRIBUTIONS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return {
        "subject": {"provider": subject.provider, **_files(subject)},
        "gpus": [f"{name} (capability {major}.{minor})" for name, (major, minor) in gpus],
        "capability": subject.capability,
        "versions": versions,
    }


def introduce(target: Target, facts: Mapping[str, Any]) -> str:
    """One line that says what is being checked, and on what."""
    if target.backend == "fake":
        source = f"release {target.release}" if target.release else f"provider {target.provider}"
        return f"{target.operator}: the fake of {source}, on a simulated {target.host} host"
    what = target.impl or f"provider {target.provider}"
    file = f" ({facts['subject']['file']})" if "file" in facts["subject"] else ""
    return f"{target.operator}: {what}{file}, on {facts['gpus'][0] if facts['gpus'] else 'the CPU'}"


def context(target: Target, settings: Settings, described: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """A check record's context, from `describe` for each subject that loaded."""
    gpus: list[str] = next((facts["gpus"] for facts in described.values()), [])
    hardware = {"gpus": gpus, "system": platform.platform()}
    if not target.on_cpu:
        # Kernels are compiled at run time, so the driver and nvcc are part of what was checked.
        tools = _survey().as_context()
        hardware.update(driver=tools["driver"], nvcc=tools["nvcc"])
    versions = {"opmatrix": __version__, "python": platform.python_version()}
    for facts in described.values():
        versions.update(facts["versions"])
    return {
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "backend": target.backend,
        "framework": target.framework,
        "profile": settings.profile,
        "seed": settings.seed,
        **({"strict": True} if settings.strict else {}),
        **({"benchmark": True} if settings.benchmark else {}),
        "hardware": {**hardware, **({"simulated": target.host} if target.backend == "fake" else {})},
        "versions": versions,
        "subjects": {name: facts["subject"] for name, facts in described.items()},
    }


def _files(subject: Subject) -> dict[str, str]:
    file = _source(subject.value)
    if file is None:
        return {}
    facts = {"file": str(file.resolve()), "sha256": _sha256([file])}
    # The entry file seldom changes between wheels. The kernels lie beside it, or in a native module.
    if (operator := OPERATORS.get(subject.target.operator)) is None:
        return facts
    folder = next((parent for parent in file.parents if parent.name in operator.libraries), None)
    library = folder.name if folder else operator.library
    if folder:
        files = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
        facts["package_sha256"] = _sha256(sorted(files))
    if subject.provider != "paddle" and (native := _source(sys.modules.get(f"{library}_cpp"))):
        facts.update(native_file=str(native.resolve()), native_sha256=_sha256([native]))
    return facts


def _source(value: Any) -> Path | None:
    for candidate in (value, type(value)):
        with contextlib.suppress(TypeError, ValueError, OSError):
            path = Path(inspect.getfile(inspect.unwrap(candidate) if callable(candidate) else candidate))
            return path if path.is_file() else None
    return None


def _sha256(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()
