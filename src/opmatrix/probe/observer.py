"""In a child process: run the target once, in one scenario, and note what it did and which operators it got."""

from __future__ import annotations

import importlib
import inspect
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import opmatrix
from opmatrix.child.entry_points import attribute_of
from opmatrix.errors import headline, shown
from opmatrix.loader.catalog import LOADABLE
from opmatrix.loader.resolver import order_variable
from opmatrix.matrix.expected import NotStated
from opmatrix.matrix.inject import stubs
from opmatrix.matrix.inject.injection import inject
from opmatrix.matrix.inject.own_fleet import use_own_fleet
from opmatrix.matrix.inject.stubs import InitSkipper
from opmatrix.matrix.marks import identify, own_attributes
from opmatrix.matrix.scenarios import Scenario
from opmatrix.probe import tracebacks
from opmatrix.probe.outcome import Outcome, Place, Tried
from opmatrix.probe.target import Target
from opmatrix.probe.watch import HandlerWatch, ImportWatch, ProviderImport, ProxyWatch
from opmatrix.text import one_line

_STUB_IN_A_MESSAGE = re.compile(r"\bStub(Base|Module)?\b|<stub ")
# Gone when the report is read, and another in each run.
_STAGING_FOLDER = re.compile(r"(?<=\()[^()]*/opmatrix-fakes-\w+/site-\w+/")
# Keeps the cell from being closed by the garbage collector.
_entered: list[object] = []

_DEPTH = 3
_BREADTH = 200


def observe(target: Target, scenario: Scenario, interrupt_at: int | None) -> Outcome:
    outcome = Outcome(available=available(target, scenario))
    # Never left: the process ends with the scenario, and leaving would only cost time.
    cell = inject(scenario.cell, scenario.host, scenario.fault, stub=target.stubs, supports=scenario.supports)
    _entered.append(cell)
    cell.__enter__()
    os.environ.update(target.env)
    # After the cell's own folder, and before anything installed under the same name.
    sys.path[1:1] = target.search_path
    use_own_fleet(map(Path, target.search_path), Path(sys.path[0]))
    sys.meta_path.insert(0, InitSkipper(target.skip_init))
    if inferred := stubs.install([], target.infer_stubs, target.needed):
        outcome.stood_in, outcome.optional = inferred.names, inferred.optional
    stand_ins = stubs.runtime()
    stand_ins.contrary = target.contrary
    handlers, proxy, imports = HandlerWatch(target), ProxyWatch(target), ImportWatch(target, interrupt_at)

    try:
        for parent in target.parents:
            importlib.import_module(parent)
        if target.module not in sys.modules:
            handlers.restore()
        _use(importlib.import_module(target.module), target, outcome)
    except BaseException as error:
        _describe(error, target, imports.imports, outcome)
        lacking = tracebacks.module_at_fault(tracebacks.root_cause(error))
        if inferred and lacking in inferred.incomplete - {target.module, *target.parents}:
            outcome.hollow = lacking

    for entry in imports.imports:
        failure = _said(entry.error) if entry.error else None
        dropped = tracebacks.dropped_at(entry.error) if entry.error else None
        outcome.imports.append(Tried(entry.module, entry.members, entry.stack, failure, dropped))
        if isinstance(entry.error, KeyboardInterrupt) and not outcome.interrupted:
            outcome.swallowed_at = tracebacks.caught_at(entry.error) or _where(entry.stack, target)
            break
    outcome.defined_at = outcome.defined_at or _where([], target)
    if handlers.removed_at is not None:
        outcome.handlers_removed_at = _where(handlers.removed_at, target)
    if proxy.left_global_at is not None:
        outcome.proxy_left_global_at = _where(proxy.left_global_at, target)
    for limit in importlib.import_module("opmatrix_fakes.unmodelled").reached[:1]:
        outcome.limit, outcome.limit_at = str(limit), tracebacks.raised_at(limit) or outcome.defined_at
    outcome.guesses = list(dict.fromkeys(stand_ins.guesses))
    outcome.wrong_call = next(iter(stand_ins.refusals), outcome.wrong_call)
    return outcome


def available(target: Target, scenario: Scenario) -> dict[str, str | None]:
    return {operator: _provider(operator, target, scenario) for operator in LOADABLE}


def _provider(operator: str, target: Target, scenario: Scenario) -> str | None:
    order = target.env.get(order_variable(operator), "").strip()
    never_loads = scenario.fault == "ctrl-c" or scenario.departure.fatal
    # The tests hold the loader to what is stated, which spares a second import of the providers.
    with suppress(NotStated):
        if never_loads or not order:
            return scenario.expected(operator)
    if never_loads:
        return None
    with inject(scenario.cell, scenario.host, scenario.fault, supports=scenario.supports):
        return opmatrix.resolve(operator, order or None).provider


