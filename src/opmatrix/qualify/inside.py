"""What runs in a cell's own interpreter, each function in a child process of its own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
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


def doctor(timeout: float, host: str | None) -> list[dict[str, Any]]:
    return [asdict(result) for result in examine(timeout, host=host).results]


def look_at_installed(host: str | None) -> dict[str, Any]:
    with simulated(host):
        return {**_look(own_only=False), "capability": hardware.capability()}


def look_at_fakes(candidates: list[list[str]], capability: list[int]) -> Iterator[dict[str, Any]]:
    """Each set of fakes in turn, injected over the real packages, on a host like this one."""
    import_paddle()
    host = Host("this host", (capability[0], capability[1]), "GPU")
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
