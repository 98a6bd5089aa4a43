"""Calls that follow one another, since a kernel's caches, workspaces and races show in no single call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from opmatrix.checks.attention.cases import Case
from opmatrix.checks.attention.inputs import Inputs
from opmatrix.checks.attention.library import Route
from opmatrix.checks.attention.numerics import Results, Run, matches_reference, on_each_route
from opmatrix.checks.bridge import Array
from opmatrix.checks.failures import NotRun, named
from opmatrix.checks.trial import Trial

# A fault of one call in a hundred is met 19 times in 20.
MANY_CALLS = 300
# With one set of inputs, what an earlier call left behind would be the right answer.
_SETS = 3


@dataclass(frozen=True)
class Changes:
    """A first case, and the fields that each later call changes in it. Every call has new values."""

    first: Case
    changes: tuple[dict[str, Any], ...]

    def __repr__(self) -> str:
        return f"{self.first}, and {len(self.changes)} changes to it"

    def calls(self) -> Iterator[tuple[str, Case]]:
        """The first case comes back after each change, which may have left something behind."""
        yield "the first call", self.first
        for change in self.changes:
            words = ", ".join(f"{name}={value}" for name, value in change.items())
            yield f"the call with {words}", replace(self.first, **change)
            yield f"the call after one with {words}", self.first


def one_change_at_a_time(trial: Trial, changes: Changes) -> None:
    """A cache whose key lacks an option or a stride serves the wrong kernel."""
    for name, case in list(changes.calls())[: trial.settings.examples or None]:
        with named(name), contextlib.nullcontext() if case is changes.first else contextlib.suppress(NotRun):
            matches_reference(trial, case)


def refilled(trial: Trial, case: Case) -> None:
    """A cache that goes by a tensor's address or identity serves old values."""

    def judge(route: Route) -> None:
        first = Run(trial, Inputs(case, trial.rng), route)
        first.judge()
        for number in range(2, _SETS + 1):
            fresh = Run(trial, Inputs(case, trial.rng), route)
            for name, tensor in first.tensors.items():
                trial.bridge.overwrite(tensor, fresh.tensors[name])
            with named(f"call {number} with the same tensors"):
                Run(trial, fresh.inputs, route, first.tensors).judge()

    on_each_route(trial, [case], judge)


def overlapping(trial: Trial, cases: tuple[Case, ...]) -> None:
    """As in a model, every forward pass comes before any backward pass. Nothing is judged until all have run."""

    def judge(route: Route) -> None:
        runs = [Run(trial, Inputs(case, trial.rng), route) for case in cases]
        results = [run.forward() for run in runs]
        for run, own in zip(runs, results, strict=True):
            own |= run.backward(own["out"])
        for number, (run, own) in enumerate(zip(runs, results, strict=True), 1):
            with named(f"call {number} of {len(runs)}"):
                run.compare(own)

    on_each_route(trial, cases, judge)


def backward_twice(trial: Trial, case: Case) -> None:
    """Backward must leave what forward saved as it was, and start its sums at 0."""
    if trial.bridge.name != "paddle":
        raise NotRun("a backward pass that PyTorch compiled may use up what forward saved")

    def judge(route: Route) -> None:
        run = Run(trial, Inputs(case, trial.rng), route)
        results = run.forward()
        run.compare(run.backward(results["out"], keep=True))
        with named("the second backward pass"):
            run.compare({**results, **run.backward(results["out"])})

    on_each_route(trial, [case], judge)


def many_times(trial: Trial, case: Case) -> None:
    """Only deterministic mode promises the same bits. Otherwise, bits that differ are held to the bounds."""

    def judge(route: Route) -> None:
        runs = [Run(trial, Inputs(case, trial.rng), route) for _ in range(_SETS)]
        judged: dict[Run, dict[str, Array]] = {}
        for number in range(trial.settings.examples or MANY_CALLS):
            run = runs[number % _SETS]
            with named(f"call {number + 1}"):
                results = run.forward()
                results |= run.backward(results["out"])
                if case.deterministic and run in judged:
                    run.compare_bits(results, judged[run])
                elif not _have_these_bits(trial, results, judged.get(run)):
                    run.compare(results)
                    judged[run] = {name: trial.bridge.array(tensor) for name, tensor in results.items()}

    on_each_route(trial, [case], judge)


def _have_these_bits(trial: Trial, results: Results, judged: dict[str, Array] | None) -> bool:
    return judged is not None and all(
        trial.bridge.array(tensor, name).tobytes() == judged[name].tobytes() for name, tensor in results.items()
    )
