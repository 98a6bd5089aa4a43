"""Try each import in a child, so that a crash or a hang is an answer too, and turn the answers into results."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from packaging.utils import canonicalize_name

from opmatrix.child import process
from opmatrix.doctor import attempts
from opmatrix.doctor.attempts import Answer, unvendored
from opmatrix.doctor.damage import with_damage
from opmatrix.doctor.diagnosis import UNKNOWN, blame, diagnose
from opmatrix.doctor.evidence import Failure, Link, failure_from_ending
from opmatrix.doctor.layout import PROVIDER_PACKAGES, Layout
from opmatrix.doctor.packages import OPERATOR_PACKAGES, PADDLE_BUILDS
from opmatrix.doctor.situation import Situation
from opmatrix.loader.catalog import FLEET_ROOTS, LOADABLE, OPERATORS, PROVIDERS, ROOT, holders
from opmatrix.loader.presence import is_installed
from opmatrix.matrix.machine import dotted
from opmatrix.report.model import Backend, Result

Launcher = Callable[..., process.Child]
_ABSENT = Answer("absent", reason="not installed")


def try_everything(
    layout: Layout, modules: Sequence[list[str]], *, timeout: float, host: str | None, launch: Launcher
) -> dict[str, Answer]:
    """By step: "paddle", "OPERATOR/PROVIDER", "loader" and "import/MODULES". What is not installed has none."""
    planned, path = list(_plan(layout, modules)), list(map(str, sys.path))
    starters = (partial(launch, attempts.run, attempt, path, host, timeout=timeout) for attempt, _ in planned)
    answers: dict[str, Answer] = {}
    for position, finished in sorted(process.run_all(starters)):
        answers.update(_answers(planned[position][1], finished))
    return answers


def _plan(layout: Layout, modules: Sequence[list[str]]) -> Iterator[tuple[attempts.Attempt, list[str]]]:
    """One child's attempt, with its steps."""
    if is_installed("paddle"):
        yield attempts.try_paddle, ["paddle", *(f"{name}/paddle" for name in OPERATORS)]
    # PaddleFleet imports all its libraries at once, so one child serves for each API.
    served = [(api, [ROOT, *OPERATORS]) for api in layout.roots]
    served += [
        ("standalone", [name]) for name, entry in OPERATORS.items() if entry.libraries.keys() & layout.standalone
    ]
    for provider, names in served:
        yield partial(attempts.try_provider, provider, names), [f"{name}/{provider}" for name in names]
    yield attempts.try_loader, ["loader"]
    for names in modules:
        yield partial(attempts.try_modules, names), [f"import/{','.join(names)}"]


def _answers(steps: list[str], finished: process.Finished) -> dict[str, Answer]:
    answers: dict[str, Answer] = dict(zip(steps, finished.messages, strict=False))
    unanswered = steps[len(answers) :]
    # Paddle's attempt stops by itself once it has reported that Paddle is broken.
    gave_up = finished.ok and steps[0] == "paddle" and bool(answers)
    if unanswered and not gave_up:
        answers[unanswered.pop(0)] = Answer("broken", failure_from_ending(finished))
    return answers | dict.fromkeys(unanswered, Answer("not tried", reason=f"{next(reversed(answers))} failed first"))


def interpret(answers: dict[str, Answer], situation: Situation) -> list[Result]:
    results = [_paddle(answers.get("paddle"), situation)]
    for operator in LOADABLE:
        for provider in FLEET_ROOTS if operator == ROOT else PROVIDERS:
            results.append(_provider(operator, provider, answers.get(f"{operator}/{provider}", _ABSENT), situation))
    results.append(_loader(answers, situation))
    return results + [
        _module(name, answer, situation) for name, answer in answers.items() if name.startswith("import/")
    ]


def describe_paddle(answer: Answer | None) -> str:
    if answer is None:
        return "not installed"
    if (build := answer.build) is None:
        return "installed, but it does not import"
    architectures = ", ".join(f"sm{number}" for number in build.architectures)
    return f"{build.version}, built " + (f"for CUDA {build.cuda} ({architectures})" if build.cuda else "without CUDA")


