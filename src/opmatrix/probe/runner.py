"""Run one target in each scenario, each in a process of its own, and judge it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from opmatrix import source
from opmatrix.child import process
from opmatrix.errors import UsageError
from opmatrix.matrix.cells import HOSTS
from opmatrix.matrix.inject import injection
from opmatrix.matrix.scenarios import Scenario, with_baselines
from opmatrix.probe.observer import observe
from opmatrix.probe.outcome import Outcome, Place
from opmatrix.probe.rules import Finding, Judge, by_what_is_returned, finding_at, judged_operators, swallowed
from opmatrix.probe.target import Target

# A scenario, and the import at which to press Ctrl-C.
Job = tuple[Scenario, int | None]
Runner = Callable[[Target, Sequence[Job]], list[Outcome]]

# Of the optional modules that were missing, how many of the last may have caused a failure.
_SUSPECTS = 5
_DEVICES = "CUDA_VISIBLE_DEVICES"
_imported_without_gpus = False


@dataclass(frozen=True)
class Row:
    scenario: Scenario
    outcome: Outcome
    summary: str
    findings: list[Finding]


@dataclass(frozen=True)
class Probed:
    target: Target
    operators: list[str]
    rows: list[Row]
    got_an_operator: bool
    # What kept the target as a whole from being tested.
    gap: Finding | None = None
    stood_in: list[str] = field(default_factory=list)
    # The lines from which a provider was imported.
    reached: list[Place] = field(default_factory=list)


class CannotRun(UsageError):
    def __init__(self, message: str, outcome: Outcome) -> None:
        super().__init__(message)
        self.outcome = outcome


def _everything_loads(target: Target) -> Scenario:
    return Scenario("both+flash_mask", supports=target.supports)


def run_jobs(target: Target, jobs: Sequence[Job]) -> list[Outcome]:
    start = process.fork if can_fork() else process.spawn
    starters = [
        partial(start, observe, target, scenario, interrupt_at, timeout=target.timeout)
        for scenario, interrupt_at in jobs
    ]
    with closing(process.run_all(starters)) as endings:
        outcomes = {position: outcome_of(finished) for position, finished in endings}
    return [outcomes[position] for position in range(len(jobs))]


def outcome_of(finished: process.Finished) -> Outcome:
    return (
        finished.messages[0]
        if finished.messages
        else Outcome(died=finished.ending, timed_out=finished.timed_out, output=finished.output)
    )


def probe(target: Target, scenarios: Sequence[Scenario], run: Runner | None = None) -> Probed:
    """Raises UsageError for a target that cannot run."""
    run = run or run_jobs
    everything = with_baselines(scenarios)
    prepare(everything)
    target, outcomes = _outcomes(target, everything, run)
    usable = [outcome for outcome in outcomes.values() if not (outcome.raised or outcome.died)]
    if usable and all(outcome.name_trouble for outcome in usable):
        raise UsageError(str(usable[0].name_trouble))
    is_empty_handed = not any(outcome.returned or outcome.held for outcome in outcomes.values())
    if is_empty_handed and not target.discovered and any(outcome.gave_an_object for outcome in outcomes.values()):
        target, outcomes = _outcomes(replace(target, insists=True), everything, run)
    _check_guesses(target, outcomes, run)
    outcomes = by_what_is_returned(outcomes)

    operators = judged_operators(outcomes, target.operator)
    got_an_operator = any(outcome.winner(operator) for outcome in outcomes.values() for operator in operators)
    best = outcomes[_everything_loads(target)]
    on_gpus = [outcome for scenario, outcome in outcomes.items() if HOSTS[scenario.host].capability]
    if best.obstacle and not best.limit and not any(outcome.returned or outcome.held for outcome in on_gpus):
        raise CannotRun(best.obstacle, best)
    never_loads = not (got_an_operator or usable or best.limit)
    if target.discovered and never_loads and not any(entry.error for entry in best.imports):
        ending = f"The process {best.died}" if best.died else f"It raises {best.root_cause}"
        remedy = "Install the packages that were replaced by stubs" if best.stood_in else "Repair that"
        raise CannotRun(f"{ending}, even where every operator loads. {remedy}, or --stub what fails.", best)
    judge = Judge(outcomes, operators)
    findings = {scenario: list(judge.findings(scenario)) for scenario in scenarios}
    interrupts = _interrupts({scenario: outcomes[scenario] for scenario in scenarios})
    for sharing, outcome in zip(interrupts.values(), run(target, list(interrupts)), strict=True):
        for scenario in sharing if outcome.swallowed_at else ():
            findings[scenario].append(swallowed(outcome))

    rows = [
        Row(at, outcomes[at], _summary(at, outcomes[at], operators, judge), list(dict.fromkeys(listed)))
        for at, listed in findings.items()
    ]
    stood_in = sorted({name for outcome in outcomes.values() for name in outcome.stood_in})
    reached = {at for outcome in outcomes.values() for entry in outcome.imports for at in entry.stack[:1]}
    gap = _gap(target, outcomes, got_an_operator)
    return Probed(target, operators, rows, got_an_operator, gap, stood_in, list(reached))


def _outcomes(target: Target, scenarios: Sequence[Scenario], run: Runner) -> tuple[Target, dict[Scenario, Outcome]]:
    """One scenario goes first, since what stops it will most often stop them all."""
    outcomes: dict[Scenario, Outcome] = {}
    for batch in (
        [_everything_loads(target)],
        [scenario for scenario in scenarios if scenario != _everything_loads(target)],
    ):
        outcomes.update(zip(batch, run(target, [(scenario, None) for scenario in batch]), strict=True))
        missing = {outcome.missing for outcome in outcomes.values() if outcome.missing} - set(target.needed)
        stuck = [at for at in batch if outcomes[at].hollow or (at == _everything_loads(target) and outcomes[at].raised)]
        if stuck and not missing:
            missing = _optional_in_name_only(target, stuck[0], outcomes[stuck[0]], run)
        if missing and target.infer_stubs:
            return _outcomes(replace(target, needed=[*target.needed, *sorted(missing)]), scenarios, run)
        for scenario, outcome in outcomes.items():
            if outcome.wrong_call:
                raise CannotRun(outcome.wrong_call + _also_missing(target, scenario, outcome, run), outcome)
        if target.discovered and (first := outcomes[_everything_loads(target)]).timed_out:
            raise UsageError(
                f"The process {first.died}. If it is a script, guard it with __main__; or raise --timeout."
            )
    return target, outcomes


def _optional_in_name_only(target: Target, scenario: Scenario, stuck: Outcome, run: Runner) -> set[str]:
    """As in `triton = None` followed by `@triton.jit`: a module that is guarded, and without which the target fails."""
    suspects = list(dict.fromkeys(reversed(stuck.optional)))[:_SUSPECTS]
    for name in filter(None, [*suspects, stuck.hollow]):
        (other,) = run(replace(target, needed=[*target.needed, name]), [(scenario, None)])
        # A stand-in that takes a provider's place would hide the very failure that we look for.
        keeps_providers = len(other.imports) >= len(stuck.imports)
        if keeps_providers and not other.died and other.began_at != stuck.began_at:
            return {name}
    return set()


def _also_missing(target: Target, scenario: Scenario, outcome: Outcome, run: Runner) -> str:
    if not outcome.missing or target.infer_stubs:
        return ""
    (further,) = run(replace(target, infer_stubs=True), [(scenario, None)])
    others = ", ".join(name for name in further.stood_in if name != outcome.missing)
    return f". Also missing: {others}. --infer-stubs replaces them all with stubs." if others else ""


def _check_guesses(target: Target, outcomes: Mapping[Scenario, Outcome], run: Runner) -> None:
    """A stand-in's guess must not decide what is loaded. If the other guess ends the import, there was no choice."""
    guessed = {tuple(outcome.guesses): at for at, outcome in outcomes.items() if outcome.guesses}
    others = run(replace(target, contrary=True), [(scenario, None) for scenario in guessed.values()])
    for (guesses, scenario), other in zip(guessed.items(), others, strict=True):
        loaded = [(side.returned, side.held, side.imports, side.raised) for side in (outcomes[scenario], other)]
        if not (other.raised or other.died) and loaded[0] != loaded[1]:
            raise UsageError(f"A stub would decide the result: {'; '.join(guesses[-3:])}. Install its package.")


