"""From the arguments of `pytest.mark.opmatrix` to scenarios."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opmatrix.errors import UsageError, choose
from opmatrix.matrix.cells import CELLS
from opmatrix.matrix.faults import FAULTS
from opmatrix.matrix.hosts import DEFAULT_HOST, HOSTS
from opmatrix.matrix.inject import stubs
from opmatrix.matrix.injection import inject, installed
from opmatrix.matrix.probe.config import find_config
from opmatrix.matrix.scenarios import Scenario, combine

if TYPE_CHECKING:
    import pytest

SUITE_VARIABLE = "OPMATRIX_SUITE_SCENARIO"
Names = str | Iterable[str]


@dataclass(frozen=True)
class Selection:
    cells: Names = "all"
    hosts: Names = DEFAULT_HOST
    faults: str | Iterable[str | None] | None = None
    reload: Names = ()
    stub: Names = ()
    infer_stubs: bool = False

    @classmethod
    def configured(cls, folder: Path) -> Selection:
        """With the stubs that the probe would use there, and the scenario that the whole suite runs in, if any."""
        options, suite = find_config(folder).options, suite_scenario()
        host, fault = (suite.host, suite.fault) if suite else (DEFAULT_HOST, None)
        return cls("all", host, fault, (), options.stub, bool(options.infer_stubs))

    @classmethod
    def from_markers(cls, closest_first: Iterable[pytest.Mark], folder: Path | None = None) -> Selection:
        """A test's own arguments outrank its class's and its module's. Stubs add to those configured for `folder`."""
        arguments: dict[str, Any] = {}
        for marker in reversed(list(closest_first)):
            if marker.args:
                raise UsageError('The opmatrix marker takes keywords only, such as cells=["old", "new"].')
            for name, value in marker.kwargs.items():
                arguments[choose("marker argument", name, [field.name for field in fields(cls)])] = value
        shared = cls.configured(folder) if folder else cls()
        arguments["stub"] = [*shared.stub, *stubs.checked("stub", arguments.get("stub", ()))]
        return replace(shared, **arguments)

    def scenarios(self) -> list[Scenario]:
        # Ctrl-C would end the whole test run, as the fatal faults would.
        survivable = [name for name, fault in FAULTS.items() if not fault.fatal and name != "ctrl-c"]
        chosen = combine(_names(self.cells, CELLS), _names(self.hosts, HOSTS), _names(self.faults, survivable))
        if not chosen:
            raise UsageError('The opmatrix marker chooses nothing. Give cells, hosts and faults a name each, or "all".')
        only = suite.cell if (suite := suite_scenario()) else installed_cell()
        return [scenario for scenario in chosen if only in (None, scenario.cell)]

    def enter(self, scenario: Scenario) -> AbstractContextManager[object]:
        if installed_cell() and not scenario.departure.changes_the_install:
            return installed(scenario.host, scenario.fault, self.reload, stub=self.stub, infer_stubs=self.infer_stubs)
        return inject(
            scenario.cell, scenario.host, scenario.fault, self.reload, stub=self.stub, infer_stubs=self.infer_stubs
        )


def installed_cell() -> str | None:
    """The cell that this environment really holds, when the matrix runs it."""
    name = os.environ.get("OPMATRIX_CELL")
    return choose("cell in OPMATRIX_CELL:", name, CELLS) if name else None


def suite_scenario() -> Scenario | None:
    """The scenario that this whole run of pytest is in."""
    names = os.environ.get(SUITE_VARIABLE, "").split()
    return Scenario.named(*names) if names else None


def _names(chosen: Any, everything: Iterable[str]) -> list[Any]:
    if chosen == "all":
        return list(everything)
    return list(chosen) if isinstance(chosen, Iterable) and not isinstance(chosen, str) else [chosen]