def _paddle(answer: Answer | None, situation: Situation) -> Result:
    if answer is None:
        notes = [f"To get Paddle for a GPU: {situation.install('paddlepaddle-gpu')}"]
        return Result("paddle", "not run", "real", "not installed", data={"notes": notes})
    if answer.failure:
        return _failed("paddle", "real", answer.failure, situation, PADDLE_BUILDS)
    machine, built_for, notes = situation.machine, situation.paddle_cuda, []
    if machine.gpus and not built_for:
        step = situation.install("paddlepaddle-gpu")
        notes.append(f"This host has a GPU, and this Paddle cannot use it. Uninstall paddlepaddle, then: {step}")
    if built_for and machine.nvcc and machine.nvcc[0] != built_for[0]:
        notes.append(
            f"Kernels are compiled with nvcc {dotted(machine.nvcc)}, but Paddle is for CUDA {dotted(built_for)}."
        )
    return Result("paddle", "passed", "real", describe_paddle(answer), data={"notes": notes, "effects": answer.effects})


def _provider(operator: str, provider: str, answer: Answer, situation: Situation) -> Result:
    name = f"{operator}/{provider}"
    libraries = OPERATORS[operator].libraries if provider == "standalone" else holders(provider)
    packages = list(map(canonicalize_name, libraries))
    backend: Backend = "fake" if answer.fake else situation.backend(*packages)
    data = {"operator": operator, "provider": provider, "status": answer.status, "effects": answer.effects}
    if answer.failure:
        return _failed(name, backend, _first_failure(answer.failure, operator), situation, packages, **data)
    if answer.status == "loaded":
        return Result(name, "passed", backend, f"loaded from {answer.file}", data=data)
    return Result(name, "not run", backend, f"{answer.status}: {answer.reason}", data=data)


def _first_failure(failure: Failure, operator: str) -> Failure:
    """A library whose first error was swallowed fails again later, for a reason that misleads."""
    libraries = OPERATORS[operator].libraries if operator in OPERATORS else {}
    for module, link in failure.swallowed.items():
        if unvendored(module).partition(".")[0] in libraries:
            if link.headline in (known.headline for known in failure.links):
                return failure
            return replace(failure, links=[*failure.links, link], blamed=link)
    return failure


def _loader(answers: dict[str, Answer], situation: Situation) -> Result:
    answer, backend = answers["loader"], situation.backend(*OPERATOR_PACKAGES)
    if answer.failure:
        return _failed("loader", backend, answer.failure, situation)
    for (operator, provider), failure in answer.passed_over.items():
        if answers.get(step := f"{operator}/{provider}", _ABSENT).status == "loaded":
            failure = blame(failure, situation)
            diagnosis = with_damage(diagnose(failure, situation, operator), failure, situation)
            meaning = f"{step} loads alone, but not after the providers before it. {diagnosis.meaning}"
            return replace(diagnosis, meaning=meaning).as_result("loader", backend, failure.cause, failure.trace)
    data = {"winners": answer.winners, "attention_version": answer.attention_version}
    winners = ", ".join(f"{operator}: {provider or 'none'}" for operator, provider in answer.winners.items())
    return Result("loader", "passed", backend, winners, data=data)


def _module(name: str, answer: Answer, situation: Situation) -> Result:
    backend, effects, failure = situation.backend(*OPERATOR_PACKAGES), answer.effects, answer.failure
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
        own = with_damage(diagnose(failure, situation), failure, situation)
        return own.as_result(name, backend, failure.cause, f"{failure.trace}\n\n{evidence}", effects=effects)
    underlying = with_damage(diagnose(first, situation), first, situation)
    meaning = f"The code caught this error, and failed later with {failure.cause}. {underlying.meaning}"
    diagnosis = replace(underlying, kind="hidden-error", meaning=meaning)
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


def _failed(
    name: str, backend: Backend, failure: Failure, situation: Situation, packages: Iterable[str] = (), **data: Any
) -> Result:
    failure = blame(failure, situation)
    diagnosis = with_damage(diagnose(failure, situation, data.get("operator", "")), failure, situation, packages)
    return diagnosis.as_result(name, backend, failure.cause, failure.trace, **data)