def _gap(target: Target, outcomes: Mapping[Scenario, Outcome], got_an_operator: bool) -> Finding | None:
    best = outcomes[_everything_loads(target)]
    if got_an_operator or best.limit:
        return None
    imports = [entry for outcome in outcomes.values() for entry in outcome.imports]
    # A module in a folder may want no more than a flag or a custom op.
    if target.discovered and any(not entry.error for entry in imports) and not best.raised:
        return None
    stopped = next(((at, outcomes[at]) for at in outcomes if outcomes[at].raised), None)
    failed = next((entry for entry in best.imports if entry.error), None)
    return finding_at(
        "not-reached" if target.discovered and not imports else "cannot-run",
        failed.stack[0] if failed and failed.stack else best.began_at or best.defined_at,
        "The target got no operator in any scenario.",
        f"For every module in the folder, write {target.spec}/ with a slash."
        if Path(target.spec).is_dir()
        else "The probe looks in what the callable returns and in the module's globals. "
        "Name the loader as MODULE:NAME, set variables with --env, or choose other scenarios.",
        cause=f"{stopped[1].root_cause}, in {stopped[0].id}" if stopped else failed.error if failed else None,
    )


def prepare(scenarios: Sequence[Scenario]) -> None:
    """Import Paddle once, with the GPUs hidden: a process that has started CUDA cannot be forked."""
    global _imported_without_gpus
    if "paddle" not in sys.modules:
        visible = os.environ.pop(_DEVICES, None)
        os.environ[_DEVICES] = ""
        try:
            injection.import_paddle()
        finally:
            # The target may read the variable too.
            del os.environ[_DEVICES]
            os.environ.update({} if visible is None else {_DEVICES: visible})
        _imported_without_gpus = True
    injection.prepare(scenarios)


