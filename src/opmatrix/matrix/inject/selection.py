"""Which scenarios pytest runs: those of a marked test, or the whole suite once in each that was named."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any

import pytest

from opmatrix.errors import UsageError, choose
from opmatrix.matrix.cells import CELLS, DEFAULT_HOST, HOSTS
from opmatrix.matrix.faults import FAULTS
from opmatrix.matrix.inject import stubs
from opmatrix.matrix.inject.injection import inject, installed
from opmatrix.matrix.scenarios import NO_FAULT, Scenario, combine, supported
from opmatrix.matrix.tally import Tally
from opmatrix.report.model import Record, Result, verdict_line
from opmatrix.text import counted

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
    supports: Names = ()

    def with_markers(self, closest_first: Iterable[pytest.Mark]) -> Selection:
        """A test's own arguments outrank its class's, its module's and the suite's scenario. Stubs add up."""
        arguments: dict[str, Any] = {}
        for marker in reversed(list(closest_first)):
            if marker.args:
                raise UsageError('The opmatrix marker takes keywords only, such as cells=["old", "new"].')
            for name, value in marker.kwargs.items():
                arguments[choose("marker argument", name, [field.name for field in fields(self)])] = value
        arguments["stub"] = [*self.stub, *stubs.checked("stub", arguments.get("stub", ()))]
        suite = suite_scenario()
        return replace(replace(self, hosts=suite.host, faults=suite.fault) if suite else self, **arguments)

    def scenarios(self) -> list[Scenario]:
        # Ctrl-C would end the whole test run, as the fatal faults would.
        survivable = [name for name, fault in FAULTS.items() if not fault.fatal and name != "ctrl-c"]
        faults = _names(self.faults, survivable)
        chosen = combine(_names(self.cells, CELLS), _names(self.hosts, HOSTS), faults, supported(self.supports))
        if not chosen:
            raise UsageError('The opmatrix marker chooses nothing. Give cells, hosts and faults a name each, or "all".')
        only = suite.cell if (suite := suite_scenario()) else installed_cell()
        return [scenario for scenario in chosen if only in (None, scenario.cell) and scenario.is_supported]

    @property
    def reloaded(self) -> list[str]:
        return _names(self.reload, ["all"])

    def enter(self, scenario: Scenario) -> AbstractContextManager[object]:
        options: dict[str, Any] = {"reload": self.reload, "stub": self.stub, "infer_stubs": self.infer_stubs}
        is_usual = scenario.distributions == CELLS[scenario.cell].distributions
        if installed_cell() and is_usual and not scenario.departure.changes_the_install:
            return installed(scenario.host, scenario.fault, **options)
        return inject(scenario.cell, scenario.host, scenario.fault, supports=self.supports, **options)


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


def run_whole_suite(
    config: pytest.Config, arguments: list[str], selection: Selection, names: Mapping[str, list[str]]
) -> None:
    """Call this before any conftest file is imported. `names` holds the cells, hosts and faults that were given.

    The run that the user started only starts one run for each scenario, in the same process.
    """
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
    if not scenarios and replace(selection, supports=(), **chosen).scenarios():
        raise UsageError("Each chosen cell has a release that is not in `supports`. Add it with --opmatrix-supports.")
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
        results = [Result(at.id, "failed" if status else "passed", "fake") for at, status in statuses.items()]
        print(f"\n{verdict_line(Record('pytest', results), f'{failed}, of {total}' if failed else total)}")
        return next(filter(None, statuses.values()), 0)


def _run(scenario: Scenario, arguments: list[str]) -> int:
    print(f"\nopmatrix: {scenario.id}", flush=True)
    # In the environment, so that xdist's workers learn it too.
    os.environ[SUITE_VARIABLE] = " ".join(filter(None, (scenario.cell, scenario.host, scenario.fault)))
    try:
        with _no_silent_exit(scenario):
            status = int(pytest.main(arguments, [watch := _Watch()]))
    finally:
        del os.environ[SUITE_VARIABLE]
    if watch.interrupted:
        raise SystemExit(status)
    if watch.shortfall and not status:
        print(f"opmatrix: {scenario.id} did not pass: {watch.shortfall}")
        return pytest.ExitCode.TESTS_FAILED if watch.outcomes["passed"] else pytest.ExitCode.NO_TESTS_COLLECTED
    return status


@contextmanager
def _no_silent_exit(scenario: Scenario) -> Iterator[None]:
    """Suites call os._exit(0) to skip a slow shutdown. Here it would also skip the other scenarios and the verdict."""
    # A copy, since pytest captures the output.
    real_exit, pid, terminal = os._exit, os.getpid(), os.dup(2)

    def fail(status: int) -> None:
        if os.getpid() != pid:
            real_exit(status)
        line = f"\nopmatrix: {scenario.id} did not pass: os._exit ended pytest before its verdict. Remove that call.\n"
        try:
            os.write(terminal, line.encode())
        finally:
            real_exit(status or pytest.ExitCode.TESTS_FAILED)

    with pytest.MonkeyPatch.context() as patch, os.fdopen(terminal, "wb"):
        patch.setattr(os, "_exit", fail)
        yield


class _Watch(Tally):
    interrupted = False
    shortfall = ""

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not (session.config.option.collectonly or session.config.getoption("setuponly", False)):
            unfinished = self.unfinished(session)
            ended_early = f"pytest ended before {counted(unfinished, 'test')}" if unfinished else ""
            self.shortfall = ended_early or ("" if self.outcomes["passed"] else "no test passed")

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        """An error in collection comes here too, and must not end the other runs."""
        self.interrupted = excinfo.type is KeyboardInterrupt
