"""For the plugin: notice a test that passed on what its code loaded in another cell, or outside any."""

from __future__ import annotations

import ast
import contextlib
import dis
import importlib.util
import inspect
import sys
import warnings
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import pytest

from opmatrix import source
from opmatrix.loader.presence import is_installed
from opmatrix.matrix.inject import isolation, stubs
from opmatrix.matrix.marks import left_cell, own_attributes
from opmatrix.matrix.scenarios import Scenario
from opmatrix.probe.discovery import operator_lines
from opmatrix.probe.holdings import globals_of, holdings

# For each test and host, the packages that have asked for a provider in vain, and the cell in which they did.
_ASKED_IN_VAIN: pytest.StashKey[dict[tuple[str, str, str], str]] = pytest.StashKey()
_NOT_THE_USERS = {"pytest", "_pytest", "numpy", "__main__", *sys.stdlib_module_names}


class ReuseGuard:
    """Make it before the cell is entered, and `examine` after the test has passed, still in the cell."""

    def __init__(self, test: pytest.Function, scenario: Scenario, reload: list[str]) -> None:
        self._test, self._scenario, self._reload = test, scenario, reload
        self._before = dict(sys.modules)
        self._specs = {name: own_attributes(module).get("__spec__") for name, module in self._before.items()}

    def examine(self) -> None:
        for name in self._reload:
            if not (name in sys.modules or name in self._before or _can_be_found(name)):
                pytest.fail(f"reload names {name}, but there is no such module. Check its spelling.", pytrace=False)
        packages, values = _used_by(self._test)
        self._refuse_held(values, "a global or a fixture of this test", "Load it inside the test.")
        for package in sorted(packages):
            if modules := self._older_modules(package):
                self._examine(package, modules)

    def _older_modules(self, package: str) -> dict[str, ModuleType]:
        """Those that the cell did not import afresh."""
        if package in _NOT_THE_USERS or not stubs.is_unrelated(package) or not self._is_older(package):
            return {}
        own = (name for name in self._before if name.partition(".")[0] == package)
        return {name: self._before[name] for name in own if self._is_older(name)}

    def _is_older(self, name: str) -> bool:
        # importlib.reload keeps the module, and gives it a new spec.
        now = sys.modules.get(name, self._before.get(name))
        return name in self._specs and own_attributes(now).get("__spec__") is self._specs[name]

    def _examine(self, package: str, modules: Mapping[str, ModuleType]) -> None:
        remedy = f'Add reload="{package}" to the opmatrix marker, and import {package} inside the test.'
        files = {name: str(own_attributes(module).get("__file__")) for name, module in modules.items()}
        loading = {name: lines for name, file in files.items() if any(lines := _operator_lines(file))}
        for name in loading.keys() | (modules.keys() & isolation.ever_asked):
            self._refuse_held(globals_of(modules[name]), name, remedy)
        earlier, key = self._test.config.stash.setdefault(_ASKED_IN_VAIN, {}), self._key(package)
        if not isolation.askers().isdisjoint(modules):
            if not self._scenario.releases:
                earlier.setdefault(key, self._scenario.id)
            return
        if key in earlier and self._scenario.releases:
            self._refuse(f"{package} found no provider in {earlier[key]}, and did not look again", remedy)
        for name, (at_import, _) in loading.items():
            if at_import:
                where = f"{source.shown_path(files[name])}:{at_import}"
                self._refuse(f"{name} was imported before the cell, and loads an operator at import ({where})", remedy)
        if loading and self._scenario.expected("deep_ep"):
            doubt = f"{package} was imported before the cell, and asked for no provider in it. It may reuse an answer."
            warnings.warn(pytest.PytestWarning(f"{doubt} {remedy}"), stacklevel=1)

    def _key(self, package: str) -> tuple[str, str, str]:
        return self._test.nodeid.replace(self._scenario.id, ""), self._scenario.host, package

    def _refuse_held(self, values: list[object], holder: str, remedy: str) -> None:
        for held in holdings(values):
            if (cell := left_cell(held.value)) not in (None, self._scenario.id):
                self._refuse(f"{holder} still holds the {held.operator} that was loaded in {cell}", remedy)

    def _refuse(self, cause: str, remedy: str) -> None:
        pytest.fail(f"This test says nothing about {self._scenario.id}: {cause}. {remedy}", pytrace=False)


@cache
def _operator_lines(file: str) -> tuple[int | None, int | None]:
    return operator_lines(Path(file)) if file.endswith(".py") else (None, None)


def _can_be_found(name: str) -> bool:
    return is_installed(name) or ("." not in name and importlib.util.find_spec(name) is not None)


def _used_by(test: pytest.Function) -> tuple[set[str], list[object]]:
    """The packages and the values that the test names, also through its fixtures and the helpers beside them."""
    fixtures = [each[-1].func for each in test._fixtureinfo.name2fixturedefs.values()]
    functions = [inspect.unwrap(getattr(each, "__func__", each)) for each in (test.obj, *fixtures)]
    functions = [each for each in functions if type(each) is FunctionType and _package_of(each) not in _NOT_THE_USERS]
    functions = [each for each in functions if _package_of(each) != "opmatrix"]
    homes = {function.__module__ for function in functions}
    values: list[object] = [value for name, value in test.funcargs.items() if name != "request"]
    packages: set[str] = set()
    for function in functions:
        for step in _instructions(function.__code__):
            if step.opname == "IMPORT_NAME" or (step.opname == "LOAD_CONST" and type(step.argval) is str):
                packages.add(step.argval.partition(".")[0])
            elif step.opname == "LOAD_GLOBAL" and step.argval in function.__globals__:
                values.append(value := function.__globals__[step.argval])
                helper = own_attributes(value).get("__wrapped__", value)
                if type(helper) is FunctionType and helper.__module__ in homes and helper not in functions:
                    functions.append(helper)
                packages.update(_imported_from(function.__code__.co_filename).get(step.argval, ()))
    return {*packages, *map(_package_of, values)} - {home.partition(".")[0] for home in homes}, values


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        yield from _instructions(inner) if type(inner) is CodeType else ()


@cache
def _imported_from(file: str) -> dict[str, set[str]]:
    """For `from app import deep_ep`. If that is None, the value cannot tell where it came from."""
    origins: dict[str, set[str]] = {}
    with contextlib.suppress(*source.UNREADABLE):
        for node in ast.walk(source.parse(Path(file).read_bytes(), file)):
            if isinstance(node, ast.ImportFrom) and not node.level:
                for alias in node.names:
                    origins.setdefault(alias.asname or alias.name, set()).add(str(node.module).partition(".")[0])
    return origins


def _package_of(value: object) -> str:
    attributes = own_attributes(value)
    own = attributes.get("__name__") if issubclass(type(value), ModuleType) else attributes.get("__module__")
    return str(value.__module__ if type(value) is FunctionType else own or type(value).__module__).partition(".")[0]
