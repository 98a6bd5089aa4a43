"""Run many targets fast. Each scenario is still a process of its own, forked from one that learns from the others.

It keeps the libraries that have nothing to do with the cell imported, and the other modules compiled. It also leaves
out a scenario that differs from an earlier one only in what the target never looked at.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import importlib.util
import os
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib.machinery import SourceFileLoader
from itertools import accumulate
from types import CodeType
from typing import Any, NamedTuple

from opmatrix.child import process
from opmatrix.child.imports import Import, watch_requests
from opmatrix.loader import proxy
from opmatrix.loader.catalog import PACKAGE
from opmatrix.matrix.cells import RUNTIME, WITH_FLASH_MASK
from opmatrix.matrix.distributions import describe, normalised, top_level_names
from opmatrix.matrix.inject import stubs
from opmatrix.matrix.inject.hearing import in_paddle
from opmatrix.matrix.inject.own_fleet import OLD_ROOT
from opmatrix.matrix.marks import is_fake, own_attributes
from opmatrix.matrix.scenarios import Scenario
from opmatrix.probe import subprocesses
from opmatrix.probe.observer import available, observe
from opmatrix.probe.outcome import Outcome
from opmatrix.probe.runner import Job, outcome_of
from opmatrix.probe.target import Target

_EVERY_DISTRIBUTION = "*"


class _Learnt(NamedTuple):
    """What a scenario asked for, the modules that can stay imported, and the files of those that cannot."""

    asked: set[str]
    libraries: list[str]
    sources: dict[str, str]


class SharedRunner:
    """For targets that have the same variables, stubs and search path. Nothing that it imports is undone."""

    def __init__(self, targets: Sequence[Target]) -> None:
        self._own = {target.module.partition(".")[0] for target in targets}
        self._own.update(name.partition(".")[0] for name in (*targets[0].stubs, *targets[0].skip_init))
        # Projects keep PyTorch out of their process, so it must not come in ahead of them.
        self._own.update(["torch"] if importlib.util.find_spec("torch") else [])
        os.environ.update(targets[0].env)
        self._search_path = targets[0].search_path
        self._code: dict[str, CodeType | None] = {}
        loader_type: Any = SourceFileLoader
        read = loader_type.get_code
        loader_type.get_code = lambda loader, name: self._code.get(loader.path) or read(loader, name)

    def __call__(self, target: Target, jobs: Sequence[Job]) -> list[Outcome]:
        outcomes: dict[Job, Outcome] = {}
        started: list[Job] = []
        seen: list[tuple[Scenario, set[str], Outcome]] = []

        def starters() -> Iterator[Callable[[], process.Child]]:
            for job in jobs:
                scenario, interrupt_at = job
                alike = (outcome for at, asked, outcome in seen if _view(at, asked) == _view(scenario, asked))
                if interrupt_at is None and (twin := next(alike, None)):
                    outcomes[job] = replace(twin, available=available(target, scenario))
                else:
                    started.append(job)
                    yield partial(process.fork, _observe_and_learn, target, *job, self._own, timeout=target.timeout)

        with contextlib.closing(process.run_all(starters())) as endings:
            for position, finished in endings:
                scenario, interrupt_at = job = started[position]
                outcomes[job] = outcome_of(finished)
                for learnt in finished.messages[1:]:
                    self._keep(learnt.libraries, learnt.sources)
                    if interrupt_at is None:
                        seen.append((scenario, learnt.asked, outcomes[job]))
        return [outcomes[job] for job in jobs]

    def _keep(self, libraries: list[str], sources: dict[str, str]) -> None:
        path = list(sys.path)
        sys.path[:0] = self._search_path
        for name in libraries:
            # It may need what the target did first. Then each scenario imports it as before.
            with contextlib.suppress(Exception, SystemExit):
                importlib.import_module(name)
        sys.path[:] = [entry for entry in sys.path if entry in path or entry not in self._search_path]
        for name, file in sources.items():
            if file not in self._code:
                self._code[file] = SourceFileLoader(name, file).get_code(name)
        gc.freeze()


def _view(scenario: Scenario, asked: Collection[str]) -> tuple[object, ...]:
    """All that a target can know of the scenario, if it asks for these modules and distributions only."""
    fault, seen, loads = scenario.departure, [], False
    for name in scenario.distributions:
        packages, operators = _names(name)
        if _EVERY_DISTRIBUTION in asked or not operators.isdisjoint(asked):
            seen.append(name)
            loads = True
        elif not packages.isdisjoint(asked):
            seen.append(name.removesuffix(WITH_FLASH_MASK))
    troubled = fault.trouble and (loads or "device" in fault.trouble)
    return scenario.host, seen, fault.name if troubled or fault.paddle_lacks or fault.empty_folders else None


@cache
def _names(distribution: str) -> tuple[set[str], set[str]]:
    """The names by which a fake can be found, and those of them that load an operator."""
    fake = describe(distribution)
    modules = set() if distribution == RUNTIME else fake.modules
    return {*modules, normalised(fake.name)}, {OLD_ROOT if module == PACKAGE else module for module in modules}


def _observe_and_learn(
    target: Target, scenario: Scenario, interrupt_at: int | None, own: set[str]
) -> Iterator[Outcome | _Learnt]:
    # The process is short-lived, and a collection would copy every page that it shares with its parent.
    gc.disable()
    before, lookups = set(sys.modules), _Lookups()
    yield observe(target, scenario, interrupt_at)

    fresh = {name: module for name, module in list(sys.modules.items()) if name not in before}
    # The modules whose import may differ between cells. A tied package ties its submodules.
    tied = {"paddle", "opmatrix", *top_level_names(), *own}
    tied.update(name for name, module in fresh.items() if is_fake(module) or _holds_the_torch_proxy(module))
    lookups.uses.pop("__main__", None)
    while more := {user for user, used in lookups.uses.items() if not used.isdisjoint(tied)} - tied:
        tied |= more
    libraries, sources = [], {}
    for name, module in fresh.items():
        spec = own_attributes(module).get("__spec__")
        if spec is None or is_fake(module):
            continue
        # Paddle's own code never hears the simulated host.
        if tied.isdisjoint(_with_parents(name)) or in_paddle(name):
            libraries.append(name)
        elif type(spec.loader) is SourceFileLoader and stubs.is_unrelated(name):
            sources[name] = spec.origin
    # Nobody has watched what another interpreter looked at.
    unseen = {_EVERY_DISTRIBUTION} if subprocesses.any_entered_the_cell() else set()
    yield _Learnt(lookups.asked | unseen, libraries, sources)


def _holds_the_torch_proxy(module: object) -> bool:
    return any(map(proxy.is_module, own_attributes(module).values()))


def _with_parents(name: str) -> Iterator[str]:
    return accumulate(name.split("."), lambda parent, child: f"{parent}.{child}")


class _Lookups:
    """Notes which modules and distributions are asked for, and which module uses which."""

    def __init__(self) -> None:
        self.asked: set[str] = set()
        self.uses: defaultdict[str, set[str]] = defaultdict(set)
        watch_requests(self._watch)
        sys.meta_path.insert(0, self)

    def _watch(self, request: Import, do_import: Callable[[], Any]) -> Any:
        module, members, importer = request
        if importer is None:
            # No finder hears of a module that is imported already.
            self.find_spec(module)
        elif _is_a_user(importer):
            self.uses[importer].update(_with_parents(module), (f"{module}.{member}" for member in members))
        return do_import()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        self.asked.add(name)
        callers = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe(1)))
        self.uses[next(filter(_is_a_user, callers), "opmatrix")].update(_with_parents(name))

    def find_distributions(self, context: Any = None) -> tuple[()]:
        self.find_spec(normalised(getattr(context, "name", None) or _EVERY_DISTRIBUTION))
        return ()


def _is_a_user(module: str) -> bool:
    package = module.partition(".")[0]
    return package != "opmatrix" and package not in sys.stdlib_module_names
