"""Run a whole pytest suite in each chosen scenario: its conftest files and top-level imports too."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import pytest

from opmatrix.errors import UsageError
from opmatrix.matrix.probe.plan import NO_FAULT
from opmatrix.matrix.scenarios import Scenario
from opmatrix.matrix.selection import SUITE_VARIABLE, Selection, installed_cell, suite_scenario
from opmatrix.report.text import counted


def start(config: pytest.Config, arguments: list[str], names: Mapping[str, list[str]]) -> None:
    """Call this before any conftest file is imported. `names` holds the cells, hosts and faults that were given.

    The run that the user started only starts one run for each scenario, in the same process.
    """
    selection = Selection.configured(config.rootpath)
    if scenario := suite_scenario():
        cell = ExitStack()
        config.add_cleanup(cell.close)
        cell.enter_context(selection.enter(scenario))
        return
    chosen: dict[str, Any] = {
        key: "all" if "all" in given else [None if name == NO_FAULT else name for name in given]
        for key, given in names.items()
    }
    scenarios = replace(selection, **chosen).scenarios()
    if not scenarios:
        raise UsageError(f'This environment holds the cell {installed_cell()}. Choose that one, or "all".')
    # This run has no cell, so it must not import the conftest files, nor meet the options that they add.
    config.known_args_namespace.noconftest = True
    arguments.clear()
    config.pluginmanager.register(_Starter(scenarios))


class _Starter:
    def __init__(self, scenarios: list[Scenario]) -> None:
        self._scenarios = scenarios

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> int:
        statuses = {scenario: _run(scenario, list(config.invocation_params.args)) for scenario in self._scenarios}
        failed = ", ".join(scenario.id for scenario, status in statuses.items() if status)
        total = counted(len(statuses), "scenario")
        print(f"\nFAILED in {failed}, of {total}, on fakes" if failed else f"\nPASSED in {total}, on fakes")
        return next(filter(None, statuses.values()), 0)


def _run(scenario: Scenario, arguments: list[str]) -> int:
    print(f"\nopmatrix: {scenario.id}", flush=True)
    # In the environment, so that xdist's workers learn it too.
    os.environ[SUITE_VARIABLE] = " ".join(filter(None, (scenario.cell, scenario.host, scenario.fault)))
    try:
        status = int(pytest.main(arguments, [watch := _Watch()]))
    finally:
        del os.environ[SUITE_VARIABLE]
    if watch.interrupted:
        raise SystemExit(status)
    # pytest exits with 0 when every test is skipped, as a suite for GPUs may well be.
    return status or (pytest.ExitCode.NO_TESTS_COLLECTED if watch.outcomes == {"skipped"} else 0)


class _Watch:
    def __init__(self) -> None:
        self.outcomes: set[str] = set()
        self.interrupted = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.outcomes.add(report.outcome)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        """An error in collection comes here too, and must not end the other runs."""
        self.interrupted = excinfo.type is KeyboardInterrupt