def _use(module: ModuleType, target: Target, outcome: Outcome) -> None:
    if target.attribute:
        try:
            value = attribute_of(module, target.attribute)
        except AttributeError:
            outcome.name_trouble = f"{target.module} has no {target.attribute}. Check the name after the colon."
            return
        if not callable(value) or identify(value) or isinstance(value, stubs.runtime().Stub):
            outcome.returned = winners([value])
            return
        if code := getattr(inspect.unwrap(value), "__code__", None):
            outcome.defined_at = Place(code.co_filename, code.co_firstlineno)
        arguments = _arguments(value, target)
        if arguments is None:
            outcome.name_trouble = (
                f"{target.attribute} needs arguments. The probe passes none, or the name given with --operator; "
                "point it at a function that wraps the call."
            )
            return
        outcome.returned = winners([value(*arguments)])
    outcome.held = winners(value for name, value in list(vars(module).items()) if name != "__builtins__")


def _arguments(function: Any, target: Target) -> list[str] | None:
    try:
        signature = inspect.signature(function)
    except ValueError:
        return []
    for arguments in ([], [target.operator] if target.operator else []):
        try:
            signature.bind(*arguments)
        except TypeError:
            continue
        return arguments
    return None


def _describe(error: BaseException, target: Target, imports: list[ProviderImport], outcome: Outcome) -> None:
    outcome.raised = _said(error)
    outcome.raised_at = tracebacks.raised_at(error)
    # A program that answers Ctrl-C by exiting has not swallowed it.
    outcome.interrupted = isinstance(error.__context__ if isinstance(error, SystemExit) else error, KeyboardInterrupt)
    skips = any(kind.__name__ in ("Skipped", "SkipTest") for kind in type(error).__mro__)
    ends_a_script = isinstance(error, SystemExit) and target.discovered and not target.parents
    outcome.raised_import_error = isinstance(error, ImportError) or skips or ends_a_script
    outcome.raised_by_provider = tracebacks.raised_by_provider(error)

    missing = (tracebacks.missing_import(link, target) for link in shown(error))
    outcome.wrong_call = next(filter(None, missing), None)
    cause = tracebacks.root_cause(error)
    if cause is not error:
        outcome.cause, outcome.cause_at = _said(cause), tracebacks.raised_at(cause)
    outcome.missing = tracebacks.needed_dependency(cause)
    if not outcome.missing and _STUB_IN_A_MESSAGE.search(str(cause)):
        outcome.wrong_call = f"A stub cannot serve here: {outcome.root_cause}. Install the package that it stands for."
    import_errors = [entry.error for entry in imports if entry.error]
    if not import_errors:
        outcome.obstacle = tracebacks.failing_import(error, target)
    if hidden := tracebacks.hidden_cause(error, import_errors):
        outcome.hidden_cause = one_line(hidden)


def _said(error: BaseException) -> str:
    return one_line(_STAGING_FOLDER.sub("", headline(error)))


def _where(stack: list[Place], target: Target) -> Place:
    """The innermost line of the target's, or failing that the top of its file."""
    return stack[0] if stack else Place(getattr(sys.modules.get(target.module), "__file__", None) or target.module, 1)


def winners(values: Iterable[object]) -> dict[str, str]:
    """From each operator to its provider. A provider outranks Paddle's built-in, which is often imported as well."""
    found: dict[str, str] = {}
    for value in values:
        for operator, provider in _search(value, _DEPTH):
            if found.get(operator, "paddle") == "paddle":
                found[operator] = provider
    return found


def _search(value: object, depth: int) -> Iterator[tuple[str, str]]:
    if identity := identify(value):
        yield identity
    elif depth:
        for part in islice(_parts(value), _BREADTH):
            yield from _search(part, depth - 1)


def _parts(value: object) -> Iterable[object]:
    # By type and through object's own lookup, so that none of the target's code runs.
    kind = type(value)
    if issubclass(kind, ModuleType):
        return ()
    if issubclass(kind, type):
        return [*own_attributes(value).values(), *type.__getattribute__(value, "__bases__")]
    if issubclass(kind, dict):
        return dict.values(value)  # type: ignore[arg-type]
    for container in (list, tuple, set, frozenset):
        if issubclass(kind, container):
            return container.__iter__(value)  # type: ignore[arg-type]
    if type(value) is partial:
        return (value.func,)
    if type(value) is MethodType:
        return (value.__self__,)
    if type(value) is FunctionType:
        return [*vars(value).values(), *_closure(value)]
    return [*own_attributes(value).values(), *_slots(value)]


def _slots(value: object) -> Iterator[object]:
    for owner in type(value).__mro__:
        for member in vars(owner).values() if "__slots__" in vars(owner) else ():
            if type(member) is MemberDescriptorType:
                with suppress(AttributeError):
                    yield member.__get__(value)


def _closure(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a name that was never bound
            yield cell.cell_contents
