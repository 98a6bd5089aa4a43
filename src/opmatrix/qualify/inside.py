"""What runs in a cell's own interpreter, each function in a child process of its own."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import opmatrix
from opmatrix.doctor.attempts import simulated
from opmatrix.doctor.examination import examine
from opmatrix.loader import hardware
from opmatrix.loader.catalog import OPERATORS, PROVIDERS
from opmatrix.matrix.cells import Host
from opmatrix.matrix.faults import HEALTHY
from opmatrix.matrix.inject.injection import import_paddle
from opmatrix.matrix.inject.isolation import isolated
from opmatrix.matrix.inject.simulation import simulate
from opmatrix.matrix.inject.staging import show_only, stage
from opmatrix.matrix.observation import observe
from opmatrix.qualify.drift import signatures_of
from opmatrix.report.model import Result


def doctor(timeout: float, host: str | None) -> list[Result]:
    return examine(timeout, host=host).results


def become_pytest(arguments: list[str], folder: Path, log: Path) -> None:
    """Unlike a command, this dies with its parent. Its output is in the log at once, in case the run is cut short."""
    os.chdir(folder)
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.execv(sys.executable, [sys.executable, "-m", "pytest", *arguments])


def look_at_installed(host: str | None) -> dict[str, Any]:
    with simulated(host):
        return {**_look(own_only=False), "capability": hardware.capability()}


def look_at_fakes(candidates: list[list[str]], capability: tuple[int, int]) -> Iterator[dict[str, Any]]:
    """Each set of fakes in turn, injected over the real packages, on a host like this one."""
    import_paddle()
    host = Host("this host", capability, "GPU")
    for distributions in candidates:
        site = stage(tuple(distributions))
        with isolated([]):
            show_only(site)
            with simulate(host, HEALTHY):
                seen = _look(own_only=True)
        yield {**seen, "distributions": distributions}


def _look(*, own_only: bool) -> dict[str, Any]:
    observation = observe()
    found = [opmatrix.resolve(operator, order=[provider]) for operator in OPERATORS for provider in PROVIDERS]
    signatures = {
        f"{entry.operator}[{entry.provider}]": signatures_of(entry.value, own_only=own_only)
        for entry in found
        if entry.provider
    }
    return {"observation": observation, "signatures": signatures}
