"""From what the user typed and configured to targets, and from those to results. One that fails loses no other."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path

from opmatrix import masking
from opmatrix.child import process
from opmatrix.child.entry_points import is_file
from opmatrix.errors import UsageError
from opmatrix.matrix.scenarios import Scenario, chosen_scenarios, supported, with_baselines
from opmatrix.probe import runner
from opmatrix.probe.config import Acceptance, Config, Entry, Options
from opmatrix.probe.discovery import Found, discover
from opmatrix.probe.outcome import Outcome, Place
from opmatrix.probe.rules import finding_at
from opmatrix.probe.runner import Probed, Runner
from opmatrix.probe.sharing import SharedRunner
from opmatrix.probe.target import DEFAULT_TIMEOUT, Target, is_folder, locate


@dataclass(frozen=True)
class Plan:
    target: Target
    scenarios: list[Scenario]
    accept: list[Acceptance]
    strict: bool
    # Where discovery saw it, and why it cannot be run at all.
    found: Found | None = None
    # For a configured target: what discovery saw in its file, which the target replaces.
    replaces: Found | None = field(default=None, compare=False)


def plans(spec: str | None, config: Config, flags: Options) -> list[Plan]:
    """Everything is checked before anything runs."""
    configured = [replace(entry, spec=_from_here(entry.spec, config.folder)) for entry in config.entries]
    if spec is None and not configured:
        raise UsageError(
            "Nothing to probe. Name a folder or a target, as in `opmatrix probe .` or "
            "`opmatrix probe myapp/moe.py:load_deep_ep`, or list targets under [tool.opmatrix] in pyproject.toml."
        )
    single = [entry for entry in configured if not is_folder(entry.spec)]
    if spec is not None and not is_folder(spec):
        wanted = locate(spec, config.folder)[:2]
        # A configured target keeps its options and accepted findings, however it is spelled.
        alike = [entry for entry in single if locate(entry.spec, config.folder)[:2] == wanted]
        best = min(alike, key=lambda entry: entry.options.env != flags.env, default=Entry(spec, config.options))
        return [_plan(replace(best, spec=spec), config, flags)]
    # A target that is configured must not lose the stubs that it had as part of the folder.
    defaults = Options() if spec is None else Options(infer_stubs=True)
    named = [_plan(replace(entry, options=defaults.then(entry.options)), config, flags) for entry in single]
    folders = [entry for entry in configured if is_folder(entry.spec)]
    if spec is None:
        found = [plan for entry in folders for plan in _in_folder(entry, named, config, flags)]
        own = (next((other for other in found if other == plan), plan) for plan in named)
        return [*own, *(plan for plan in found if plan not in named)]
    same = (entry for entry in folders if Path(entry.spec).resolve() == Path(spec.strip()).resolve())
    return _in_folder(next(same, Entry(spec.strip(), config.options)), named, config, flags)


def run(planned: Sequence[Plan]) -> Iterator[Probed]:
    """In the order given. A single target that the user named, and that cannot run, is a usage error."""
    if len(planned) == 1 and not planned[0].found:
        yield runner.probe(planned[0].target, planned[0].scenarios)
        return
    runner.prepare(with_baselines(scenario for plan in planned for scenario in plan.scenarios))
    for _, alike in groupby(planned, _conditions):
        group = list(alike)
        shared = _run_shared(group) if group[0].found and runner.can_fork() else []
        yield from shared
        # All of them, or those that a crash of the shared process has left.
        yield from (_probe(plan) for plan in group[len(shared) :])


def _in_folder(entry: Entry, named: Sequence[Plan], config: Config, flags: Options) -> list[Plan]:
    folder, planned = Path(entry.spec), []
    options = Options(infer_stubs=True).then(entry.options)
    for found in discover(folder):
        file = os.path.relpath(found.file) if not found.file.is_absolute() else str(found.file)
        spec = f"{file}:{found.name}" if found.name else file
        try:
            plan = _plan(Entry(spec, options.then(Options(found.operator)), entry.accept), config, flags)
        except UsageError as error:
            found = replace(found, trouble=found.trouble or ("cannot-run", str(error)))
            plan = replace(
                _plan(Entry("unread", options, entry.accept), config, flags), target=Target(spec, "", None, [])
            )
        # Inside a package, a folder on the path would let its modules shadow others of their names.
        places = dict.fromkeys([*plan.target.search_path, str(folder.resolve()), str(folder.resolve() / "src")])
        search_path = [place for place in places if Path(place).is_dir() and not Path(place, "__init__.py").exists()]
        target = replace(plan.target, search_path=search_path, discovered=True)
        # What is configured for a module says best how to run it.
        own = [other for other in named if other.target.module == target.module]
        planned += [replace(other, replaces=found) for other in own if other not in planned]
        if not any(other.target.attribute == target.attribute or not target.attribute for other in own):
            planned.append(replace(plan, target=target, found=found))
    if not planned:
        raise NothingFound(f"No module in {folder} imports an operator or its root. Check the folder.")
    return planned


class NothingFound(Exception):
    """No usage error, and no pass either."""


def _plan(entry: Entry, config: Config, flags: Options) -> Plan:
    options = entry.options.then(flags)
    masking.remember(options.env)
    module, attribute, search_path = locate(entry.spec, config.folder)
    target = Target(
        entry.spec,
        module,
        attribute,
        search_path,
        options.operator,
        options.env,
        options.stub,
        options.skip_init,
        options.timeout or DEFAULT_TIMEOUT,
        bool(options.infer_stubs),
        supports=supported(options.supports),
    )
    scenarios = chosen_scenarios(options.cell, options.host, options.fault, bool(options.all), target.supports)
    return Plan(target, scenarios, entry.accept, bool(options.strict))


def _from_here(spec: str, folder: Path) -> str:
    """A configured file or folder, spelled so that a replay works in the current folder."""
    if not (is_file(spec) or spec.strip() == "."):
        return spec
    path = os.path.relpath(folder / spec.strip())
    return f"{path}/" if Path(path).is_dir() else path


def _conditions(plan: Plan) -> object:
    return bool(plan.found), plan.target.env, plan.target.stubs, plan.target.skip_init, plan.target.search_path


def _probe(plan: Plan, run: Runner | None = None) -> Probed:
    found, stopped = plan.found, Outcome()
    kind, message = (found and found.trouble) or ("cannot-run", "")
    try:
        if not message:
            probed = runner.probe(plan.target, plan.scenarios, run)
            if found and probed.gap and probed.gap.kind == "not-reached":
                gap = finding_at("not-reached", Place(str(found.file), found.line), _NOT_REACHED, _HOW_TO_REACH)
                return replace(probed, rows=[row for row in probed.rows if row.findings], gap=gap)
            return probed
    except UsageError as error:
        message, stopped = str(error), getattr(error, "outcome", stopped)
    where = Place(str(found.file), found.line) if found else Place(re.sub(r":[\w.]+$", "", plan.target.spec), 1)
    gap = finding_at(kind, stopped.began_at or where, message, "")
    return Probed(plan.target, [], [], False, gap, stopped.stood_in)


def with_unreached_imports(done: Sequence[tuple[Plan, Probed]]) -> Iterator[tuple[Plan, Probed]]:
    """A module that loads one operator may import another behind a switch, which must not pass unseen."""
    reached = {(Path(file).resolve(), line) for _, probed in done for file, line in probed.reached}
    told = {found.file for plan, probed in done if (found := plan.found or plan.replaces) and probed.gap}
    for plan, probed in done:
        # With fewer scenarios, it is no news that some lines do not run.
        is_whole = set(chosen_scenarios(supports=plan.target.supports)) <= set(plan.scenarios)
        if (found := plan.found or plan.replaces) and found.file not in told and is_whole:
            told.add(found.file)
            if lines := [line for line in found.imports if (found.file.resolve(), line) not in reached]:
                others = f" The same is true at line {', '.join(map(str, lines[1:]))}." if lines[1:] else ""
                gap = finding_at("not-reached", Place(str(found.file), lines[0]), _NOT_REACHED + others, _HOW_TO_REACH)
                probed = replace(probed, gap=gap)
        yield plan, probed


_NOT_REACHED = "No scenario reaches this import. It needs a setting, or a call that the probe does not make."
_HOW_TO_REACH = "Name a function that reaches it as FILE:NAME, set a variable with --env, or test it with the plugin."


def _run_shared(group: Sequence[Plan]) -> list[Probed]:
    """In a child, so that what it imports for the targets does not stay in this process."""

    def work() -> Iterator[Probed]:
        shared = SharedRunner([plan.target for plan in group])
        return (_probe(plan, shared) for plan in group)

    return process.fork(work, timeout=math.inf).wait().messages
