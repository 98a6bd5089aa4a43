"""The pytest plugin: run a test in every cell. Nothing heavy is imported until a test asks for a cell."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from opmatrix.matrix.inject.selection import Selection
    from opmatrix.matrix.scenarios import Scenario
    from opmatrix.probe.reuse import ReuseGuard

_MARKER = "opmatrix"
_FIXTURE = "opmatrix_cell"
_CONFIGURED: pytest.StashKey[dict[Path, Selection]] = pytest.StashKey()
_GUARD: pytest.StashKey[ReuseGuard] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    option = parser.getgroup("opmatrix").addoption
    for name, purpose in (
        ("cell", 'run the whole suite, marked or not, in this cell or in "all"'),
        ("host", "run the whole suite on this simulated host; default: sm100"),
        ("fault", 'run the whole suite with this fault, or with "none"'),
        ("supports", "test only this release; default: supports in [tool.opmatrix], or all"),
    ):
        option(f"--opmatrix-{name}", action="append", default=[], metavar=name.upper(), help=f"{purpose} (repeatable)")
    option("--opmatrix-cell-report", type=Path, metavar="FILE", help="where an installed cell reports to the matrix")


def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    given = vars(early_config.known_args_namespace)
    chosen = {f"{name}s": names for name in ("cell", "host", "fault") if (names := given.get(f"opmatrix_{name}"))}
    if chosen:
        from opmatrix.errors import UsageError
        from opmatrix.matrix.inject.selection import run_whole_suite

        try:
            run_whole_suite(early_config, args, _configured(early_config, early_config.rootpath), chosen)
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f'{_MARKER}(cells="all", hosts="sm100", faults=None, reload=(), stub=(), infer_stubs=False, supports=()): '
        "run the test in each chosen opmatrix cell",
    )
    report = config.getoption("opmatrix_cell_report")
    if report and not hasattr(config, "workerinput"):
        from opmatrix.matrix.install.cell_report import CellReport

        config.pluginmanager.register(CellReport(report))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if _FIXTURE not in metafunc.fixturenames and not metafunc.definition.get_closest_marker(_MARKER):
        return
    from opmatrix.errors import UsageError

    try:
        selection = _selection_of(metafunc.definition)
        # Those of every parameter. Each keeps its own once the items exist.
        selections = [selection, *map(selection.with_markers, _parameters_markers(metafunc))]
        scenarios = list(dict.fromkeys(scenario for each in selections for scenario in each.scenarios()))
    except UsageError as error:
        raise pytest.fail.Exception(f"{metafunc.definition.nodeid}: {error}", pytrace=False) from None
    if _FIXTURE not in metafunc.fixturenames:
        metafunc.fixturenames.append(_FIXTURE)
    metafunc.parametrize(_FIXTURE, scenarios, indirect=True, ids=[scenario.id for scenario in scenarios])


def _parameters_markers(metafunc: pytest.Metafunc) -> Iterator[list[Any]]:
    lists = [
        (*mark.args[1:2], mark.kwargs.get("argvalues"))[0] for mark in metafunc.definition.iter_markers("parametrize")
    ]
    lists += [definitions[-1].params for definitions in metafunc._arg2fixturedefs.values() if definitions]
    # Not a generator, which pytest has yet to read.
    for parameter in (each for values in lists if isinstance(values, Collection) for each in values):
        if type(parameter) is type(pytest.param()):
            yield [mark for mark in parameter.marks if mark.name == _MARKER]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    def is_chosen(item: pytest.Item) -> bool:
        scenario = getattr(getattr(item, "callspec", None), "params", {}).get(_FIXTURE)
        return scenario is None or scenario in _selection_of(item).scenarios()

    items[:] = filter(is_chosen, items)


def pytest_itemcollected(item: pytest.Item) -> None:
    """Enter the cell after the fixtures that outlive the test, and before all its own, which may import things."""
    if isinstance(item, pytest.Function) and (_FIXTURE in item.fixturenames or item.get_closest_marker(_MARKER)):
        definitions = item._fixtureinfo.name2fixturedefs
        others = [name for name in item.fixturenames if name != _FIXTURE]
        lasting = [name for name in others if definitions.get(name) and definitions[name][-1].scope != "function"]
        # A new list: a function's parametrized items share theirs.
        item.fixturenames = [*lasting, _FIXTURE, *(name for name in others if name not in lasting)]


@pytest.fixture
def opmatrix_cell(request: pytest.FixtureRequest) -> Iterator[Scenario]:
    """The cell, host and fault that the test runs in. `.expected(operator)` is the provider that should win."""
    from opmatrix.matrix.inject.selection import suite_scenario
    from opmatrix.probe.reuse import ReuseGuard

    test, selection = request.node, _selection_of(request.node)
    if not hasattr(request, "param"):
        remedy = (
            "Give it the opmatrix_cell fixture" if hasattr(test, "callspec") else "Use opmatrix.testing.inject in it"
        )
        pytest.fail(f"pytest cannot repeat this test for each cell. {remedy}.", pytrace=False)
    # A whole suite is imported inside its cell.
    if request.param != suite_scenario():
        test.stash[_GUARD] = ReuseGuard(test, request.param, selection.reloaded)
    with selection.enter(request.param):
        yield request.param


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """Reached only if the test has passed."""
    if guard := item.stash.get(_GUARD, None):
        del item.stash[_GUARD]
        guard.examine()


def _selection_of(test: pytest.Item) -> Selection:
    of_its_parameters = [mark for mark in getattr(getattr(test, "callspec", None), "marks", ()) if mark.name == _MARKER]
    return _configured(test.config, test.path.parent).with_markers([*of_its_parameters, *test.iter_markers(_MARKER)])


def _configured(config: pytest.Config, folder: Path) -> Selection:
    """With the stubs and releases that the probe would use in the folder."""
    from opmatrix.matrix.inject.selection import Selection
    from opmatrix.probe.config import find_config

    known = config.stash.setdefault(_CONFIGURED, {})
    if folder not in known:
        options = find_config(folder).options
        supports = vars(config.known_args_namespace).get("opmatrix_supports") or options.supports
        known[folder] = Selection(stub=options.stub, infer_stubs=bool(options.infer_stubs), supports=supports)
    return known[folder]