def can_fork() -> bool:
    paddle = sys.modules.get("paddle")
    return _imported_without_gpus or paddle is None or not paddle.is_compiled_with_cuda()


def _interrupts(outcomes: Mapping[Scenario, Outcome]) -> dict[Job, list[Scenario]]:
    """One job for each import that a block guards, with the scenarios that reach it through the same blocks."""
    first: dict[str, Job] = {}
    jobs: dict[Job, list[Scenario]] = {}
    for scenario, outcome in outcomes.items():
        for position, entry in enumerate(outcome.imports if scenario.fault != "ctrl-c" else ()):
            if guarded := [place for place in entry.stack if any(source.guards(*place))]:
                job = first.setdefault(f"{entry.module} {guarded}", (scenario, position))
                jobs.setdefault(job, []).append(scenario)
    return jobs


def _summary(scenario: Scenario, outcome: Outcome, operators: list[str], judge: Judge) -> str:
    if outcome.died:
        return f"the process {outcome.died}"
    if outcome.limit:
        return outcome.limit
    if outcome.raised:
        return f"raised {outcome.raised}" + (f", because of {outcome.root_cause}" if outcome.cause else "")

    def won(operator: str) -> str:
        unused = outcome.available[operator] and not judge.is_used_on(scenario.host, operator)
        return outcome.winner(operator) or ("not used here" if unused else "none")

    if len(operators) > 1:
        return ", ".join(f"{operator}: {won(operator)}" for operator in operators)
    return won(operators[0]) if operators else "none"
