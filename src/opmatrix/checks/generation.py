"""Cases from Hypothesis: seeded, shrunk on failure, and spelled so that one can be replayed alone."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from opmatrix.checks.model import Check, Generator
from opmatrix.checks.trial import Report, Trial
from opmatrix.errors import UsageError

# Each step runs the kernel and the reference, so shrinking is cut short well before Hypothesis would stop.
SHRINK_STEPS = 120


def spell(case: Any) -> str:
    """The fields that differ from their defaults, as JSON."""
    values = {field.name: getattr(case, field.name) for field in dataclasses.fields(case) if field.init}
    defaults = {field.name: field.default for field in dataclasses.fields(case)}
    return json.dumps({name: value for name, value in values.items() if value != defaults[name]}, separators=(",", ":"))


def pinned(check: Check, fields: str) -> Check:
    """The one case of a generated check that `fields` spells."""
    if check.generator is None:
        raise UsageError(f"{check.id} is a fixed case, which takes no fields. Use --case {check.id}.")
    try:
        case = _parse(check.generator, fields)
    except (TypeError, ValueError, RecursionError) as error:
        names = ", ".join(field.name for field in dataclasses.fields(check.generator.case_type))
        raise UsageError(
            f"That is not a case of {check.id}: {str(error).rstrip('.')}. "
            f"After the @ comes a JSON object, quoted for the shell, with fields from: {names}."
        ) from None
    return dataclasses.replace(check, id=f"{check.id}@{spell(case)}", case=case, generator=None)


def explore(check: Check, total: Trial, run: Callable[[Check], Report]) -> tuple[Check, Report] | None:
    """Run generated cases, gathering their margins in `total`. Give the smallest that fails, with its report."""
    assert check.generator is not None
    settings = total.settings
    reports: dict[str, Report] = {}
    failing: list[str] = []
    steps_left = SHRINK_STEPS

    def fails(case: Any) -> bool:
        nonlocal steps_left
        fields = spell(case)
        # No case runs twice, so a kernel that fails only now and then cannot make Hypothesis call the check flaky.
        if fields in reports or steps_left == 0:
            return fields in failing
        report = reports[fields] = run(pinned(check, fields))
        kind = report["failure"]["kind"] if "failure" in report else None
        if failing:
            steps_left -= 1
            if kind == reports[failing[0]]["failure"]["kind"]:
                failing.append(fields)
            elif kind in ("crash", "hang"):
                steps_left = 0
        elif kind:
            failing.append(fields)
            if not may_shrink(total, kind):
                steps_left = 0
        return fields in failing

    examples = settings.examples or check.generator.examples[settings.profile] or check.generator.examples["full"]
    seed = int(total.rng.integers(2**63))
    later = examples // 2 if check.generator.then else 0
    for strategy, count in ((check.generator.strategy, examples - later), (check.generator.then, later)):
        if strategy and count:
            smallest = _find(strategy(total.subject), fails, count, seed, shrink=settings.shrink)
        if failing:
            fields = failing[-1] if smallest is None else spell(smallest)
            return pinned(check, fields), reports[fields]
    gather(total, list(reports.values()))
    return None


def may_shrink(total: Trial, kind: str) -> bool:
    """After an error on a GPU every later call may fail too, whatever its case."""
    return total.settings.shrink and (kind == "mismatch" or (kind == "raised" and total.subject.device == "cpu"))


def gather(total: Trial, reports: list[Report]) -> None:
    ran = [report for report in reports if "not_run" not in report]
    # With no case that ran, absorbing the first raises its NotRun.
    for report in ran or reports[:1]:
        total.absorb(report)
    total.note(cases=len(ran))
    if reasons := [report["not_run"] for report in reports if "not_run" in report]:
        total.leave_out(f"{len(reasons)} of {len(reports)} cases", reasons[0])


def _find(strategy: Any, fails: Callable[[Any], bool], examples: int, seed: int, *, shrink: bool) -> Any:
    import hypothesis

    settings = hypothesis.settings(
        max_examples=examples,
        phases=[hypothesis.Phase.generate, *([hypothesis.Phase.shrink] if shrink else [])],
        database=None,
        deadline=None,
        derandomize=False,
        verbosity=hypothesis.Verbosity.quiet,
    )
    with _seed_alone_decides(), contextlib.suppress(hypothesis.errors.NoSuchExample):
        return hypothesis.find(strategy, fails, settings=settings, random=random.Random(seed))
    return None


@contextlib.contextmanager
def _seed_alone_decides() -> Iterator[None]:
    """Hypothesis also draws constants from whatever source is imported, and caches them in the current folder.

    It has no setting for that, and the same seed would give other cases on another backend or rank.
    """
    providers: Any = sys.modules.get("hypothesis.internal.conjecture.providers")
    # These names are private, so a version that lacks them is left alone: its failures still replay.
    if not all(hasattr(providers, name) for name in ("_get_local_constants", "_local_constants", "CONSTANTS_CACHE")):
        yield
        return
    none, cache = type(providers._local_constants)(), type(providers.CONSTANTS_CACHE)(1024)
    with mock.patch.multiple(providers, _get_local_constants=lambda: none, CONSTANTS_CACHE=cache):
        yield


def _parse(generator: Generator, fields: str) -> Any:
    values = json.loads(fields)
    if not isinstance(values, dict):
        raise ValueError("it is not a JSON object")
    return generator.case_type(**{name: _frozen(value) for name, value in values.items()})


def _frozen(value: Any) -> Any:
    return tuple(_frozen(item) for item in value) if isinstance(value, list) else value
