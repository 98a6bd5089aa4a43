"""Try each import in a child, so that a crash or a hang is an answer too, and turn the answers into results."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from opmatrix.child import process
from opmatrix.doctor import attempts
from opmatrix.doctor.attempts import unvendored
from opmatrix.doctor.diagnosis import UNKNOWN, blame, diagnose
from opmatrix.doctor.evidence import Failure, Link, failure_from_ending, failure_from_message
from opmatrix.doctor.layout import PROVIDER_PACKAGES, Layout
from opmatrix.doctor.packages import OPERATOR_PACKAGES
from opmatrix.doctor.situation import Diagnosis, Situation
from opmatrix.loader.catalog import FLEET_ROOTS, LOADABLE, OPERATORS, PROVIDERS, ROOT
from opmatrix.loader.presence import is_installed
from opmatrix.matrix.machine import dotted
from opmatrix.report.model import Backend, Result

Launcher = Callable[..., process.Child]
_FLEET_PACKAGES = {"old": "paddlefleet", "new": "paddlefleet-ops"}


@dataclass(frozen=True)
class Outcome:
    """`status` is one of the loader's, or "not tried". `facts` is the rest of the child's message."""

    status: str
    failure: Failure | None = None
    facts: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_message(cls, message: dict[str, Any]) -> Outcome:
        facts = dict(message)
        status, failure = facts.pop("status"), facts.pop("failure", None)
        return cls(status, failure and failure_from_message(failure), facts)


@dataclass(frozen=True)
class _Trial:
    name: str
    arguments: list[Any]
    steps: list[str]


def try_everything(
    layout: Layout, modules: Sequence[list[str]], *, timeout: float, host: str | None, launch: Launcher
) -> dict[str, Outcome]:
    """By step: "paddle", "OPERATOR/PROVIDER", "loader" and "import/MODULES". What is not installed has none."""
    planned = _plan(layout, modules)
    starters = [
        partial(launch, attempts.run, trial.name, trial.arguments, list(map(str, sys.path)), host, timeout=timeout)
        for trial in planned
    ]
    endings = dict(process.run_all(starters))
    outcomes: dict[str, Outcome] = {}
    for position, trial in enumerate(planned):
        outcomes.update(_outcomes(trial.steps, endings[position]))
    return outcomes


def _plan(layout: Layout, modules: Sequence[list[str]]) -> list[_Trial]:
    planned = []
    if is_installed("paddle"):
        planned.append(_Trial("paddle", [], ["paddle", *(f"{name}/paddle" for name in OPERATORS)]))
    # PaddleFleet imports all its libraries at once, so one child serves for each API.
    served = [(api, [ROOT, *OPERATORS]) for api in layout.roots]
    served += [("standalone", [name]) for name, entry in OPERATORS.items() if entry.library in layout.standalone]
    planned += [_Trial("provider", [source, names], [f"{name}/{source}" for name in names]) for source, names in served]
    planned.append(_Trial("loader", [], ["loader"]))
    return planned + [_Trial("modules", [names], [f"import/{','.join(names)}"]) for names in modules]


def _outcomes(steps: list[str], finished: process.Finished) -> dict[str, Outcome]:
    outcomes = dict(zip(steps, map(Outcome.from_message, finished.messages), strict=False))
    unanswered = steps[len(outcomes) :]
    # Paddle's trial stops by itself once it has reported that Paddle is broken.
    gave_up = finished.ok and steps[0] == "paddle" and bool(outcomes)
    if unanswered and not gave_up:
        outcomes[unanswered.pop(0)] = Outcome("broken", failure_from_ending(finished))
    reason = f"{next(reversed(outcomes))} failed first"
    return outcomes | {step: Outcome("not tried", facts={"reason": reason}) for step in unanswered}


_ABSENT = Outcome("absent", facts={"reason": "not installed"})


def interpret(outcomes: dict[str, Outcome], situation: Situation) -> list[Result]:
    results = [_paddle(outcomes.get("paddle"), situation)]
    for operator in LOADABLE:
        for provider in FLEET_ROOTS if operator == ROOT else PROVIDERS:
            results.append(_provider(operator, provider, outcomes.get(f"{operator}/{provider}", _ABSENT), situation))
    results.append(_loader(outcomes, situation))
    return results + [
        _module(name, outcome, situation) for name, outcome in outcomes.items() if name.startswith("import/")
    ]


def describe_paddle(outcome: Outcome | None) -> str:
    if outcome is None:
        return "not installed"
    facts = outcome.facts
    if "version" not in facts:
        return "installed, but it does not import"
    architectures = ", ".join(f"sm{number}" for number in facts["architectures"])
    build = f"for CUDA {facts['cuda']} ({architectures})" if facts["cuda"] else "without CUDA"
    return f"{facts['version']}, built {build}"


def _paddle(outcome: Outcome | None, situation: Situation) -> Result:
    if outcome is None:
        notes = [f"To get Paddle for a GPU: {situation.install('paddlepaddle-gpu')}"]
        return Result("paddle", "not run", "real", "not installed", data={"notes": notes})
    if outcome.failure:
        return _failed("paddle", "real", outcome.failure, situation)
    machine, built_for, notes = situation.machine, situation.paddle_cuda, []
    if machine.gpus and not built_for:
        step = situation.install("paddlepaddle-gpu")
        notes.append(f"This host has a GPU, and this Paddle cannot use it. Uninstall paddlepaddle, then: {step}")
    if built_for and machine.nvcc and machine.nvcc[0] != built_for[0]:
        notes.append(
            f"Kernels are compiled with nvcc {dotted(machine.nvcc)}, but Paddle is for CUDA {dotted(built_for)}."
        )
    return Result(
        "paddle", "passed", "real", describe_paddle(outcome), data={"notes": notes, "effects": outcome.facts["effects"]}
    )


def _provider(operator: str, provider: str, outcome: Outcome, situation: Situation) -> Result:
    name, facts = f"{operator}/{provider}", outcome.facts
    package = (
        OPERATORS[operator].library.replace("_", "-") if provider == "standalone" else _FLEET_PACKAGES.get(provider, "")
    )
    backend: Backend = "fake" if facts.get("fake") else situation.backend(package)
    data = {"operator": operator, "provider": provider, "status": outcome.status, "effects": facts.get("effects", [])}
    if outcome.failure:
        return _failed(name, backend, _first_failure(outcome.failure, operator), situation, **data)
    if outcome.status == "loaded":
        return Result(name, "passed", backend, f"loaded from {facts['file']}", data=data)
    return Result(name, "not run", backend, f"{outcome.status}: {facts['reason']}", data=data)


def _first_failure(failure: Failure, operator: str) -> Failure:
    """A library whose first error was swallowed fails again later, for a reason that misleads."""
    library = OPERATORS[operator].library if operator in OPERATORS else None
    for module, link in failure.swallowed.items():
        if unvendored(module).partition(".")[0] == library:
            if link.headline in (known.headline for known in failure.links):
                return failure
            return replace(failure, links=[*failure.links, link], blamed=link)
    return failure


def _loader(outcomes: dict[str, Outcome], situation: Situation) -> Result:
    outcome, backend = outcomes["loader"], situation.backend(*OPERATOR_PACKAGES)
    if outcome.failure:
        return _failed("loader", backend, outcome.failure, situation)
    for step, message in outcome.facts["passed_over"].items():
        failure = Outcome.from_message(message).failure
        if failure and outcomes.get(step, _ABSENT).status == "loaded":
            failure = blame(failure, situation)
            diagnosis = diagnose(failure, situation, step.partition("/")[0])
            meaning = f"{step} loads alone, but not after the providers before it. {diagnosis.meaning}"
            return replace(diagnosis, meaning=meaning).as_result("loader", backend, failure.cause, failure.trace)
    data = {key: outcome.facts[key] for key in ("winners", "attention_version")}
    winners = ", ".join(f"{operator}: {provider or 'none'}" for operator, provider in data["winners"].items())
    return Result("loader", "passed", backend, winners, data=data)


def _module(name: str, outcome: Outcome, situation: Situation) -> Result:
    backend, effects, failure = situation.backend(*OPERATOR_PACKAGES), outcome.facts.get("effects", []), outcome.failure
    if failure is None:
        return Result(name, "passed", backend, "imports", data={"effects": effects})
    hidden = _hidden_errors(failure)
    if not hidden:
        return _failed(name, backend, failure, situation, effects=effects)
    evidence = "\n".join(
        ["The first error of each candidate:", *(f"  {module}: {link.headline}" for module, link in hidden.items())]
    )
    first = replace(failure, links=[next(iter(hidden.values()))])
    failure = blame(failure, situation)
    if not _follows_from_hidden_error(failure, situation):
        own = diagnose(failure, situation)
        return own.as_result(name, backend, failure.cause, f"{failure.trace}\n\n{evidence}", effects=effects)
    underlying = diagnose(first, situation)
    meaning = f"The code caught this error, and failed later with {failure.cause}. {underlying.meaning}"
    diagnosis = Diagnosis("hidden-error", meaning, underlying.next_step)
    return diagnosis.as_result(name, backend, first.cause, f"{evidence}\n\n{failure.trace}", effects=effects)


def _hidden_errors(failure: Failure) -> dict[str, Link]:
    """The errors that were caught on the way, each under the first module that met it."""
    seen = {link.headline for link in failure.links}
    hidden = {}
    for module, link in failure.swallowed.items():
        if link.headline not in seen:
            hidden[module] = link
            seen.add(link.headline)
    return hidden


def _follows_from_hidden_error(failure: Failure, situation: Situation) -> bool:
    """An unbound name, an unexplained error, or a fallback that is not there."""
    missed_fallback = failure.root.module == "torch" or failure.root.module.startswith(tuple(PROVIDER_PACKAGES))
    return missed_fallback or diagnose(failure, situation) is UNKNOWN


def _failed(name: str, backend: Backend, failure: Failure, situation: Situation, **data: Any) -> Result:
    failure = blame(failure, situation)
    diagnosis = diagnose(failure, situation, data.get("operator", ""))
    return diagnosis.as_result(name, backend, failure.cause, failure.trace, **data)
