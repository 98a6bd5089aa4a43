"""In a child process: run the target once, in one scenario, and note what it did and which operators it got."""

from __future__ import annotations

import importlib
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import opmatrix
from opmatrix.child.endings import lack_of_room
from opmatrix.errors import headline, shown
from opmatrix.loader import Unavailable
from opmatrix.loader.catalog import LOADABLE, OPERATORS
from opmatrix.loader.resolver import order_variable
from opmatrix.matrix.expected import NotStated
from opmatrix.matrix.inject import stubs
from opmatrix.matrix.inject.injection import inject
from opmatrix.matrix.inject.own_fleet import use_own_fleet
from opmatrix.matrix.inject.stubs import InitSkipper
from opmatrix.matrix.scenarios import Scenario
from opmatrix.probe import subprocesses, tracebacks
from opmatrix.probe.outcome import Outcome, Place, Tried
from opmatrix.probe.target import Target
from opmatrix.probe.use import Use, top_of
from opmatrix.probe.watch import CardWatch, HandlerWatch, ImportWatch, ProviderImport, ProxyWatch
from opmatrix.text import one_line

_STUB_IN_A_MESSAGE = re.compile(r"\bStub(Base|Module)?\b|<stub ")
# Gone when the report is read, and another in each run.
_STAGING_FOLDER = re.compile(r"(?<=\()[^()]*/opmatrix-fakes-\w+/site-\w+/")
# Keeps the cell from being closed by the garbage collector.
_entered: list[object] = []


def observe(target: Target, scenario: Scenario, interrupt_at: int | None) -> Outcome:
    outcome = Outcome(available=available(target, scenario))
    # Never left: the process ends with the scenario, and leaving would only cost time.
    cell = inject(scenario.cell, scenario.host, scenario.fault, stub=target.stubs, supports=scenario.supports)
    _entered.append(cell)
    cell.__enter__()
    os.environ.update(target.env)
    subprocesses.pass_on(scenario, target.stubs)
    # A module that parses its command line must not get the probe's.
    sys.argv[:] = [target.spec]
    # After the cell's own folder, and before anything installed under the same name.
    sys.path[1:1] = target.search_path
    use_own_fleet(map(Path, target.search_path), Path(sys.path[0]))
    sys.meta_path.insert(0, InitSkipper(target.skip_init))
    if inferred := stubs.install([], target.infer_stubs, target.needed):
        outcome.stood_in, outcome.optional = inferred.names, inferred.optional
    stand_ins = stubs.runtime()
    stand_ins.contrary = target.contrary
    handlers, proxy, imports = HandlerWatch(target), ProxyWatch(target), ImportWatch(target, interrupt_at)
    card, use = CardWatch(), Use(target, outcome)

    try:
        for parent in target.parents:
            importlib.import_module(parent)
        if target.module not in sys.modules:
            handlers.restore()
        use.run(importlib.import_module(target.module))
    except BaseException as error:
        if isinstance(error, OSError) and lack_of_room(error):
            raise
        _describe(error, target, imports.imports, outcome)
        lacking = tracebacks.module_at_fault(tracebacks.root_cause(error))
        if inferred and lacking in inferred.incomplete - {target.module, *target.parents}:
            outcome.hollow = lacking

    for entry in imports.imports:
        failure = _said(entry.error) if entry.error else None
        dropped = tracebacks.dropped_at(entry.error) if entry.error else None
        outcome.imports.append(Tried(entry.module, entry.members, entry.stack, failure, dropped, entry.gave))
        if isinstance(entry.error, KeyboardInterrupt) and not outcome.interrupted:
            outcome.swallowed_at = tracebacks.caught_at(entry.error) or _where(entry.stack, target)
            break
    outcome.defined_at = outcome.defined_at or top_of(target)
    loaded = [*(pair for entry in imports.imports for pair in entry.gave.items()), *(each[:2] for each in use.found)]
    outcome.copies = [pair for pair in dict.fromkeys(loaded) if pair[0] in OPERATORS and pair[1] != "paddle"]
    outcome.asked_for_the_card = card.was_asked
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


def _describe(error: BaseException, target: Target, imports: list[ProviderImport], outcome: Outcome) -> None:
    outcome.raised = _said(error)
    outcome.raised_at = tracebacks.raised_at(error)
    # A program that answers Ctrl-C by exiting has not swallowed it.
    outcome.interrupted = isinstance(error.__context__ if isinstance(error, SystemExit) else error, KeyboardInterrupt)
    skips = any(kind.__name__ in ("Skipped", "SkipTest") for kind in type(error).__mro__)
    ends_a_script = isinstance(error, SystemExit) and target.discovered and not target.parents
    outcome.raised_import_error = isinstance(error, ImportError) or skips or ends_a_script
    outcome.gave_up = not ends_a_script and (
        isinstance(error, ImportError) or (isinstance(error, SystemExit) and bool(error.code))
    )
    outcome.raised_by_provider = tracebacks.raised_by_provider(error)

    missing = (tracebacks.missing_import(link, target) for link in shown(error))
    outcome.wrong_call = next(filter(None, missing), None)
    cause = tracebacks.root_cause(error)
    if cause is not error:
        outcome.cause, outcome.cause_at = _said(cause), tracebacks.raised_at(cause)
    outcome.missing = tracebacks.needed_dependency(cause)
    if not outcome.missing and _STUB_IN_A_MESSAGE.search(str(cause)):
        outcome.wrong_call = f"A stub cannot be used here: {outcome.root_cause}. Install the real package."
    import_errors = [entry.error for entry in imports if entry.error]
    # The import system names the module that it failed on. A raise statement seldom does.
    is_meant = isinstance(cause, SystemExit) or (isinstance(cause, ImportError) and not cause.name)
    outcome.by_accident = not (is_meant or cause in import_errors or tracebacks.raised_by_provider(cause))
    outcome.is_a_refusal = is_meant and cause not in import_errors and type(cause).__name__ != Unavailable.__name__
    if not import_errors:
        outcome.obstacle = tracebacks.failing_import(error, target)
    if hidden := tracebacks.hidden_cause(error, import_errors):
        outcome.hidden_cause = one_line(hidden)


def _said(error: BaseException) -> str:
    return one_line(_STAGING_FOLDER.sub("", headline(error)))


def _where(stack: list[Place], target: Target) -> Place:
    """The innermost line of the target's, or failing that the top of its file."""
    return stack[0] if stack else top_of(target)
